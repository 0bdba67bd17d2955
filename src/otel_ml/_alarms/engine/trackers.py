"""What each function of the language remembers. Unknown is NaN, and times are nanoseconds."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from otel_ml._alarms.engine import ranges
from otel_ml._alarms.engine.columns import STEP, Column, Columns
from otel_ml._alarms.engine.ranges import ANY, NEVER, Range
from otel_ml._alarms.engine.window import Window
from otel_ml._alarms.language.expression import Term

# A metric may come once an hour, so it stays fresh for as long as its trial reports anything.
METRICS_FRESH_S = 600
SAMPLES_FRESH_S = 60

NAN = math.nan
_METRICS_FRESH, _SAMPLES_FRESH = METRICS_FRESH_S * 10**9, SAMPLES_FRESH_S * 10**9


@dataclass(slots=True)
class Scope:
    """One alarm's view of one trial, or of an experiment."""

    trackers: list["Tracker"] = field(default_factory=list)
    now: int = 0
    reported: int | None = None
    expected: int | None = None  # Since when a report has been due.
    step: int | None = None
    ended: bool = False
    delegating: bool = False  # Its process is at work on other trials.

    def stale(self, now: int) -> bool:
        return self.reported is None or (not self.ended and now - self.reported > _METRICS_FRESH)


class Tracker:
    """`add` and `value` go step by step. `bounds` and `extend` take a block of finite values.

    A source is a rank, or a rank with a sample's attributes.
    """

    def add(self, source: Hashable, name: str, time: int, step: int, value: float) -> None:
        pass

    def value(self, scope: Scope) -> float:
        raise NotImplementedError

    def early(self, scope: Scope) -> float:
        """For `min` and `max`, the extreme so far, though the window is not yet covered."""
        return self.value(scope)

    def names(self, block: Columns) -> set[str]:
        """Which of the block's columns it needs."""
        return set()

    def bounds(self, scope: Scope, block: Columns, first: int, last: int) -> tuple[Range, Range]:
        """What `value` and `early` can be at the block's reports, from `first` to `last`."""
        return ranges.exactly(self.value(scope)), ranges.exactly(self.early(scope))

    def extend(self, block: Columns) -> None:
        pass


class Fixed(Tracker):
    """A value that is worked out elsewhere, and does not change within a block."""

    def __init__(self) -> None:
        self.full = self.partial = NAN

    def value(self, scope: Scope) -> float:
        return self.full

    def early(self, scope: Scope) -> float:
        return self.partial


class _NamedTracker(Tracker):
    """Reads one name."""

    def __init__(self, term: Term) -> None:
        self._term, self._name, self._is_sample = term, term.name or STEP, term.is_sample

    def names(self, block: Columns) -> set[str]:
        return {self._name} if self._column(block) else set()

    def bounds(self, scope: Scope, block: Columns, first: int, last: int) -> tuple[Range, Range]:
        column = self._column(block)
        if (column and not column.finite) or last - block.times[0] > _METRICS_FRESH:
            return ANY, ANY
        found = self._bounds(scope, block.rank, column, first, last)
        return (found, found) if isinstance(found, Range) else found

    def extend(self, block: Columns) -> None:
        if (column := self._column(block)) and column.finite:
            self._extend(block.rank, column)
        elif column:
            for point in zip(column.times, column.steps, column.values, strict=True):
                self.add(block.rank, self._name, *point)

    def _column(self, block: Columns) -> Column | None:
        return block.get(self._name) if admits(self._term, {"rank": block.rank}) else None

    def _bounds(
        self, scope: Scope, source: Hashable, column: Column | None, first: int, last: int
    ) -> Range | tuple[Range, Range]:
        raise NotImplementedError

    def _extend(self, source: Hashable, column: Column) -> None:
        self.add(source, self._name, column.times[-1], column.steps[-1], column.values[-1])


