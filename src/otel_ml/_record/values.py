"""What the caller's thread makes of a report that is not a flat dict of Python numbers."""

import numbers
import operator
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from otel_ml._base import limits
from otel_ml._base.health import Health
from otel_ml._record import device
from otel_ml._record.device import Pending, Refused

# Immutable, and readable as a double at any later time. NumPy's scalars join as they are seen.
READY: set[type] = {float, int, bool}


def whole_step(step: Any) -> int | None:
    """None if `step` is no whole number. A tensor on an accelerator is not read: that waits."""
    try:
        if "cpu" not in str(getattr(step, "device", "cpu")).lower():
            return None
        if isinstance(step, numbers.Real) and not isinstance(step, numbers.Integral):
            return int(float(step)) if float(step).is_integer() else None
        return operator.index(step)
    except Exception:
        return None


class FlatReport:
    """A report, flattened: the numbers known now, and those that a device has yet to compute."""

    def __init__(self, values: object, health: Health) -> None:
        self.ready: dict[Any, Any] = {}
        self.pending: dict[str, Pending] = {}
        self.skipped = 0
        self._health = health
        if isinstance(values, Mapping):
            self._add_all("", values, (id(values),))
        else:
            self._skip("report()", "bad_value", 'it takes a dict, such as {"loss": 0.5}')

    def _add_all(self, prefix: str, values: Mapping[Any, Any], parents: tuple[int, ...]) -> None:
        for key, value in list(values.items()):
            name = f"{prefix}{key}"
            try:
                self._add(name, value, parents)
            except Refused as refusal:
                self._skip(name, refusal.reason, str(refusal))
            except Exception as error:
                self._skip(name, "bad_value", f"{type(error).__name__}: {error}")

    def _add(self, name: str, value: Any, parents: tuple[int, ...]) -> None:
        if name in self.ready or name in self.pending:
            raise Refused("bad_name", "the report has two values of that name")
        if type(value) in READY:
            self.ready[name] = value
        elif isinstance(value, Mapping):
            if len(parents) >= limits.NESTING or id(value) in parents:
                raise Refused("bad_value", f"dicts nest at most {limits.NESTING} deep")
            self._add_all(f"{name}/", value, (*parents, id(value)))
        elif isinstance(number := _number(value), Pending):
            self.pending[name] = number
        else:
            self.ready[name] = number

    def _skip(self, name: str, reason: str, why: str) -> None:
        self.skipped += 1
        self._health.drop(reason)
        self._health.warn(f"value:{name:.200}", f"Skipped {name!r:.200}: {why}.")


def _number(value: Any) -> float | Pending:
    if isinstance(value, numbers.Real | Decimal):
        number = float(value)
        if type(value).__module__ == "numpy" and value.dtype.kind in "fiu":  # type: ignore[union-attr]
            READY.add(type(value))
        return number
    shape = getattr(value, "shape", None)
    if shape is None:
        raise Refused("bad_value", f"a metric must be a number, not {type(value).__name__}")
    if any(length != 1 for length in shape):
        raise Refused("bad_value", f"it has shape {tuple(shape)}; report its mean or one element")
    return device.read(value)
