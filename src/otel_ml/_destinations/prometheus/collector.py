"""The latest values as prometheus_client's metric families."""

import collections
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from otel_ml._base.timing import yield_gil
from otel_ml._destinations.latest import Gauge, LatestValues
from otel_ml._destinations.paced_list import PacedList
from otel_ml._destinations.prometheus.names import label_name, series_name


class LatestValuesCollector(Collector):
    """Works in short slices, so that a scrape does not keep the GIL from training."""

    def __init__(self, latest: LatestValues) -> None:
        self._latest = latest

    def collect(self) -> Iterator[Metric]:
        by_name: dict[str, list[Gauge]] = collections.defaultdict(list)
        for gauge in self._latest.gauges():
            by_name[gauge.name].append(gauge)
            yield_gil()
        while by_name:
            _, gauges = by_name.popitem()
            yield _family(gauges)


def _family(gauges: list[Gauge]) -> Metric:
    """Empties `gauges` as it goes: freeing thousands at once would hold the GIL."""
    name, instrument = gauges[0].name, gauges[0].instrument
    # A family has one set of labels. To Prometheus, an empty label is the same as none.
    keys = {key for gauge in PacedList(gauges) for key in gauge.labels}
    label_of = {key: label_name(key) for key in keys}
    labels = sorted(set(label_of.values()))
    family_class = CounterMetricFamily if instrument.kind == "counter" else GaugeMetricFamily
    family = family_class(series_name(name, instrument), instrument.description, labels=labels)
    while gauges:
        gauge = gauges.pop()
        values = {label_of[key]: str(value) for key, value in gauge.labels.items()}
        family.add_metric([values.get(label, "") for label in labels], float(gauge.value))
        yield_gil()
    family.samples = PacedList(family.samples)
    return family
