"""The recent past of one series, in a fixed amount of memory."""

import bisect
import collections
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from otel_ml._alarms.engine import bounds
from otel_ml._alarms.engine.bounds import ANYTHING, NEVER_KNOWN, Bounds
from otel_ml._alarms.engine.stretch import Column

# A window drops its oldest values a sixtieth at a time, so it never holds one that is too old.
BUCKETS = 60
# Far more than a sum of a block's values can be off by, as a share of their magnitudes' sum.
_ROUNDING = 1e-9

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

    def add_bucket(self, column: Column, start: int) -> int:
        """Add the value at `start`, and those after it in the same bucket. Returns their end."""
        self.add(column.times[start], column.values[start])
        if not self._buckets:
            return start + 1
        bucket = self._buckets[-1]
        limit = min(bucket.number * self._width, self._latest + self._fresh)
        end = bisect.bisect_right(column.times, limit, start + 1)
        if values := column.values[start + 1 : end]:
            if self._function == "mean":
                # From Python 3.12 on, `sum` would round otherwise than `add` does.
                bucket.total = functools.reduce(operator.add, values, 0.0 + bucket.total)
            else:
                bucket.total = self._fold((bucket.total, self._fold(values)))
            self._latest = max(self._latest, column.times[end - 1])
            bucket.count += len(values)
            bucket.time, bucket.value = self._latest, values[-1]
        return end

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

    def bounds(self, now: int, until: int, coming: Column | None) -> Bounds:
        """Of `value` from `now` to `until`, while the values in `coming` are added."""
        self._expire(now)
        if not coming and (not self._buckets or now - self._latest > self._fresh):
            return NEVER_KNOWN
        edge, buckets = self._edge(until), list(self._buckets)
        if not buckets or buckets[-1].number <= edge:
            return ANYTHING
        # So the last bucket stays, and all that is coming.
        leaving = 0
        while buckets[leaving].number <= edge:
            leaving += 1
        if self._function == "rate":
            found = self._bounds_of_rate(buckets[:leaving], coming)
        elif self._function == "mean":
            found = _bounds_of_mean(buckets, leaving, coming)
        else:
            totals = [bucket.total for bucket in buckets]
            ends = (*totals[:leaving], *(coming.extremes() if coming else ()))
            staying = self._fold(totals[leaving:])
            furthest = self._fold((staying, *ends))
            found = Bounds(min(staying, furthest), max(staying, furthest))
        return found._replace(may_be_unknown=True) if until - self._latest > self._fresh else found

    def if_covered(self, found: Bounds, until: int) -> Bounds:
        """What `bounds` has just found, but unknown while the window is not covered."""
        if self.covered(until):
            return found
        if self._base is None and self._buckets and self._buckets[0].number > self._edge(until):
            return NEVER_KNOWN
        return found._replace(may_be_unknown=True)

    def _bounds_of_rate(self, leaving: list[_Bucket], coming: Column | None) -> Bounds:
        if not (bases := [self._base, *leaving] if self._base else leaving):
            return NEVER_KNOWN
        firsts = [base.value for base in bases]
        lasts = [self._buckets[-1].value, *(coming.extremes() if coming else ())]
        first = Bounds(min(firsts), max(firsts), may_be_unknown=self._base is None)
        change = bounds.combine(operator.sub, Bounds(min(lasts), max(lasts)), first)
        latest = max(self._latest, coming.times[-1]) if coming else self._latest
        seconds = Bounds((self._latest - bases[-1].time) / 1e9, (latest - bases[0].time) / 1e9)
        return bounds.divide(change, seconds)

    def _edge(self, now: int) -> int:
        """The number of the last bucket that has left by then."""
        return -(-now // self._width) - BUCKETS

    def _expire(self, now: int) -> None:
        edge = self._edge(now)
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


def _bounds_of_mean(buckets: list[_Bucket], leaving: int, coming: Column | None) -> Bounds:
    """It moves furthest if all that comes is the lowest value, or all the highest."""
    totals, counts = [bucket.total for bucket in buckets], [bucket.count for bucket in buckets]
    more, (low, high) = (len(coming.values), coming.extremes()) if coming else (0, (0, 0))
    magnitude = sum(map(abs, totals)) + more * max(abs(low), abs(high))
    if not math.isfinite(2 * magnitude):
        return ANYTHING
    margin, means = _ROUNDING * magnitude, list[float]()
    for gone in range(leaving + 1):
        total, count = sum(totals[gone:]), sum(counts[gone:])
        means += (total - margin) / count, (total - margin + more * low) / (count + more)
        means += (total + margin) / count, (total + margin + more * high) / (count + more)
    return Bounds(min(means), max(means))
