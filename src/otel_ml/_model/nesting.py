"""Nested metrics and parameters, as one level of names."""

from collections.abc import Mapping
from typing import Any

from otel_ml._base import limits


def flatten(
    nested: Mapping[Any, Any], separator: str = "/", *, keep_empty: bool = False
) -> dict[str, Any]:
    """`{"val": {"loss": 1}}` as `{"val/loss": 1}`.

    A mapping stays a value if it is deeper than `limits.NESTING`, or empty with `keep_empty`.
    """
    flat: dict[str, Any] = {}
    # The mappings that are open, innermost last, each with its prefix and its unread items.
    stack = [("", iter(nested.items()))]
    while stack:
        prefix, items = stack[-1]
        for key, value in items:
            opens = isinstance(value, Mapping) and len(stack) <= limits.NESTING
            if opens and (value or not keep_empty):
                stack.append((f"{prefix}{key}{separator}", iter(value.items())))
                break
            flat[f"{prefix}{key}"] = value
        else:
            stack.pop()
    return flat
