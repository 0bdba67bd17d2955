"""Real PyTorch parts that each take a set time, on a clock that only they advance."""

import contextlib
import threading

import pytest
import torch

from otel_ml._hooks.phases import clock
from otel_ml._model.names import PHASES
from support.frameworks import table

# No sum of a few of one is mistaken for another.
DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER = 1, 100, 10_000, 1_000_000, 100_000_000


class VirtualTime(threading.local):
    now = 0.0


_time = VirtualTime()


def spend(seconds):
    _time.now += seconds


def now():
    return _time.now


@pytest.fixture
def virtual_time(monkeypatch):
    monkeypatch.setattr(clock, "perf_counter", now)


class SlowGradient(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        spend(BACKWARD)
        return gradient


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def forward(self, x):
        spend(FORWARD)
        return SlowGradient.apply(self.layer(x))


class Batches(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        spend(DATA)
        return torch.ones(2)


class Descent(torch.optim.SGD):
    def __init__(self, model, **options):
        super().__init__(model.parameters(), lr=0.01, **options)

    def step(self, closure=None):
        loss = super().step(closure)
        spend(OPTIMIZER)
        return loss


def loader(count=3, **options):
    return torch.utils.data.DataLoader(Batches(count), **options)


def times(*, data=1, forward=1, backward=1, optimizer=1):
    """A step that has each part so many times. With None, it has no such timer."""
    counts = zip(PHASES, (data, forward, backward, optimizer), strict=True)
    each = dict(zip(PHASES, (DATA, FORWARD, BACKWARD, OPTIMIZER), strict=True))
    return {name: count * each[name] for name, count in counts if count is not None}


def recorded(group="time"):
    """The seconds of each phase, by step. No step may have one twice."""
    found = {}
    for point in table("metrics"):
        prefix, _, name = point["name"].partition("/")
        if prefix == group and name in PHASES:
            assert name not in found.setdefault(point["step"], {}), point
            found[point["step"]][name] = point["value"]
    return dict(sorted(found.items()))


def every(steps, seconds):
    return dict.fromkeys(range(steps) if isinstance(steps, int) else steps, seconds)


class StrictCuda:
    """Stands in for `torch.cuda`. Its GPU takes twice the host's time, and may lag behind.

    Any call that would wait, break a capture or come from another thread is noted, and raises.
    """

    def __init__(self):
        self.gpu = torch.device("cuda", 1)
        self.is_ready, self.is_capturing = True, False
        self.made = self.recorded = 0
        self.done = float("inf")  # How many records the GPU has reached.
        self.faults = []
        self._thread = threading.get_ident()

    def forbid(self, is_wrong, what):
        if is_wrong:
            self.faults.append(what)
            raise RuntimeError(what)

    def check(self, call):
        self.forbid(threading.get_ident() != self._thread, f"{call} from another thread")
        self.forbid(not self.is_ready, f"{call} would initialise CUDA")
        self.forbid(self.is_capturing and call != "is_capturing", f"{call} during a capture")

    def is_initialized(self):
        return self.is_ready

    def device(self, device):
        self.check("device")
        self.forbid(device != self.gpu, "another device")
        return contextlib.nullcontext()

    def is_current_stream_capturing(self):
        self.check("is_capturing")
        return self.is_capturing

    def current_stream(self, device=None):
        self.check("current_stream")
        self.forbid(device != self.gpu, "a stream of another device")
        return "stream"

    def Event(self, enable_timing=False):
        self.check("Event")
        self.forbid(not enable_timing, "an event without timing")
        self.made += 1
        return StrictEvent(self)

    def __getattr__(self, name):
        self.forbid(True, f"torch.cuda.{name}")


class StrictEvent:
    def __init__(self, cuda):
        self._cuda = cuda

    def record(self, stream):
        self._cuda.check("record")
        self._cuda.recorded += 1
        self._number, self._ms = self._cuda.recorded, 2000 * now()

    def query(self):
        self._cuda.check("query")
        return self._number <= self._cuda.done

    def elapsed_time(self, end):
        self._cuda.forbid(not (self.query() and end.query()), "the time of an unfinished event")
        return end._ms - self._ms

    def __getattr__(self, name):
        self._cuda.forbid(True, f"Event.{name}")


@pytest.fixture
def cuda(monkeypatch, virtual_time):
    """Every model is taken to be on the stand-in's GPU. Torch itself does not see the stand-in."""
    stand_in, use_device = StrictCuda(), clock.PhaseClock.use_device

    def use_stand_in(self, device):
        with monkeypatch.context() as patch:
            patch.setattr(torch, "cuda", stand_in)
            use_device(self, device and stand_in.gpu)

    monkeypatch.setattr(clock.PhaseClock, "use_device", use_stand_in)
    yield stand_in
    assert stand_in.faults == []


def doubled(seconds):
    return {name: 2 * value for name, value in seconds.items()}
