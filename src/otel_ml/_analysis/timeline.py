"""One attempt as a row of intervals, each from one report to the next.

Ranks are lined up by step, never by clock. Times are those of the rank that reports most.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from otel_ml._analysis.finding import Finding, Kind, worth_telling_s
from otel_ml._analysis.recording import GpuReadings, Recording
from otel_ml._model import names
from otel_ml._model.attempts import Attempt
from otel_ml._read.arrow import Array
from otel_ml._read.query import TimedSpan
from otel_ml._read.readings import Readings

FEWEST_INTERVALS = 10
WARM_UP_STEPS, WARM_UP_SHARE = 20, 0.1
# Data loaders deliver in bursts, and a host runs ahead of its GPU: only sums of steps are steady.
WINDOW_STEPS = 16
MAX_TIMERS = 12
MAX_CELLS = 4_000_000  # Ranks times intervals. Beyond it, intervals are joined.
_FEW_REPORTS = 100
_SAVE = "checkpoint.save"
_STEP, _PARTS_OF_STEP = "time/step", ("time/forward", "time/backward", "time/optimizer")


@dataclass
class Rank:
    number: int
    host: str
    gpus: list[GpuReadings]
    spans: list[TimedSpan]
    timers: list[str] = field(default_factory=list)
    ahead_s: float = 0.0  # Of the timeline's clock.


class Ticks(NamedTuple):
    """Ends of steps. `position` always rises; `step` is what the user called it."""

    position: Array
    step: Array
    time: Array


class Timeline:
    """Arrays have a value per interval, and `walls` and each of `phases` a row per rank.

    `rows` are the intervals of ordinary training; the search for pauses narrows them.
    """

    def __init__(
        self, ranks: list[Rank], ticks: Ticks, walls: Array, phases: dict[str, Array]
    ) -> None:
        self.ranks, self.walls = ranks, walls
        self.edges, self.steps, self.positions = ticks.time, ticks.step, ticks.position
        self.wall, self.size = np.diff(ticks.time), np.diff(ticks.position)
        self.duration = float(self.edges[-1] - self.edges[0])
        self.worth_s = worth_telling_s(self.duration, float(np.median(self.wall / self.size)))
        self.spans = [
            TimedSpan(span.name, span.start - rank.ahead_s, span.end - rank.ahead_s)
            for rank in ranks
            for span in rank.spans
        ]
        roles = {name: names.role(name) for name in phases}
        self.phases = {n: v for n, v in phases.items() if roles[n] not in ("aside", "checkpoint")}

        def taken(role: names.Role, spans: list[TimedSpan]) -> Array:
            timed = [values.max(axis=0) for name, values in phases.items() if roles[name] == role]
            seconds: Array = np.maximum(sum(timed), self._covered(spans)).clip(max=self.wall)
            return seconds

        self.saving = taken("checkpoint", [s for s in self.spans if _holds_the_loop(s.name)])
        aside = taken("aside", [s for s in self.spans if names.role(s.name) == "aside"])
        self.excused = np.minimum(self.saving + aside, self.wall)
        self.spent = np.maximum(self.wall - self.excused, 1e-9)  # It is divided by.
        self.validated = np.zeros(len(self.wall), bool)  # A validation result came about here.
        self.claimed = np.zeros(len(self.wall), bool)  # A finding explains its slowness.

        self.steps_each = float(np.median(self.size))
        # A "step" may count tokens, so a long run gets several intervals whatever their size.
        least = min(4, len(self.wall) // 200)
        window = max(least, math.ceil(WINDOW_STEPS / self.steps_each))
        self.window = max(1, min(window, len(self.wall) // 16))
        warm_up = min(max(least, WARM_UP_STEPS / self.steps_each), WARM_UP_SHARE * len(self.wall))
        self.rows = np.arange(max(1, math.ceil(warm_up)), len(self.wall))

    def pace(self, rows: Array, quantile: float = 0.5) -> float:
        """Seconds per step in a typical window of these intervals."""
        starts = np.arange(0, max(1, len(rows) - self.window + 1), self.window)
        spent, size = (np.add.reduceat(values[rows], starts) for values in (self.spent, self.size))
        return float(np.quantile(spent / size, quantile))

    def per_step(self, values: Array, rows: Array) -> Array:
        mean: Array = values[..., rows].sum(axis=-1) / self.size[rows].sum()
        return mean

    def outside(self, rows: Array) -> Array:
        """The ordinary, unexplained intervals before and after, if there are enough to go by."""
        rest: Array = self.rows[(self.rows < rows[0]) | (self.rows > rows[-1])]
        rest = rest[~self.claimed[rest]]
        return rest if len(rest) >= max(3, self.window, len(self.rows) // 25) else rest[:0]

    def is_warm_up(self, rows: Array) -> bool:
        early = rows[-1] < max(WARM_UP_SHARE * len(self.wall), self.rows[0] + self.window)
        return bool(early and rows[0] <= self.rows[0] + self.window)

    def times(self, rows: Array) -> tuple[float, float]:
        return float(self.edges[rows[0]]), float(self.edges[rows[-1] + 1])

    def where(self, rows: Array) -> str:
        if len(rows) > 0.95 * len(self.rows):
            return "for the whole run"
        first, last = self.steps[rows[0]], self.steps[rows[-1] + 1]
        return f"from step {first:,} to {last:,}" if first != last else "for part of the run"

    def finding(
        self,
        kind: Kind,
        times: tuple[float, float],
        lost_s: float,
        evidence: str,
        rank: Rank | None = None,
        gpu: GpuReadings | None = None,
    ) -> Finding:
        """Without `rank` it is about the attempt, which has a place only if it has one rank."""
        if (rank := rank or (self.ranks[0] if len(self.ranks) == 1 else None)) is None:
            return Finding(kind, *times, float(lost_s), evidence)
        gpu = gpu or (rank.gpus[0] if len(rank.gpus) == 1 else None)
        uuid = gpu.uuid if gpu else None
        return Finding(
            kind, times[0], times[1], float(lost_s), evidence, rank.number, rank.host, uuid
        )

    def _covered(self, spans: Sequence[TimedSpan]) -> Array:
        """The seconds of each interval that lie in any of the spans."""
        if not spans:
            return np.zeros(len(self.wall))
        starts, ends = np.array(sorted((span.start, span.end) for span in spans)).T
        ends = np.maximum.accumulate(np.maximum(starts, ends))
        starts[1:] = np.maximum(starts[1:], ends[:-1])
        after = np.cumsum(ends - starts)
        corners = np.stack([starts, ends], axis=1).ravel()
        totals = np.stack([after - (ends - starts), after], axis=1).ravel()
        seconds: Array = np.diff(np.interp(self.edges, corners, totals))
        return seconds


def build(recording: Recording, attempt: Attempt) -> Timeline | None:
    """None if the attempt has too few steps to judge."""
    ranks, metrics = [], []
    for number, part in attempt.ranks.items():
        ranks.append(Rank(number, part.host, recording.gpus(part.runs), recording.spans(part.runs)))
        metrics.append(recording.metrics(part.runs))
    sizes = [max((one.size for one in mine.values()), default=0) for mine in metrics]
    reported = [_most(mine, _is_training) for mine in metrics]
    lead = max(range(len(ranks)), key=lambda at: (_size(metrics[at], reported[at]), sizes[at]))
    leading = metrics[lead]
    clock = _most(leading, names.is_host_timer)
    reports = _size(leading, reported[lead])
    by_timer = reports < _FEW_REPORTS and _size(leading, clock) >= 2 * reports
    if not by_timer:
        clock = reported[lead]
    if clock is None or len((ticks := _ticks(leading[clock], by_timer)).time) <= FEWEST_INTERVALS:
        return None
    if (stride := math.ceil(len(ranks) * len(ticks.time) / MAX_CELLS)) > 1:
        ticks = Ticks(*(values[(len(values) - 1) % stride :: stride] for values in ticks))
    if not np.median(np.diff(ticks.time)) > 0:
        return None

    timers = {name: one for name, one in leading.items() if names.is_timer(name)}
    results = _most(leading, lambda name: name not in timers and names.role(name) == "aside")
    walls, phases = np.empty((len(ranks), len(ticks.time) - 1)), dict[str, Array]()
    for at, rank in enumerate(ranks):
        # Taken out of the list, so that only one rank's points are in memory at a time.
        mine, metrics[at] = metrics[at], {}
        own = clock if clock in mine else None if by_timer else reported[at]
        edges = ticks.time
        if at != lead and own is not None:
            edges = _edges(ticks, _ticks(mine[own], by_timer))
            rank.ahead_s = float(np.median(edges - ticks.time))
        walls[at] = np.diff(edges)
        for name in _timers(mine):
            time = mine[name].time if own else _borrowed_times(mine[name], timers.get(name))
            if (sums := _sums(time, mine[name].value, edges)) is not None:
                if name not in phases:
                    phases[name] = np.zeros_like(walls)
                phases[name][at] = sums
                rank.timers.append(name)
    for name, values in phases.items():
        _fill_gaps(values, np.array([name in rank.timers for rank in ranks]))
    timeline = Timeline(ranks, ticks, walls, phases)
    if results is not None and 4 * leading[results].size < len(ticks.time):
        # Validation comes before its result, which may be reported after that step's loss.
        after = np.searchsorted(ticks.time, leading[results].time)
        for rows in (after - 1, after - 2):
            timeline.validated[rows[(rows >= 0) & (rows < len(timeline.wall))]] = True
    return timeline


def _holds_the_loop(span: str) -> bool:
    # The store's other spans, such as a commit, run in the background.
    ours = span.startswith("checkpoint.")
    return span == _SAVE if ours else names.role(span) == "checkpoint"


def _is_training(name: str) -> bool:
    return not names.is_timer(name)


def _most(metrics: dict[str, Readings], wanted: Callable[[str], bool]) -> str | None:
    """The name with the most points; of equals, the one that comes last in a step."""
    return max(
        filter(wanted, metrics),
        key=lambda name: (metrics[name].size, metrics[name].figures.first_ns),
        default=None,
    )


def _size(metrics: dict[str, Readings], name: str | None) -> int:
    return 0 if name is None else metrics[name].size


def _timers(metrics: dict[str, Readings]) -> list[str]:
    """In the order in which they run."""
    found = [name for name in metrics if names.is_host_timer(name)]
    if _STEP in found and all(name in found for name in _PARTS_OF_STEP):
        found.remove(_STEP)  # Or its parts would count twice.
    found.sort(key=lambda name: (names.role(name) == "work", -metrics[name].figures.max))

    def place(name: str) -> tuple[int, bool, int]:
        # Those that are reported together have one time.
        part = _PARTS_OF_STEP.index(name) if name in _PARTS_OF_STEP else 0
        return metrics[name].figures.first_ns, names.role(name) != "input", part

    return sorted(found[:MAX_TIMERS], key=place)


def _ticks(one: Readings, by_timer: bool) -> Ticks:
    step, time = one.step, one.time
    if not by_timer and len(step) > 1:
        last = np.append(step[1:] != step[:-1], True)
        if not last.all() and last.sum() > FEWEST_INTERVALS:
            step, time = step[last], time[last]
        sizes = np.diff(step.astype(float))
        if (rising := sizes > 0).mean() > 0.5:
            # Some loops count from 0 in each epoch.
            if not rising.all():
                sizes[~rising] = np.median(sizes[rising])
            return Ticks(np.cumsum(np.append(float(step[0]), sizes)), step, time)
    return Ticks(np.arange(len(step), dtype=float), step, time)


def _edges(lead: Ticks, own: Ticks) -> Array:
    """When a rank reached each of the leading rank's steps, by its own clock."""
    if np.array_equal(lead.position, own.position):
        return own.time
    _, theirs, mine = np.intersect1d(lead.position, own.position, return_indices=True)
    if not len(mine):
        return lead.time
    ahead = np.interp(lead.position, own.position[mine], own.time[mine] - lead.time[theirs])
    return np.maximum.accumulate(lead.time + ahead)


