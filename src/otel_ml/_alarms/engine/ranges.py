"""What a number can be at the moments of one block, without going through them."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Range(NamedTuple):
    """Whenever the number is known it lies in here. If `sure`, it is always known."""

    low: float
    high: float
    sure: bool = False

    @property
    def never(self) -> bool:
        return self.low > self.high


ANY = Range(-math.inf, math.inf)
NEVER = Range(math.inf, -math.inf)


def _divide(left: float, right: float) -> float:
    return left / right if right else math.nan


ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
}


def around(values: Iterable[float], sure: bool) -> Range:
    listed = list(values)
    if not math.isfinite(sum(listed)):
        return ANY
    return Range(min(listed), max(listed), sure) if listed else NEVER


def exactly(value: float) -> Range:
    return NEVER if math.isnan(value) else Range(value, value, True)


def mean_of(parts: Iterable[Range]) -> Range:
    """For an average, or an extreme, of those parts that are known."""
    known = [part for part in parts if not part.never]
    if not known:
        return NEVER
    low, high, sure = around((end for p in known for end in p[:2]), any(p.sure for p in known))
    slack = 1e-9 * max(abs(low), abs(high))  # Sums round differently in bulk.
    return Range(low - slack, high + slack, sure)


def combine(sign: str, left: Range, right: Range) -> Range:
    if left.never or right.never:
        return NEVER
    if not math.isfinite(sum(left[:2] + right[:2])) or (
        sign == "/" and right.low <= 0 <= right.high
    ):
        return ANY
    corners = (ARITHMETIC[sign](a, b) for a in left[:2] for b in right[:2])
    return around(corners, left.sure and right.sure)


def negate(part: Range) -> Range:
    return Range(-part.high, -part.low, part.sure)


def absolute(part: Range) -> Range:
    if part.never:
        return NEVER
    return Range(max(0.0, part.low, -part.high), max(-part.low, part.high), part.sure)
