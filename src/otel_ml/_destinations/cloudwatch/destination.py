"""`cloudwatch://Namespace`: each period's statistics, at their own time, through PutMetricData."""

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import SplitResult

from otel_ml._base.health import log
from otel_ml._base.timing import yield_gil
from otel_ml._destinations import aws, aws_settings
from otel_ml._destinations.cloudwatch.bounds import LARGEST, NEWEST_S, OLDEST_S, UNTIMELY, flushed
from otel_ml._destinations.cloudwatch.periods import Periods, Statistics
from otel_ml._destinations.cloudwatch.series import (
    FAILED,
    NONFINITE,
    STEP,
    WITHHELD,
    CloudWatchSeries,
    Scheme,
)
from otel_ml._destinations.latest import LatestValues
from otel_ml._destinations.paced_list import PacedList
from otel_ml._format import decode, segment
from otel_ml._model import reblock
from otel_ml._model.records import Origin, Record
from otel_ml._ship.destination import Batch, Blocked, Destination, Rejected
from otel_ml._storage.aws import NO_REGION, AwsError, NoRegion, explained

# AWS allows 1,000 datums and 1 MB, but turning that many into JSON holds the GIL for too long.
REQUEST_DATUMS = 200
REQUEST_BYTES = 200_000

_INVALID = ("InvalidParameterValue", "InvalidParameterCombination", "MissingParameter")

_Cell = tuple[CloudWatchSeries, int]


def connect(url: SplitResult, latest: LatestValues) -> Destination:
    return CloudWatch(Scheme(url))


class CloudWatch(aws_settings.AwsDestination):
    """CloudWatch adds up whatever it is sent, so a batch that failed part-way is not started over.

    Only a lost reply, or a kill in mid-batch, doubles a period's Sum and SampleCount.
    """

    signals = ("logs",)
    counts_repeats = True

    def __init__(self, scheme: Scheme) -> None:
        self.name, self.interval_s, self._scheme = scheme.name, scheme.interval_s, scheme
        self.options, self._periods = scheme.options, Periods(scheme)
        self._summed: dict[Origin, int] = {}  # The last sequence number of each writer.
        self._lost: collections.Counter[str] = collections.Counter()
        self._warned: set[str] = set()
        self._client: Any = None

    def load(self) -> None:
        # Training goes ahead without a region, and `otel-ml sync` delivers once there is one.
        with contextlib.suppress(NoRegion):
            self._client = aws.client("cloudwatch", self.name, self.options, aws.TIMEOUT_S)

    def send(self, batch: Batch, timeout_s: float) -> None:
        self._need_region()
        for record in reblock.joined(self._unseen(batch)):
            self._periods.add(record)
        self._withhold_untimely()
        self._warn_of_budget()
        for cells in self._requests():
            self._put(cells)
            for cell in cells:
                del self._periods.cells[cell]
        if self._lost:
            lost, self._lost = self._lost, collections.Counter()
            raise Rejected(", and ".join(f"values were {why}" for why in lost), lost.total())

    def check(self, timeout_s: float) -> None:
        """Offer a value that is too old to be stored: a metric can never be deleted."""
        self._need_region()
        client = aws.client("cloudwatch", self.name, self._scheme.options, timeout_s)
        datum = {"MetricName": STEP, "Value": 0, "Timestamp": int(time.time() - 2 * OLDEST_S)}
        with aws.retry_or_block(), contextlib.closing(client):
            try:
                with explained():
                    client.put_metric_data(Namespace=self._scheme.namespace, MetricData=[datum])
            except AwsError as error:
                if error.code not in _INVALID:
                    raise

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    def _need_region(self) -> None:
        if self._client is None:
            raise Blocked(NO_REGION)

    def _unseen(self, batch: Batch) -> Iterator[Record]:
        decoder = decode.Decoder()
        # Frame by frame, because one parse of the whole batch cannot be interrupted.
        for start, end in segment.frames(batch.payload):
            for record in decoder.parse(batch.signal, batch.payload[start:end]):
                if record.seq > self._summed.get(record.origin, -1):
                    self._summed[record.origin] = record.seq
                    yield record
                yield_gil()

    def _withhold_untimely(self) -> None:
        now, cells = int(time.time()), self._periods.cells
        for series, at_s in list(cells):
            yield_gil()
            if not now - OLDEST_S <= at_s <= now + NEWEST_S:
                reason = "too_old" if at_s < now else "too_new"
                if count := _values_in(series, cells.pop((series, at_s))):
                    self._periods.withhold(series, now - now % 60, reason, count)
                    self._lost[UNTIMELY[reason]] += count

    def _warn_of_budget(self) -> None:
        outcomes = {
            "further trials, hosts and GPUs are folded into their experiment": self._periods.folded,
            "values of further metrics are withheld": self._periods.over_budget,
        }
        for outcome, happened in outcomes.items():
            if happened and outcome not in self._warned:
                self._warned.add(outcome)
                log.warning(
                    "otel_ml: To keep %s within max_series=%d, %s. The journal keeps everything. "
                    "Raise max_series or narrow metrics= in the address; "
                    "`otel-ml cloudwatch cost` estimates the bill.",
                    *(self.name, self._scheme.max_series, outcome),
                )

    def _requests(self) -> Iterator[list[_Cell]]:
        cells: list[_Cell] = []
        size = 0
        for cell in list(self._periods.cells):
            if len(cells) >= REQUEST_DATUMS or size >= REQUEST_BYTES:
                yield cells
                cells, size = [], 0
            cells.append(cell)
            size += 500 + sum(25 + len(name) + len(value) for name, value in cell[0].dimensions)
            yield_gil()
        if cells:
            yield cells

    def _put(self, cells: list[_Cell]) -> None:
        statistics = self._periods.cells
        datums: PacedList[dict[str, Any]] = PacedList()
        for series, at_s in cells:
            datums.append({**series.for_api(), "Timestamp": at_s})
            datums[-1].update(_figures(statistics[series, at_s]))
            if self._scheme.period_s < 60:
                datums[-1]["StorageResolution"] = 1
            yield_gil()
        with aws.retry_or_block():
            try:
                with explained():
                    self._client.put_metric_data(
                        Namespace=self._scheme.namespace, MetricData=datums
                    )
            except AwsError as error:
                if error.code not in _INVALID:
                    raise
                count = sum(_values_in(cell[0], statistics[cell]) for cell in cells)
                self._lost[f"refused ({str(error).rstrip('.')})"] += count


def _values_in(series: CloudWatchSeries, cell: Statistics) -> int:
    """How many reported values or samples a cell stands for."""
    return 0 if series.name in (STEP, NONFINITE, FAILED, WITHHELD) else cell.count


def _figures(cell: Statistics) -> dict[str, Any]:
    """No unit is given: CloudWatch keeps each unit apart, and has none for watts or degrees."""
    least, most = flushed(cell.least), flushed(cell.most)
    if abs(cell.total) <= LARGEST:
        summary = {"Minimum": least, "Maximum": most, "Sum": flushed(cell.total)}
        return {"StatisticValues": {**summary, "SampleCount": cell.count}}
    # The sum is out of range though no value is. These values have the same statistics.
    counts = collections.Counter([least, most])
    if others := cell.count - 2:
        counts[flushed(min(most, max(least, (cell.total - least - most) / others)))] += others
    return {"Values": list(counts), "Counts": list(counts.values())}
