"""Writes runs with made-up times into a real archive, through the real pipeline."""

import contextlib
import dataclasses
import itertools
import os
from array import array
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from otel_ml._base.health import Health
from otel_ml._collect.stacks.windows import WindowMaker
from otel_ml._format import layout, wire
from otel_ml._format.stack_windows import StackSample
from otel_ml._model import life_cycle
from otel_ml._model.code_roots import CodeRoots
from otel_ml._model.media import MediaValue
from otel_ml._model.records import Block, BlockTable, Event, RunKey, Sample, Samples, Span
from otel_ml._model.stacks import GcPause
from otel_ml._record.journal import Journal
from otel_ml._record.pipeline import Pipeline, new_origin

EPOCH_S = 1_750_000_000
_BLOCK_ROWS = 20_000


class Process:
    """One writer. Times are seconds after EPOCH_S, which its clock reads `skew_s` later."""

    def __init__(self, directory, experiment, host="node-0", skew_s=0.0):
        origin = new_origin(experiment)
        resource = {**origin.resource, wire.HOST: host}
        self.origin = dataclasses.replace(origin, host=host, resource=resource)
        folder = Path(directory, layout.folder("experiment", experiment), origin.writer)
        folder.mkdir(parents=True)
        self._health, self._skew_s, self.subject = Health(), skew_s, None
        self._pipeline = Pipeline(self.origin, Journal(folder, self._health), self._health)

    def start(self, trial, at, rank=0, **facts):
        self.subject = RunKey(trial, os.urandom(8).hex(), rank)
        self.event(life_cycle.TRIAL_START, at, {"params": {}, **facts})

    def end(self, at, status="finished", error=None, reason=None):
        error = error and {"exception.type": "RuntimeError", "exception.message": error}
        self.event(life_cycle.TRIAL_END, at, {"status": status, "error": error, "reason": reason})

    def event(self, name, at, body):
        self._pipeline.write(Event(self.origin, self.subject, int(self._ns(at)), name, body))

    def media(self, name, step, at, content):
        time_ns = int(self._ns(at))
        self._pipeline.write(MediaValue.of(self.origin, self.subject, time_ns, name, step, content))

    def series(self, name, steps, times, values):
        for low in range(0, len(steps), _BLOCK_ROWS):
            part = slice(low, low + _BLOCK_ROWS)
            some = array("q", np.asarray(steps[part], np.int64).tobytes())
            numbers = array("d", np.asarray(values[part], float).tobytes())
            table = BlockTable((name,), list(range(len(some))), numbers)
            when = array("q", self._ns(times[part]).tobytes())
            self._pipeline.write(Block(self.origin, self.subject, some, when, [table]))

    def samples(self, times, readings, attributes=None):
        """`readings` has a value per time for each name; NaN is left out."""
        columns = {n: np.broadcast_to(v, len(times)).tolist() for n, v in readings.items()}
        for at, time_ns in enumerate(self._ns(times).tolist()):
            values = ((name, float(column[at])) for name, column in columns.items())
            found = [Sample(name, v, attributes or {}) for name, v in values if v == v]
            self._pipeline.write(Samples(self.origin, self.subject, time_ns, found))

    def span(self, name, start, end, trial=None, attributes=None):
        subject = RunKey(trial, "", 0) if trial else self.subject
        ids = (os.urandom(16).hex(), os.urandom(8).hex(), None)
        times = self._ns([start, end]).tolist()
        self._pipeline.write(Span(self.origin, subject, name, *ids, *times, attributes or {}))

    def stacks(self, ends, stacks, pauses=()):
        """Samples a thread that is at `stacks[n]` until `ends[n]`. A pause is its end, its
        seconds and its stack.
        """
        gaps = np.random.default_rng(self.subject.rank).integers(30, 90, int(ends[-1] / 0.03))
        times = np.cumsum(gaps) / 1000
        times = times[times < ends[-1]]
        places, gaps, left = np.searchsorted(ends, times).tolist(), gaps.tolist(), list(pauses)
        writer = SimpleNamespace(origin=self.origin, health=self._health)
        maker = WindowMaker(writer, self.subject, lambda: CodeRoots("/job/"), itertools.count())
        for low in range(0, len(times), 33):
            high = min(low + 33, len(times))
            maker.samples += [
                StackSample(stacks[places[n]], gaps[n], None) for n in range(low, high)
            ]
            due = [left.pop(0) for end, *_ in list(left) if end <= times[high - 1]]
            due = [(GcPause(int(self._ns(end)), int(s * 1e9), 2, None), at) for end, s, at in due]
            self._pipeline.write(maker.take(int(self._ns(times[high - 1])), due))

    def flush(self):
        self._pipeline.flush()

    def close(self):
        self._pipeline.close()
        assert not self._health.errors and not self._health.dropped

    def _ns(self, seconds):
        return EPOCH_S * 10**9 + ((np.asarray(seconds, float) + self._skew_s) * 1e9).astype(int)


def process(*args, **options):
    return contextlib.closing(Process(*args, **options))


def gpu_attributes(uuid, index):
    return {"hw.id": uuid, "hw.type": "gpu", "otel_ml.gpu.index": str(index)}


def seconds(moment):
    """A finding's `start` or `end` on the simulation's clock."""
    return moment.timestamp() - EPOCH_S
