"""What can be said of a number over many steps, without working it out at each.

Rounding never reverses an order, so arithmetic on the bounds needs no margin.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Bounds(NamedTuple):
    """Whenever the number is known, it is within these. They are NaN if it never is."""

    low: float
    high: float
    may_be_unknown: bool = False

    @property
    def may_be_known(self) -> bool:
        return self.low == self.low


ANYTHING = Bounds(-math.inf, math.inf, may_be_unknown=True)
NEVER_KNOWN = Bounds(math.nan, math.nan, may_be_unknown=True)


def exactly(value: float) -> Bounds:
    return Bounds(value, value, value != value)


def negative(of: Bounds) -> Bounds:
    return Bounds(-of.high, -of.low, of.may_be_unknown)


def absolute(of: Bounds) -> Bounds:
    low, high = sorted((abs(of.low), abs(of.high)))
    return Bounds(0.0 if of.low < 0 < of.high else low, high, of.may_be_unknown)


def combine(apply: Callable[[float, float], float], left: Bounds, right: Bounds) -> Bounds:
    """For addition, subtraction and multiplication, whose extremes are at the corners."""
    if not (left.may_be_known and right.may_be_known):
        return NEVER_KNOWN
    if not math.isfinite(left.low + left.high + right.low + right.high):
        return ANYTHING
    corners = [apply(a, b) for a in (left.low, left.high) for b in (right.low, right.high)]
    return Bounds(min(corners), max(corners), left.may_be_unknown or right.may_be_unknown)


def divide(left: Bounds, right: Bounds) -> Bounds:
    if right.low <= 0 <= right.high:
        return ANYTHING if left.may_be_known and (right.low or right.high) else NEVER_KNOWN
    return combine(operator.truediv, left, right)


def average(series: Iterable[Bounds]) -> Bounds:
    """Of those that are known at each step, added up in this order."""
    parts = [part for part in series if part.may_be_known]
    if len(parts) < 2:
        return parts[0] if parts else NEVER_KNOWN
    if any(part.may_be_unknown for part in parts):
        return ANYTHING
    total = functools.reduce(functools.partial(combine, operator.add), parts)
    return divide(total, exactly(len(parts)))


def highest(series: Iterable[Bounds]) -> Bounds:
    """Of those that are known at each step."""
    parts = [part for part in series if part.may_be_known]
    if len(parts) < 2:
        return parts[0] if parts else NEVER_KNOWN
    floors = [part.low for part in parts if not part.may_be_unknown]
    low = max(floors) if floors else min(part.low for part in parts)
    return Bounds(low, max(part.high for part in parts), may_be_unknown=not floors)


def lowest(series: Iterable[Bounds]) -> Bounds:
    return negative(highest(map(negative, series)))
