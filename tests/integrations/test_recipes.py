"""The scripts in examples/frameworks."""

import json
import os
import pathlib
import shutil
import sys

import optuna
import pytest

import otel_ml
from support import ROOT, frameworks, free_port
from support.frameworks import only_trial, steps, table, values

EXAMPLES = ROOT / "examples/frameworks"
# Two tasks on this machine, with the variables that Slurm gives them.
SRUN = """#!/bin/bash
export SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=0
SLURM_PROCID=1 "$@" &
SLURM_PROCID=0 "$@" && wait $!
"""


def test_the_plain_loop_resumes_where_it_ended():
    frameworks.python(EXAMPLES / "pytorch_loop.py", 1)
    frameworks.python(EXAMPLES / "pytorch_loop.py", 3)

    assert only_trial()["attempts"] == 2
    assert steps("loss") == steps("time/data") == steps("time/step") == list(range(24))
    assert values("val/loss") == sorted(values("val/loss"), reverse=True)
    assert len(list(pathlib.Path("ckpt").rglob("state.pt"))) == 2


def test_each_optuna_trial_is_a_trial_and_a_pruned_one_is_stopped():
    output = frameworks.python(EXAMPLES / "optuna_search.py")

    trials = [trial for trial in table("trials") if trial["trial"] != "study"]
    assert len({json.loads(trial["params"])["rate"] for trial in trials}) == 12
    assert {trial["status"] for trial in trials} == {"finished", "stopped"}
    assert sum(trial["status"] == "stopped" for trial in trials) == output.count(" pruned.")
    assert 12 < len(values("loss")) < 12 * 20


def test_pruning_stops_the_block_that_it_passes_through():
    with pytest.raises(optuna.TrialPruned), otel_ml.init() as ctx, ctx.span("epoch"):
        frameworks.prune()

    assert (only_trial()["status"], only_trial()["error"]) == ("stopped", None)
    assert [span["error"] for span in table("spans") if span["name"] == "epoch"] == [None]


def test_a_requeued_slurm_job_is_one_trial_with_all_its_ranks(tmp_path):
    shutil.copy(EXAMPLES / "pytorch_loop.py", tmp_path)
    for name, text in {"srun": SRUN, "scontrol": "#!/bin/sh\necho 127.0.0.1\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])

    for restarts in (0, 1):
        job = {"SLURM_JOB_ID": "42", "SLURM_RESTART_COUNT": str(restarts)}
        env = job | {"PATH": path, "MASTER_PORT": str(free_port())}
        frameworks.run("bash", EXAMPLES / "slurm.sh", restarts + 1, env=env)

    trial = only_trial()
    assert (trial["trial"], trial["ranks"], trial["attempts"]) == ("job-42", 2, 2)
    assert steps("loss", rank=0) == steps("loss", rank=1) == list(range(8))
