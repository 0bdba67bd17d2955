"""`why` on real DDP jobs that hold no line of ours. The faults outweigh a busy machine."""

import json
import pathlib
import sys

import pytest

import otel_ml
from support import free_port, jobs
from support.under_run import run

JOB = pathlib.Path(jobs.__file__).with_name("faulty_job.py")


@pytest.mark.parametrize(
    ("plan", "kind", "rank", "function"),
    [
        ({"fault": "after", "ranks": [1], "norm": True}, "straggler", 1, "log_statistics"),
        ({"fault": "input", "since": 40, "loop": "manual"}, "input_bound", None, "decode"),
        ({"fault": "generator"}, "input_bound", None, "augmented"),
        ({"fault": "forward", "since": 50}, "slowdown", None, "regularize"),
        ({"fault": "collect", "ranks": [0], "steps": 360}, "gc", 0, "log_statistics"),
    ],
    ids=["straggler", "input_bound", "generator", "slowdown", "gc"],
)
@pytest.mark.alone
def test_the_rank_and_the_function_are_named(plan, kind, rank, function):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]

    done = run([*torchrun, str(JOB), json.dumps({"steps": 90, "extra_s": 0.08} | plan)])

    archive = otel_ml.read()
    top = archive.findings().to_pylist()[0]
    assert (top["kind"], top["rank"]) == (kind, rank)
    assert top["code"].startswith("faulty_job.py:") and top["code"].endswith(f" in {function}")
    assert top["code"] in " ".join(done.stderr.split())
    (trial,) = archive.trials().to_pylist()
    wall_s = (trial["end"] - trial["start"]).total_seconds()
    assert sum(archive.goodput()["seconds"].to_pylist()) == pytest.approx(wall_s, abs=0.01)
