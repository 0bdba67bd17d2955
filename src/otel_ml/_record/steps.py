"""The step of a report: the one that was given, or the one that comes next."""

import math
import numbers
import operator
from typing import Any

from otel_ml._base import limits
from otel_ml._model.records import RunKey
from otel_ml._record.inbox import Report
from otel_ml._record.scalars import Refused, read_on_host, unwrap

_LOWEST, _HIGHEST = limits.STEP_RANGE[0], limits.STEP_RANGE[-1]
_MAX_NAME_SETS = 1000
_BEFORE_ANY: Report = (RunKey("", "", 0), 0, -1, None, {})


def read_step(step: Any) -> int | float:
    """An int if `step` is a whole number in any of its forms. Raises Refused."""
    try:
        number = step if isinstance(step, str) else read_on_host(unwrap(step))
        if isinstance(number, numbers.Integral):
            return operator.index(number)
        if isinstance(number, str) and number.strip().removeprefix("-").isdecimal():
            return int(number)
        real = float(number)
        # A step that is worked out in floats, such as 0.1 * 30, is a little off.
        return round(real) if math.isclose(real, round(real), rel_tol=1e-12) else real
    except Exception:
        # The text of an array on a device would wait for it.
        shown = f"{step!r:.40}" if isinstance(step, str | float) else f"a {type(step).__name__}"
        raise Refused("bad_value", f"this one is {shown}") from None


def whole_step(step: Any) -> int | None:
    """None if `step` is no whole number. A tensor on an accelerator is not read: that waits."""
    try:
        number = read_step(step)
    except Refused:
        return None
    return number if isinstance(number, int) else None


class StepCounter:
    """Follows one run's reports. Any thread may use it, and it takes no lock.

    Callers that have a step set `last` themselves, after `go_back` if the step is lower.
    """

    __slots__ = ("_aside", "_highest_given", "_next_of", "copied", "copied_ns", "last", "timed")

    def __init__(self, last_step: int | None = None) -> None:
        self.last = _BEFORE_ANY if last_step is None else (*_BEFORE_ANY[:2], last_step, None, {})
        # The step under way, where a hook or a callback times every step and reports may be few.
        self.timed: int | None = None
        # The last step of the loop, as it shows in what the script gives to another tracker.
        self.copied: int | None = None
        self.copied_ns = 0  # When anything was last copied.
        self._highest_given = _LOWEST
        # The next free step by group and names, in a list so that it can be changed in place.
        self._next_of: dict[tuple[Any, ...], list[int]] = {}
        self._aside: tuple[int, int] | None = None  # A report's step, and the loop's own.

    @property
    def last_step(self) -> int | None:
        return None if self.last is _BEFORE_ANY else int(self.last[2])

    @property
    def under_way(self) -> int | None:
        """The step that a timer belongs to, or None before the first report."""
        if (step := self.last_step) is None:
            return None
        if (aside := self._aside) and aside[0] == step:
            step = aside[1]
        return min(step + 1, _HIGHEST)

    @property
    def current(self) -> int | None:
        """The step that a stack sample belongs to."""
        if self.timed is not None:
            return self.timed
        if self.last is _BEFORE_ANY and self.copied is not None:
            return min(self.copied + 1, _HIGHEST)
        return self.under_way

    def last_of_loop(self) -> int | None:
        """The script's own reports count first. Copies come last, as they may count epochs."""
        if self.last is not _BEFORE_ANY:
            return self.last_step
        return self.timed - 1 if self.timed else self.copied

    def go_back(self, step: int, group: Any, values: dict[Any, Any]) -> None:
        """Other names at a lower step, such as an epoch's results, do not take the loop back."""
        *_, last_step, last_group, last_values = self.last
        if self._aside and self._aside[0] == last_step:
            self._aside = (step, self._aside[1])
        elif self.last is _BEFORE_ANY or (group, set(values)) == (last_group, set(last_values)):
            self._aside = None
        else:
            self._aside = (step, last_step)
            free = self._free_step_of(last_group, last_values)
            if free[0] <= last_step:
                free[0] = last_step + 1
            self._highest_given = max(self._highest_given, last_step)

    def stamp(self, subject: RunKey, time_ns: int, group: Any, values: dict[Any, Any]) -> Report:
        """A report at the next step. No name is given a step that it has had from here before."""
        lowest = self._after_given(group, values) if self.last[2] < self._highest_given else _LOWEST
        free = self._free_step_of(group, values)
        # No call, and no `if`: another thread could run there, and take the same step.
        step = self.last[2] + 1
        step += (lowest - step) * (step < lowest)
        step += (free[0] - step) * (step < free[0])
        step -= (step - _HIGHEST) * (step > _HIGHEST)
        free[0] = step + 1
        self._highest_given += (step - self._highest_given) * (step > self._highest_given)
        self.last = report = (subject, time_ns, step, group, values)
        return report

    def _free_step_of(self, group: Any, values: dict[Any, Any]) -> list[int]:
        if len(self._next_of) > _MAX_NAME_SETS:
            self._next_of = {}
        return self._next_of.setdefault((group, *values), [_LOWEST])

    def _after_given(self, group: Any, values: dict[Any, Any]) -> int:
        """The first step that none of these names has had, alone or beside others."""
        step = self.last[2] + 1
        for key, (free,) in self._next_of.copy().items():
            if free > step and key[0] == group and not values.keys().isdisjoint(key[1:]):
                step = free
        return int(step)
