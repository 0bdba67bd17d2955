"""`archive.stacks()`, and its export for speedscope."""

import csv
import io
import json
import pathlib
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

import otel_ml
from otel_ml._convert import speedscope
from otel_ml._format.stack_windows import StackDictionary, StackWindow
from otel_ml._model.code_roots import CodeRoots
from otel_ml._model.run_info import RunInfo
from otel_ml._model.stacks import CodeLine, StackDump, StackSamples, ThreadStack
from support.stacks import MAIN, ROOTS, START_NS, rows, stack_at, windows
from support.terminal import run as cli

TEXT = "train.py:40 in <module>\nmodel.py:{} in forward\ntorch/nn/modules/module.py:7 in _call_impl"


@pytest.fixture
def two_ranks(journal):
    for rank in (0, 1):
        with journal() as writer:
            info = RunInfo(launch="job", world_size=2)
            run = writer.start_run("a", info, rank=rank, start_ns=START_NS)
            for record in windows(writer, run, [[stack_at(1), stack_at(2 + rank)], [stack_at(1)]]):
                writer.submit(record)
    return run


def test_a_sample_is_a_row_and_one_that_was_sent_twice_counts_once(two_ranks):
    shutil.copytree("data", "copy")
    shutil.move("copy", "data/again")

    found = otel_ml.read("data").sql(
        "select rank, code, round(sum(seconds), 3) as seconds, max(step) as step from stacks "
        "where kind = 'sample' and stack like '%_call_impl' group by all order by all"
    )
    assert [tuple(row.values()) for row in found.to_pylist()] == [
        (0, "model.py:1 in forward", 0.1, 1),
        (0, "model.py:2 in forward", 0.05, 0),
        (1, "model.py:1 in forward", 0.1, 1),
        (1, "model.py:3 in forward", 0.05, 0),
    ]
    first = rows("sample", "data")[0]
    assert first["stack"] == TEXT.format(1)
    assert first["time"].timestamp() == pytest.approx(START_NS / 1e9 + 1.95, abs=1e-6)


def test_a_dump_from_another_process_is_read_with_what_the_rank_knew(two_ranks, journal):
    threads = [ThreadStack("MainThread", stack_at(88, "fetch"), True), ThreadStack("native", [])]
    with journal() as writer:
        for reason, worker in (("gil", None), ("stall", "worker 2")):
            where = (writer.origin, two_ranks.subject, START_NS + 9 * 10**9)
            writer.submit(
                StackDump.of(*where, reason=reason, step=5, threads=threads, worker=worker)
            )

    names = ("kind", "attempt", "rank", "step", "thread", "training", "worker", "seconds", "code")
    found = otel_ml.read("data").stacks().select(names).to_pylist()[-4:]
    assert [tuple(row.values()) for row in found] == [
        ("gil", 1, 1, 5, "MainThread", True, None, None, "model.py:88 in fetch"),
        ("gil", 1, 1, 5, "native", False, None, None, None),
        ("stall", 1, 1, 5, "MainThread", True, "worker 2", None, "model.py:88 in fetch"),
        ("stall", 1, 1, 5, "native", False, "worker 2", None, None),
    ]


