"""The recent past of one series, in a fixed amount of memory."""

import collections
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# A window drops its oldest values a sixtieth at a time, so it never holds one that is too old.
BUCKETS = 60

_FOLDS: dict[str, Callable[[Any], float]] = {
    "min": min,
    "max": max,
    "mean": sum,
    "rate": lambda values: 0.0,
}


@dataclass(slots=True)
class _Bucket:
    number: int
    count: int
    total: float  # The sum, or the extreme.
    time: int  # Of its last value.
    value: float


class Window:
    """Times are in nanoseconds, and `now` never goes back. NaN must not be added.

    It is *covered* once a value has left it. With `fresh_ns`, that value and the latest one must
    each have been that fresh at their end of the window.
    """

    def __init__(self, function: str, span_ns: int, fresh_ns: float) -> None:
        self._function, self._fold = function, _FOLDS[function]
        self._span, self._width, self._fresh = span_ns, span_ns // BUCKETS, fresh_ns
        self._buckets: collections.deque[_Bucket] = collections.deque()
        self._base: _Bucket | None = None  # The last to have left.
        self._closed: tuple[int, float] | None = None  # Count and total of all but the last.
        self._latest = self._unbroken = 0  # The latter: since when there has been no gap.

    def add(self, time: int, value: float) -> None:
        if time - self._latest > self._fresh:
            self._unbroken = time
        time = self._latest = max(time, self._latest)
        number = -(-time // self._width)
        if self._buckets and (bucket := self._buckets[-1]).number == number:
            bucket.count += 1
            bucket.total, bucket.time, bucket.value = self._fold((bucket.total, value)), time, value
        elif self._base and self._base.number == number:  # It comes too late to be in the window.
            self._base.time, self._base.value = time, value
        else:
            self._buckets.append(_Bucket(number, count=1, total=value, time=time, value=value))
            self._closed = None
            self._expire(time)

    def value(self, now: int) -> float:
        """NaN if it is empty or stale, covered or not."""
        self._expire(now)
        if not self._buckets or now - self._latest > self._fresh:
            return math.nan
        if self._function == "rate":
            last, base = self._buckets[-1], self._base
            return (last.value - base.value) / ((last.time - base.time) / 1e9) if base else math.nan
        count, total = self._totals()
        return total / count if self._function == "mean" else total

    def covered(self, now: int) -> bool:
        """Call `value` first."""
        base = self._base
        if base is None or base.time < self._unbroken:
            return False
        return now - self._span - base.time <= self._fresh

    def _expire(self, now: int) -> None:
        edge = -(-now // self._width) - BUCKETS
        while self._buckets and self._buckets[0].number <= edge:
            self._base, self._closed = self._buckets.popleft(), None

    def _totals(self) -> tuple[int, float]:
        last = self._buckets[-1]
        if len(self._buckets) == 1:
            return last.count, last.total
        if self._closed is None:
            self._closed = self._sum(list(self._buckets)[:-1])
        return self._closed[0] + last.count, self._fold((self._closed[1], last.total))

    def _sum(self, buckets: Sequence[_Bucket]) -> tuple[int, float]:
        return sum([b.count for b in buckets]), self._fold([b.total for b in buckets])
