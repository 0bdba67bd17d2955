"""For the tests that need a GPU."""

import os

import pytest
import torch

from support import frameworks

VISIBLE_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")


@pytest.fixture
def on_gpu(tmp_path, monkeypatch):
    """Runs source in a child that sees the GPUs which other tests hide. Skips in CI too."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    env = {} if VISIBLE_GPUS is None else {"CUDA_VISIBLE_DEVICES": VISIBLE_GPUS}
    probe = "import torch; print(torch.cuda.is_available())"
    if not torch.version.cuda or "True" not in frameworks.python("-c", probe, env=env):
        pytest.skip("needs a GPU and a CUDA build of torch")

    def run(source, code=0):
        return frameworks.python("-c", f"import torch, otel_ml\n{source}", env=env, code=code)

    return run
