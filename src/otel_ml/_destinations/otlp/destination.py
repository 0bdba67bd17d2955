"""OTLP over HTTP or gRPC: the journal's own bytes, and the latest values as metrics.

OTel's exporters cannot do this part. They take SDK objects and not bytes, give up after a few
tries, and report a partial rejection as success.
"""

import itertools
import os
from typing import Any, Protocol
from urllib.parse import SplitResult

from otel_ml._destinations import gauges
from otel_ml._destinations.address import without_secrets
from otel_ml._destinations.latest import LatestValues
from otel_ml._destinations.otlp import endpoints as otlp_settings
from otel_ml._destinations.otlp.endpoints import Endpoint
from otel_ml._format import decode, layout, segment, wire
from otel_ml._format.attributes import as_dict
from otel_ml._ship.destination import Batch, Busy, Destination, Rejected

PUBLISH_INTERVAL_S = 5.0
# A Collector can keep its batches apart only by a header, and each experiment has its own prefix.
PREFIX_HEADER = "x-otel-ml-prefix"

_REJECTED_FIELD = {
    "logs": "rejected_log_records",
    "traces": "rejected_spans",
    "metrics": "rejected_data_points",
}


class Transport(Protocol):
    def export(self, payload: bytes, timeout_s: float, headers: dict[str, str]) -> Any:
        """The export response. Raises Retry, Blocked or Rejected."""

    def close(self) -> None: ...


def connect(url: SplitResult, latest: LatestValues) -> Destination:
    endpoints = otlp_settings.endpoints(url)
    if url.scheme == "otlp":
        # Named after where it leads, so that another endpoint has another cursor.
        url = endpoints[0].url
        url = url._replace(path=url.path.removesuffix(f"/v1/{endpoints[0].signal}"))
    return Otlp(without_secrets(url), endpoints, latest)


class Otlp(Destination):
    def __init__(self, name: str, endpoints: list[Endpoint], latest: LatestValues) -> None:
        self.name, self._latest = name, latest
        self._endpoints = {endpoint.signal: endpoint for endpoint in endpoints}
        self._transports: dict[str, Transport] = {}
        self.signals = tuple(signal for signal in self.signals if signal in self._endpoints)
        self.keeps_history = True
        if "metrics" in self._endpoints:
            latest.wanted = True
            millis = os.environ.get("OTEL_METRIC_EXPORT_INTERVAL", "")
            self.publish_interval_s = (
                int(millis) / 1e3 if millis.isdecimal() else PUBLISH_INTERVAL_S
            )

    def can_load_elsewhere(self) -> bool:
        return True

    def load(self) -> None:
        self._transports = {signal: _transport(one) for signal, one in self._endpoints.items()}

    def send(self, batch: Batch, timeout_s: float) -> None:
        self._export(batch.signal, batch.payload, timeout_s, **_prefix_header(batch))

    def publish(self, timeout_s: float) -> None:
        refusal = None
        for payload in gauges.requests(self._latest.gauges(), self._latest.start_ns):
            try:
                self._export("metrics", payload, timeout_s)
            except Busy as error:
                # A Collector says this when one backend is full, having served the others.
                if error.after_s:
                    raise
                refusal = error
        if refusal:
            raise refusal

    def check(self, timeout_s: float) -> None:
        for signal in self._transports:
            self._export(signal, b"", timeout_s)

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()

    def _export(self, signal: str, payload: bytes, timeout_s: float, **headers: str) -> None:
        raise_if_partial(signal, self._transports[signal].export(payload, timeout_s, headers))


def raise_if_partial(signal: str, response: Any) -> None:
    """Raises Rejected if an export response says that some of the request was refused."""
    partial = response.partial_success
    if (count := getattr(partial, _REJECTED_FIELD[signal])) > 0:
        raise Rejected(f"{count} of a batch ({partial.error_message[:300]!r})", count)


def _prefix_header(batch: Batch) -> dict[str, str]:
    name = experiment_of(batch)
    return {PREFIX_HEADER: layout.folder("experiment", name)} if name else {}


def experiment_of(batch: Batch) -> str | None:
    """A batch is one writer's, so its first resource speaks for all."""
    for start, end in itertools.islice(segment.frames(batch.payload), 1):
        request = decode.REQUESTS[batch.signal].FromString(batch.payload[start:end])
        (group,) = decode.groups_of(batch.signal, request)
        if name := as_dict(group.resource.attributes).get(wire.EXPERIMENT):
            return str(name)
    return None


def _transport(endpoint: Endpoint) -> Transport:
    if endpoint.url.scheme.startswith("grpc"):
        from otel_ml._destinations.otlp.grpc_transport import GrpcTransport

        return GrpcTransport(endpoint)
    from otel_ml._destinations.otlp.http_transport import HttpTransport

    return HttpTransport(endpoint)
