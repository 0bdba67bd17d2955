"""A line's points as the page receives them."""

import math
from typing import Any, Literal

import numpy as np

from otel_ml._base.strict_json import strict
from otel_ml._read.arrow import Array, Columns

Axis = Literal["time", "step"]

_POSITIONS = 100_000  # Times are sent to about this fraction of a line's length.


@np.errstate(all="ignore")
def encode(line: Columns, axis: Axis, *, means: bool) -> dict[str, Any]:
    """`x` is `x0` plus `dx` times the running sum of `gaps`: steps, or Unix time in seconds."""
    x, digits = line[axis], _digits(line["value"])
    if axis == "time":
        unit = 10 ** max(3, int(math.log10(max(1, int(np.ptp(x)) // _POSITIONS))))
        ticks, first, dx = (x - x[0] + unit // 2) // unit, x[0] / 1e9, unit / 1e9
    else:
        ticks, first, dx = x - x[0], float(x[0]), 1
    encoded = {"x0": first, "dx": dx, "gaps": np.diff(ticks, prepend=0).tolist()}
    encoded["y"] = _rounded(line["value"], digits)
    if means and (line["weight"] > 1).any():
        encoded["means"] = _rounded(_means(line, ticks), digits)
    return encoded


def _means(line: Columns, x: Array) -> Array:
    """The points of a bucket share its mean, which would draw stairs."""
    means: Array = line["total"] / line["finite"]
    if (np.diff(x) < 0).any() or not np.isfinite(means).all():
        return means
    first = np.flatnonzero((np.diff(means, prepend=np.nan) != 0) | (line["weight"] <= 1))
    middles = np.add.reduceat(x, first) / np.diff(first, append=len(x))
    between: Array = np.interp(x, middles, means[first])
    return between


def _digits(values: Array) -> int:
    """Four significant digits, and more for a line that varies only in its later ones."""
    finite = values[np.isfinite(values)]
    if not len(finite) or not (spread := float(np.ptp(finite))):
        return 6
    return min(17, 4 + int(math.log10(max(1, float(np.abs(finite).max()) / spread))))


def _rounded(values: Array, digits: int) -> list[float | str]:
    return [strict(float(f"{value:.{digits}g}")) for value in values.tolist()]
