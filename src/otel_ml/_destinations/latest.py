"""The latest value of each series, for backends that keep no steps."""

import collections
import itertools
import math
import operator
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_ml._base import limits
from otel_ml._model.instruments import Instrument, describe
from otel_ml._model.life_cycle import TRIAL_END, TRIAL_HEARTBEAT, TRIAL_START
from otel_ml._model.records import Block, Event, Origin, Record, Samples
from otel_ml._record.extensions import Listener

GRACE_S = 60.0  # How long an ended trial stays, so that a scrape sees its last values.
SILENCE_S = 120.0  # How long anything stays without a sign of life.

# Users' names are labels of one instrument. As instrument names, `val/loss` and `val.loss`
# would merge, and `mAP@0.5` be refused.
TRIAL_INSTRUMENTS = {
    "otel_ml.metric": Instrument("gauge", "", "Latest value of a training metric"),
    "otel_ml.nonfinite": Instrument("counter", "{value}", "NaN and infinite values of a metric"),
    "otel_ml.step": Instrument("gauge", "", "Latest step"),
    "otel_ml.last_report": Instrument("gauge", "s", "Unix time of the latest report"),
    "otel_ml.trial.running": Instrument("gauge", "", "1 until the trial ends"),
    "otel_ml.series.overflow": Instrument("counter", "{value}", "Values past the series limit"),
}


class Gauge(NamedTuple):
    origin: Origin
    name: str
    labels: Mapping[str, str]
    value: float

    @property
    def instrument(self) -> Instrument:
        return TRIAL_INSTRUMENTS.get(self.name) or describe(self.name)


@dataclass
class _RankValues:
    origin: Origin
    values: dict[str, float] = field(default_factory=dict)
    nonfinite: collections.Counter[str] = field(default_factory=collections.Counter)
    guests: set[str] = field(default_factory=set)  # Runs of Ray workers.
    step: int | None = None
    reported_ns: int = 0
    seen_ns: int = 0
    started_ns: int = 0
    ended_ns: int | None = None
    observed_ns: int = 0  # Later than `seen_ns` when an old journal is being read.

    @property
    def series(self) -> int:
        return _OWN_SERIES + len(self.values)

    def has_expired(self, now_ns: int) -> bool:
        over = self.ended_ns is not None and now_ns - self.ended_ns > GRACE_S * 1e9
        return over or now_ns - self.seen_ns > SILENCE_S * 1e9


_TrialKey = tuple[str, str, int]
_OWN_SERIES = 3  # Step, last report and running.
_SIGNS_OF_LIFE = (TRIAL_START, TRIAL_HEARTBEAT, TRIAL_END)


