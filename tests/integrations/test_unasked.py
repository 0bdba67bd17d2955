"""Callbacks that are added to scripts which have none."""

import os
import shutil
import subprocess
import sys

import pytest

import otel_ml
from otel_ml._model.names import PHASES
from otel_ml.integrations import _unasked, lightning
from support.frameworks import JOBS, spans, steps, table
from support.jobs import lightning_job


def test_each_framework_is_recorded_and_does_what_it_would_have_done(tmp_path):
    def output(**env):
        # In one folder, whose path is in Lightning's checkpoints.
        shutil.rmtree("job", ignore_errors=True)
        env |= {"OTEL_ML_DIRECTORY": str(tmp_path / "otel-ml-data"), "WANDB_MODE": "disabled"}
        command = [sys.executable, "-u", JOBS / "unedited_job.py", "job"]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0 and "otel_ml:" not in done.stderr, done.stderr
        return done.stdout

    plain, watched = output(), output(WATCHED="1")

    # Losses, loggers, callbacks, a traceback, and the digests of checkpoints and logs.
    assert watched == plain and "ZeroDivisionError" in plain and plain.count(".ckpt ") == 3
    found = {}
    for point in table("metrics"):
        found.setdefault((point["trial"], point["rank"], point["name"]), []).append(point["step"])
    expected = {
        ("lightning", 0): range(8),
        ("no logger", 0): range(8),
        ("failing", 0): range(4),
        ("spawned", 0): range(4),
        ("spawned", 1): range(4),
        ("transformers", 0): range(1, 9),
    }
    for who, numbers in expected.items():
        for name in ("loss", "time/step", *(f"time/{phase}" for phase in PHASES)):
            assert found[(*who, name)] == list(numbers), (who, name)
    assert found["lightning", 0, "val_loss"] == found["no logger", 0, "val_loss"] == [3, 7]
    assert found["keras", 0, "loss"] == found["keras", 0, "time/step"] == list(range(8))
    assert found["keras", 0, "test_loss"] == [7]


@pytest.fixture
def add_to_lightning(monkeypatch):
    """For this test only."""
    from lightning.pytorch.trainer import call

    monkeypatch.setattr(call, "_call_setup_hook", call._call_setup_hook)
    return lambda context: _unasked._hook_lightning(context, call)


def fit(*callbacks):
    job = lightning_job.trainer(lightning.Callback(), *callbacks)
    job.fit(model := lightning_job.Model(), lightning_job.loader())
    return model


def test_none_is_added_beside_the_users_own_or_with_no_context(add_to_lightning):
    contexts = [None]
    add_to_lightning(lambda: contexts[0])
    fit()
    assert not os.path.exists("otel-ml-data")

    with otel_ml.init() as contexts[0]:
        fit(lightning.OtelMLCallback(contexts[0]))

    assert steps("train/loss") == list(range(8)) and len(spans("epoch")) == 2


def test_a_fault_of_ours_is_one_warning(add_to_lightning, monkeypatch, said):
    monkeypatch.setattr(lightning, "_logged_step", lambda trainer: 1 / 0)
    monkeypatch.setattr("otel_ml._hooks.imports._left_out", set())
    with otel_ml.init() as ctx:
        add_to_lightning(lambda: ctx)
        model = fit()

    assert len(model.losses) == 8 and len(said("Lightning's loop will not be recorded")) == 1