class _Last(_NamedTracker):
    def __init__(self, term: Term) -> None:
        super().__init__(term)
        self._latest: dict[Hashable, tuple[int, float]] = {}
        default = _SAMPLES_FRESH if term.is_sample else None
        self._fresh = round(term.window_s * 1e9) if term.window_s else default

    def add(self, source: Hashable, name: str, time: int, step: int, value: float) -> None:
        self._latest[None if name == STEP else source] = time, value

    def value(self, scope: Scope) -> float:
        if self._fresh is None and scope.stale(scope.now):
            return NAN
        oldest = -math.inf if self._fresh is None else scope.now - self._fresh
        total, count = 0.0, 0
        for time, value in self._latest.values():
            if time >= oldest and value == value:
                total, count = total + value, count + 1
        return total / count if count else NAN

    def _bounds(
        self, scope: Scope, source: Hashable, column: Column | None, first: int, last: int
    ) -> Range:
        fresh = math.inf if self._fresh is None else self._fresh
        known = [(t, v) for t, v in self._latest.values() if v == v and first - t <= fresh]
        values = [value for _, value in known] + ([column.low, column.high] if column else [])
        times = [time for time, _ in known] + ([column.times[0]] if column else [])
        found = ranges.around(values, bool(known) and last - min(times) <= fresh)
        return found if self._latest.keys() <= {source} else ranges.mean_of([found])


class _Windowed(_NamedTracker):
    def __init__(self, term: Term) -> None:
        super().__init__(term)
        self._function = term.function.removeprefix("step_")
        self._extreme = {"min": min, "max": max}.get(self._function)
        self._windows: dict[Hashable, Window] = {}

    def add(self, source: Hashable, name: str, time: int, step: int, value: float) -> None:
        if value == value:
            self._window(source).add(time, value)

    def value(self, scope: Scope) -> float:
        now, total, count = scope.now, 0.0, 0
        for window in () if scope.ended else self._windows.values():
            if (value := window.value(now)) == value and window.covered(now):
                total, count = total + value, count + 1
        if not count:
            return NAN
        return self.early(scope) if self._extreme else total / count

    def early(self, scope: Scope) -> float:
        if not self._extreme:
            return self.value(scope)
        values = [window.value(scope.now) for window in self._windows.values() if not scope.ended]
        return self._extreme([value for value in values if value == value], default=NAN)

    def _bounds(
        self, scope: Scope, source: Hashable, column: Column | None, first: int, last: int
    ) -> tuple[Range, Range]:
        fed, parts, covered = self._window(source) if column else None, [], []
        for window in self._windows.values():
            part, in_time = window.bounds(column if window is fed else None, first, last)
            parts.append(part)
            if in_time and not part.never:
                covered.append(part._replace(sure=part.sure and window.covered(last)))
        full = ranges.mean_of(covered)
        if not self._extreme:
            return full, full
        early = ranges.mean_of(parts)
        return early._replace(sure=early.sure and full.sure) if covered else NEVER, early

    def _extend(self, source: Hashable, column: Column) -> None:
        self._window(source).extend(column)

    def _window(self, source: Hashable) -> Window:
        source = None if self._name == STEP else source
        if (window := self._windows.get(source)) is None:
            span = round((self._term.window_s or 0) * 1e9)
            fresh = _SAMPLES_FRESH if self._is_sample else math.inf
            window = self._windows[source] = Window(self._function, span, fresh)
        return window


class Best(_NamedTracker):
    """Outlives an attempt, unless the next one starts from before the best step."""

    def __init__(self, term: Term) -> None:
        super().__init__(term)
        self.resumed = False
        self._sign = 1 if term.function == "steps_since_min" else -1
        self._best, self._best_step, self._step = math.inf, 0, 0

    def add(self, source: Hashable, name: str, time: int, step: int, value: float) -> None:
        if self.resumed and step <= self._best_step:
            self._best = math.inf
        self.resumed, self._step = False, step
        if -math.inf < self._sign * value < self._best:
            self._best, self._best_step = self._sign * value, step

    def value(self, scope: Scope) -> float:
        if self.resumed or self._best == math.inf or scope.stale(scope.now):
            return NAN
        return max(0, self._step - self._best_step)

    def _bounds(
        self, scope: Scope, source: Hashable, column: Column | None, first: int, last: int
    ) -> Range:
        if self.resumed or self._best == math.inf:
            return ANY if column else NEVER
        steps = [self._step, min(column.steps), max(column.steps)] if column else [self._step]
        low, high = min(steps) - self._best_step, max(steps) - self._best_step
        if column and self._sign * self._peak(column) < self._best:
            low, high = 0, max(high, max(steps) - min(steps))
        return Range(max(0, low), max(0, high), True)

    def _extend(self, source: Hashable, column: Column) -> None:
        for at in (0, column.values.index(self._peak(column)), -1):
            self.add(source, self._name, 0, column.steps[at], column.values[at])

    def _peak(self, column: Column) -> float:
        return column.low if self._sign > 0 else column.high


