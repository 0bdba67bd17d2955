"""Latest values as OTLP metrics. Built directly: instruments would drop NaN, and cap series."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_CUMULATIVE
from opentelemetry.sdk.resources import Resource

from otel_ml._base.timing import yield_gil
from otel_ml._destinations.latest import Gauge
from otel_ml._format import wire
from otel_ml._model.records import Origin

POINTS_PER_REQUEST = 1000


def requests(gauges: Iterator[Gauge], start_ns: int) -> Iterator[bytes]:
    """OTLP export requests, made in short slices. OTel's encoder takes three times as long."""
    while True:
        request, now_ns = ExportMetricsServiceRequest(), time.time_ns()
        scopes: dict[Origin, Any] = {}
        families: dict[tuple[Origin, str], Any] = {}
        for gauge in itertools.islice(gauges, POINTS_PER_REQUEST):
            yield_gil()
            if (points := families.get((gauge.origin, gauge.name))) is None:
                if gauge.origin not in scopes:
                    scopes[gauge.origin] = _add_scope(request, gauge.origin)
                points = _add_family(scopes[gauge.origin], gauge)
                families[gauge.origin, gauge.name] = points
            point = points.add(time_unix_nano=now_ns, as_double=float(gauge.value))
            if gauge.instrument.kind != "gauge":
                point.start_time_unix_nano = start_ns
            for key, text in gauge.labels.items():
                point.attributes.add(key=key).value.string_value = str(text)
        if not families:
            return
        yield request.SerializeToString()


def _add_scope(request: ExportMetricsServiceRequest, origin: Origin) -> Any:
    # Only in the process that sends: these are slow to load.
    from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
    from opentelemetry.sdk.metrics import export

    empty = export.ResourceMetrics(Resource(origin.resource), [], "")
    request.MergeFrom(encode_metrics(export.MetricsData([empty])))
    return request.resource_metrics[-1].scope_metrics.add(scope={"name": wire.SCOPE})


def _add_family(scope: Any, gauge: Gauge) -> Any:
    kind, unit, description = gauge.instrument
    metric = scope.metrics.add(name=gauge.name, unit=unit, description=description)
    if kind == "gauge":
        return metric.gauge.data_points
    metric.sum.aggregation_temporality = AGGREGATION_TEMPORALITY_CUMULATIVE
    metric.sum.is_monotonic = kind == "counter"
    return metric.sum.data_points
