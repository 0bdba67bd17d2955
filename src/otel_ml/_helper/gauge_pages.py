"""Latest values on their way to the helper, as lines of JSON cut into pages that fit in a message.

The job keeps them, and not the helper, since they go on while the disk stalls or the quota is full.
"""

import itertools
import json
from collections.abc import Iterable, Iterator

from otel_ml._base.timing import yield_gil
from otel_ml._destinations.latest import Gauge
from otel_ml._model.records import Origin

PAGE_CHARS = 48 << 10  # Only the last page is shorter.
GAUGES_PER_LINE = 100


def pages_of(gauges: Iterator[Gauge]) -> Iterator[str]:
    places: dict[Origin, int] = {}
    text = ""
    while some := list(itertools.islice(gauges, GAUGES_PER_LINE)):
        new_origins, rows = [], []
        for origin, name, labels, value in some:
            if origin not in places:
                places[origin] = len(places)
                resource = dict(origin.resource)
                new_origins.append((origin.experiment, origin.writer, origin.host, resource))
            rows.append((places[origin], name, labels, float(value)))
        text += json.dumps([new_origins, rows]) + "\n"
        while len(text) >= PAGE_CHARS:
            yield text[:PAGE_CHARS]
            text = text[PAGE_CHARS:]
        yield_gil()
    yield text


def gauges_in(pages: Iterable[str]) -> Iterator[Gauge]:
    """It takes no page past the last."""
    origins: list[Origin] = []
    rest = ""
    for page in pages:
        *lines, rest = (rest + page).split("\n")
        for new_origins, rows in map(json.loads, lines):
            origins += [Origin(*fields) for fields in new_origins]
            yield from (Gauge(origins[place], *fields) for place, *fields in rows)
        if len(page) < PAGE_CHARS:
            return
