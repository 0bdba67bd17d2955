"""Latest values to CloudWatch's metrics endpoint, and on request records to its logs and traces."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import SplitResult

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from otel_ml._base.health import log
from otel_ml._destinations import aws
from otel_ml._destinations.aws_settings import AwsDestination
from otel_ml._destinations.cloudwatch.bounds import LARGEST, OLDEST_S
from otel_ml._destinations.cloudwatch_otlp import points
from otel_ml._destinations.cloudwatch_otlp.excerpt import Excerpt
from otel_ml._destinations.cloudwatch_otlp.route import OtlpRoute
from otel_ml._destinations.cloudwatch_otlp.streams import LogStreams, NoLogStream
from otel_ml._destinations.latest import Gauge, LatestValues
from otel_ml._destinations.otlp.destination import experiment_of, raise_if_partial
from otel_ml._format import layout
from otel_ml._ship.destination import Batch, Blocked, Destination, Rejected, TooLarge
from otel_ml._storage.aws import NO_REGION, NoRegion

if TYPE_CHECKING:
    from otel_ml._destinations.cloudwatch_otlp.transport import SignedTransport

CHECK_STREAM = "otel-ml-check"


def connect(url: SplitResult, latest: LatestValues) -> Destination:
    return CloudWatchOverOtlp(OtlpRoute(url), latest)


class CloudWatchOverOtlp(AwsDestination):
    keeps_history = False  # No step is sent, so nothing may be deleted for having been here.
    has_one_server = False  # Metrics, logs and traces are three services.
    batch_bytes = 256 << 10

    def __init__(self, route: OtlpRoute, latest: LatestValues) -> None:
        self.name, self.signals, self.options = route.name, route.signals, route.options
        self.interval_s = self.publish_interval_s = route.interval_s
        self._route, self._latest = route, latest
        self._streams = LogStreams(route.log_group)
        self._has_warned = False
        self._transports: dict[str, SignedTransport] = {}
        latest.wanted = True

    def load(self) -> None:
        # Training goes ahead without a region, as it does with `cloudwatch://`.
        with contextlib.suppress(NoRegion):
            self._transports = {one: self._new_transport(one) for one in self._endpoints}

    def publish(self, timeout_s: float) -> None:
        transport, refusal = self._transport("metrics"), None
        for payload in points.requests(self._gauges(), self._latest.start_ns):
            try:
                raise_if_partial("metrics", transport.export(payload, timeout_s, {}))
            except Rejected as error:  # One bad point must not keep back all that come after it.
                refusal = error
        if refusal:
            raise refusal

    def send(self, batch: Batch, timeout_s: float) -> None:
        excerpt = Excerpt(batch, self._route.events)
        lost = {f"records were {why}": count for why, count in excerpt.withheld.items()}
        try:
            if excerpt.count:
                self._export(batch, excerpt.payload, timeout_s)
        except Rejected as error:
            if isinstance(error, TooLarge) and batch.count > 1:
                raise
            lost[str(error)] = excerpt.count if error.count is None else error.count
        if lost:
            raise Rejected(", and ".join(lost), sum(lost.values()))

    def check(self, timeout_s: float) -> None:
        """Leaves an empty log stream behind: making one is the only proof that we may."""
        self._transport("metrics")
        for signal in self._endpoints:
            payload, headers = _point_too_old_to_show() if signal == "metrics" else b"", {}
            with contextlib.closing(self._new_transport(signal, timeout_s)) as transport:
                if signal == "logs":
                    headers = self._streams.headers(transport.client, CHECK_STREAM)
                transport.export(payload, timeout_s, headers)

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()

    @property
    def _endpoints(self) -> tuple[str, ...]:
        return ("metrics", *self.signals)

    def _new_transport(self, signal: str, timeout_s: float = aws.TIMEOUT_S) -> "SignedTransport":
        from otel_ml._destinations.cloudwatch_otlp.transport import SignedTransport

        return SignedTransport(signal, self._route, timeout_s)

    def _transport(self, signal: str) -> "SignedTransport":
        if not self._transports:
            raise Blocked(NO_REGION)
        return self._transports[signal]

    def _export(self, batch: Batch, payload: bytes, timeout_s: float) -> None:
        transport, headers = self._transport(batch.signal), {}
        if batch.signal == "logs":
            stream = layout.folder("experiment", experiment_of(batch) or "unknown")
            headers = self._streams.headers(transport.client, stream)
        try:
            raise_if_partial(batch.signal, transport.export(payload, timeout_s, headers))
        except NoLogStream:
            self._streams.forget()
            raise

    def _gauges(self) -> Iterator[Gauge]:
        for gauge in self._latest.gauges():
            if not points.is_chosen(gauge, self._route.choice):
                continue
            if abs(gauge.value) <= LARGEST:
                yield gauge
            elif math.isfinite(gauge.value) and not self._has_warned:  # Else `nonfinite` tells.
                self._has_warned = True
                log.warning(
                    "otel_ml: %.100r is beyond ±2^360, and such values are not sent to %s. "
                    "The journal keeps them.",
                    *(gauge.labels.get("name", gauge.name), self.name),
                )


def _point_too_old_to_show() -> bytes:
    """CloudWatch accepts it, and never shows it. A series could not be deleted."""
    request = ExportMetricsServiceRequest()
    metric = request.resource_metrics.add().scope_metrics.add().metrics.add(name="otel_ml.step")
    metric.gauge.data_points.add(as_double=0, time_unix_nano=time.time_ns() - 2 * OLDEST_S * 10**9)
    return bytes(request.SerializeToString())
