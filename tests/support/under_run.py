"""Starts jobs under `otel-ml run`, and reads back what they left."""

import contextlib
import json
import os
import pathlib
import signal
import subprocess
import sys
import textwrap

import psutil

import otel_ml

RUN = [sys.executable, "-m", "otel_ml", "run"]


def write(source, name="job.py"):
    """Returns the command that runs it."""
    pathlib.Path(name).write_text(textwrap.dedent(source))
    return [sys.executable, name]


def run(command, *options, code=0, **keywords):
    keywords = {"capture_output": "stdout" not in keywords, "text": True, **keywords}
    done = subprocess.run([*RUN, *options, "--", *command], timeout=240, **keywords)
    assert done.returncode == code, (done.returncode, done.stdout, done.stderr)
    return done


def started(command, *options, **keywords):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return in_own_group([*RUN, *options, "--", *command], **{**pipes, "text": True, **keywords})


@contextlib.contextmanager
def in_own_group(command, **keywords):
    """The process group is killed at the end."""
    with subprocess.Popen(command, **{"start_new_session": True, **keywords}) as job:
        try:
            yield job
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def helper_of(pid):
    """The helper that the process with this id has started."""
    return next(iter(_helpers("main", pid)), None)


def shipping_helpers_of(*pids):
    """The helpers that ship, which these processes have started."""
    return [helper for pid in pids for helper in _helpers("shipping_main", pid)]


def _helpers(main, pid):
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if len(words := process.info["cmdline"] or []) > 6
        and f"otel_ml._helper.{main}" in words[3]
        and words[6] == str(pid)
    ]


def kill_everything(job):
    """As a scheduler does: the helper too, and with no time to write."""
    top = psutil.Process(job.pid)
    family = [top, *top.children(recursive=True)]
    everyone = [helper_of(job.pid), *shipping_helpers_of(*(one.pid for one in family)), *family]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in filter(None, everyone):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    job.wait()


def rows(table, *names, archive=None, **where):
    try:
        found = getattr(otel_ml.read(archive), table)(*names).to_pylist()
    except otel_ml.ArchiveError:
        return []
    return [row for row in found if where.items() <= row.items()]


def lines(**where):
    return [row["message"] for row in rows("logs", **where)]


def exits(**keywords):
    """By rank, where None is the command as a whole."""
    found = rows("events", "otel_ml.process.exit", **keywords)
    return {row["rank"]: json.loads(row["body"]) for row in found}


def trials(*columns, **keywords):
    return [tuple(row[name] for name in columns) for row in rows("trials", **keywords)]
