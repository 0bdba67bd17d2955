"""OTLP's attribute values as Python's."""

from collections.abc import Iterable
from typing import Any

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue


def unwrap(value: AnyValue) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [unwrap(item) for item in value.array_value.values[:]]
    if kind == "kvlist_value":
        return as_dict(value.kvlist_value.values)
    return getattr(value, kind) if kind else None


def as_dict(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: unwrap(pair.value) for pair in pairs}
