"""The numbers among all that a tracker can be given."""

import numbers
from collections.abc import Mapping
from typing import Any

from otel_ml._record.intake import Intake
from otel_ml._record.values import READY, FlatReport


def read_scalars(values: Mapping[str, Any], writer: Intake) -> dict[str, Any]:
    """Numbers, or their `Pending` copies. Images, tables and text are passed over quietly."""
    if READY.issuperset(map(type, values.values())):
        return dict(values)
    scalars = {name: value for name, value in values.items() if is_scalar(value)}
    report = FlatReport(scalars, writer.health)
    writer.refused += report.skipped
    return report.ready | report.pending


def is_scalar(value: Any) -> bool:
    """It reads no data."""
    if type(value) in READY:
        return True
    try:
        dtype = getattr(value, "dtype", None)
        if getattr(dtype, "kind", "f") in ("O", "S", "U", "M", "m") or "complex" in str(dtype):
            return False
        if isinstance(value, numbers.Real):
            return True
        return dtype is not None and all(length == 1 for length in value.shape)
    except Exception:
        return False
