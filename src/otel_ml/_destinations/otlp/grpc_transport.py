"""One OTLP/gRPC endpoint."""

import contextlib
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

from otel_ml._destinations.otlp.endpoints import Endpoint
from otel_ml._ship.destination import Blocked, Busy, Rejected, Retry, TooLarge, Unanswered

_SERVICES: dict[str, tuple[str, Any]] = {
    "logs": ("logs.v1.LogsService", logs_service_pb2.ExportLogsServiceResponse),
    "traces": ("trace.v1.TraceService", trace_service_pb2.ExportTraceServiceResponse),
    "metrics": ("metrics.v1.MetricsService", metrics_service_pb2.ExportMetricsServiceResponse),
}
_PASSING = ("CANCELLED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS")
# By default gRPC waits up to two minutes before it tries to connect again.
CHANNEL_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class GrpcTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, url = endpoint, endpoint.url
        target = (
            url.netloc if url.port else f"{url.netloc}:{443 if url.scheme == 'grpcs' else 4317}"
        )
        if url.scheme == "grpcs":
            files = (endpoint.certificate, endpoint.client_key, endpoint.client_certificate)
            pems = (Path(path).read_bytes() if path else None for path in files)
            credentials = grpc.ssl_channel_credentials(*pems)
            self._channel = grpc.secure_channel(target, credentials, CHANNEL_OPTIONS)
        else:
            self._channel = grpc.insecure_channel(target, CHANNEL_OPTIONS)
        service, response = _SERVICES[endpoint.signal]
        self._call = self._channel.unary_unary(
            f"/opentelemetry.proto.collector.{service}/Export",
            response_deserializer=response.FromString,
        )

    def export(self, payload: bytes, timeout_s: float, headers: dict[str, str]) -> Any:
        try:
            return self._call(
                payload,
                timeout=self._endpoint.timeout_s or timeout_s,
                metadata=tuple((self._endpoint.headers | headers).items()),
                compression=grpc.Compression.Gzip if self._endpoint.compress else None,
            )
        except grpc.RpcError as error:
            raise _classify(error) from None
        except ValueError as error:  # The channel was closed under us.
            raise Retry(str(error)) from None

    def close(self) -> None:
        self._channel.close()


def _classify(error: Any) -> Exception:
    code, after_s = error.code().name, _retry_delay_s(error)
    answer = f"gRPC {code} ({(error.details() or '')[:300]})"
    if code == "DEADLINE_EXCEEDED":
        return Unanswered(answer, after_s or 0.0)
    if code in _PASSING or (code == "RESOURCE_EXHAUSTED" and after_s is not None):
        return (Busy if "queue is full" in answer else Retry)(answer, after_s or 0.0)
    if code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
        return Blocked(f"{answer}. Check the credentials in OTEL_EXPORTER_OTLP_HEADERS")
    if code == "UNIMPLEMENTED":
        return Blocked(f"{answer}. Check that this address takes OTLP logs, traces and metrics")
    return TooLarge(answer) if code == "RESOURCE_EXHAUSTED" else Rejected(answer)


def _retry_delay_s(error: Any) -> float | None:
    trailer = dict(error.trailing_metadata() or ()).get("grpc-status-details-bin", b"")
    info = error_details_pb2.RetryInfo()
    with contextlib.suppress(DecodeError):
        if any(detail.Unpack(info) for detail in status_pb2.Status.FromString(trailer).details):
            return float(info.retry_delay.ToNanoseconds() / 1e9)
    return None
