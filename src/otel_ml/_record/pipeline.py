"""Records to the journal, through OTel's batch processors."""

import functools
import os
import re
import socket
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.logs import LogRecord
from opentelemetry.sdk import trace as sdk_trace
from opentelemetry.sdk.logs import LogRecordLimits, ReadableLogRecord, ReadWriteLogRecord
from opentelemetry.sdk.logs.export import (
    BatchLogRecordProcessor,
    LogRecordExporter,
    LogRecordExportResult,
)
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_ml._base.health import Health
from otel_ml._base.timing import yield_gil
from otel_ml._format import kinds, layout, wire
from otel_ml._format.layout import Signal
from otel_ml._format.log_encoder import LogEncoder
from otel_ml._model.params import clean
from otel_ml._model.records import Origin, Record
from otel_ml._record.journal import Journal, RecordCounts
from otel_ml._record.kubernetes import pod_attributes
from otel_ml._version import __version__

_SCOPE = InstrumentationScope(wire.SCOPE, __version__)
# For an empty context, OTel would take the current one.
NO_TRACE = trace.set_span_in_context(trace.INVALID_SPAN, Context())
_UNSET = LogRecordLimits.UNSET
_NO_LIMITS = LogRecordLimits(
    max_attributes=128,
    max_attribute_length=_UNSET,
    max_log_record_attributes=128,
    max_log_record_attribute_length=_UNSET,
)
# We flush long before any of these is reached, so the processors neither drop nor export alone.
_BATCHING: dict[str, Any] = {
    "max_queue_size": 4096,
    "max_export_batch_size": 4096,
    "schedule_delay_millis": 1e9,
    "export_timeout_millis": 30_000,
}
# A batch is encoded in one go with the GIL held. This much work takes under half a millisecond.
_BATCH_WORK = 200
_RECORD_WORK = 25  # For the envelope of any record.
_SPAN_ID = re.compile("[0-9a-f]{16}")


def new_origin(experiment: str, writer: str | None = None) -> Origin:
    """A writer's identity, with what OTEL_RESOURCE_ATTRIBUTES and OTEL_SERVICE_NAME add."""
    writer = writer or os.urandom(8).hex()
    resource = {
        "service.name": "otel_ml",
        "service.instance.id": writer,
        wire.HOST: socket.gethostname(),
        **pod_attributes(),
        **clean(OTELResourceDetector().detect().attributes),
        wire.FORMAT: wire.VERSION,
        wire.EXPERIMENT: experiment,
        wire.PREFIX: layout.folder("experiment", experiment),
        wire.WRITER: writer,
    }
    return Origin(experiment, writer, resource[wire.HOST], resource)


class _UnsharedLog(LogRecord):
    def __copy__(self) -> "_UnsharedLog":
        """A processor copies each record for the sake of other processors, and ours has none."""
        return self


class LogMaker:
    """Gives OTel's log record for a numbered record of one writer."""

    def __init__(self, origin: Origin, trace_id: Callable[[], str | None]) -> None:
        self.resource, self._trace_id = Resource(origin.resource), trace_id

    def __call__(self, record: Record) -> ReadWriteLogRecord:
        subject = record.subject
        log = _UnsharedLog(
            timestamp=record.time_ns,
            observed_timestamp=record.time_ns,
            context=_context_of(self._trace_id(), subject.run) if subject else NO_TRACE,
            body=kinds.kind_of(record).encode(record),
            event_name=kinds.event_name_of(record),
        )
        made = ReadWriteLogRecord(log, self.resource, _SCOPE, _NO_LIMITS)
        log.attributes = _attributes_of(record)  # Afterwards, since these need no cleaning.
        return made


def _attributes_of(record: Record) -> dict[str, Any]:
    attributes: dict[str, Any] = {wire.SEQ: record.seq}
    if record.subject:
        attributes.update(zip((wire.TRIAL, wire.RUN, wire.RANK), record.subject, strict=True))
    return attributes


