"""`show` says what made a trial, and how its ranks ended."""

import json
import pathlib
import time

import numpy

import otel_ml
from otel_ml._api.wiring import open_session
from otel_ml._model.process_exit import ExitStatus, ProcessExit
from otel_ml._model.run_info import RunInfo
from otel_ml._model.xid import XidError
from otel_ml._record.session import Options
from support import repositories
from support.terminal import run


def train(**settings):
    with otel_ml.init(**{"experiment": "e", "trial": "t", **settings}) as ctx:
        ctx.report({"loss": 1.0})


def test_the_command_commit_and_main_packages_are_shown_as_text(tmp_path, monkeypatch):
    repositories.make(tmp_path)
    repositories.write(tmp_path, {"train.py": "changed\n", "new.py": ""})
    monkeypatch.setenv("OTEL_ML_RUN_COMMAND", json.dumps(["torchrun", "[red]\x1b[2J\nx", "a b"]))
    train()

    shown = run("show")

    assert "command   torchrun '[red]\\x1b[2J\\nx' 'a b'\n" in shown.out
    commit = repositories.git(tmp_path, "rev-parse", "HEAD")
    assert shown.line("commit") == ["commit", commit[:12], "·", "branch", "main"]
    assert "1 file changed · 1 untracked · the diff was not recorded" in shown.out
    assert f"numpy {numpy.__version__}" in shown.out and "psutil" not in shown.out
    facts = run("show", "--json").json()["provenance"]
    assert facts["git"]["commit"] == commit and "psutil" in facts["packages"]
    assert "default,diff" in run("show", "--diff", code=1).err


def test_a_diff_that_is_not_there_is_explained(tmp_path):
    train(trial="bare", capture="none")
    repositories.make(tmp_path, {".gitignore": "otel-ml-data\n"})
    train(trial="clean")

    assert run("show", "bare", "--json").json()["provenance"] is None
    assert "no git repository" in run("show", "bare", "--diff", code=1).err
    assert run("show", "clean", "--diff")[1:] == (
        "",
        "otel-ml: no tracked file differed from the commit.\n",
    )
    assert "either" in run("show", "--diff", "--json", code=2).err


def test_a_resumed_trial_shows_its_last_commit_and_names_the_earlier(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_ML_DIRECTORY", str(tmp_path / "data"))
    commits = []
    for name in ("old", "new"):
        monkeypatch.chdir(repositories.make(tmp_path / name, {name: ""}))
        commits.append(repositories.git(".", "rev-parse", "HEAD")[:12])
        train()

    shown = run("show")

    assert shown.line("commit")[1] == commits[1]
    assert f"attempt 1 had commit {commits[0]}" in shown.out


def test_the_trials_of_one_script_share_one_copy(tmp_path):
    repositories.make(tmp_path)
    with otel_ml.init("e") as ctx:
        for fold in range(5):
            with ctx.trial(f"fold-{fold}") as trial:
                trial.report({"loss": 1.0})

    assert run("show", "fold-3").line("commit")
    assert len(repositories.recorded("packages")) == 2


def test_a_drivers_provenance_and_a_nodes_xids_go_to_their_trials(tmp_path, journal):
    repositories.make(tmp_path)
    directory = pathlib.Path("data").absolute()
    driver = open_session(Options("exp", directory, capture=frozenset({"provenance"})))
    driver.collect(None)
    with journal() as node:

        def xid(code):
            error = {"gpu": "GPU-a", "index": "0", "code": code}
            node.submit(XidError.of(node.origin, None, time.time_ns(), **error))

        xid(13)
        for name in "ab":
            driver.writer.start_run(name, RunInfo(gpus=[{"uuid": f"GPU-{name}"}]))
        xid(48)
        driver.close()
        xid(31)

    hit, spared = (run("show", "data", name, "--json").json() for name in "ab")

    assert [(row["rank"], row["code"]) for row in hit["xids"]] == [(0, 48)]
    assert spared["xids"] == []
    assert spared["provenance"]["git"]["branch"] == "main"


def test_ranks_that_ended_alike_are_grouped_with_the_first_to_end_first(journal):
    with journal() as writer:
        info = RunInfo(launch="job", world_size=8)
        subjects = [writer.start_run("t", info, rank=rank).subject for rank in range(8)]
    endings = {2: ExitStatus.of(-9, out_of_memory=True), 7: ExitStatus.of(None)}
    endings |= dict.fromkeys([0, 1, 3, 4, 5], ExitStatus.of(-15)) | {6: ExitStatus.of(1)}
    with journal() as helper:
        for rank, status in endings.items():
            helper.submit(ProcessExit.of(helper.origin, subjects[rank], time.time_ns(), status))

    lines = [" ".join(line.split()) for line in run("show", "data").out.splitlines()]

    expected = [
        "1 2 killed by the system: out of memory",
        "1 7 gone, with an unknown exit code",
        "1 0-1,3-5 killed by SIGTERM",
        "1 6 exit code 1",
    ]
    assert [
        line[: len(start)] for line, start in zip(lines[-4:], expected, strict=True)
    ] == expected
    first = run("show", "data", "--json").json()["exits"][0]
    assert (first["rank"], first["signal"], first["out_of_memory"]) == (2, "SIGKILL", True)
