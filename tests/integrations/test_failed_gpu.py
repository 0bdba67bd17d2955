"""A job whose kernel fails ends as it would without us. From then on, every CUDA call raises."""

# ruff: noqa: F401, F811

import contextlib
import math

import pytest
import torch

import otel_ml
from otel_ml._hooks.layers.model import WatchedModel
from otel_ml._record.media import arrays
from support import frameworks
from support.real_gpu import on_gpu

TRAINING = """
model = torch.nn.Sequential(torch.nn.Embedding(8, 8), torch.nn.Linear(8, 8)).cuda()
optimizer, tokens = torch.optim.SGD(model.parameters(), 0.01), torch.arange(8, device="cuda")
ctx = otel_ml.init(capture="default,phases")
{before}
for step in range(40):
    optimizer.zero_grad()
    (loss := model(tokens + (step == 30)).square().mean()).backward()
    optimizer.step()
    ctx.report({{"loss": loss, {also}}}, step=step)
    loss.item()
"""


@pytest.mark.parametrize(
    ("before", "also"),
    [
        ("", ""),
        ("", "'weights': otel_ml.Histogram(tokens)"),
        ("ctx.watch_layers(model, every=1)", ""),
    ],
)
def test_on_a_gpu_an_index_out_of_range_ends_the_job_with_its_own_error(on_gpu, before, also):
    output = on_gpu(TRAINING.format(before=before, also=also), code=1)

    assert output.count("Traceback") == 1 and "terminate called" not in output
    assert "~CUDAEvent" not in output
    assert frameworks.steps("loss") == list(range(30))
    assert frameworks.only_trial()["status"] == "failed"


def test_pinned_memory_and_events_are_not_freed_even_at_exit():
    source = """
import gc, os, torch, unittest.mock
from otel_ml._hooks.phases import gpu
from otel_ml._record import device
from otel_ml._record.media import arrays

class Witness:
    def __init__(self, name):
        self.line, self.record = f"freed {name}\\n".encode(), id

    def __del__(self, write=os.write):
        write(1, self.line)

ring, other = device.Ring(torch, "float32", pinned=False), torch.zeros(1)
ring._tensor.witness, other.witness = Witness("ring"), Witness("other")
arrays._spent.append(Witness("copy"))
cuda = unittest.mock.Mock(Event=lambda **_: Witness("event"), is_current_stream_capturing=bool)
gpu.GpuTimer(cuda, "cuda:0").mark(None)
assert len(gpu._made) == 1
del ring, other, arrays._spent, gpu._made
gc.collect()
"""

    assert frameworks.python("-c", source) == "freed other\n"


def fail(*_):
    raise RuntimeError("CUDA error: device-side assert triggered")


def break_gpu(monkeypatch):
    """The model's GPU, which is not the current one."""

    def choose(device):
        if device == "cuda:1":
            monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", fail)
        return contextlib.nullcontext()

    monkeypatch.setattr(WatchedModel, "gpus", lambda _: {"cuda:1"})
    monkeypatch.setattr(torch.cuda, "device", choose)
    monkeypatch.setattr(arrays, "copy_of", fail)


class Job:
    def __init__(self, ctx, every):
        self.ctx = ctx
        self.model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        ctx.watch_layers(self.model, every=every)

    def backward(self):
        self.optimizer.zero_grad()
        (loss := self.model(torch.randn(2, 4)).square().mean()).backward()
        return loss

    def train(self, steps):
        for step in steps:
            loss = self.backward()
            self.optimizer.step()
            self.ctx.report({"loss": loss}, step=step)


def sampled_steps():
    return [one["step"] for one in frameworks.table("media", "layers/norms")]


@pytest.mark.parametrize("goes_on", [False, True])
def test_the_watcher_keeps_what_it_saw_and_takes_no_blame(monkeypatch, caplog, goes_on):
    with otel_ml.init(strict=True) as ctx:
        job = Job(ctx, every=20)
        job.train(range(25))
        job.model[1].weight.data[0, 0] = math.nan
        job.train(range(25, 41))
        break_gpu(monkeypatch)
        if goes_on:
            job.train(range(41, 61))

    assert not caplog.records and not ctx.stats()["errors"]
    assert sampled_steps() == [0, 20, 40]
    assert "wrong was 1: at step 25" in frameworks.table("findings")[0]["evidence"]


@pytest.mark.parametrize("is_before_step", [False, True])
def test_a_step_that_the_failure_cut_short_is_counted_and_not_stored(monkeypatch, is_before_step):
    def break_after_backward():
        job.backward()
        break_gpu(monkeypatch)

    with otel_ml.init() as ctx:
        job = Job(ctx, every=2)
        job.train(range(4))
        job.backward()
        if is_before_step:
            break_gpu(monkeypatch)
        job.optimizer.step(closure=None if is_before_step else break_after_backward)

    assert sampled_steps() == [0, 2] and ctx.stats()["dropped"] == {"other_records": 1}


def test_steps_that_never_arrive_are_counted(monkeypatch):
    class Lost(arrays.HostCopy):
        def has_arrived(self):
            return False

    with otel_ml.init() as ctx:
        job = Job(ctx, every=1)
        job.train(range(4))
        monkeypatch.setattr(arrays, "copy_of", Lost)
        job.train(range(4, 7))
        break_gpu(monkeypatch)

    assert sampled_steps() == [0, 1, 2, 3] and ctx.stats()["dropped"]["other_records"] >= 3