@pytest.mark.parametrize("lost", [range(10), range(30, 31), range(59, 61)])
def test_lost_windows_cost_stacks_until_the_next_dictionary_and_none_is_wrong(journal, lost):
    with journal() as writer:
        run = writer.start_run("a", start_ns=START_NS)
        stacks = [[stack_at(number // 2), stack_at(0)] for number in range(130)]
        for number, record in enumerate(windows(writer, run, stacks)):
            if number not in lost:
                writer.submit(record)

    samples = rows("sample", "data")
    assert len(samples) == 2 * (130 - len(lost))
    for position, row in enumerate(samples):
        line = 0 if position % 2 else row["step"] // 2
        assert row["stack"] in (None, TEXT.format(line))
    unknown = [row["step"] for row in samples if row["stack"] is None]
    assert lost[-1] < min(unknown) and max(unknown) < (lost[-1] // 60 + 1) * 60


def test_the_dictionary_starts_again_after_a_record_was_dropped(journal):
    with journal() as writer:
        records = windows(writer, writer.start_run("a"), [[stack_at(1)]] * 2)
        next(records)
        writer.health.drop("other_records")
        writer.submit(next(records))

    assert [row["stack"] for row in rows("sample", "data")] == [TEXT.format(1)]


GOOD = {
    "dictionary": 7,
    "thread": "main",
    "files": '[0,["a.py"]]',
    "frames": '[0,[[0,1,"f"]]]',
    "stacks": "[0,[[0,0]]]",
    "samples": "[[0],[50],[3]]",
}


def test_bad_records_are_left_out_with_a_warning(journal, said):
    bad = [
        {"samples": "[[0],[50]]"},
        {"samples": "[[0],[-1],[1]]"},
        {"samples": f"[[0],[1],[{2**63}]]"},
        {"samples": "[" * 100_000},
        {"pauses": f"[[{10**30},1,0,null,1]]"},
        {"paused_at": "[0]"},
        {"pauses": "[[0,1,0,null,1]]", "paused_at": "[[0]]"},
        {"roots": "[1,2,3]"},
        {"dictionary": [1]},
    ]
    unknown = [
        {"dictionary": 8, "stacks": "[0,[[-1,0],[1,0]]]"},
        {"dictionary": 9, "files": "[5,[]]"},
    ]
    odd = {"dictionary": 10, "files": '[0,["\\ud800\\n.py"]]'}
    with journal() as writer:
        head = (writer.origin, writer.start_run("a").subject, START_NS)
        for changes in [*bad, *unknown, odd, {}]:
            writer.submit(StackSamples(*head, "", GOOD | changes))
        for body in ({}, {"reason": "gil", "step": 1, "worker": None, "threads": [{"name": 1}]}):
            writer.submit(StackDump(*head, "", body))

    stacks = [row["stack"] for row in rows("sample", "data")]
    assert stacks == [None, None, "\\ud800\\n.py:1 in f", "a.py:1 in f"]
    assert len(said("11 of the records of stacks cannot be read")) == 1


VALUES = st.recursive(
    st.none() | st.integers(-2, 3) | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=5),
    max_leaves=12,
)


@settings(database=None, deadline=None)
@given(
    st.sampled_from(["files", "frames", "stacks", "samples", "pauses", "paused_at", "roots"]),
    VALUES,
)
def test_any_field_is_either_refused_or_gives_whole_stacks(name, value):
    with_pause = {"pauses": "[[0,1,0,null,1]]"} if name == "paused_at" else {}
    try:
        window = StackWindow.parse(GOOD | with_pause | {name: json.dumps(value)}, START_NS)
    except (ValueError, TypeError, LookupError):
        return
    dictionary = StackDictionary()
    dictionary.add(window)
    for number in (*window.stacks, *window.paused_at):
        for line in dictionary.stack(number) or ():
            assert list(map(type, line)) == [str, int, str, bool]


@pytest.mark.parametrize(
    ("file", "is_own", "shown"),
    [
        ("/home/ada/llama/data/shards.py", True, "data/shards.py"),
        ("/home/ada/llama/keras/train.py", True, "keras/train.py"),
        ("/src/otel_ml/examples/train.py", True, "/src/otel_ml/examples/train.py"),
        ("/tmp/ipykernel_12/34.py", True, "/tmp/ipykernel_12/34.py"),
        ("<stdin>", True, "<stdin>"),
        ("/venv/lib/python3.12/site-packages/mine/train.py", True, "mine/train.py"),
        ("/home/ada/llama/.venv/lib/python3.12/site-packages/jax/a.py", False, "jax/a.py"),
        ("/usr/lib/python3/dist-packages/yaml/a.py", False, "yaml/a.py"),
        ("/usr/lib64/python3.13t/json/decoder.py", False, "json/decoder.py"),
        ("C:\\Python\\Lib\\site-packages\\torch\\a.py", False, "torch/a.py"),
        ("/src/otel_ml/_hooks/imports.py", False, "otel_ml/_hooks/imports.py"),
        ("/pytorch/torch/optim/adam.py", False, "/pytorch/torch/optim/adam.py"),
        ("/tmp/torchinductor_ada/x/c.py", False, "/tmp/torchinductor_ada/x/c.py"),
        ("<frozen runpy>", False, "<frozen runpy>"),
        ("<eval_with_key>.3", False, "<eval_with_key>.3"),
    ],
)
def test_the_users_own_code_is_told_by_its_path(journal, file, is_own, shown):
    roots = CodeRoots(
        ROOTS.project, "/venv/lib/python3.12/site-packages/mine/", ("/pytorch/torch/",)
    )
    with journal() as writer:
        stack = (MAIN, CodeLine(file, 1, "f"))
        writer.submit(next(windows(writer, writer.start_run("a"), [[stack]], roots)))

    (row,) = rows("sample", "data")
    assert row["stack"] == f"train.py:40 in <module>\n{shown}:1 in f"
    assert row["code"] == (f"{shown}:1 in f" if is_own else "train.py:40 in <module>")


def test_an_archive_without_stacks_has_an_empty_table_of_the_same_columns(two_ranks, journal):
    with journal("other") as writer:
        writer.start_run("b")
    archive = otel_ml.read("data")

    assert archive.stacks(experiment="other").schema == archive.stacks().schema
    assert archive.sql("select * from stacks", experiment="other").num_rows == 0
    said = cli("export", "data", "-e", "other", "-f", "speedscope", code=1).err
    assert "There are no stack samples" in said


def test_the_table_can_be_exported_in_each_format(two_ranks):
    expected = [row["stack"] for row in rows("sample", "data")]
    as_csv, as_json = (
        cli("export", "data", "--table=stacks", f"-f{f}").out for f in ("csv", "jsonl")
    )
    cli("export", "data", "--table", "stacks", "-o", "stacks.parquet")

    assert [row["stack"] for row in csv.DictReader(io.StringIO(as_csv))] == expected
    assert [json.loads(line)["stack"] for line in as_json.splitlines()] == expected
    assert parquet.read_table("stacks.parquet")["stack"].to_pylist() == expected


def samples_in(document, profile):
    frames = document["shared"]["frames"]
    return [
        ("\n".join("{file}:{line} in {name}".format_map(frames[at]) for at in stack), weight)
        for stack, weight in zip(profile["samples"], profile["weights"], strict=True)
    ]


def test_speedscope_gets_a_profile_for_each_rank(two_ranks):
    cli("export", "data", "-o", "a.speedscope.json")
    document = json.loads(pathlib.Path("a.speedscope.json").read_text())

    assert document == cli("export", "data", "--format", "speedscope", "--trial", "a").json()
    assert document["$schema"] == "https://www.speedscope.app/file-format-schema.json"
    for rank, profile in zip((0, 1), document["profiles"], strict=True):
        assert profile["name"] == f"exp/a, attempt 1, rank {rank}"
        assert (profile["type"], profile["unit"], profile["startValue"]) == (
            "sampled",
            "seconds",
            0,
        )
        assert profile["endValue"] == pytest.approx(0.15)
        assert samples_in(document, profile) == [(TEXT.format(n), 0.05) for n in (1, 2 + rank, 1)]


def test_too_many_samples_for_a_browser_are_summed(two_ranks, monkeypatch):
    monkeypatch.setattr(speedscope, "MAX_SAMPLES_IN_ORDER", 5)
    document = cli("export", "data", "--format", "speedscope").json()

    profile = document["profiles"][0]
    assert "summed" in profile["name"]
    assert sorted(samples_in(document, profile)) == [(TEXT.format(1), 0.1), (TEXT.format(2), 0.05)]


def test_speedscope_takes_only_the_chosen_trial_and_shows_where_a_stack_is_lost(two_ranks, journal):
    with journal() as writer:
        writer.submit(list(windows(writer, writer.start_run("b"), [[stack_at(1)]] * 2))[1])
    document = cli("export", "data", "--format", "speedscope", "--trial", "b").json()

    assert [profile["samples"] for profile in document["profiles"]] == [[[0]]]
    assert document["shared"]["frames"] == [{"name": "(stack not stored)"}]
    assert "takes no --table" in cli("export", "data", "-fspeedscope", "--table=spans", code=2).err
