import importlib.util
import os
import pathlib

import pytest

HERE = pathlib.Path(__file__).parent

# Only `make test-frameworks` has the frameworks. There, one that is missing is an error.
_present = all(map(importlib.util.find_spec, ["torch", "lightning", "transformers", "keras"]))
collect_ignore_glob = [] if _present or os.environ.get("TEST_FRAMEWORKS") else ["test_*.py"]
os.environ.setdefault("KERAS_BACKEND", "torch")


@pytest.fixture(autouse=True)
def quiet_and_on_loopback(monkeypatch):
    monkeypatch.setenv("OTEL_ML_SAMPLE_INTERVAL_S", "0")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(HERE.parent), prepend=os.pathsep)
