"""The GPU's own time for each phase: against a strict stand-in, and on a GPU if there is one."""

# ruff: noqa: F401, F811

import threading

import pytest
import torch

import otel_ml
from otel_ml._hooks.phases import gpu
from support.frameworks import only_trial, steps, values
from support.phases import (
    OTHER,
    Descent,
    Net,
    cuda,
    doubled,
    every,
    loader,
    recorded,
    spend,
    times,
    virtual_time,
)
from support.real_gpu import on_gpu


class Job:
    def __init__(self):
        self.model = Net()
        self.optimizer = Descent(self.model)

    def train(self, count, accumulate=1):
        for index, batch in enumerate(loader(count * accumulate), 1):
            self.model(batch).sum().backward()
            if index % accumulate == 0:
                self.optimizer.step()
                spend(OTHER)

    def evaluate(self):
        for batch in loader():
            with torch.no_grad():
                self.model(batch)


@pytest.fixture
def job():
    """The first step only shows where the model is."""
    with otel_ml.init(capture=["phases"]) as ctx:
        job = Job()
        job.ctx = ctx
        yield job


def test_each_phase_has_the_gpus_time_a_step_later_from_a_few_events(cuda, job):
    for _ in range(20):
        job.train(5, accumulate=2)
        job.evaluate()
    job.ctx.close()

    step = times(data=2, forward=2, backward=2)
    assert recorded() == every(100, step)
    assert recorded("gpu_time") == every(range(1, 99), doubled(step))
    assert cuda.made < 120 and only_trial()["step"] == 99


def test_a_gpu_that_lags_is_not_waited_for_and_its_times_keep_their_steps(cuda, job):
    cuda.done = 0
    job.train(6)
    assert job.ctx.flush(60) and recorded("gpu_time") == {}
    cuda.done = float("inf")
    job.train(1)
    job.ctx.close()

    assert recorded("gpu_time") == every(range(1, 6), doubled(times()))


def test_events_that_never_complete_take_bounded_room(cuda, job, monkeypatch):
    monkeypatch.setattr(gpu, "MAX_EVENTS_WAITING", 50)
    cuda.done = 0
    job.train(100)
    assert cuda.made < 70
    cuda.done = float("inf")
    job.train(4)
    job.ctx.close()

    assert list(recorded()) == list(range(104))
    assert 102 in recorded("gpu_time") and 50 not in recorded("gpu_time")


def test_a_step_with_too_many_events_has_no_time_rather_than_a_part(cuda, job, monkeypatch):
    monkeypatch.setattr(gpu, "MAX_EVENTS_IN_STEP", 30)
    job.train(3)
    job.train(1, accumulate=50)
    job.train(3)
    job.ctx.close()

    assert recorded("gpu_time") == every([1, 2, 4, 5], doubled(times()))


def test_no_event_is_touched_while_a_graph_is_captured(cuda, job):
    job.train(3)
    cuda.is_capturing = True
    job.model(torch.ones(2)).sum().backward()
    job.optimizer.step()
    cuda.is_capturing = False
    job.train(3)
    job.ctx.close()

    assert recorded("gpu_time") == every([1, 2, 4, 5], doubled(times()))


def test_only_the_training_thread_calls_cuda(cuda, job):
    job.train(4)
    for work in (job.evaluate, lambda: job.model(torch.ones(2)).sum().backward(), job.ctx.close):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    assert list(recorded("gpu_time")) == [1, 2]


def test_cuda_is_never_initialised_for_us(cuda, job):
    cuda.is_ready = False
    job.train(4)
    job.ctx.close()

    assert list(recorded()) == [0, 1, 2, 3] and cuda.made == 0


def test_a_cuda_error_costs_the_gpus_times_and_one_warning(cuda, job, said):
    job.train(3)
    cuda.current_stream = lambda device: 1 / 0
    job.train(3)
    job.ctx.close()

    assert list(recorded()) == list(range(6)) and len(said("no longer recorded")) == 1


def test_a_failed_gpu_is_left_for_the_job_to_tell_of(cuda, job, said):
    def fail():
        raise RuntimeError("CUDA error: device-side assert triggered")

    job.train(3)
    cuda.is_current_stream_capturing = fail
    job.train(3)
    job.ctx.close()

    assert list(recorded()) == list(range(6)) and not said()


TRAINING = """
model = torch.nn.Linear(8, 8, device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), capturable=True, fused=True)
batch = torch.ones(4, 8, device="cuda")

def step():
    output = model(batch)
    torch.cuda._sleep(20_000_000)
    output.sum().backward()
    optimizer.step()
"""


def test_on_a_gpu_a_slow_kernel_shows_in_its_phase_and_nothing_waits(on_gpu):
    on_gpu(
        TRAINING
        + """
step()
with otel_ml.init(capture=["phases"]):
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(30):
        step()
    torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    step()
"""
    )

    # The optimizer had taken a step, and its count was read from the GPU.
    assert steps("time/forward") == list(range(1, 32))
    assert len(values("gpu_time/forward")) >= 20 and min(values("gpu_time/forward")) > 0.003


def test_on_a_gpu_a_whole_step_can_be_captured_and_replayed(on_gpu):
    on_gpu(
        TRAINING
        + """
with otel_ml.init(capture=["phases"]):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        for _ in range(4):
            step()
    torch.cuda.current_stream().wait_stream(side)
    optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    for _ in range(3):
        graph.replay()
    for _ in range(3):
        torch.cuda.synchronize()
        step()
assert optimizer.state[model.bias]["step"].item() == 10
"""
    )

    assert steps("gpu_time/forward") == [1, 2, 3, 5, 6]
