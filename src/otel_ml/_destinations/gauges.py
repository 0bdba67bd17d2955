"""Latest values as OTel metric data. Built directly: instruments would drop NaN, and cap series."""

import collections
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_CUMULATIVE
from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_ml._base.timing import yield_gil
from otel_ml._destinations.latest import Gauge
from otel_ml._format import wire
from otel_ml._model.records import Origin

POINTS_PER_REQUEST = 1000

_SCOPE = InstrumentationScope(wire.SCOPE)
_CUMULATIVE = export.AggregationTemporality.CUMULATIVE


def metrics_data(gauges: Iterable[Gauge], start_ns: int) -> export.MetricsData:
    grouped: dict[Origin, dict[str, list[Gauge]]] = collections.defaultdict(dict)
    for gauge in gauges:
        grouped[gauge.origin].setdefault(gauge.name, []).append(gauge)
    now = time.time_ns()
    resources = []
    for origin, by_name in grouped.items():
        metrics = [_metric(same, start_ns, now) for same in by_name.values()]
        scope = export.ScopeMetrics(_SCOPE, metrics, "")
        resources.append(export.ResourceMetrics(Resource(origin.resource), [scope], ""))
    return export.MetricsData(resources)


def _metric(gauges: list[Gauge], start_ns: int, now_ns: int) -> export.Metric:
    kind, unit, description = gauges[0].instrument
    points = [export.NumberDataPoint(g.labels, start_ns, now_ns, float(g.value)) for g in gauges]
    data = (
        export.Gauge(points)
        if kind == "gauge"
        else export.Sum(points, _CUMULATIVE, is_monotonic=kind == "counter")
    )
    return export.Metric(gauges[0].name, description, unit, data)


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
