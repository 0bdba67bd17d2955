"""OTLP export requests to records. Other programs' telemetry becomes events, spans and samples."""

from collections.abc import Callable, Iterator
from typing import Any

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_ml._format import kinds, wire
from otel_ml._format.attributes import as_dict, unwrap
from otel_ml._model.records import Event, Origin, Record, RunKey, Sample, Samples

REQUESTS: dict[str, Any] = {
    "logs": ExportLogsServiceRequest,
    "traces": ExportTraceServiceRequest,
    "metrics": ExportMetricsServiceRequest,
}

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError)


class NewerFormat(Exception):
    """The data was written by a later otel_ml, and guessing at it could misread it."""


def groups_of(signal: str, request: Any) -> Any:
    """The request's ResourceLogs, ResourceSpans or ResourceMetrics."""
    return getattr(request, "resource_spans" if signal == "traces" else f"resource_{signal}")


def items_of(signal: str, group: Any) -> Iterator[Any]:
    """The log records or spans under one resource."""
    if signal == "logs":
        return (item for scope in group.scope_logs[:] for item in scope.log_records[:])
    return (item for scope in group.scope_spans for item in scope.spans)


def item_lists(signal: str, request: Any) -> list[Any]:
    """The request's lists of log records or spans, which can be changed in place."""
    if signal == "logs":
        return [s.log_records for group in request.resource_logs for s in group.scope_logs]
    return [s.spans for group in request.resource_spans for s in group.scope_spans]


class Decoder:
    """Passes over a malformed record and tells `malformed`. Raises NewerFormat."""

    def __init__(self, malformed: Callable[[str], None] = lambda why: None) -> None:
        self._malformed = malformed
        self._origins: dict[bytes, Origin] = {}

    def parse(self, signal: str, payload: bytes) -> Iterator[Record]:
        """The records of a protobuf request. Raises protobuf's DecodeError."""
        return self.records(signal, REQUESTS[signal].FromString(payload))

    def records(self, signal: str, request: Any) -> Iterator[Record]:
        for group in groups_of(signal, request):
            origin = self._origin(group.resource)
            if signal == "metrics":
                # Our own gauges only repeat what the log records hold in full.
                if not origin.writer:
                    yield from _foreign_samples(origin, group)
                continue
            for item in items_of(signal, group):
                try:
                    yield _decode(signal, origin, item)
                except _MALFORMED as error:
                    self._malformed(f"a record is malformed ({type(error).__name__}: {error})")

    def _origin(self, resource: Any) -> Origin:
        key = resource.SerializeToString()
        if (origin := self._origins.get(key)) is None:
            found = as_dict(resource.attributes)
            if (version := found.get(wire.FORMAT, wire.VERSION)) != wire.VERSION:
                raise NewerFormat(
                    f"it has format version {version}, and this otel_ml reads version "
                    f"{wire.VERSION}. Upgrade otel_ml"
                )
            experiment = found.get(wire.EXPERIMENT, found.get("service.name", "unknown"))
            writer, host = found.get(wire.WRITER, ""), found.get(wire.HOST, "")
            origin = self._origins[key] = Origin(str(experiment), str(writer), str(host), found)
        return origin


def _take_ours(attributes: dict[str, Any]) -> tuple[RunKey | None, int]:
    subject = None
    if wire.RUN in attributes:
        trial, run, rank = (attributes.pop(key) for key in (wire.TRIAL, wire.RUN, wire.RANK))
        subject = RunKey(str(trial), str(run), int(rank))
    return subject, int(attributes.pop(wire.SEQ, -1))


def _decode(signal: str, origin: Origin, item: Any) -> Record:
    attributes = as_dict(item.attributes[:])
    subject, seq = _take_ours(attributes)
    if signal == "logs" and not origin.writer:
        return _foreign_event(origin, item, attributes)
    decode = kinds.decoder_for(signal, item.event_name if signal == "logs" else None)
    record = decode(origin, subject, item, attributes)
    record.seq = seq
    return record


def _foreign_event(origin: Origin, log: Any, attributes: dict[str, Any]) -> Event:
    body = {"body": unwrap(log.body), "attributes": attributes, "severity": log.severity_text}
    return Event(origin, None, kinds.time_of(log), log.event_name or "log", body)


def _foreign_samples(origin: Origin, group: Any) -> Iterator[Samples]:
    for metric in (metric for scope in group.scope_metrics for metric in scope.metrics):
        kind = metric.WhichOneof("data")
        for point in getattr(metric, kind).data_points if kind else ():
            if kind not in ("gauge", "sum"):
                values = {f"{metric.name}.count": point.count, f"{metric.name}.sum": point.sum}
            elif field := point.WhichOneof("value"):
                values = {metric.name: getattr(point, field)}
            else:
                continue
            labels = {key: str(value) for key, value in as_dict(point.attributes).items()}
            samples = [Sample(name, float(value), labels) for name, value in values.items()]
            yield Samples(origin, None, point.time_unix_nano, samples)
