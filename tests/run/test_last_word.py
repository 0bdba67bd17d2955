"""The findings that `otel-ml run` prints when its job has ended."""

import contextlib
import os
import pathlib
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from support import is_gone, terminal, wait_for
from support.under_run import RUN, in_own_group, run, started, write

FAILS = [sys.executable, "-c", "raise SystemExit(7)"]
CRASHES = """
    import otel_ml
    def fetch():
        raise ValueError("no shard \\x1b[2J token=abcdefgh12345678")
    with otel_ml.init("own") as ctx:
        ctx.report({"loss": 1})
        fetch()
"""


def ours(stderr):
    return [line for line in stderr.splitlines() if line.startswith("otel-ml:")]


def test_a_crash_is_named_and_a_later_attempt_is_not_told_of_it():
    said = ours(run(write(CRASHES), "-t", "t", code=1).stderr)

    assert said[0].startswith("otel-ml: 1. crash")
    assert "job.py:4 in fetch" in "".join(said)
    assert "\x1b" not in "".join(said) and "abcdefgh" not in "".join(said)
    words = shlex.split(said[-1].partition("To see more: ")[2])
    assert terminal.run(*words[1:], "--json").json()[0]["kind"] == "crash"

    assert run(write(CRASHES.replace("        fetch()", "")), "-t", "t").stderr == ""


def test_a_reader_that_has_left_does_not_change_the_exit_code():
    reading, writing = os.pipe()
    os.close(reading)

    assert subprocess.call([*RUN, *FAILS], stderr=writing) == 7
    os.close(writing)
    assert subprocess.call(["sh", "-c", '"$@" 2>&-', "sh", *RUN, *FAILS]) == 7


@pytest.mark.parametrize("number", [signal.SIGINT, None])
def test_a_diagnosis_that_hangs_is_cut_short(number):
    def diagnosing():
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(job.pid).children()
            return [one for one in children if "inquiry_child" in " ".join(one.cmdline())]

    with started(FAILS, "-e", "e", "--close-timeout-s", "4") as job:
        (child,) = wait_for(diagnosing)
        child.suspend()
        if number:
            job.send_signal(number)

        assert (job.wait(), job.stderr.read()) == (7, "")
        wait_for(lambda: is_gone(child.pid))


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_that_comes_as_the_diagnosis_starts_ends_it_too(name):
    launcher = write(f"""
        import pathlib, runpy, signal, subprocess
        start = subprocess.Popen.__init__
        def start_and_signal(child, command, *arguments, **keywords):
            start(child, command, *arguments, **keywords)
            if "inquiry_child" in " ".join(command):
                child.send_signal(signal.SIGSTOP)
                pathlib.Path("pid").write_text(str(child.pid))
                signal.raise_signal(signal.{name})
        subprocess.Popen.__init__ = start_and_signal
        runpy.run_module("otel_ml", run_name="__main__")
    """)

    with in_own_group([*launcher, "run", "--", *FAILS], stderr=subprocess.PIPE) as job:
        assert (job.wait(), job.stderr.read()) == (7, b"")
        wait_for(lambda: is_gone(int(pathlib.Path("pid").read_text())))


def run_two_tasks(directories):
    """Rank 1 fails, and then rank 0 ends. Returns what each `run` said."""
    job = write("""
        import os, sys, otel_ml
        with otel_ml.init() as ctx:
            ctx.report({"loss": 1})
            print("ready", flush=True)
            sys.stdin.readline()
            assert os.environ["RANK"] == "0"
    """)
    with contextlib.ExitStack() as stack:
        tasks = []
        for rank, directory in enumerate(directories):
            env = {**os.environ, "RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "node-0"}
            options = ("-t", "t", "--directory", directory)
            tasks.append(stack.enter_context(started(job, *options, env=env)))
        for task in tasks:
            task.stdout.readline()
        return [ours(task.communicate("\n")[1]) for task in reversed(tasks)][::-1]


def test_of_several_that_share_a_trial_one_speaks():
    first, second = run_two_tasks(["shared", "shared"])

    assert "crash" in first[0] and "rank 1" in first[0]
    assert second == []


def test_none_speaks_from_a_partial_view():
    assert run_two_tasks(["here", "there"]) == [[], []]
