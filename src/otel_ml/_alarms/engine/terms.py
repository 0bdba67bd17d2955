"""What each function of the language remembers. Unknown is NaN, and times are nanoseconds."""

import math
import operator
from collections.abc import Hashable
from dataclasses import dataclass, field

from otel_ml._alarms.engine import bounds
from otel_ml._alarms.engine.bounds import ANYTHING, NEVER_KNOWN, Bounds
from otel_ml._alarms.engine.columns import STEP, BlockColumns
from otel_ml._alarms.engine.stretch import BlockStretch, Column
from otel_ml._alarms.engine.watched import WatchedTrial
from otel_ml._alarms.engine.window import Window
from otel_ml._alarms.language.expression import STATUSES, Term

# A metric may come once an hour, so it stays fresh for as long as its trial reports anything.
METRICS_FRESH_S = 600
SAMPLES_FRESH_S = 60

NAN = math.nan
_SORTED_ROWS = 16  # At a time, so as not to keep the GIL for long.
_METRICS_FRESH, _SAMPLES_FRESH = METRICS_FRESH_S * 10**9, SAMPLES_FRESH_S * 10**9


@dataclass(slots=True)
class AlarmScope:
    """One alarm's view of one trial, or of an experiment."""

    states: list["TermState"] = field(default_factory=list)
    now: int = 0
    reported: int | None = None
    expected: int | None = None  # Since when a report has been due.
    step: int | None = None
    ended: bool = False
    delegating: bool = False  # Its process is at work on other trials.

    def stale(self, now: int) -> bool:
        return self.reported is None or (not self.ended and now - self.reported > _METRICS_FRESH)

    def note_report(self, time: int, sign: int, step: int) -> None:
        """Silence counts from `sign`."""
        self.step = step
        if self.reported is None or time > self.reported:
            self.reported = time
        if self.expected is None or sign > self.expected:
            self.expected = sign


class TermState:
    """What one term remembers. A source is a rank, or a rank with a sample's attributes."""

    def add(self, source: Hashable, name: str, time: int, step: int, value: float) -> None:
        pass

    def value(self, scope: AlarmScope) -> float:
        raise NotImplementedError

    def early(self, scope: AlarmScope) -> float:
        """For `min` and `max`, the extreme so far, though the window is not yet covered."""
        return self.value(scope)

    def names(self, block: BlockColumns) -> set[str]:
        """Which of the block's columns it needs."""
        return set()

    def bounds(self, scope: AlarmScope, stretch: BlockStretch, early: bool) -> Bounds:
        """Of its value now, and after each report of the stretch.

        The trial must not be stale or ended. Reports cannot make it so.
        """
        return bounds.exactly(self.early(scope) if early else self.value(scope))

    def extend(self, stretch: BlockStretch) -> None:
        """The same as `add` for each of the stretch's values."""


class Fixed(TermState):
    """A value that is worked out elsewhere."""

    def __init__(self) -> None:
        self.full = self.partial = NAN

    def value(self, scope: AlarmScope) -> float:
        return self.full

    def early(self, scope: AlarmScope) -> float:
        return self.partial


class _NamedTerm(TermState):
    """Reads one name."""

    def __init__(self, term: Term) -> None:
        self._term, self._name, self._is_sample = term, term.name or STEP, term.is_sample

    def names(self, block: BlockColumns) -> set[str]:
        is_left_out = self._term.where and not admits(self._term, {"rank": block.rank})
        return set() if is_left_out else {self._name}

    def extend(self, stretch: BlockStretch) -> None:
        """For a term that keeps only the latest value."""
        if column := self._column(stretch):
            self._add_at(stretch, self._name, column, -1)

    def _column(self, stretch: BlockStretch) -> Column | None:
        return stretch.column(self._name) if self.names(stretch.block) else None

    def _add_at(self, stretch: BlockStretch, name: str, column: Column, at: int) -> None:
        step = stretch.block.steps[column.rows[at]]
        self.add(stretch.block.rank, name, column.times[at], step, column.values[at])

    def _add_each(self, stretch: BlockStretch) -> None:
        block, names = stretch.block, self.names(stretch.block)
        for start in range(stretch.start, stretch.end, _SORTED_ROWS):
            points = block.points(names, start, min(start + _SORTED_ROWS, stretch.end))
            for row, name, value in sorted(points, key=operator.itemgetter(0)):
                self.add(block.rank, name, block.times[row], block.steps[row], value)
                stretch.pause()