class LatestValues(Listener):
    """Bounded: ended and silent trials expire, and series past the limit are counted."""

    def __init__(self) -> None:
        self.wanted = False  # Set by a destination that will call `gauges`.
        self.start_ns = time.time_ns()
        self._lock = threading.Lock()
        self._trials: dict[_TrialKey, _RankValues] = {}
        self._ended: collections.OrderedDict[_TrialKey, None] = collections.OrderedDict()
        self._samples: dict[object, tuple[int, Gauge]] = {}
        self._series = self._overflow = 0
        self._origin: Origin | None = None
        self._sweep_ns = 0

    def observe(self, record: Record) -> None:
        with self._lock:
            self._origin = record.origin
            if isinstance(record, Samples):
                self._observe_samples(record)
            elif isinstance(record, Block) or (
                isinstance(record, Event) and record.name in _SIGNS_OF_LIFE
            ):
                self._observe_trial(record)
            if time.time_ns() >= self._sweep_ns:
                self._expire()

    def gauges(self) -> Iterator[Gauge]:
        with self._lock:
            self._expire()
            trials, samples = list(self._trials.items()), list(self._samples.values())
        now = time.time_ns()
        for (experiment, name, rank), trial in trials:
            if trial.has_expired(now):
                continue
            labels = {"experiment": experiment, "trial": name, "rank": str(rank)}
            origin = trial.origin
            yield Gauge(origin, "otel_ml.trial.running", labels, trial.ended_ns is None)
            if trial.step is not None:
                yield Gauge(origin, "otel_ml.step", labels, trial.step)
                yield Gauge(origin, "otel_ml.last_report", labels, trial.reported_ns / 1e9)
            for metric, value in trial.values.copy().items():
                yield Gauge(origin, "otel_ml.metric", {**labels, "name": metric}, value)
            for metric, count in dict(trial.nonfinite).items():
                yield Gauge(origin, "otel_ml.nonfinite", {**labels, "name": metric}, count)
        yield from (gauge for _, gauge in samples)
        if self._overflow and self._origin:
            yield Gauge(self._origin, "otel_ml.series.overflow", {}, self._overflow)

    def _observe_trial(self, record: Block | Event) -> None:
        if not (record.subject and record.subject.run):
            return
        key = (record.origin.experiment, record.subject.trial, record.subject.rank)
        if key not in self._trials:
            if self._room_for(_OWN_SERIES) < _OWN_SERIES:
                self._overflow += record.size if isinstance(record, Block) else 0
                return
            self._trials[key] = _RankValues(record.origin)
            self._series += _OWN_SERIES
        trial = self._trials[key]
        trial.seen_ns, trial.observed_ns = max(trial.seen_ns, record.time_ns), time.time_ns()
        if isinstance(record, Block):
            # Journals are read one after another, so an earlier attempt's may come later.
            since_ns = min(trial.reported_ns, trial.started_ns or trial.reported_ns)
            if record.time_ns >= since_ns or record.origin == trial.origin:
                self._observe_block(key, trial, record)
        elif record.name == TRIAL_START and record.body.get("guest") and trial.started_ns:
            trial.guests.add(record.subject.run)  # The driver alone says when the trial runs.
        elif record.name == TRIAL_END and record.subject.run in trial.guests:
            trial.guests.remove(record.subject.run)
        elif record.name == TRIAL_START and record.body.get("reopened"):
            trial.ended_ns = None
            self._ended.pop(key, None)
        elif record.name == TRIAL_START and record.time_ns > trial.started_ns:
            trial.started_ns = record.time_ns
            if record.time_ns >= (trial.ended_ns or 0):
                trial.ended_ns = None
                self._ended.pop(key, None)
        elif record.name == TRIAL_END and record.time_ns >= trial.started_ns:
            trial.ended_ns = record.time_ns
            self._ended[key] = None

    def _observe_block(self, key: _TrialKey, trial: _RankValues, block: Block) -> None:
        if block.subject.run not in trial.guests:  # With two resources its series would split.
            trial.origin = block.origin
        if block.time_ns >= trial.reported_ns or block.origin == trial.origin:
            trial.step, trial.reported_ns = block.steps[-1], block.time_ns
        for table in sorted(block.tables, key=lambda table: table.rows[-1]):
            last = dict(zip(table.names, table.values[-len(table.names) :], strict=True))
            if not last.keys() <= trial.values.keys():
                new = list(itertools.filterfalse(trial.values.__contains__, last))
                room = self._room_for(len(new), keep=key)
                self._series += room
                self._overflow += (len(new) - room) * len(table.rows)
                for name in new[room:]:
                    del last[name]
            trial.values.update(last)
            if not math.isfinite(sum(table.values)):
                # No Python loop: a diverged run may have thousands of these in every report.
                bad = map(operator.not_, map(math.isfinite, table.values))
                names = itertools.compress(itertools.cycle(table.names), bad)
                trial.nonfinite.update(filter(last.__contains__, names))

    def _observe_samples(self, record: Samples) -> None:
        shared = {"experiment": record.origin.experiment, "host": record.origin.host}
        if record.subject:
            shared.update(trial=record.subject.trial, rank=str(record.subject.rank))
        for name, value, attributes in record.samples:
            labels = {**shared, **attributes}
            key = (name, *labels.items())
            if key in self._samples:
                if record.time_ns < self._samples[key][0]:
                    continue
            elif self._room_for(1):
                self._series += 1
            else:
                self._overflow += 1
                continue
            self._samples[key] = (record.time_ns, Gauge(record.origin, name, labels, value))

    def _room_for(self, count: int, keep: _TrialKey | None = None) -> int:
        """How many of `count` new series fit, once the trials that ended first have made way."""
        while self._series + count > limits.LIVE_SERIES:
            if (oldest := next((key for key in self._ended if key != keep), None)) is None:
                return max(0, limits.LIVE_SERIES - self._series)
            if not self._trials[oldest].has_expired(time.time_ns()):
                self._overflow += len(self._trials[oldest].values)
            self._forget(oldest)
        return count

    def _forget(self, key: _TrialKey) -> None:
        self._series -= self._trials.pop(key).series
        self._ended.pop(key, None)

    def _expire(self) -> None:
        now = time.time_ns()
        self._sweep_ns, old = now + int(GRACE_S * 1e9), now - GRACE_S * 1e9
        for key, trial in list(self._trials.items()):
            # Halfway through an old journal, a trial that is alive looks silent.
            if trial.observed_ns < old and trial.has_expired(now):
                self._forget(key)
        stale = [key for key, (at, _) in self._samples.items() if at < old]
        for name in stale:
            del self._samples[name]
        self._series -= len(stale)
