"""One attempt as a row of intervals, each from one report to the next."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from otel_ml._analysis.finding import Finding, Kind, worth_telling_s
from otel_ml._analysis.numbers import median, quantile
from otel_ml._analysis.recording import GpuReadings
from otel_ml._model import names
from otel_ml._read.arrow import Array
from otel_ml._read.profiles import RunStacks
from otel_ml._read.query import TimedSpan

WARM_UP_STEPS, WARM_UP_SHARE = 20, 0.1
# Data loaders deliver in bursts, and a host runs ahead of its GPU: only sums of steps are steady.
WINDOW_STEPS = 16
_SAVE = "checkpoint.save"


@dataclass
class Rank:
    number: int
    host: str
    gpus: list[GpuReadings]
    spans: list[TimedSpan]
    stacks: RunStacks | None
    timers: list[str] = field(default_factory=list)
    ahead_s: float = 0.0  # Of the timeline's clock.


class Ticks(NamedTuple):
    """Ends of steps. `position` always rises; `step` is what the user called it."""

    position: Array
    step: Array
    time: Array


class Timeline:
    """Arrays have a value per interval, and `walls` and each of `phases` a row per rank.

    `rows` are the intervals of ordinary training. A timeline is never changed: what one detector
    has learnt reaches the next in a new one.
    """

    def __init__(
        self,
        ranks: list[Rank],
        ticks: Ticks,
        walls: Array,
        phases: dict[str, Array],
        *,
        gpu_phases: dict[str, Array] | None = None,
        results_at: Array | None = None,
        has_steps: bool = True,
        is_crowded: bool = False,
    ) -> None:
        """Without steps, the intervals are equal slices of time. Results are of validation."""
        self.ranks, self.walls, self.gpu_phases = ranks, walls, gpu_phases or {}
        self.has_steps = has_steps
        self.is_crowded = is_crowded  # A host has more ranks than CPUs.
        self.has_stacks = any(rank.stacks for rank in ranks)
        self.edges, self.steps, self.positions = ticks.time, ticks.step, ticks.position
        self.wall, self.size = np.diff(ticks.time), np.diff(ticks.position)
        self.duration = float(self.edges[-1] - self.edges[0])
        self.worth_s = worth_telling_s(self.duration, median(self.wall / self.size))
        self.spans = [
            TimedSpan(span.name, span.start - rank.ahead_s, span.end - rank.ahead_s)
            for rank in ranks
            for span in rank.spans
        ]
        roles = {name: names.role(name) for name in phases}
        self.phases = {n: v for n, v in phases.items() if roles[n] not in ("aside", "checkpoint")}

        def taken(role: names.Role, spans: list[TimedSpan]) -> Array:
            timed = [values.max(axis=0) for name, values in phases.items() if roles[name] == role]
            if not (timed or spans):
                return np.zeros(len(self.wall))
            seconds: Array = np.maximum(sum(timed), self._covered(spans)).clip(max=self.wall)
            return seconds

        self.saving = taken("checkpoint", [s for s in self.spans if _holds_the_loop(s.name)])
        self.aside = taken("aside", [s for s in self.spans if names.role(s.name) == "aside"])
        self.collecting = np.zeros(len(self.wall))  # Garbage, where that is a finding.
        self._excuse()
        self.validated = np.zeros(len(self.wall), bool)  # A validation result came about here.
        if results_at is not None:
            # Validation comes before its result, which may be reported after that step's loss.
            after = np.searchsorted(self.edges, results_at)
            for rows in (after - 1, after - 2):
                self.validated[rows[(rows >= 0) & (rows < len(self.wall))]] = True
        self.claimed = np.zeros(len(self.wall), bool)  # A finding explains its slowness.

        self.steps_each = median(self.size)
        # A "step" may count tokens, so a long run gets several intervals whatever their size.
        least = min(4, len(self.wall) // 200)
        window = max(least, math.ceil(WINDOW_STEPS / self.steps_each))
        self.window = max(1, min(window, len(self.wall) // 16))
        warm_up = min(max(least, WARM_UP_STEPS / self.steps_each), WARM_UP_SHARE * len(self.wall))
        self.rows = np.arange(max(1, math.ceil(warm_up)), len(self.wall))

    def narrowed(self, rows: Array) -> "Timeline":
        return self._changed(rows=rows)

    def excusing(self, **seconds: Array) -> "Timeline":
        """With other values for `saving`, `aside` or `collecting`."""
        line = self._changed(**seconds)
        line._excuse()
        return line

    def claiming(self, verdicts: Iterable[object]) -> "Timeline":
        """With the intervals that these findings explain marked as `claimed`."""
        explained = [v.rows for v in verdicts if isinstance(v, Finding) and v.rows is not None]
        if not explained:
            return self
        claimed = self.claimed.copy()
        claimed[np.concatenate(explained)] = True
        return self._changed(claimed=claimed)

    def pace(self, rows: Array, share: float = 0.5) -> float:
        """Seconds per step in a typical window of these intervals."""
        starts = np.arange(0, max(1, len(rows) - self.window + 1), self.window)
        spent = np.add.reduceat(self.spent[rows], starts)
        size = np.add.reduceat(self.size[rows], starts)
        return quantile(spent / size, share)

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

    def is_whole(self, rows: Array) -> bool:
        return len(rows) > 0.9 * len(self.rows)

    def where(self, rows: Array, *, is_compared: bool = False) -> str:
        """What `is_compared` with other steps did not last the whole run, however few they are."""
        if self.is_whole(rows) and not is_compared:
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
        **more: Any,
    ) -> Finding:
        """Without `rank` it is about the attempt, which has a place only if it has one rank."""
        if (rank := rank or (self.ranks[0] if len(self.ranks) == 1 else None)) is None:
            return Finding(kind, *times, float(lost_s), evidence, **more)
        gpu = gpu or (rank.gpus[0] if len(rank.gpus) == 1 else None)
        uuid = gpu.uuid if gpu else None
        return Finding(
            kind, times[0], times[1], float(lost_s), evidence, rank.number, rank.host, uuid, **more
        )

    def _changed(self, **values: Any) -> "Timeline":
        line = copy.copy(self)
        vars(line).update(values)
        return line

    def _excuse(self) -> None:
        self.excused = np.minimum(self.saving + self.aside + self.collecting, self.wall)
        self.spent = np.maximum(self.wall - self.excused, 1e-9)  # It is divided by.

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


def _holds_the_loop(span: str) -> bool:
    # The store's other spans, such as a commit, run in the background.
    ours = span.startswith("checkpoint.")
    return span == _SAVE if ours else names.role(span) == "checkpoint"
