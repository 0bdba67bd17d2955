"""A span record as an OTel span, and back."""

from collections.abc import Mapping
from typing import Any

from opentelemetry.proto.trace.v1.trace_pb2 import Status as OtlpStatus

from otel_ml._format.attributes import as_dict
from otel_ml._model.records import Origin, RunKey, Span


def encode(span: Span) -> dict[str, Any]:
    """Arguments for the SDK's `ReadableSpan`."""
    # Imported here, because a reader needs no SDK.
    from opentelemetry.sdk.trace import Event
    from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags

    def context(span_id: str) -> SpanContext:
        sampled = TraceFlags(TraceFlags.SAMPLED)
        return SpanContext(int(span.trace_id, 16), int(span_id, 16), False, sampled)

    status, events = Status(), []
    if span.error:
        status = Status(StatusCode.ERROR, span.error.get("exception.message"))
        events.append(Event("exception", span.error, span.end_ns))
    return {
        "name": span.name,
        "context": context(span.span_id),
        "parent": context(span.parent_id) if span.parent_id else None,
        "attributes": dict(span.attributes),
        "events": events,
        "status": status,
        "start_time": span.start_ns,
        "end_time": span.end_ns,
    }


def decode(
    origin: Origin, subject: RunKey | None, span: Any, attributes: Mapping[str, Any]
) -> Span:
    error = None
    if span.status.code == OtlpStatus.STATUS_CODE_ERROR:
        raised = (as_dict(e.attributes) for e in span.events if e.name == "exception")
        error = next(raised, {"exception.message": span.status.message})
    return Span(
        origin=origin,
        subject=subject,
        name=span.name,
        trace_id=span.trace_id.hex(),
        span_id=span.span_id.hex(),
        parent_id=span.parent_span_id.hex() or None,
        start_ns=span.start_time_unix_nano,
        end_ns=span.end_time_unix_nano,
        attributes=attributes,
        error=error,
    )