class _SilentName(_NamedTracker):
    _heard: int | None = None

    def add(self, source: Hashable, name: str, time: int, step: int, value: float) -> None:
        self._heard = max(time, self._heard or 0)

    def value(self, scope: Scope) -> float:
        return NAN if self._heard is None or scope.ended else (scope.now - self._heard) / 1e9

    def _bounds(
        self, scope: Scope, source: Hashable, column: Column | None, first: int, last: int
    ) -> Range:
        if self._heard is None:
            return ANY if column else NEVER
        return Range(0 if column else (first - self._heard) / 1e9, (last - self._heard) / 1e9, True)


class _Silent(Tracker):
    def value(self, scope: Scope) -> float:
        if scope.expected is None or scope.ended or scope.delegating:
            return NAN
        return (scope.now - scope.expected) / 1e9

    def bounds(self, scope: Scope, block: Columns, first: int, last: int) -> tuple[Range, Range]:
        found = NEVER if scope.delegating else Range(0, (last - block.times[0]) / 1e9, True)
        return found, found


class Nonfinite(_NamedTracker):
    """1 while the latest value of a metric is NaN or infinite."""

    def __init__(self, term: Term) -> None:
        super().__init__(term)
        self.culprits: dict[tuple[Hashable, str], float] = {}
        self._heard: int | None = None

    def names(self, block: Columns) -> set[str]:
        if self._term.name:
            return super().names(block)
        return block.nonfinite | {name for source, name in self.culprits if source == block.rank}

    def add(self, source: Hashable, name: str, time: int, step: int, value: float) -> None:
        self._heard = time
        if math.isfinite(value):
            self.culprits.pop((source, name), None)
        else:
            self.culprits[source, name] = value

    def value(self, scope: Scope) -> float:
        if scope.ended or (self._term.name and self._heard is None):
            return NAN
        if self._is_sample:
            stale = scope.now - (self._heard or 0) > _SAMPLES_FRESH
        else:
            stale = scope.stale(scope.now)
        return NAN if stale else float(bool(self.culprits))

    def bounds(self, scope: Scope, block: Columns, first: int, last: int) -> tuple[Range, Range]:
        if self._term.name:
            return super().bounds(scope, block, first, last)
        changing = block.has_any(self.names(block)) or last - block.times[0] > _METRICS_FRESH
        found = ANY if changing else ranges.exactly(float(bool(self.culprits)))
        return found, found

    def extend(self, block: Columns) -> None:
        if self._term.name:
            super().extend(block)
        elif names := self.names(block):
            for row, name, value in sorted(block.points(names)):
                self.add(block.rank, name, block.times[row], 0, value)

    def _bounds(
        self, scope: Scope, source: Hashable, column: Column | None, first: int, last: int
    ) -> Range:
        if self._heard is None:
            return Range(0, 0) if column else NEVER
        bad = float(bool(self.culprits))
        return Range(0 if column else bad, bad, not self._is_sample)


_KINDS: dict[str, type[_NamedTracker]] = {
    "last": _Last,
    "step": _Last,
    "nonfinite": Nonfinite,
    "silent_s": _SilentName,
    "steps_since_min": Best,
    "steps_since_max": Best,
}


def make(term: Term) -> Tracker:
    if term.function == "silent_s" and term.name is None:
        return _Silent()
    return _KINDS.get(term.function, _Windowed)(term)


def admits(term: Term, labels: dict[str, object]) -> bool:
    return not term.where or all(str(labels.get(key)) == value for key, value in term.where)
