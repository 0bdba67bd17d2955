"""Counts an array's values into bins, where the array is.

Each way gives one vector: min, max, sum, sum of squares, the edges between bins, and the counts.
All are of the finite values. A value is in the bin that its own comparison with those edges gives.
"""

import functools
import itertools
import math
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from otel_ml._model.media import Bins
from otel_ml._record.media import arrays

BINS = 64
# Arrays are taken in pieces, which bounds the memory that is needed beside them.
HOST_PIECE = 1 << 16
DEVICE_PIECE = 1 << 21

_FRACTIONS = np.arange(1, BINS) / BINS


def _inner_edges(low: Any, high: Any, fractions: Any) -> Any:
    # In halves, because `high - low` may overflow.
    half = (high / 2 - low / 2) * fractions
    return low + half + half


def on_host(*given: Any) -> NDArray[np.float64]:
    """For NumPy arrays and CPU tensors. Sorting pieces is quicker than `np.histogram`."""
    low, high, total, squares = math.inf, -math.inf, 0.0, 0.0
    below = np.zeros(BINS + 1, np.int64)
    is_small = sum(math.prod(array.shape) for array in given) <= HOST_PIECE
    kept = list(_host_pieces(given)) if is_small else None
    with np.errstate(all="ignore"):
        for piece in kept or _host_pieces(given):
            least, most = float(piece.min()), float(piece.max())
            if not (math.isfinite(least) and math.isfinite(most)):
                finite = piece[np.isfinite(piece)]
                least, most = finite.min(initial=math.inf), finite.max(initial=-math.inf)
            low, high = min(low, float(least)), max(high, float(most))
        edges = _inner_edges(low, high, _FRACTIONS)
        for piece in kept or _host_pieces(given):
            values = np.sort(piece).astype(np.float64, copy=False)
            if not (math.isfinite(values[0]) and math.isfinite(values[-1])):
                values = values[np.isfinite(values)]
            below[1:-1] += values.searchsorted(edges)
            below[-1] += len(values)
            total += values.sum()
            squares += np.einsum("i,i", values, values)  # `dot` would wake BLAS's threads.
    return np.concatenate(([low, high, total, squares], edges, below[1:] - below[:-1]))


def _host_pieces(given: Iterable[Any]) -> Iterator[NDArray[Any]]:
    for view in itertools.chain.from_iterable(map(_small_views, given)):
        piece = arrays.as_numpy(arrays.filled(view)).ravel(order="K")
        # The shortest type that holds its values, of the two that NumPy sorts quickly.
        is_short = np.can_cast(piece.dtype, np.float32)
        yield piece.astype(np.float32 if is_short else np.float64, copy=False)


def _small_views(array: Any) -> Iterator[Any]:
    """Flattening it first would copy the whole of a slice, a broadcast or a file's mapping."""
    if (size := math.prod(array.shape)) <= HOST_PIECE:
        yield array
    elif not arrays.is_tensor(array) and array.ndim > 1 and array.flags.fnc:
        yield from _small_views(array.T)
    elif rows := HOST_PIECE // (size // len(array)):
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for at in range(len(array)):
            yield from _small_views(array[at])


def with_torch(*tensors: Any) -> Any:
    """For tensors that are not empty. It only queues work, whose shapes depend on no value.

    `histc`, `bincount` and indexing by a mask would each wait for the device.
    """
    torch = sys.modules["torch"]
    pieces = [piece for tensor in tensors for piece in tensor.reshape(-1).split(DEVICE_PIECE)]
    there = tensors[0].device
    lows, highs = [], []
    for piece in pieces:
        values = piece.to(torch.float64)
        lows.append(values.nan_to_num(math.inf, math.inf, math.inf).amin())
        highs.append(values.nan_to_num(-math.inf, -math.inf, -math.inf).amax())
    low, high = functools.reduce(torch.minimum, lows), functools.reduce(torch.maximum, highs)
    fractions = torch.arange(1, BINS, dtype=torch.float64, device=there) / BINS
    edges = _inner_edges(low, high, fractions)
    counts = torch.zeros(BINS, dtype=torch.int64, device=there)
    sums = []
    for piece in pieces:
        values = piece.to(torch.float64)
        zeroed = values.nan_to_num(0.0, 0.0, 0.0)
        places = torch.bucketize(zeroed, edges, right=True)
        counts.scatter_add_(0, places, (zeroed == values).long())
        sums.append(torch.stack([zeroed.sum(), zeroed.square().sum()]))
    figures = [torch.stack([low, high]), functools.reduce(torch.add, sums)]
    return torch.cat([*figures, edges, counts.to(torch.float64)])


def with_jax(array: Any) -> Any:
    """For an array that is not empty. Each new shape and type is compiled once."""
    jax = sys.modules["jax"]
    with jax.ensure_compile_time_eval():
        return _compiled(jax)(array)


@functools.cache
def _compiled(jax: Any) -> Any:
    jnp = jax.numpy

    def count(array: Any) -> Any:
        values = array.ravel().astype(float)  # float32, unless the user has enabled more.
        is_finite = jnp.isfinite(values)
        low = values.min(where=is_finite, initial=math.inf)
        high = values.max(where=is_finite, initial=-math.inf)
        edges = _inner_edges(low, high, _FRACTIONS)
        zeroed = jnp.where(is_finite, values, 0)
        places = jnp.searchsorted(edges, zeroed, side="right")
        counts = jnp.zeros(BINS, jnp.uint32).at[places].add(is_finite.astype(jnp.uint32))
        figures = jnp.stack([low, high, zeroed.sum(), jnp.square(zeroed).sum()])
        # The counts stay integers, as float32 is not exact past 2**24.
        return jnp.concatenate([figures, edges]), counts

    return jax.jit(count)


def bins_of(vector: NDArray[Any], size: int) -> Bins:
    """`size` is the number of values that the array had."""
    low, high, total, squares, *rest = vector.tolist()
    inner, found = rest[: BINS - 1], list(map(int, rest[BINS - 1 :]))
    non_finite = size - sum(found)
    if non_finite == size:
        return Bins([], [], 0.0, 0.0, 0.0, 0.0, non_finite)
    if low == high:
        margin, largest = max(0.5, math.ulp(low)), sys.float_info.max
        edges = [max(low - margin, -largest), min(high + margin, largest)]
        return Bins(edges, [sum(found)], low, high, total, squares, non_finite)
    if all(map(operator.lt, [low, *inner], [*inner, high])):
        return Bins([low, *inner, high], found, low, high, total, squares, non_finite)
    edges, counts = [low], [found[0]]
    for edge, count in zip(inner, found[1:], strict=True):
        if edges[-1] < edge < high:
            edges.append(edge)
            counts.append(count)
        else:  # The range holds fewer floats than there are bins.
            counts[-1] += count
    return Bins([*edges, high], counts, low, high, total, squares, non_finite)
