"""Latest values on their way to the helper, in pieces that each fit in a message.

The job keeps them, and not the helper, since they go on while the disk stalls or the quota is full.
"""

import json
from collections.abc import Iterator
from typing import Any

from otel_ml._base.timing import yield_gil
from otel_ml._destinations.latest import Gauge
from otel_ml._helper.messages import Message
from otel_ml._model.records import Origin

PAGE_BYTES = 96 << 10
_GAUGE_BYTES, _CHARACTER_BYTES = 300, 12  # At most, in JSON.


def next_page(gauges: Iterator[Gauge]) -> Message:
    places: dict[Origin, int] = {}
    origins: list[Any] = []
    rows, size = [], 0
    for origin, name, labels, value in gauges:
        if origin not in places:
            places[origin] = len(origins)
            origins.append((origin.experiment, origin.writer, origin.host, dict(origin.resource)))
            size += len(json.dumps(origins[-1]))
        rows.append((places[origin], name, labels, float(value)))
        size += _GAUGE_BYTES + _CHARACTER_BYTES * len(str(labels))
        yield_gil()
        if size >= PAGE_BYTES:
            break
    return {"origins": origins, "rows": rows, "is_last": size < PAGE_BYTES}


def gauges_in(page: Message) -> list[Gauge]:
    origins = [Origin(*fields) for fields in page["origins"]]
    return [Gauge(origins[place], *rest) for place, *rest in page["rows"]]
