"""What the caller's thread makes of a report that is not a flat dict of Python numbers."""

import numbers
from collections.abc import Mapping
from typing import Any

from otel_ml._base import limits
from otel_ml._base.health import Health
from otel_ml._model import configs
from otel_ml._record import device
from otel_ml._record.blocks import name_of
from otel_ml._record.device import Pending
from otel_ml._record.media.value import RichValue, Snapshot, snapshot_of
from otel_ml._record.scalars import Refused

# Immutable, and readable as a double at any later time. NumPy's scalars join as they are seen.
READY: set[type] = {float, int, bool}


class FlatReport:
    """A report, flattened: the numbers known now, those that a device owes, and rich values."""

    def __init__(self, values: object, health: Health) -> None:
        self.ready: dict[Any, Any] = {}
        self.pending: dict[str, Pending] = {}
        self.media: dict[str, Snapshot] = {}
        self.skipped = 0
        self._health = health
        if (entries := _entries_of_report(values)) is not None:
            self._add_all("", entries, (id(values),))
        else:
            self._skip("report()", "bad_value", 'it takes a dict, such as {"loss": 0.5}')

    def _add_all(self, prefix: str, entries: configs.Entries, parents: tuple[int, ...]) -> None:
        for key, value in entries:
            name = name_of(prefix, key)
            try:
                self._add(name, value, parents)
            except Refused as refusal:
                self._skip(name, refusal.reason, str(refusal))
            except Exception as error:
                self._skip(name, "bad_value", f"{type(error).__name__}: {error}")

    def _add(self, name: str, value: Any, parents: tuple[int, ...]) -> None:
        if name in self.ready or name in self.pending or name in self.media:
            raise Refused("bad_name", "the report has two values of that name")
        if type(value) in READY:
            self.ready[name] = value
        elif device.is_plain_tensor(value):  # The usual loss, which none of the next three can be.
            self._add_number(name, device.read(value))
        elif isinstance(value, RichValue):
            self.media[name] = snapshot_of(value)
        elif isinstance(value, configs.UnreadableSetting):
            raise value.error
        elif (entries := _entries(value)) is not None:
            if len(parents) >= limits.NESTING or id(value) in parents:
                raise Refused("bad_value", f"dicts nest at most {limits.NESTING} deep")
            self._add_all(f"{name}/", entries, (*parents, id(value)))
        else:
            self._add_number(name, _number(value))

    def _add_number(self, name: str, number: float | Pending) -> None:
        if type(number) is not float and isinstance(number, Pending):
            self.pending[name] = number
        else:
            self.ready[name] = number

    def _skip(self, name: str, reason: str, why: str) -> None:
        self.skipped += 1
        self._health.skip(name, reason, why)


def _entries(values: Any) -> configs.Entries | None:
    if type(values) is dict:
        return iter(list(values.items()))
    # A dataclass that is a number, such as a running mean, is one value.
    if hasattr(type(values), "__float__") and not isinstance(values, Mapping):
        return None
    return configs.entries(values)


def _entries_of_report(values: Any) -> configs.Entries | None:
    if type(values) is dict:
        return _entries(values)
    if isinstance(values, RichValue):
        return None
    try:
        if len(getattr(values, "shape", ())) == 1 and hasattr(values, "items"):  # A pandas row.
            return iter(list(values.items()))
        return _entries(values)
    except Exception:
        return None


def _number(value: Any) -> float | Pending:
    number = device.read(value)
    kind = type(value)
    if kind.__module__ == "numpy" and isinstance(value, numbers.Real):
        READY.add(kind)
    return number
