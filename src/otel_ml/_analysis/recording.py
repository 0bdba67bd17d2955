"""The little of an archive that a diagnosis needs, read through the store's index when asked."""

import collections
import functools
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from otel_ml._read import arrow, series
from otel_ml._read.arrow import Array, Columns
from otel_ml._read.attempts import Run
from otel_ml._read.part import Numeric
from otel_ml._read.store import Store
from otel_ml._read.view import View

POWER, POWER_LIMIT = "hw.power", "otel_ml.gpu.power.limit"
UTILIZATION, CLOCK = "hw.gpu.utilization", "otel_ml.gpu.clock"
REASONS, TEMPERATURE = "otel_ml.gpu.throttle.reasons", "hw.temperature"
OTHERS, OTHERS_MEMORY = "otel_ml.gpu.other.processes", "otel_ml.gpu.other.memory.usage"
OWN_MEMORY = "otel_ml.gpu.process.memory.usage"
PENDING_NODES = "cluster.nodes.pending"

_OF_A_GPU = (POWER, POWER_LIMIT, UTILIZATION, CLOCK, REASONS, TEMPERATURE, OTHERS, OTHERS_MEMORY)


class TimedSpan(NamedTuple):
    name: str
    start: float
    end: float


class Readings:
    """Rows of the index that make one series. Its points are read on first use."""

    def __init__(self, store: Store, kind: Numeric, index: Columns, rows: list[int]) -> None:
        self._store, self._kind, self._index, self._rows = store, kind, index, np.array(rows, int)

    def figure(self, name: str) -> Array:
        """A column of the index, with a value for each stored piece."""
        values: Array = self._index[name][self._rows]
        return values

    @functools.cached_property
    def size(self) -> int:
        return int(self.figure("count").sum())

    @functools.cached_property
    def _points(self) -> Columns:
        data = self._store.data(self._kind, series.take(self._index, self._rows))
        if (data["order"][1:] < data["order"][:-1]).any():
            data = series.take(data, np.argsort(data["order"], kind="stable"))
        return data

    @functools.cached_property
    def time(self) -> Array:
        """Never falls, even where the clock was set back."""
        return np.maximum.accumulate(self._points["time"]) / 1e9

    @property
    def step(self) -> Array:
        return self._points["step"]

    @property
    def value(self) -> Array:
        return self._points["value"]

    def between(self, start: float, end: float) -> Array:
        """The finite values of that time."""
        values = self.value[slice(*np.searchsorted(self.time, (start, end)))]
        finite: Array = values[np.isfinite(values)]
        return finite


class GpuReadings(NamedTuple):
    uuid: str
    label: str
    readings: dict[str, Readings]

    def mean(self, name: str, start: float, end: float) -> float | None:
        values = self.readings[name].between(start, end) if name in self.readings else ()
        return float(np.mean(values)) if len(values) else None


