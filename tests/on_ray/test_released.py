"""A sweep that the first release began is restored by this one."""

import subprocess
import sys
import tempfile

import otel_ml
from support import ROOT, ray_cluster
from support.released import released_source  # noqa: F401

SWEEP = """
import os, pathlib, sys, tempfile
import otel_ml, ray
from otel_ml.integrations.ray import TuneCallback
from ray import tune

def train(config):
    saved = tune.get_checkpoint()
    first = int(pathlib.Path(saved.path, "epoch").read_text()) + 1 if saved else 0
    with otel_ml.init() as ctx:
        for epoch in range(first, 4):
            if epoch == 2 and os.environ["PHASE"] == "begin":
                raise RuntimeError("the node went")
            ctx.report({"inner": epoch}, step=epoch)
            with tempfile.TemporaryDirectory() as folder:
                pathlib.Path(folder, "epoch").write_text(str(epoch))
                tune.report({"loss": 4 - epoch}, checkpoint=tune.Checkpoint.from_directory(folder))

print(otel_ml.__file__)
ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=80_000_000)
if os.environ["PHASE"] == "begin":
    callback = TuneCallback(alarms=[otel_ml.Alarm("low", 'last("loss") < 1.5')])
    run_config = tune.RunConfig(name="sweep", storage_path=os.getcwd(), callbacks=[callback])
    tune.Tuner(train, run_config=run_config).fit()
else:
    tune.Tuner.restore(os.path.abspath("sweep"), train, resume_errored=True).fit()
"""


def run_sweep(phase, source):
    with tempfile.TemporaryDirectory(prefix="ray") as temp:
        env = ray_cluster.environment(temp)
        env |= {"PHASE": phase, "PYTHONPATH": f"{source}:{env['PYTHONPATH']}"}
        command = [*ray_cluster.own_pids(), sys.executable, "-c", SWEEP]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(source))
    ray_cluster.assert_no_bug(done.stderr)


def test_a_tune_experiment_of_the_first_release_is_restored(needs_ray, released_source, tmp_path):  # noqa: F811
    run_sweep("begin", released_source)
    archive = otel_ml.read(tmp_path / "sweep/otel-ml-data")
    assert archive.trials()["status"].to_pylist() == ["failed"]

    run_sweep("restore", ROOT / "src")

    (trial,) = archive.trials().to_pylist()
    assert (trial["status"], trial["attempts"], trial["step"]) == ("finished", 2, 4)
    assert archive.curves("loss")["value"].to_pylist() == [4, 3, 2, 1]
    assert archive.curves("inner")["step"].to_pylist() == [0, 1, 2, 3]
    assert archive.events("otel_ml.alarm.firing").num_rows == 1