class Pipeline:
    """Numbers records and writes them. Used by one thread, which it blocks for the disk.

    Records go straight to the processors. Providers would bring the environment's sampler and
    limits, and stamp ids and times of their own. `trace_id` gives the trace of the runs that the
    records are about, if that is known.
    """

    def __init__(
        self,
        origin: Origin,
        journal: Journal,
        health: Health,
        seq: int = 0,
        *,
        trace_id: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.seq, self._make_log = seq, LogMaker(origin, trace_id)
        self._sink = _Sink(journal, health)
        self._logs = BatchLogRecordProcessor(_LogExporter(self._sink), **_BATCHING)
        self._spans = BatchSpanProcessor(_SpanExporter(self._sink), **_BATCHING)
        self._journal, self._health = journal, health
        self._work, self._has_spans = 0, False
        if hasattr(os, "register_at_fork"):
            # Runs after OTel's own hooks, which restart both threads in every forked child.
            stop = weakref.WeakMethod(self._stop_processors)
            os.register_at_fork(after_in_child=lambda: (method := stop()) and method())

    def write(self, record: Record) -> None:
        record.seq, self.seq = self.seq, self.seq + 1
        self.write_numbered(record)

    def write_numbered(self, record: Record) -> None:
        """Never raises: a record that cannot be encoded is counted as dropped."""
        kind = kinds.kind_of(record)
        values = kind.values(record)
        with self._health.guard("Encoding a record"):
            self._emit(record, kind)
            if values:
                self._sink.blocks.append(values)
            self._work += _RECORD_WORK + kind.work(record)
            if self._work >= _BATCH_WORK:
                self.flush()
            return
        self._health.drop_records("internal_error", values, 0 if values else 1)

    def _emit(self, record: Record, kind: kinds.Kind) -> None:
        if kind.signal == "traces":
            self._spans.on_end(self._span(kind.encode(record), _attributes_of(record)))
            self._has_spans = True
        else:
            self._logs.on_emit(self._make_log(record))

    def flush(self) -> None:
        if self._work:
            self._work = 0
            yield_gil()
            self._logs.force_flush()
            if self._has_spans:
                self._has_spans = False
                self._spans.force_flush()

    def close(self) -> None:
        self.flush()
        self._journal.close()
        self._stop_processors()

    def _stop_processors(self) -> None:
        self._logs.shutdown()  # type: ignore[no-untyped-call,unused-ignore]
        self._spans.shutdown()  # type: ignore[no-untyped-call,unused-ignore]

    def _span(self, arguments: dict[str, Any], ours: dict[str, Any]) -> sdk_trace.ReadableSpan:
        arguments["attributes"].update(ours)
        return sdk_trace.ReadableSpan(
            **arguments, resource=self._make_log.resource, instrumentation_scope=_SCOPE
        )


@functools.lru_cache(maxsize=64)
def _context_of(trace_id: str | None, run_id: str) -> Context:
    """A record about a trial as a whole has no run, and so names only the trace."""
    if trace_id is None:
        return NO_TRACE
    span_id = int(run_id, 16) if _SPAN_ID.fullmatch(run_id) else trace.INVALID_SPAN_ID
    sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
    span = trace.NonRecordingSpan(trace.SpanContext(int(trace_id, 16), span_id, False, sampled))
    return trace.set_span_in_context(span, NO_TRACE)


class _Sink:
    def __init__(self, journal: Journal, health: Health) -> None:
        self.blocks: list[int] = []  # The size of each block in the log processor's queue.
        self._journal, self._health = journal, health

    def export(self, signal: Signal, encode: Any, batch: Sequence[Any]) -> None:
        blocks: list[int] = []
        if signal == "logs":
            blocks, self.blocks = self.blocks, []
        # OTel's processor would swallow an error, and the batch would go uncounted.
        tally = RecordCounts(sum(blocks), len(batch) - len(blocks))
        with self._health.guard(f"Writing {signal}"):
            frames = encode(batch).SerializeToString()
            yield_gil()
            self._journal.append(signal, frames, tally)
            return
        self._health.drop_records("internal_error", *tally)


class _LogExporter(LogRecordExporter):
    def __init__(self, sink: _Sink) -> None:
        self._sink, self._encode = sink, LogEncoder()

    def export(self, batch: Sequence[ReadableLogRecord]) -> LogRecordExportResult:
        self._sink.export("logs", self._encode, batch)
        return LogRecordExportResult.SUCCESS

    def force_flush(self, timeout_millis: float = 0, **_: Any) -> bool:
        return True

    def shutdown(self, timeout_millis: float = 0, **_: Any) -> None:
        """The pipeline closes the journal: a forked child must leave it alone."""


class _SpanExporter(SpanExporter):
    def __init__(self, sink: _Sink) -> None:
        self._sink = sink

    def export(self, spans: Sequence[sdk_trace.ReadableSpan]) -> SpanExportResult:
        self._sink.export("traces", encode_spans, spans)
        return SpanExportResult.SUCCESS
