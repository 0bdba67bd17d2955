"""Decoded records as columns. A store is a list of parts."""

import collections
import functools
from array import array
from collections.abc import Callable, Iterator
from typing import Any, Literal, Protocol

import numpy as np

from otel_ml._base.strict_json import json_text
from otel_ml._format.kinds import kind_of
from otel_ml._model.life_cycle import error_text
from otel_ml._model.records import Block, Event, Record, Samples, Span
from otel_ml._read import arrow, series
from otel_ml._read.arrow import INT, TEXT, Array, Columns, take
from otel_ml._read.catalogue import Catalogue

Numeric = Literal["points", "samples"]
Textual = Literal["events", "spans", "stacks", "logs"]

_EVENTS = {"stream": INT, "seq": INT, "time": INT, "name": TEXT, "body": TEXT}
SCHEMAS: dict[Textual, dict[str, Any]] = {
    "events": _EVENTS,
    "stacks": _EVENTS,
    "logs": _EVENTS,
    "spans": {"stream": INT, "seq": INT, "start": INT, "end": INT}
    | dict.fromkeys(("name", "error", "trace_id", "span_id", "parent_id", "attributes"), TEXT),
}
_LAST_NS = 2**63 - 1  # OTLP's times are unsigned.


class Part(Protocol):
    def index(self, kind: Numeric) -> Columns: ...

    def data(self, kind: Numeric, offsets: Array, counts: Array) -> Columns:
        """The given stretches of the data, one after another."""

    def table(self, kind: Textual) -> Any: ...


class _Tables:
    """All the tables of one stream that have the same names."""

    def __init__(self) -> None:
        self.values, self.rows = array("d"), array("q")
        self.blocks = array("q")  # For each table: its block's first row, sequence number, length.


class OpenPart:
    """A part in memory that can still be added to. Columns are made when they are asked for."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.records = self.values = 0
        self._catalogue = catalogue
        self._steps, self._times = array("q"), array("q")
        self._tables: dict[tuple[int, tuple[str, ...]], _Tables] = collections.defaultdict(_Tables)
        self._samples: dict[Any, tuple[array[int], array[float]]] = {}
        self._rows: dict[Textual, list[tuple[Any, ...]]] = {kind: [] for kind in SCHEMAS}
        self._built: dict[Numeric, tuple[Columns, Columns]] = {}

    def add(self, record: Record) -> None:
        stream = self._catalogue.note(record)
        self.records += 1
        if table := kind_of(record).table:
            _ADDERS[table](self, stream, record)

    def index(self, kind: Numeric) -> Columns:
        return self.built(kind)[0]

    def data(self, kind: Numeric, offsets: Array, counts: Array) -> Columns:
        return take(self.built(kind)[1], series.spans_to_rows(offsets, counts))

    def table(self, kind: Textual) -> Any:
        return arrow.table(SCHEMAS[kind], self._rows[kind])

    def built(self, kind: Numeric) -> tuple[Columns, Columns]:
        """The index and the data."""
        if kind not in self._built:
            groups = self._point_series() if kind == "points" else self._sample_series()
            self._built[kind] = series.lay_out(list(groups))
        return self._built[kind]

    def _add_block(self, stream: int, block: Block) -> None:
        self._built.pop("points", None)
        for names, rows, values in block.tables:
            same = self._tables[stream, names]
            same.values.extend(values)
            same.rows.extend(rows)
            same.blocks.extend((len(self._steps), block.seq, len(rows)))
            self.values += len(values)
        self._steps.extend(block.steps)
        self._times.extend(block.times_ns)

    def _add_samples(self, stream: int, record: Samples) -> None:
        self._built.pop("samples", None)
        self.values += len(record.samples)
        for name, value, attributes in record.samples:
            key = (name, stream, *attributes.items())
            if (same := self._samples.get(key)) is None:
                same = self._samples[key] = (array("q"), array("d"))
            same[0].append(min(record.time_ns, _LAST_NS))
            same[1].append(value)

    def _add_event(self, stream: int, event: Event, table: Textual = "events") -> None:
        time_ns, body = min(event.time_ns, _LAST_NS), json_text(event.body)
        self._rows[table].append((stream, event.seq, time_ns, event.name, body))

    def _add_span(self, stream: int, span: Span) -> None:
        attributes = json_text({**span.attributes, **(span.error or {})})
        times = min(span.start_ns, _LAST_NS), min(span.end_ns, _LAST_NS)
        ids = span.trace_id, span.span_id, span.parent_id
        row = (stream, span.seq, *times, span.name, error_text(span.error), *ids, attributes)
        self._rows["spans"].append(row)

    def _point_series(self) -> Iterator[series.SeriesGroup]:
        steps, times = np.array(self._steps, np.int64), np.array(self._times, np.int64)
        name_ids = functools.cache(lambda names: list(map(self._catalogue.names.id_of, names)))
        for (stream, names), same in self._tables.items():
            first, seq, length = np.array(same.blocks, np.int64).reshape(-1, 3).T
            rows = np.array(same.rows, np.int64)
            at = np.repeat(first, length) + rows
            order = (np.repeat(seq, length) << 32) + (rows << 16)
            values = np.frombuffer(same.values).reshape(-1, len(names))
            yield series.SeriesGroup(
                name_ids(names), stream, 0, order, steps[at], times[at], values
            )

    def _sample_series(self) -> Iterator[series.SeriesGroup]:
        for (name, stream, *attributes), (times, values) in self._samples.items():
            label = self._catalogue.labels.id_of(json_text(dict(sorted(attributes))))
            time, column = np.array(times, np.int64), np.array(values).reshape(-1, 1)
            ids = [self._catalogue.names.id_of(name)]
            yield series.SeriesGroup(ids, stream, label, time, np.zeros_like(time), time, column)


_ADDERS: dict[str, Callable[[OpenPart, int, Any], None]] = {
    "points": OpenPart._add_block,
    "samples": OpenPart._add_samples,
    "events": OpenPart._add_event,
    "spans": OpenPart._add_span,
    "stacks": functools.partial(OpenPart._add_event, table="stacks"),
    "logs": functools.partial(OpenPart._add_event, table="logs"),
}
