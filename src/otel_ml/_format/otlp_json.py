"""OTLP's JSON encoding, which differs from protobuf's in writing ids as hex."""

import base64
import json
import re
from collections.abc import Iterator
from typing import Any

from google.protobuf import json_format

from otel_ml._base.text import decode
from otel_ml._format.decode import REQUESTS

_IDS = {"traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id"}
_UNREADABLE = (
    ValueError, TypeError, AttributeError, OverflowError, RecursionError, json_format.Error,
)  # fmt: skip
_NOT_SPACE = re.compile(r"\S")
_NEXT_DOCUMENT = re.compile(r"\n\{")


def requests(signal: str, data: bytes) -> Iterator[Any | str]:
    """Each request of a file that holds one or more, or the reason why one cannot be read."""
    text = decode(data, errors="replace")
    decoder, at = json.JSONDecoder(object_hook=_ids_to_base64, parse_constant=str), 0
    while found := _NOT_SPACE.search(text, at):
        try:
            document, at = decoder.raw_decode(text, found.start())
            if not any(key.startswith("resource") for key in document):
                raise ValueError("it is not an OTLP export request")
            yield json_format.ParseDict(document, REQUESTS[signal](), ignore_unknown_fields=True)
        except _UNREADABLE as error:
            yield f"the JSON at character {found.start()} cannot be read: {error}"
            following = _NEXT_DOCUMENT.search(text, found.start())
            at = following.start() if following else len(text)


def _ids_to_base64(item: dict[str, Any]) -> dict[str, Any]:
    for key in _IDS.intersection(item):
        item[key] = base64.b64encode(bytes.fromhex(item[key] or "")).decode()
    return item
