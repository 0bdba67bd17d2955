"""Numbers in columns, grouped into series, with an index that summarises each series.

The index has a row per series, of which a name may have several in one stream: `name`, `stream`
and `label` (ids in the catalogue), `offset` and `count` (its place in the data), and the figures
of `summarise`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from otel_ml._read.arrow import Array, Columns, take

DATA = {"order": np.int64, "step": np.int64, "time": np.int64, "value": np.float64}


def no_data() -> Columns:
    return {name: np.empty(0, dtype) for name, dtype in DATA.items()}


def starts_of(counts: Array) -> Array:
    return np.asarray(np.cumsum(counts) - counts)


def spans_to_rows(offsets: Array, counts: Array) -> Array:
    """The row numbers of the given stretches, one after another."""
    return np.asarray(np.repeat(offsets - starts_of(counts), counts) + np.arange(counts.sum()))


def first_extreme(values: Array, counts: Array, pick: np.ufunc) -> Array:
    """Where each group's minimum or maximum first occurs. No group is empty, no value NaN."""
    starts = starts_of(counts)
    hits = np.flatnonzero(values == np.repeat(pick.reduceat(values, starts), counts))
    return hits[np.searchsorted(hits, starts)]


def summarise(data: Columns, counts: Array) -> Columns:
    """Figures of consecutive groups. `min` and `max` are infinite where no value is finite."""
    step, time, value = data["step"], data["time"], data["value"]
    starts, finite = starts_of(counts), np.isfinite(value)
    ends = starts + counts - 1
    figures = {
        "count": counts,
        "nonfinite": np.add.reduceat(~finite, starts, dtype=np.int64),
        "lowest_step": np.minimum.reduceat(step, starts),
        "highest_step": np.maximum.reduceat(step, starts),
        "first_time": time[starts],
        "last": value[ends],
        "last_step": step[ends],
        "last_time": time[ends],
        "last_order": data["order"][ends],
    }
    for name, pick, filler in (("min", np.minimum, np.inf), ("max", np.maximum, -np.inf)):
        masked = value if finite.all() else np.where(finite, value, filler)
        at = first_extreme(masked, counts, pick)
        figures[name], figures[f"{name}_step"] = masked[at], step[at]
    return figures


class SeriesGroup(NamedTuple):
    """Series that share their rows: `values` has a column per name."""

    names: Sequence[int]
    stream: int
    label: int
    order: Array
    step: Array
    time: Array
    values: Array


def lay_out(groups: Sequence[SeriesGroup]) -> tuple[Columns, Columns]:
    """The index and the data. Series of one name lie together, so that they are read together."""
    widths = [len(group.names) for group in groups]
    name = np.array([name for group in groups for name in group.names], np.int64)
    shared = np.array([(g.stream, g.label, len(g.order)) for g in groups], np.int64)
    stream, label, counts = np.repeat(shared.reshape(-1, 3), widths, axis=0).T
    data = {column: np.empty(counts.sum(), dtype) for column, dtype in DATA.items()}
    at = 0
    for group, width in zip(groups, widths, strict=True):
        in_order = (group.order[1:] >= group.order[:-1]).all()
        rows = slice(None) if in_order else np.argsort(group.order, kind="stable")
        here = {c: a[at : at + group.values.size].reshape(width, -1) for c, a in data.items()}
        np.add(group.order[rows], np.arange(width)[:, None], out=here["order"])
        here["step"][:], here["time"][:] = group.step[rows], group.time[rows]
        here["value"][:] = group.values[rows].T
        at += group.values.size
    index = {"name": name, "stream": stream, "label": label, **summarise(data, counts)}
    if (name[1:] < name[:-1]).any():
        by_name = np.argsort(name, kind="stable")
        data = take(data, spans_to_rows(starts_of(counts)[by_name], counts[by_name]))
        index = take(index, by_name)
    return {**index, "offset": starts_of(index["count"])}, data


def order_within_stream(data: Columns) -> Array | None:
    """The permutation that puts points in the order reported, or None if they are in it.

    It goes by sequence numbers, which hold when the clock is set back.
    """
    order = data["order"]
    return None if (order[1:] >= order[:-1]).all() else np.argsort(order, kind="stable")


def reported_order(data: Columns, clock_lag_ns: Array) -> Array | None:
    """Like `order_within_stream`. Streams are merged by time, plus each one's lag."""
    stream = data["stream"]
    if not len(stream) or (stream == stream[0]).all():
        return order_within_stream(data)
    by_stream = np.lexsort((data["order"], stream))
    stream, time = stream[by_stream], data["time"][by_stream]
    if clock_lag_ns.any():
        time += clock_lag_ns[stream]
    for piece in np.split(time, np.flatnonzero(np.diff(stream)) + 1):
        np.maximum.accumulate(piece, out=piece)
    return by_stream[np.argsort(time, kind="stable")]
