"""Keeps one curve for each name, whatever number of trackers, and runs of them, log that name."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from otel_ml._base import limits
from otel_ml._hooks.trackers.source import TrackerRun
from otel_ml._record.copies import TrackerCopy
from otel_ml._record.device import Pending
from otel_ml._record.run import ActiveRun
from otel_ml._record.run import changes as run_changes

_RISES_TO_TAKE_OVER = 10

# Takes a step, a number and its time, and returns whether it has dealt with them.
AddPoint = Callable[[int, float, int | None], bool]


@dataclass(slots=True)
class Logged:
    """What a tracker was told in one call, about one step."""

    source: TrackerRun
    values: dict[str, Any]
    step: int
    time_ns: int | None = None
    row: object = None  # If given, a later value of a name in an equal row takes its place.
    is_summary: bool = False  # A summary is left out where its name has a curve.
    step_is_made_up: bool = False  # By the tracker, as the script gave none.
    step_may_change: bool = False


@dataclass(slots=True, eq=False)
class _CopiedCurve:
    source: TrackerRun  # These four are of its latest point.
    row: object = None
    step_is_made_up: bool = False
    copy: TrackerCopy | None = None
    highest_step: float = -math.inf
    points: int = 0
    rises: int = 0
    is_summary: bool = False
    is_overwritten: bool = False


class CopiedCurves:
    """Of one run of ours."""

    def __init__(self) -> None:
        self._curves: dict[str, _CopiedCurve] = {}
        self._first_to_use: dict[tuple[str, str], TrackerRun] = {}  # By tracker and name.
        self._labels: dict[TrackerRun, str] = {}
        self._leader: _CopiedCurve | None = None  # The curve whose steps are the loop's own.
        self._rises_since_leader: dict[_CopiedCurve, int] = {}

    def add(self, run: ActiveRun, logged: Logged) -> TrackerCopy | None:
        """Queue the values that are new. They have been through `read_scalars`."""
        values, curves = {}, []
        for given_name, value in logged.values.items():
            name = self.name(logged.source, given_name)
            if (curve := self._curve_that_takes(name, value, logged)) is not None:
                values[name] = value
                curves.append(curve)
            elif isinstance(value, Pending):
                value.abandon()
        if not values:
            return None
        # A first value waits to see who else logs its name.
        may_be_replaced = any(curve.is_overwritten or not curve.points for curve in curves)
        copy = TrackerCopy(
            run.subject,
            time_within(run, logged.time_ns),
            logged.step,
            values,
            waits_long=may_be_replaced or logged.step_may_change,
            loop_step=run.steps.last_of_loop,
        )
        for curve in curves:
            curve.source, curve.row = logged.source, logged.row
            curve.is_summary &= logged.is_summary
            self._extend(curve, copy, is_summary=logged.is_summary)
        return copy if self._queue(run, copy) else None

    def follower(self, run: ActiveRun, source: TrackerRun, given_name: str) -> AddPoint | None:
        """What adds further points of a name that `source` has just logged alone, as `add` would.

        None if more has to be decided about them than that. It says False once that is so again.
        """
        name = self.name(source, given_name)
        curve = self._curves.get(name)
        if curve is None or curve.source is not source or curve.row is not None:
            return None
        if curve.points < 2 or curve.is_overwritten or curve.is_summary:
            return None
        loop_step, changes = run.steps.last_of_loop, run_changes[0]

        def add_point(step: int, number: float, time_ns: int | None) -> bool:
            if curve.source is not source or run_changes[0] != changes or curve.is_overwritten:
                return False
            time_ns, curve.step_is_made_up = time_within(run, time_ns), False
            copy = TrackerCopy(
                run.subject, time_ns, step, {name: number}, waits_long=False, loop_step=loop_step
            )
            self._extend(curve, copy, is_summary=False)
            self._queue(run, copy)
            return True

        return add_point

    def label(self, source: TrackerRun) -> str:
        """No other run of its tracker is given the same."""
        if source not in self._labels:
            own = (source.tracker, source.label)
            taken = {v for other, v in self._labels.items() if other.tracker == source.tracker}
            others = {one for one in list(self._first_to_use.values()) if one is not source}
            is_shared = any((one.tracker, one.label) == own for one in others)
            label, number = (is_shared and source.longer_label) or source.label, 1
            while label in taken:
                number += 1
                label = f"{source.label}-{number}"
            self._labels[source] = label
        return self._labels[source]

    def name(self, source: TrackerRun, name: str) -> str:
        """Under which a name of `source` is stored."""
        key = (source.tracker, name)
        first = self._first_to_use.get(key, source)
        if len(self._first_to_use) < limits.METRIC_NAMES_PER_WRITER:
            self._first_to_use[key] = first
        if first is source:
            return name
        if (label := self.label(source)) == source.longer_label:
            name = name.removeprefix(f"{source.label}/")  # Or `val/loss` would be `b/val/val/loss`.
        return f"{label}/{name}"

    def hurry(self, source: TrackerRun) -> None:
        for curve in list(self._curves.values()):
            if curve.source is source and curve.copy:
                curve.copy.hurry()

    def _curve_that_takes(self, name: str, value: Any, logged: Logged) -> _CopiedCurve | None:
        """None if the curve has this value already. Withdraws a point that the value replaces."""
        curve = self._curves.get(name)
        if curve is None or curve.copy is None:
            curve = _CopiedCurve(
                logged.source, step_is_made_up=logged.step_is_made_up, is_summary=logged.is_summary
            )
            if len(self._curves) < limits.METRIC_NAMES_PER_WRITER:
                self._curves[name] = curve
            return curve
        if logged.is_summary and not curve.is_summary:
            return None

        if curve.source is logged.source:
            is_new, replaces = True, logged.row is not None and logged.row == curve.row
            curve.is_overwritten |= replaces
        elif logged.step == curve.copy.step:
            # Two trackers agree on the step.
            curve.step_is_made_up = False
            is_more_exact = curve.source.rounds and not logged.source.rounds
            is_new, replaces = False, is_more_exact and _is_same(curve.copy, name, value)
        else:
            is_worse = logged.step_is_made_up and not curve.step_is_made_up
            is_new = logged.step > curve.highest_step and not is_worse
            replaces = is_new and curve.step_is_made_up and _is_same(curve.copy, name, value)

        if replaces and curve.copy.withdraw(name):
            curve.points -= 1
        elif is_new:
            curve.copy.hurry()  # Which also keeps the points in order.
        else:
            return None
        if is_new:
            curve.step_is_made_up = logged.step_is_made_up
        return curve

    def _extend(self, curve: _CopiedCurve, copy: TrackerCopy, *, is_summary: bool) -> None:
        has_risen, curve.copy = curve.copy is None or copy.step > curve.copy.step, copy
        if copy.step > curve.highest_step:
            curve.highest_step = copy.step
        curve.points += 1
        if has_risen and not is_summary:
            curve.rises += 1
            if curve is not self._leader or self._rises_since_leader:
                self._choose_leader(curve)

    def _queue(self, run: ActiveRun, copy: TrackerCopy) -> bool:
        run.steps.copied_ns = copy.time_ns
        if self._leader and self._leader.copy is copy:
            run.steps.copied = copy.step
        if not run.writer.admit(copy.size, ended=run.ended):
            for name in list(copy.values):
                copy.withdraw(name)
            return False
        run.writer.inbox.copies.append(copy)
        return True

    def _choose_leader(self, risen: _CopiedCurve) -> None:
        """The curve with most steps, or the first among equals, for as long as it goes on.

        Other curves count epochs, or samples, or have no step.
        """
        leader, since = self._leader, self._rises_since_leader
        count = since[risen] = since.get(risen, 0) + 1
        has_most = leader is None or leader is risen or risen.rises > leader.rises
        if has_most or count >= _RISES_TO_TAKE_OVER:
            self._leader = risen
            since.clear()


def time_within(run: ActiveRun, time_ns: int | None) -> int:
    """A time from outside the run would make it look older than it is, or alive for ever."""
    now_ns = time.time_ns()
    return time_ns if time_ns and run.start_ns <= time_ns <= now_ns else now_ns


def _is_same(copy: TrackerCopy, name: str, value: Any) -> bool:
    """To the precision of a float32. What a device has yet to deliver is taken to be."""
    if (earlier := copy.values.get(name)) is None:
        return False
    if isinstance(earlier, Pending) or isinstance(value, Pending):
        return True
    try:
        both_nan = math.isnan(earlier) and math.isnan(value)
        return both_nan or math.isclose(earlier, value, rel_tol=1e-6)
    except OverflowError:
        return False
