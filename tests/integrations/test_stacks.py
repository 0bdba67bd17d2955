"""Stacks of real PyTorch jobs."""

import json
import pathlib

import otel_ml
from support import free_port, wait_for
from support.stacks import rows

HANGING = """
import os, sys, threading, torch, otel_ml
import torch.distributed as dist

def fetch_shard():
    threading.Semaphore(0).acquire()

rank = int(sys.argv[1])
dist.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[2]}", rank=rank, world_size=2)
dist.new_group([0, 1])
alone = dist.new_group([1])
if rank == 1:
    dist.barrier(alone)
ctx = otel_ml.init(trial="hang", rank=rank, world_size=2)
for step in range(10):
    if (rank, step) == (1, 7):
        fetch_shard()
    dist.all_reduce(torch.ones(3, 4))
    ctx.report({"loss": 1.0}, step=step)
"""

COMPILED = """
import gc, time, torch, otel_ml
from otel_ml._collect.stacks import collector
from torch._dynamo.utils import counters

collector.SHORTEST_INTERVAL_S = collector.LONGEST_INTERVAL_S = 0.002

def train():
    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    @torch.compile(backend="eager")
    def loss_of(batch):
        hidden = model(batch)
        gc.collect(0)  # A graph break, where dynamo would trace a callback.
        return hidden.square().mean()

    losses = []
    for _ in range(1000):
        optimizer.zero_grad()
        loss = loss_of(torch.randn(64, 64))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, dict(counters["frames"]), sum(counters["graph_break"].values())

plain = train()
with otel_ml.init(strict=True):
    assert train() == plain
"""


def test_a_gloo_hang_shows_who_did_not_enter_which_collective(script):
    pathlib.Path("otel-ml-data").mkdir()
    port = free_port()
    jobs = [script(HANGING, rank, port) for rank in (0, 1)]

    def of_both_ranks():
        assert all(job.poll() is None for job in jobs), [job.stderr.read() for job in jobs]
        events = otel_ml.read().events("otel_ml.collectives").to_pylist()
        bodies = {event["rank"]: json.loads(event["body"]) for event in events}
        return len(bodies) == 2 and bodies

    bodies = wait_for(of_both_ranks, timeout_s=200, pause_s=0.3)
    for job in jobs:
        job.kill()

    def counters(rank):
        return [(g["ranks"], g["entered"], g["done"]) for g in bodies[rank]["groups"]]

    assert counters(0) == [([0, 1], 8, 7), ([0, 1], 0, 0)]
    assert counters(1) == [([0, 1], 7, 7), ([0, 1], 0, 0), ([1], 1, 1)]
    waiting = bodies[0]["groups"][0]
    assert (bodies[0]["step"], waiting["group"], waiting["backend"]) == (7, "0", "gloo")
    assert [
        (one["sequence"], one["operation"], one["state"], one["input_sizes"])
        for one in waiting["collectives"][-2:]
    ] == [(7, "all_reduce", "done", [[3, 4]]), (8, "all_reduce", "pending", [[3, 4]])]
    stopped = {row["rank"]: row for row in rows("stall") if row["training"]}
    assert stopped[1]["code"] == "script_1.py:6 in fetch_shard"
    assert stopped[0]["code"] == "script_0.py:18 in <module>"
    assert stopped[0]["stack"].endswith(" in all_reduce")


def test_a_compiled_model_has_the_same_losses_and_graphs(script):
    job = script(COMPILED)
    errors = job.communicate()[1]

    assert job.returncode == 0, errors
    assert any(row["code"].endswith(" in loss_of") for row in rows("sample"))
    assert sum(row["pauses"] for row in rows("gc")) >= 1000