def _borrowed_times(own: Readings, lead: Readings | None) -> Array:
    """A rank that reports nothing has no steps, but its n-th timer is the leading rank's n-th."""
    if lead is None or abs(own.size - lead.size) > 0.02 * lead.size:
        return own.time
    return lead.time[: own.size]


def _sums(time: Array, values: Array, edges: Array) -> Array | None:
    """A timer's seconds in each interval, NaN where the rank's record has not begun or has ended.

    None for what cannot be a timer, such as `time/fps`.
    """
    values = np.nan_to_num(values[: len(time)], nan=0.0, posinf=0.0, neginf=0.0)
    if values.min() < 0 or values.max() > 1e9:
        return None
    # A timer may end, or be reported, just after its step's report. Its middle is before.
    time = time - values / 2
    if len(time) == len(edges) and (time <= edges).all() and (time[1:] > edges[:-1]).all():
        sums = values[1:]
    else:
        places = np.searchsorted(edges, time)
        sums = np.bincount(places, values, len(edges) + 1)[1:-1]
        first, last = places.min(), places.max()
        if np.count_nonzero(sums) > 0.9 * (last - first) > FEWEST_INTERVALS:
            sums[: max(0, first - 1)] = sums[last:] = np.nan
    return None if np.nansum(sums) > 1.2 * (edges[-1] - edges[0]) else sums


def _fill_gaps(values: Array, has: Array) -> None:
    """Where a rank's record is missing, take it to be like the others'."""
    if (missing := np.isnan(values)).any():
        known = np.maximum(1, (~missing[has]).sum(axis=0))
        np.copyto(values, np.nansum(values[has], axis=0) / known, where=missing)
