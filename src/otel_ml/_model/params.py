"""Parameters and attributes, copied into a form that OTLP can hold and that has no secrets."""

import argparse
import dataclasses
import enum
import numbers
import traceback
import types
from collections.abc import Mapping, Sequence, Set
from typing import Any

from otel_ml._base import limits
from otel_ml._base.errors import ConfigError
from otel_ml._base.secrets import REDACTED, is_secret, scrub

TOO_LARGE = "[too large]"
# Each level is three nested protobuf messages, and parsers stop at 100.
_DEPTH = 24


def encodable(text: str) -> str:
    """Protobuf refuses a lone surrogate, and with it the whole batch."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def check_name(what: str, name: object) -> str:
    if isinstance(name, numbers.Integral):
        name = str(name)
    if not isinstance(name, str) or not 0 < len(name) <= limits.NAME_CHARS:
        raise ConfigError(
            f"The {what} name must be text of 1 to {limits.NAME_CHARS} characters, "
            f"not {name!r:.60}."
        )
    return encodable(str(name))


def as_mapping(source: object) -> Mapping[Any, Any] | None:
    if isinstance(source, Mapping):
        return source
    if isinstance(source, argparse.Namespace | types.SimpleNamespace):
        return vars(source)
    if isinstance(source, tuple) and hasattr(source, "_fields"):
        return dict(zip(source._fields, source, strict=False))
    if dataclasses.is_dataclass(source) and not isinstance(source, type):
        return {field.name: getattr(source, field.name) for field in dataclasses.fields(source)}
    return None


def clean(source: object) -> dict[str, Any]:
    """A deep copy of a mapping. Never raises: what is too large or unreadable becomes a marker."""
    copy = _Copier().copy(source or {}, 0) if as_mapping(source) is not None else {}
    return copy if isinstance(copy, dict) else {}


def check_params(params: object) -> dict[str, Any]:
    """Like `clean`, for set-up, where a mistake is better refused than marked."""
    if params is not None and as_mapping(params) is None:
        raise ConfigError(
            f"params must be a dict, a dataclass or an argparse.Namespace, not "
            f"{type(params).__name__}. For other objects, pass vars(params)."
        )
    copier = _Copier()
    copy = copier.copy(params or {}, 0)
    if copier.room < 0 or not isinstance(copy, dict):
        raise ConfigError(
            f"params must be readable and take at most {limits.PARAMS_BYTES >> 20} MiB. "
            "Leave out data and weights, or give their paths."
        )
    return copy


def describe_error(error: BaseException) -> dict[str, str]:
    """The `exception.*` attributes of OTel's conventions."""
    try:
        message = str(error)
    except Exception:
        message = "[unprintable]"
    trace = "".join(traceback.format_exception(error))
    return {
        "exception.type": type(error).__name__,
        "exception.message": _text(message[: limits.TEXT_CHARS]),
        "exception.stacktrace": _text(trace[-limits.TEXT_CHARS :]),
    }


def _text(text: str) -> str:
    return scrub(encodable(text))


class _Copier:
    def __init__(self) -> None:
        self.room = limits.PARAMS_BYTES

    def copy(self, value: Any, depth: int) -> Any:
        self.room -= 8
        if self.room < 0 or depth > _DEPTH:
            return TOO_LARGE
        try:
            return self._convert(value, depth + 1)
        except Exception:
            return f"[{type(value).__name__}]"

    def _convert(self, value: Any, depth: int) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, enum.Enum):
            return self.copy(value.value, depth)
        if isinstance(value, str):
            self.room -= len(value)
            return TOO_LARGE if self.room < 0 else _text(str(value))
        if isinstance(value, numbers.Integral):
            return int(value) if int(value) in limits.STEP_RANGE else str(value)
        if isinstance(value, numbers.Real):
            return float(value)
        if (mapping := as_mapping(value)) is not None:
            return dict(self._items(mapping, depth))
        if isinstance(value, Sequence | Set) and not isinstance(value, bytes | bytearray):
            return self._list(value, depth)
        if hasattr(value, "shape") and hasattr(value, "tolist"):
            # Reading a tensor on an accelerator would wait for it.
            on_host = "cpu" in str(getattr(value, "device", "cpu")).lower()
            if on_host and sum(value.shape) <= 100 and len(value.shape) < 3:
                return self.copy(value.tolist(), depth)
            return f"[{type(value).__name__} of shape {tuple(value.shape)}]"
        return self.copy(str(value)[: limits.TEXT_CHARS], depth)

    def _items(self, mapping: Mapping[Any, Any], depth: int) -> Any:
        for key, value in mapping.items():
            name = encodable(str(key)[: limits.NAME_CHARS])
            self.room -= len(name)
            yield name, REDACTED if is_secret(name, value) else self.copy(value, depth)
            if self.room < 0:
                return

    def _list(self, values: Any, depth: int) -> list[Any]:
        copies: list[Any] = []
        for value in values:
            flag = copies[-1] if copies and isinstance(copies[-1], str) else ""
            secret = flag.startswith("--") and "=" not in flag and is_secret(flag, value)
            copies.append(REDACTED if secret else self.copy(value, depth))
            if self.room < 0:
                break
        return copies
