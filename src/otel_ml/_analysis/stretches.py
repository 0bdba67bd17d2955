"""Finds where a noisy series stays high."""

import numpy as np

from otel_ml._analysis.timeline import Timeline
from otel_ml._read.arrow import Array

_MAX_SEARCHES = 60
_SLOWER = 0.2


def find(excess: Array, scale: Array, level: float, window: int) -> list[slice]:
    """The stretches, in order, in which `excess` stays above `level` times `scale`.

    Each window of values has one vote, so that a few spikes do not make a stretch.
    """
    if len(excess) < 3 or not (excess > level * scale).any():
        return []
    votes = np.clip(_moving(excess, window) / (level * _moving(scale, window) + 1e-12) - 1, -1, 1)
    if not (votes > 0).any():
        return []
    found, left = [], [(0, len(votes))]
    for _ in range(_MAX_SEARCHES):
        if not left:
            break
        low, high = left.pop(int(np.argmax([high - low for low, high in left])))
        part, total = _richest(votes, low, high)
        if total < max(2.5, 1.25 * window):
            continue
        lull, depth = _richest(-votes, part.start, part.stop)
        if depth > max(3 * window, 4, 0.1 * (part.stop - part.start)):
            left += [(low, lull.start), (lull.stop, high)]
            continue
        near = (max(low, part.start - window), min(high, part.stop + window))
        part = _sharpen(excess, scale, part, *near)
        if part.stop - part.start >= max(3, window):
            found.append(part)
        left += [(low, part.start), (max(part.stop, low + 1), high)]
    return sorted(found, key=lambda part: part.start)


def slow(line: Timeline, rows: Array) -> list[Array]:
    """The stretches of these intervals that are slower than the quickest of them."""
    scale = line.pace(rows, 0.15) * line.size[rows]
    return [rows[part] for part in find(line.spent[rows] - scale, scale, _SLOWER, line.window)]


def quick_opening(line: Timeline, rows: Array) -> Array:
    """The first of these intervals, if they open the run and are quicker than is usual for all."""
    scale = line.pace(rows) * line.size[rows]
    first = next(iter(find(scale - line.spent[rows], scale, _SLOWER, line.window)), None)
    if first is None or rows[first.start] > line.rows[0] + line.window:
        return rows[:0]
    return rows[first]


def is_steady(excess: Array, window: int) -> bool:
    """Whether a sum is clearly above 0, and not through its largest few values."""
    width = max(1, min(window, len(excess) // 8))
    excess = excess[: len(excess) // width * width].reshape(-1, width).sum(axis=1)
    body = np.sort(excess)[: len(excess) - max(1, len(excess) // 50)]
    clear = body.mean() * np.sqrt(len(body)) > 4 * body.std()
    return bool(clear and body.sum() > 0.4 * excess.sum())


def runs_of(flags: Array) -> list[slice]:
    """Each row of consecutive true values."""
    if not np.count_nonzero(flags):
        return []
    changes = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return [slice(start, stop) for start, stop in changes.reshape(-1, 2).tolist()]


def _moving(values: Array, window: int) -> Array:
    if window == 1:
        return values
    totals = np.cumsum(np.append(0.0, values))
    sums: Array = totals[window:] - totals[:-window]
    places = np.arange(len(values)) - window // 2
    return sums.take(places, mode="clip") if len(sums) else values


def _richest(values: Array, low: int, high: int) -> tuple[slice, float]:
    """The stretch between `low` and `high` that has the largest sum, and that sum."""
    totals = np.cumsum(np.append(0.0, values[low:high]))
    gains = totals - np.minimum.accumulate(totals)
    stop = int(gains.argmax())
    return slice(low + int(totals[: stop + 1].argmin()), low + stop), float(gains[stop])


def _sharpen(excess: Array, scale: Array, part: slice, low: int, high: int) -> slice:
    """Put the edges where the values pass half of the stretch's own height."""
    top = np.quantile(excess[part], 0.97)
    height = np.minimum(excess[part], top).sum() / max(scale[part].sum(), 1e-12)
    gains = np.clip(excess[low:high], -top, top) - height / 2 * scale[low:high]
    sharp, total = _richest(gains, 0, high - low)
    return slice(low + sharp.start, low + sharp.stop) if total > 0 else part