class _Last(_NamedTerm):
    def __init__(self, term: Term) -> None:
        super().__init__(term)
        self._latest: dict[Hashable, tuple[int, float]] = {}
        default = _SAMPLES_FRESH if term.is_sample else None
        self._fresh = round(term.window_s * 1e9) if term.window_s else default

    def add(self, source: Hashable, name: str, time: int, step: int, value: float) -> None:
        self._latest[None if name == STEP else source] = time, value

    def value(self, scope: AlarmScope) -> float:
        if self._fresh is None and scope.stale(scope.now):
            return NAN
        oldest = -math.inf if self._fresh is None else scope.now - self._fresh
        total, count = 0.0, 0
        for time, value in self._latest.values():
            if time >= oldest and value == value:
                total, count = total + value, count + 1
        return total / count if count else NAN

    def bounds(self, scope: AlarmScope, stretch: BlockStretch, early: bool) -> Bounds:
        column, own = self._column(stretch), None if self._name == STEP else stretch.block.rank
        if column and own not in self._latest:
            return ANYTHING
        until, parts = max(scope.now, stretch.last_time), []
        for source, (time, value) in self._latest.items():
            is_known = value == value and not self._is_old(time, scope.now)
            ends, may_be_unknown = [value] if is_known else [], not is_known
            if column and source == own:
                numbers = column.without_nan()
                ends += numbers.extremes() if numbers else ()
                may_be_unknown = may_be_unknown or column.has_nan
                time = min(time, column.times[0])
            if ends:
                may_be_unknown = may_be_unknown or self._is_old(time, until)
                parts.append(Bounds(float(min(ends)), float(max(ends)), may_be_unknown))
        return bounds.average(parts)

    def _is_old(self, time: int, now: int) -> bool:
        return self._fresh is not None and now - time > self._fresh


class _Windowed(_NamedTerm):
    def __init__(self, term: Term) -> None:
        super().__init__(term)
        self._function = term.function.removeprefix("step_")
        self._extreme = {"min": min, "max": max}.get(self._function)
        self._windows: dict[Hashable, Window] = {}

    def add(self, source: Hashable, name: str, time: int, step: int, value: float) -> None:
        if value == value:
            self._window(source).add(time, value)

    def value(self, scope: AlarmScope) -> float:
        now, total, count = scope.now, 0.0, 0
        for window in () if scope.ended else self._windows.values():
            if (value := window.value(now)) == value and window.covered(now):
                total, count = total + value, count + 1
        if not count:
            return NAN
        return self.early(scope) if self._extreme else total / count

    def early(self, scope: AlarmScope) -> float:
        if not self._extreme:
            return self.value(scope)
        values = [window.value(scope.now) for window in self._windows.values() if not scope.ended]
        return self._extreme([value for value in values if value == value], default=NAN)

    def bounds(self, scope: AlarmScope, stretch: BlockStretch, early: bool) -> Bounds:
        numbers = self._numbers(stretch)
        own = self._window(stretch.block.rank) if numbers else None
        until, found, covered = max(scope.now, stretch.last_time), [], []
        for window in self._windows.values():
            found.append(window.bounds(scope.now, until, numbers if window is own else None))
            covered.append(window.if_covered(found[-1], until))
            stretch.pause()
        if not self._extreme:
            return bounds.average(covered)
        extreme = bounds.highest(found) if self._extreme is max else bounds.lowest(found)
        if early or not all(one.may_be_unknown for one in covered):
            return extreme
        if any(one.may_be_known for one in covered):
            return extreme._replace(may_be_unknown=True)
        return NEVER_KNOWN

    def extend(self, stretch: BlockStretch) -> None:
        if numbers := self._numbers(stretch):
            window, added = self._window(stretch.block.rank), 0
            while added < len(numbers.values):
                added = window.add_bucket(numbers, added)
                stretch.pause()

    def _numbers(self, stretch: BlockStretch) -> Column | None:
        column = self._column(stretch)
        return column and column.without_nan()

    def _window(self, source: Hashable) -> Window:
        source = None if self._name == STEP else source
        if (window := self._windows.get(source)) is None:
            span = round((self._term.window_s or 0) * 1e9)
            fresh = _SAMPLES_FRESH if self._is_sample else math.inf
            window = self._windows[source] = Window(self._function, span, fresh)
        return window


class Best(_NamedTerm):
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

    def value(self, scope: AlarmScope) -> float:
        if self.resumed or self._best == math.inf or scope.stale(scope.now):
            return NAN
        return max(0, self._step - self._best_step)

    def bounds(self, scope: AlarmScope, stretch: BlockStretch, early: bool) -> Bounds:
        if not (column := self._column(stretch)):
            return bounds.exactly(self.value(scope))
        numbers = column.without_nan()
        may_improve = numbers is not None and self._sign * self._best_of(numbers) < self._best
        if self.resumed or self._best == math.inf:
            return ANYTHING if self.resumed or may_improve else NEVER_KNOWN
        steps = stretch.block.steps[column.rows[0] : column.rows[-1] + 1]
        lowest, highest = min(self._step, min(steps)), max(self._step, max(steps))
        if may_improve:
            return Bounds(0, highest - min(lowest, self._best_step))
        return Bounds(max(0, lowest - self._best_step), max(0, highest - self._best_step))

    def extend(self, stretch: BlockStretch) -> None:
        if not (column := self._column(stretch)):
            return
        numbers = column.without_nan()
        if self.resumed or (numbers and math.isinf(self._best_of(numbers))):
            self._add_each(stretch)
            return
        if numbers:
            self._add_at(stretch, self._name, numbers, numbers.values.index(self._best_of(numbers)))
        self._add_at(stretch, self._name, column, -1)

    def _best_of(self, numbers: Column) -> float:
        lowest, highest = numbers.extremes()
        return lowest if self._sign == 1 else highest


