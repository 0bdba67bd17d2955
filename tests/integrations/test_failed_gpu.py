"""A job whose kernel fails ends as it would without us. From then on, every CUDA call raises."""

# ruff: noqa: F401, F811

import math

import pytest
import torch

import otel_ml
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
    assert frameworks.steps("loss") == list(range(30))
    assert frameworks.only_trial()["status"] == "failed"


def test_memory_that_a_gpu_copies_into_is_not_freed_even_at_exit():
    source = """
import os, torch
from otel_ml._record import device
from otel_ml._record.media import arrays

class Witness:
    def __init__(self, name):
        self.line = f"freed {name}\\n".encode()

    def __del__(self, write=os.write):
        write(1, self.line)

ring, other = device.Ring(torch, "float32", pinned=False), torch.zeros(1)
ring._tensor.witness, other.witness = Witness("ring"), Witness("other")
arrays._spent.append(Witness("copy"))
"""

    assert frameworks.python("-c", source) == "freed other\n"


@pytest.mark.parametrize("goes_on", [False, True])
def test_the_watcher_keeps_what_it_saw_and_takes_no_blame(monkeypatch, caplog, goes_on):
    def fail():
        raise RuntimeError("CUDA error: device-side assert triggered")

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model, every=20)
        for step in range(41):
            if step == 25:
                model[1].weight.data[0, 0] = math.nan
            optimizer.zero_grad()
            (loss := model(torch.randn(2, 4)).square().mean()).backward()
            optimizer.step()
            ctx.report({"loss": loss}, step=step)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", fail)
        if goes_on:
            model(torch.randn(2, 4)).sum().backward()

    assert not caplog.records and not ctx.stats()["errors"]
    assert [one["step"] for one in frameworks.table("media", "layers/norms")] == [0, 20, 40]
    assert "wrong was 1: at step 25" in frameworks.table("findings")[0]["evidence"]