class Recording:
    """One experiment. It sees the samples of every writer: a node's GPUs belong to no trial."""

    def __init__(self, view: View, experiment: str) -> None:
        self._store, catalogue = view.store, view.store.catalogue
        self._names = catalogue.names.items
        streams = catalogue.streams.items
        mine = np.fromiter((s.experiment == experiment for s in streams), bool, len(streams))
        self._points = self._store.index("points", mine & view.selected)
        self._by_stream = np.argsort(self._points["stream"], kind="stable")
        self._sorted_streams = self._points["stream"][self._by_stream]
        self._samples = self._store.index("samples", mine, (*_OF_A_GPU, OWN_MEMORY, PENDING_NODES))
        self._labels: dict[int, dict[str, Any]] = {
            label: json.loads(catalogue.labels.items[label])
            for label in np.unique(self._samples["label"]).tolist()
        }
        self._of_gpu: dict[str | None, list[int]] = collections.defaultdict(list)
        for row, label in enumerate(self._samples["label"].tolist()):
            self._of_gpu[self._labels[label].get("hw.id")].append(row)

        self._spans: dict[int, list[TimedSpan]] = collections.defaultdict(list)
        self.queued: dict[str, list[TimedSpan]] = collections.defaultdict(list)
        table = self._store.table("spans", mine & view.selected)
        times = ((arrow.to_numpy(table[edge]) / 1e9).tolist() for edge in ("start", "end"))
        spans = map(TimedSpan, table["name"].to_pylist(), *times)
        for stream, span in zip(table["stream"].to_pylist(), spans, strict=True):
            self._spans[stream].append(span)
            if span.name == "queued" and (trial := streams[stream].trial) is not None:
                self.queued[trial].append(span)

    def metrics(self, runs: Iterable[Run]) -> dict[str, Readings]:
        """By name. Where several writers report one name, the one that reports it most."""
        found: dict[str, Readings] = {}
        for stream in _streams(runs):
            mine = self._by_stream[
                slice(*np.searchsorted(self._sorted_streams, (stream, stream + 1)))
            ]
            for name, one in self._series("points", self._points, mine).items():
                if name not in found or one.size > found[name].size:
                    found[name] = one
        return found

    def spans(self, runs: Iterable[Run]) -> list[TimedSpan]:
        return [span for stream in _streams(runs) for span in self._spans.get(stream, ())]

    def gpus(self, runs: list[Run]) -> list[GpuReadings]:
        """The GPUs that a rank was given, less those on which it is known to hold no memory."""
        samples = self._samples
        own = np.flatnonzero(np.isin(samples["stream"], _streams(runs)))
        holding = own[samples["name"][own] == self._store.catalogue.names.ids.get(OWN_MEMORY)]
        given = {
            str(gpu.get("uuid")): gpu.get("index")
            for run in runs
            for gpu in run.facts.get("gpus") or ()
        } or self._identities(own)
        used = [uuid for uuid in given if uuid in self._identities(holding)] or list(given)
        start_ns, end_ns = min(run.start_ns for run in runs), max(run.seen_ns for run in runs)
        found = []
        for uuid in used:
            rows = np.array(self._of_gpu.get(uuid, ()), int)
            during = (samples["first_time"][rows] <= end_ns) & (
                samples["last_time"][rows] >= start_ns
            )
            readings = self._series("samples", samples, rows[during])
            # To any other writer, this rank is one of the GPU's other processes.
            readings.pop(OTHERS_MEMORY, None)
            readings |= self._series("samples", samples, np.intersect1d(rows, own))
            label = "its GPU" if given[uuid] is None else f"GPU {given[uuid]}"
            found.append(GpuReadings(uuid, label, readings))
        return found

    def version(self, runs: list[Run]) -> object:
        """Changes whenever something is read that bears on these runs."""
        samples, streams = self._samples, _streams(runs)
        until_ns = max(run.seen_ns for run in runs)
        uuids = {str(gpu.get("uuid")) for run in runs for gpu in run.facts.get("gpus") or ()}
        rows = np.array([row for uuid in uuids for row in self._of_gpu.get(uuid, ())], int)
        rows = np.union1d(rows, np.flatnonzero(np.isin(samples["stream"], streams)))
        return (
            [(run.seen_ns, run.end_ns, run.facts) for run in runs],
            int(self._points["count"][np.isin(self._points["stream"], streams)].sum()),
            int(samples["count"][rows[samples["first_time"][rows] <= until_ns]].sum()),
            len(self.spans(runs)),
        )

    def pending_nodes(self) -> Readings | None:
        rows = np.array(self._of_gpu.get(None, ()), int)
        return self._series("samples", self._samples, rows).get(PENDING_NODES)

    def _identities(self, rows: Array) -> dict[str, Any]:
        labels = (self._labels[label] for label in self._samples["label"][rows].tolist())
        return {one["hw.id"]: one.get("otel_ml.gpu.index") for one in labels if "hw.id" in one}

    def _series(self, kind: Numeric, index: Columns, rows: Array) -> dict[str, Readings]:
        by_name = collections.defaultdict(list)
        for row, name in zip(rows.tolist(), index["name"][rows].tolist(), strict=True):
            by_name[self._names[name]].append(row)
        return {name: Readings(self._store, kind, index, some) for name, some in by_name.items()}


def _streams(runs: Iterable[Run]) -> list[int]:
    return [stream for run in runs for stream in run.streams]
