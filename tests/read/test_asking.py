"""Names, spellings and folders as people give them."""

import json
import os
import pathlib

import numpy as np
import pytest

import otel_ml
from support import wait_for
from support.simulation_archive import process
from support.terminal import run


@pytest.fixture
def archive():
    with otel_ml.init("e", "t", sample_interval_s=0) as ctx:
        ctx.report({"loss": 1, "validation/top1_accuracy": 2})
    return otel_ml.read()


@pytest.mark.parametrize("table", ["metrics", "curves", "summary"])
def test_a_misspelt_name_gives_no_rows_and_one_hint(archive, said, table):
    ask = getattr(archive, table)

    assert ask("loss").num_rows == 1 and not said()
    assert ask("los").equals(ask("loss").slice(0, 0))
    assert ask("los", "loss", "acc").num_rows == 1
    assert ask("loss", trial="u").num_rows == 0

    assert said() == [
        "otel_ml: No metric is named 'los'. Did you mean 'loss'?",
        "otel_ml: No metric is named 'acc'. Did you mean 'validation/top1_accuracy'?",
        "otel_ml: Nothing is recorded for trial 'u'. trials() lists what there is.",
    ]


def test_a_name_of_another_table_is_pointed_to(said):
    with otel_ml.init() as ctx:
        ctx.report({"loss": 1})
        wait_for(lambda: otel_ml.read().samples("process.memory.usage", "hw.power").num_rows)

    assert otel_ml.read().metrics("process.memory.usage").num_rows == 0
    assert otel_ml.read().samples("loss").num_rows == 0
    assert said() == [
        "otel_ml: 'process.memory.usage' is in samples(), not metrics().",
        "otel_ml: 'loss' is in metrics(), not samples().",
    ]


@pytest.mark.parametrize("table", ["trials", "attempts"])
def test_sql_takes_a_param_as_ls_spells_it_and_as_a_path(table):
    given = {
        "a": {"model": {"n_embd": 64, "head": {"it's": "x"}}},
        "b": {"model.n_embd": 128},
        "c": {"model": {"head.it's": "y"}},
    }
    for trial, params in given.items():
        otel_ml.init("e", trial, params, sample_interval_s=0).close()

    def select(what, where="true"):
        query = f"select {what} as x from {table} where {where} order by trial"
        return otel_ml.read().sql(query)["x"].to_pylist()

    assert "model.n_embd" in run("ls").out
    assert select("params->>'model.n_embd'") == ["64", "128", None]
    assert select("params->>'model.head.it''s'") == ["x", None, "y"]
    assert select("json_extract(params, 'model.n_embd')::int") == [64, 128, None]
    assert select("trial", "(params->>'model.n_embd')::int > 100") == ["b"]
    assert select("params->'model'->>'n_embd'") == ["64", None, None]
    assert select("params->>'$.model.n_embd'") == ["64", None, None]
    whole = select("params", "(params->>'$.model.n_embd') is distinct from ''")
    assert list(map(json.loads, whole)) == list(given.values())


@pytest.mark.parametrize(
    ("name", "target", "is_named"),
    [
        ("latest", "latest", True),
        ("logs_1.json", "logs_1.json", True),
        ("experiment=e/\x1b[2J", "\x1b[2J", True),
        ("inside-a-file", "notes/x", True),
        ("too-long", "x" * 300, True),
        ("gone", "nowhere", False),
        ("logs_2.json", "pipe", False),
        ("latest", "experiment=e", False),
        ("experiment=e/up", "..", False),
        ("project", "..", False),
    ],
    ids=range(10),
)
def test_an_odd_link_costs_nothing(archive, said, name, target, is_named):
    otel_ml.init("of another archive", directory="beside", sample_interval_s=0).close()
    root = pathlib.Path(archive.uri)
    (root / "notes").touch()
    os.mkfifo(root / "pipe")
    (root / name).symlink_to(target)

    assert archive.metrics("loss")["value"].to_pylist() == [1]
    assert archive.trials()["trial"].to_pylist() == ["t"]
    assert len(said("is left out")) == is_named and not said("\x1b")
    assert run("ls").line("t")[1] == "finished"


@pytest.mark.parametrize("path", ["x" * 300, "~nobody-of-this-name/data"], ids=["long", "tilde"])
def test_an_impossible_path_is_no_archive(path):
    assert "There is no archive" in run("ls", path, code=1).err


def test_findings_are_a_table_in_sql_and_in_exports():
    waits = np.where(np.arange(500) == 317, 200, 0.001)
    ends = np.cumsum(waits + 0.1)
    with process("otel-ml-data", "e", "node-0") as writer:
        writer.start("slow", 0)
        writer.series("time/data", np.arange(500), ends - 0.1, waits)
        writer.series("loss", np.arange(500), ends, np.ones(500))
        writer.end(ends[-1])

    joined = run("sql", "select kind, status from FINDINGS join trials using (trial)", "--json")

    assert joined.json() == [{"kind": "stall", "status": "finished"}]
    assert run("export", "--table", "findings", "--format", "jsonl").json()["kind"] == "stall"
    assert {"name": "findings"} in run("sql", "show tables", "--json").json()
