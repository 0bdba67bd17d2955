"""What several test modules need."""

import os
import pathlib
import re
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest

ROOT = pathlib.Path(__file__).resolve().parents[2]


def wait_for(condition, timeout_s=60, pause_s=0.05):
    """Return the first true result of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s: {condition}"
        time.sleep(pause_s)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def lacking(reason):
    """Skip on a user's machine; in CI, where everything is installed, fail."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need(program, how):
    """The path of a program, given by name or path."""
    return shutil.which(program) or lacking(f"{program} is not installed: {how}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def cli(*args, check=True, **options):
    """Run `otel-ml` as a child process."""
    command = [sys.executable, "-m", "otel_ml", *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def python_blocks(page):
    """The examples of a page of the docs, less the fragments that are marked as not run."""
    found = re.findall(r"(<!-- not run -->\n+)?```python\n(.*?)```", page.read_text(), re.DOTALL)
    blocks = [source for skipped, source in found if not skipped]
    assert blocks, f"{page.name} has no example to run"
    return blocks
