"""`otel-ml logs`"""

import pathlib
import subprocess
import sys
import time

import pytest

import otel_ml
from otel_ml._cli import log_waiting
from otel_ml._model.process_exit import ExitStatus, ProcessExit
from otel_ml._model.records import RunKey
from otel_ml._model.run_info import RunInfo
from support import wait_for
from support.aws import aws  # noqa: F401
from support.console import record_lines
from support.terminal import run

LAUNCHER = RunKey("t", "", 0)
BUCKET = "s3://archive/runs"


def start_rank(writer, rank, launch="job"):
    return writer.start_run("t", RunInfo(launch=launch, world_size=2), rank=rank)


@pytest.fixture
def restarted(journal):
    with journal() as writer, journal() as helper:
        for launch, ending in (("first", "failed"), ("second", "finished")):
            record_lines(helper, LAUNCHER, f"{launch} launch")
            for one in [start_rank(writer, rank, launch) for rank in (0, 1)]:
                record_lines(helper, one, f"{ending} {one.subject.rank}")
                one.report({"loss": 1}, 0)
                one.end(ending)


def test_ranks_and_attempts_are_told_apart(restarted):
    assert run("logs", "data").out.splitlines() == [
        "[launcher] first launch",
        "--- attempt 1 ---",
        "[rank 0] failed 0",
        "[rank 1] failed 1",
        "[launcher] second launch",
        "--- attempt 2 ---",
        "[rank 0] finished 0",
        "[rank 1] finished 1",
    ]
    assert run("logs", "data", "t", "--rank", 0).out.splitlines() == [
        "--- attempt 1 ---",
        "failed 0",
        "--- attempt 2 ---",
        "finished 0",
    ]
    assert "no rank 2, only 0, 1" in run("logs", "data", "--rank", 2, code=2).err


def test_trials_are_named_as_for_show(journal, monkeypatch):
    for experiment, trial in (("a", "long-name"), ("a", "twice"), ("b", "twice")):
        with journal(experiment) as writer:
            record_lines(writer, writer.start_run(trial), f"{experiment} {trial}")
    monkeypatch.setenv("OTEL_ML_DIRECTORY", "data")

    assert run("logs").out == "b twice\n"
    assert run("logs", "twice", "-e", "a").out == "a twice\n"
    assert run("logs", "lo…me").out == "a long-name\n"
    assert "Choose with --experiment" in run("logs", "twice", code=2).err
    assert "Choose with --experiment" in run("logs", "twice", "--follow", code=2).err
    assert "Did you mean 'twice'" in run("logs", "twise", code=2).err
    assert "no archive at nowhere" in run("logs", "nowhere", "t", code=1).err


def test_a_launcher_whose_ranks_never_started_is_heard(journal):
    with journal() as helper:
        record_lines(helper, LAUNCHER, "can't open file 'trian.py'")

    assert run("logs", "data").out == run("logs", "data", "t").out == "can't open file 'trian.py'\n"


def test_silence_is_explained(journal):
    with journal() as writer:
        start_rank(writer, 0)
    nothing = run("logs", "data")
    with journal() as writer:
        record_lines(writer, start_rank(writer, 1), "hello")

    assert nothing.out == ""
    assert "otel-ml run" in nothing.err and 'capture="default,console"' in nothing.err
    assert "Rank 0 of trial 't' has no lines" in run("logs", "data", "--rank", 0).err


def test_lines_stay_text(journal):
    with journal() as writer:
        record_lines(writer, start_rank(writer, 0), "[/b]:x:\t\x1b[2J\u202e\rone\ntwo" + "o" * 300)

    assert run("logs", "data", columns=40).out.splitlines() == [
        "[rank 0] [/b]:x:\t" + r"\x1b[2J\u202e\rone",
        "[rank 0] two" + "o" * 300,
    ]


def test_a_reader_that_leaves_early_causes_no_noise(journal):
    with journal() as writer:
        record_lines(writer, writer.start_run("t"), *["x" * 999] * 999)
    command = [sys.executable, "-m", "otel_ml", "logs", "data"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        assert child.stdout.readline().startswith(b"xxx")
        child.stdout.close()

        assert child.stderr.read() == b""


class Following:
    def __init__(self, *words):
        command = [sys.executable, "-m", "otel_ml", "logs", *words, "--follow"]
        with open("out", "w") as out, open("err", "w") as err:
            self.child = subprocess.Popen(command, stdout=out, stderr=err)

    def sees(self, text, where="out"):
        wait_for(lambda: text in pathlib.Path(where).read_text())

    def lines_at_its_end(self):
        assert self.child.wait(120) == 0
        return pathlib.Path("out").read_text().splitlines()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.child.kill()
        self.child.wait()


def test_follow_waits_for_the_trial_and_prints_each_line_once(journal):
    with Following("data", "t") as following:
        following.sees("Waiting for it", "err")
        with journal() as writer:
            record_lines(writer, writer.start_run("earlier"), "not this")
        gone = next(pathlib.Path("data").rglob("logs_*"))
        following.sees("Waiting for the trial to begin", "err")
        with journal() as writer, journal() as helper:
            first = start_rank(writer, 0)
            record_lines(helper, first, "same", "same")
            following.sees("same")
            gone.unlink()  # As under a quota. The archive is then read from its start.
            second = start_rank(writer, 1)
            record_lines(helper, second, "printed long ago", time_ns=first.start_ns)
            following.sees("long ago")
            first.end("failed")
            record_lines(helper, second, "still here")
            following.sees("still here")
            second.end("failed")
            following.sees("The trial has ended", "err")
            record_lines(helper, first, "last words")

        assert following.lines_at_its_end() == [
            "[rank 0] same",
            "[rank 0] same",
            "[rank 1] printed long ago",
            "[rank 1] still here",
            "[rank 0] last words",
        ]


def test_follow_does_not_wait_for_a_trial_that_ended_long_ago(journal, monkeypatch):
    with journal() as writer:
        one = writer.start_run("t", start_ns=time.time_ns() - 10**12)
        record_lines(writer, one, "done", time_ns=one.start_ns)
        one.end("finished", time_ns=one.start_ns + 1)
    monkeypatch.setattr(log_waiting, "_pause", lambda *args: pytest.fail("it waited"))

    assert run("logs", "data", "--follow").out == "done\n"


def test_follow_on_s3_fetches_each_object_once(aws, journal):  # noqa: F811
    def upload():
        run("sync", "data", "--send-to", BUCKET, "--timeout-s", 120)

    with journal() as writer:
        record_lines(writer, writer.start_run("other"), "not this")
    with journal() as writer, Following(BUCKET, "t") as following:
        ranks = [start_rank(writer, 0), start_rank(writer, 1)]
        wait_for(lambda: otel_ml.read("data").attempts(trial="t").num_rows == 2)
        with journal() as helper:
            record_lines(helper, ranks[0], "one")
        upload()
        following.sees("one")
        aws.requests.clear()
        for one in ranks:
            one.end("finished")
        wait_for(lambda: otel_ml.read("data").trials(trial="t")["end"].null_count == 0)
        with journal() as helper:
            record_lines(helper, ranks[1], "two")
            for one in ranks:
                helper.submit(
                    ProcessExit.of(helper.origin, one.subject, time.time_ns(), ExitStatus(0))
                )
        upload()

        assert following.lines_at_its_end() == ["[rank 0] one", "[rank 1] two"]
    fetched = [request.path for request in aws.calls("GetObject")]
    assert len(fetched) == len(set(fetched)) > 0
    assert not any("trial=other" in path for path in fetched)
