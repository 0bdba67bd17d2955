"""The points to draw for a series, read from the store as rarely as can be.

An outline is a whole series, thinned. It is extended as points arrive, and answers every view
but a close zoom.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from otel_ml._read import series
from otel_ml._read.arrow import Array, Columns
from otel_ml._read.part import Numeric
from otel_ml._read.store import Store
from otel_ml._ui import thin
from otel_ml._ui.memo import Memo

BUCKETS = 2048
_KEPT_POINTS = 4_000_000  # 48 bytes each.
_BATCH_POINTS = 2_000_000
_PLACE = ("part", "offset", "count")


class ChartSeries(NamedTuple):
    kind: Numeric
    name: int
    stream: int
    label: int
    rate: bool  # A counter, shown as its change per second.


class ChartRange(NamedTuple):
    """Inclusive bounds; times in nanoseconds."""

    since: float = -np.inf
    until: float = np.inf
    first_step: float = -np.inf
    last_step: float = np.inf

    def cut(self, line: Columns) -> Columns:
        if self == ChartRange():
            return line
        inside = np.ones(len(line["value"]), bool)
        for x, low, high in ((line["time"], *self[:2]), (line["step"], *self[2:])):
            # A window may fall between two points, and still shows the line that joins them.
            crosses = (x[:-1] < low) & (x[1:] > high)
            within = thin.with_neighbours((x >= low) & (x <= high))
            inside &= within | np.append(crosses, False) | np.append(False, crosses)
        return series.take(line, inside)

    def touches(self, rows: Columns) -> Array:
        timely = (rows["last_time"] >= self.since) & (rows["first_time"] <= self.until)
        steps = (rows["highest_step"] >= self.first_step) & (rows["lowest_step"] <= self.last_step)
        touched: Array = timely & steps
        return touched


class _Outline(NamedTuple):
    line: Columns
    readings: int
    last_order: int


# Each series with its rows of the store's index, in part order.
Wanted = dict[ChartSeries, Columns]


class Outlines:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._whole: Memo[_Outline] = Memo(_KEPT_POINTS, lambda kept: len(kept.line["value"]) + 32)
        self._close: Memo[Columns] = Memo(_KEPT_POINTS // 4, lambda line: len(line["value"]) + 32)

    def lines(self, wanted: Wanted, window: ChartRange, buckets: int) -> dict[ChartSeries, Columns]:
        """What lies in `window`: every point, or enough of them to fill `buckets`."""
        found, coarse, keys = {}, {}, {}
        for one, outline in self._outlines(wanted).items():
            found[one] = part = window.cut(outline.line)
            size = len(part["value"])
            if size and size < 4 * buckets and (part["weight"] != 1).any():
                near = series.take(wanted[one], thin.with_neighbours(window.touches(wanted[one])))
                keys[one] = (one, window, buckets, int(near["count"].sum()))
                if (known := self._close.get(keys[one])) is not None:
                    found[one] = known
                elif size < len(outline.line["value"]) and len(near["count"]):
                    coarse[one] = near
        for one, data in self._read(coarse):
            line = thin.thin(window.cut(_points(one, data)), 2 * buckets)
            found[one] = self._close.put(keys[one], line)
        return found

    def _outlines(self, wanted: Wanted) -> dict[ChartSeries, _Outline]:
        found, grown, fresh = {}, {}, {}
        for one, rows in wanted.items():
            if (known := self._whole.get(one)) is None:
                fresh[one] = rows
                continue
            found[one] = known
            if known.readings != rows["count"].sum():
                grown[one] = _after(rows, known.readings - 1)
        for one, data in self._read(grown):
            known, order = found[one], data["order"]
            # The last known point is read again: files from S3 can arrive out of order.
            if order[0] != known.last_order or (order[1:] < order[:-1]).any():
                fresh[one] = wanted[one]
                continue
            new = _points(one, data)
            if not one.rate:
                new = {name: values[1:] for name, values in new.items()}
            line = series.concatenate([known.line, new])
            if len(line["value"]) > 4 * BUCKETS:
                line = thin.thin(line, BUCKETS)
            outline = _Outline(line, known.readings + len(order) - 1, int(order[-1]))
            found[one] = self._whole.put(one, outline)
        for one, data in self._read(fresh):
            line, order = thin.thin(_points(one, data), BUCKETS), data["order"]
            # Copies, or each outline would keep its whole batch alive.
            line = {name: values.copy() for name, values in line.items()}
            found[one] = self._whole.put(one, _Outline(line, len(order), int(order.max())))
        return found

    def _read(self, wanted: Wanted) -> Iterator[tuple[ChartSeries, Columns]]:
        """In batches, because each part's file is opened once for a batch."""
        batch, size = [], 0
        for one, rows in wanted.items():
            batch.append(one)
            size += rows["count"].sum()
            if size >= _BATCH_POINTS:
                yield from self._read_batch(batch, wanted)
                batch, size = [], 0
        if batch:
            yield from self._read_batch(batch, wanted)

    def _read_batch(
        self, batch: Sequence[ChartSeries], wanted: Wanted
    ) -> Iterator[tuple[ChartSeries, Columns]]:
        rows = {name: np.concatenate([wanted[one][name] for one in batch]) for name in _PLACE}
        owner = np.repeat(np.arange(len(batch)), [len(wanted[one]["count"]) for one in batch])
        by_part = np.argsort(rows["part"], kind="stable")
        rows, owner = series.take(rows, by_part), owner[by_part]
        data, ends = self._store.data(batch[0].kind, rows), np.cumsum(rows["count"])
        for number, one in enumerate(batch):
            mine = zip(ends[owner == number], rows["count"][owner == number], strict=True)
            pieces = [{n: v[end - count : end] for n, v in data.items()} for end, count in mine]
            yield one, series.concatenate(pieces)


def by_series(kind: Numeric, index: Columns, *, rate: bool = False) -> Wanted:
    """Sorts the rows of an index by the series that they belong to."""
    rows: dict[ChartSeries, list[int]] = {}
    ids = zip(*(index[name].tolist() for name in ("name", "stream", "label")), strict=True)
    for row, (name, stream, label) in enumerate(ids):
        rows.setdefault(ChartSeries(kind, name, stream, label, rate), []).append(row)
    return {one: series.take(index, np.array(some)) for one, some in rows.items()}


def _after(rows: Columns, skipped: int) -> Columns:
    skip = np.clip(skipped - series.starts_of(rows["count"]), 0, rows["count"])
    rest = {"part": rows["part"], "offset": rows["offset"] + skip, "count": rows["count"] - skip}
    return series.take(rest, rest["count"] > 0)


@np.errstate(all="ignore")
def _points(one: ChartSeries, data: Columns) -> Columns:
    if (data["order"][1:] < data["order"][:-1]).any():
        data = series.take(data, np.argsort(data["order"], kind="stable"))
    step, time, value = data["step"], data["time"], data["value"]
    if one.rate:
        # A counter that falls has been reset.
        value = np.maximum(np.diff(value), 0) / np.maximum(np.diff(time) / 1e9, 1e-3)
        step, time = step[1:], time[1:]
    return thin.points(step, time, value)
