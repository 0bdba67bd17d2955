import compileall
import contextlib
import logging
import os
import pathlib
import subprocess
import sys
import textwrap

import pytest

import otel_ml
from otel_ml._record.session import Options, Session
from support import ROOT, loopback

pytest_plugins = ["pytester", "support.suites"]


def pytest_configure(config):
    config.add_cleanup(loopback.isolate())
    os.environ["OTEL_ML_COMPACT_INTERVAL_S"] = "0"  # For fixtures that several tests share.
    # Under PYTHONDONTWRITEBYTECODE, each of thousands of child processes would compile these.
    for folder in ("src", "tests/support"):
        compileall.compile_dir(ROOT / folder, quiet=2)


def pytest_collection_modifyitems(items):
    if not (3, 11) <= sys.version_info < (3, 15):
        for item in items:
            if item.get_closest_marker("ray") or "public_surface" in item.name:
                item.add_marker(pytest.mark.skip(reason="Ray has no wheel for this Python"))


@pytest.fixture(autouse=True)
def own_folder_and_environment(tmp_path, monkeypatch):
    """No test sees the user's settings, or writes into the checkout."""
    for name in os.environ:
        is_setting = name.startswith(("OTEL_", "SLURM_", "TORCHELASTIC_", "KUBERNETES_"))
        if is_setting or name.endswith(("RANK", "WORLD_SIZE", "TRACEPARENT")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OTEL_ML_CACHE_DIR", str(tmp_path.with_name(f"{tmp_path.name}-cache")))
    monkeypatch.setenv("OTEL_ML_COMPACT_INTERVAL_S", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def swallowed_bugs_fail_the_test(caplog):
    """An exception that otel_ml caught without expecting it is logged with its traceback."""
    yield
    for record in caplog.get_records("call"):
        if record.name == "otel_ml" and record.levelno >= logging.WARNING and record.exc_info:
            raise AssertionError(f"otel_ml swallowed: {record.getMessage()}") from record.exc_info[
                1
            ]


@pytest.fixture
def script(tmp_path):
    """Start Python source as a child process in `tmp_path`, with text pipes."""
    children = []

    def start(source, *args, env=None):
        path = tmp_path / f"script_{len(children)}.py"
        path.write_text(textwrap.dedent(source))
        child = subprocess.Popen(
            [sys.executable, "-u", path, *map(str, args)],
            env={**os.environ, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        children.append(child)
        return child

    yield start
    for child in children:
        child.kill()
        child.wait()


@pytest.fixture
def receiver(tmp_path):
    from support.otlp import HttpReceiver

    with HttpReceiver(tmp_path / "received") as server:
        yield server


@pytest.fixture
def column():
    """One column of one table of the default archive, or of another."""

    def get(table, name, *names, archive=None):
        return getattr(otel_ml.read(archive), table)(*names)[name].to_pylist()

    return get


@pytest.fixture
def said(caplog):
    """The warnings so far that contain some text."""
    return lambda text="": [r.getMessage() for r in caplog.records if text in r.getMessage()]


@pytest.fixture
def journal():
    """A writer into the folder `data`, for records with times of the test's choice."""

    @contextlib.contextmanager
    def start(experiment="exp"):
        session = Session(Options(experiment, pathlib.Path("data").absolute(), close_timeout_s=120))
        try:
            yield session.writer
        finally:
            session.close()

    return start