class _SilentName(_NamedTerm):
    _heard: int | None = None

    def add(self, source: Hashable, name: str, time: int, step: int, value: float) -> None:
        self._heard = max(time, self._heard or 0)

    def value(self, scope: AlarmScope) -> float:
        return NAN if self._heard is None or scope.ended else (scope.now - self._heard) / 1e9

    def bounds(self, scope: AlarmScope, stretch: BlockStretch, early: bool) -> Bounds:
        column = self._column(stretch)
        if self._heard is None:
            return ANYTHING if column else NEVER_KNOWN
        return _bounds_of_silence(scope, stretch, self._heard, column.times[-1] if column else 0)


class _Silent(TermState):
    def value(self, scope: AlarmScope) -> float:
        if scope.expected is None or scope.ended or scope.delegating:
            return NAN
        return (scope.now - scope.expected) / 1e9

    def bounds(self, scope: AlarmScope, stretch: BlockStretch, early: bool) -> Bounds:
        if scope.expected is None or scope.delegating:
            return NEVER_KNOWN
        return _bounds_of_silence(scope, stretch, scope.expected, stretch.last_time)


def _bounds_of_silence(
    scope: AlarmScope, stretch: BlockStretch, since: int, last_heard: int
) -> Bounds:
    until = max(scope.now, stretch.last_time)
    return Bounds((scope.now - max(since, last_heard)) / 1e9, (until - since) / 1e9)


class _HasStatus(TermState):
    def __init__(self, term: Term, trial: WatchedTrial | None) -> None:
        self._statuses, self._trial = STATUSES[term.function], trial

    def value(self, scope: AlarmScope) -> float:
        status = self._trial.status if self._trial else None
        return NAN if status is None else float(status in self._statuses)


class Nonfinite(_NamedTerm):
    """1 while the latest value of a metric is NaN or infinite."""

    def __init__(self, term: Term) -> None:
        super().__init__(term)
        self.culprits: dict[tuple[Hashable, str], float] = {}
        self._heard: int | None = None

    def names(self, block: BlockColumns) -> set[str]:
        if self._term.name:
            return super().names(block)
        return block.suspects | {name for source, name in self.culprits if source == block.rank}

    def add(self, source: Hashable, name: str, time: int, step: int, value: float) -> None:
        self._heard = time
        if math.isfinite(value):
            self.culprits.pop((source, name), None)
        else:
            self.culprits[source, name] = value

    def value(self, scope: AlarmScope) -> float:
        if scope.ended or (self._term.name and self._heard is None):
            return NAN
        if self._is_sample:
            stale = scope.now - (self._heard or 0) > _SAMPLES_FRESH
        else:
            stale = scope.stale(scope.now)
        return NAN if stale else float(bool(self.culprits))

    def bounds(self, scope: AlarmScope, stretch: BlockStretch, early: bool) -> Bounds:
        if self._term.name and self._heard is None:
            return ANYTHING if self._column(stretch) else NEVER_KNOWN
        if self._is_sample:
            silence = max(scope.now, stretch.last_time) - (self._heard or 0)
            if silence > _SAMPLES_FRESH or self._column(stretch):
                return ANYTHING
        if self._keeps_culprits(stretch):
            return bounds.exactly(float(bool(self.culprits)))
        return Bounds(0.0, 1.0)

    def extend(self, stretch: BlockStretch) -> None:
        if not self._keeps_culprits(stretch):
            self._add_each(stretch)  # A notice names them in the order in which they came.
            return
        for name in self.names(stretch.block):
            if column := stretch.column(name):
                self._add_at(stretch, name, column, -1)
            stretch.pause()

    def _keeps_culprits(self, stretch: BlockStretch) -> bool:
        for name in self.names(stretch.block):
            if column := stretch.column(name):
                is_culprit = (stretch.block.rank, name) in self.culprits
                # That is, a culprit has a finite value, or another has one that is not.
                if is_culprit in map(math.isfinite, column.values):
                    return False
            stretch.pause()
        return True


_KINDS: dict[str, type[_NamedTerm]] = {
    "last": _Last,
    "step": _Last,
    "nonfinite": Nonfinite,
    "silent_s": _SilentName,
    "steps_since_min": Best,
    "steps_since_max": Best,
}


def make(term: Term, trial: WatchedTrial | None = None) -> TermState:
    if term.is_status:
        return _HasStatus(term, trial)
    if term.function == "silent_s" and term.name is None:
        return _Silent()
    return _KINDS.get(term.function, _Windowed)(term)


def admits(term: Term, labels: dict[str, object]) -> bool:
    return not term.where or all(str(labels.get(key)) == value for key, value in term.where)
