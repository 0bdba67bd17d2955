"""JSON has no NaN or infinity, so they are written as "NaN", "Infinity" and "-Infinity"."""

import base64
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def _bytes_as_base64(value: Any) -> Any:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


def _are_finite_numbers(values: Sequence[Any]) -> bool:
    """With no Python call for each, since a histogram has over a hundred."""
    kinds = set(map(type, values))
    return kinds == {int} or (kinds == {float} and all(map(math.isfinite, values)))


def strict(value: Any, convert: Callable[[Any], Any] = _bytes_as_base64) -> Any:
    """`value` in JSON's own types. `convert` is given each value that has another type."""
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): strict(item, convert) for key, item in value.items()}
    if type(value) in (list, tuple):  # A named tuple may be more than a row of values.
        if _are_finite_numbers(value):
            return list(value)
        return [strict(item, convert) for item in value]
    return convert(value)


def json_text(value: Any) -> str:
    return json.dumps(strict(value), ensure_ascii=False)
