"""The recent past of one series, in a fixed amount of memory."""

import bisect
import collections
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from otel_ml._alarms.engine import ranges
from otel_ml._alarms.engine.columns import Column
from otel_ml._alarms.engine.ranges import ANY, NEVER, Range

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
        self._put(max(time, self._latest), value, 1, value)

    def extend(self, column: Column) -> None:
        times, values, start = column.times, column.values, 0
        while start < len(values):
            number = self._number(max(times[start], self._latest))
            end = bisect.bisect_right(times, number * self._width, start)
            time = max(times[end - 1], self._latest)
            self._put(time, values[end - 1], end - start, self._fold(values[start:end]))
            start = end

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
        """Call `value` or `bounds` first."""
        base = self._base
        if base is None or base.time < self._unbroken:
            return False
        return now - self._span - base.time <= self._fresh

    def bounds(self, column: Column | None, first: int, last: int) -> tuple[Range, bool]:
        """What `value` can be from `first` to `last` as `column` comes in, and whether the window
        can be covered by then."""
        self._expire(first)
        edge = self._number(last) - BUCKETS
        if column and self._number(max(column.times[0], self._latest)) <= edge:
            return ANY, True
        leaving = list(itertools.takewhile(lambda bucket: bucket.number <= edge, self._buckets))
        staying = len(leaving) < len(self._buckets)
        if not self._buckets and not column:
            found = NEVER
        elif not staying:
            found = ANY
        elif self._function == "rate":
            found = self._rate_bounds(column, leaving)
        else:
            found = self._fold_bounds(column, leaving)
        if last - self._latest > self._fresh:
            found = found._replace(sure=False)
        return found, bool(self._base or leaving)

    def _fold_bounds(self, column: Column | None, leaving: list[_Bucket]) -> Range:
        count, total = self._totals()
        if leaving:
            count, total = self._sum(list(self._buckets)[len(leaving) :])
        loose = [column.low, column.high] if column else []
        if self._function != "mean":
            loose += [bucket.total for bucket in leaving]
            return ranges.around((total, self._fold([total, *loose])), True)
        loose += [bucket.total / bucket.count for bucket in leaving]
        more = sum(bucket.count for bucket in leaving) + (len(column.values) if column else 0)
        means = ((total + more * value) / (count + more) for value in loose)
        return ranges.around((total / count, *means), True)

    def _rate_bounds(self, column: Column | None, leaving: list[_Bucket]) -> Range:
        bases, last = [self._base, *leaving] if self._base else leaving, self._buckets[-1]
        values, times = [last.value], [last.time]
        if column:
            values += (column.low, column.high)
            times.append(max(column.times[-1], last.time))
        rise = ranges.around((v - base.value for v in values for base in bases), bool(self._base))
        run = ranges.around(((t - base.time) / 1e9 for t in times for base in bases), True)
        return ranges.combine("/", rise, run)

    def _number(self, time: int) -> int:
        return -(-time // self._width)

    def _put(self, time: int, value: float, count: int, total: float) -> None:
        self._latest, number = time, -(-time // self._width)
        if self._buckets and (bucket := self._buckets[-1]).number == number:
            bucket.count += count
            bucket.total, bucket.time, bucket.value = self._fold((bucket.total, total)), time, value
        elif self._base and self._base.number == number:  # It comes too late to be in the window.
            self._base.time, self._base.value = time, value
        else:
            self._buckets.append(_Bucket(number, count, total, time, value))
            self._closed = None
            self._expire(time)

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
