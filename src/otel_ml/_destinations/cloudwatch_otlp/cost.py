"""What `cloudwatch+otlp://` would cost for the runs in an archive. It is billed by volume."""

import collections
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from otel_ml._destinations.cloudwatch.cost import MONTH_HOURS
from otel_ml._destinations.cloudwatch_otlp import points
from otel_ml._destinations.cloudwatch_otlp.route import OtlpRoute
from otel_ml._destinations.latest import GRACE_S, LAST_SEEN, Gauge
from otel_ml._model.life_cycle import Heartbeat, RunEnd, RunStart
from otel_ml._model.records import Block, Event, Origin, Record, RunKey, Samples, Span

# List prices in us-east-1.
USD_PER_GB = {"metrics": 0.50, "logs": 0.50, "spans": 0.35}

_OF_EACH_RANK = ("otel_ml.trial.running", "otel_ml.step", "otel_ml.last_report")
_RECORD_BYTES = 200  # A log record's or span's times, ids, scope and attributes of ours.


@dataclass(slots=True)
class _Lifetime:
    first_ns: int
    last_ns: int

    def extend(self, time_ns: int) -> None:
        self.first_ns, self.last_ns = min(self.first_ns, time_ns), max(self.last_ns, time_ns)


@dataclass(slots=True)
class _SentSeries:
    point_bytes: int  # 0 if the address leaves it out.
    first_ns: int
    kept_alive_by: _Lifetime  # A trial's value is repeated for as long as its rank runs.


@dataclass
class _WriterVolume:
    """What one process would send."""

    route: OtlpRoute
    alive: _Lifetime
    series: dict[Hashable, _SentSeries] = field(default_factory=dict)
    ranks: dict[tuple[str, int], _Lifetime] = field(default_factory=dict)
    record_bytes: collections.Counter[str] = field(default_factory=collections.Counter)
    is_bystander: bool = False  # Under `otel-ml run`, only ranks publish latest values.

    def add(self, record: Record) -> None:
        self.alive.extend(record.time_ns)
        if isinstance(record, RunStart):
            self.is_bystander = record.info.role is not None
        if isinstance(record, Samples):
            self._add_samples(record)
        elif isinstance(record, Block | RunStart | Heartbeat | RunEnd) and record.subject:
            self._add_rank(record, record.subject)
        elif isinstance(record, Span) and "traces" in self.route.signals:
            content = {**record.attributes, **(record.error or {})}
            self.record_bytes["spans"] += _record_bytes(record, content)
        elif isinstance(record, Event) and record.name in self.route.events:
            self.record_bytes["logs"] += _record_bytes(record, dict(record.body))

    def sent_s(self) -> Iterator[tuple[int, float]]:
        """The size of each series' points, and for how long they are sent."""
        for one in self.series.values():
            end_ns = min(one.kept_alive_by.last_ns + GRACE_S * 1e9, self.alive.last_ns)
            if one.point_bytes and not self.is_bystander:
                yield one.point_bytes, (end_ns - one.first_ns) / 1e9

    def _add_samples(self, record: Samples) -> None:
        where = {"host": record.origin.host, **_rank_labels(record.subject)}
        for name, _, attributes in record.samples:
            key = (name, *where.values(), *attributes.items())
            if key not in self.series:
                alive = _Lifetime(record.time_ns, record.time_ns)
                self._start(key, record.origin, name, {**where, **attributes}, alive, alive.last_ns)
            self.series[key].kept_alive_by.extend(record.time_ns)

    def _add_rank(self, record: Record, subject: RunKey) -> None:
        rank, labels = (subject.trial, subject.rank), _rank_labels(subject)
        first_ns = record.times_ns[0] if isinstance(record, Block) else record.time_ns
        if rank not in self.ranks:
            if isinstance(record, RunEnd):  # A helper saw it, and helpers publish no values.
                return
            self.ranks[rank] = alive = _Lifetime(first_ns, first_ns)
            for name in _OF_EACH_RANK:
                self._start((name, rank), record.origin, name, labels, alive, first_ns)
            running = {**labels, "status": "running"}
            self._start((LAST_SEEN, rank), record.origin, LAST_SEEN, running, alive, first_ns)
        alive = self.ranks[rank]
        alive.extend(record.time_ns)
        for table in record.tables if isinstance(record, Block) else ():
            for name in table.names:
                if (key := (points.METRIC, rank, name)) not in self.series:
                    named = {**labels, "name": name}
                    self._start(key, record.origin, points.METRIC, named, alive, first_ns)

    def _start(
        self,
        key: Hashable,
        origin: Origin,
        name: str,
        labels: dict[str, str],
        alive: _Lifetime,
        first_ns: int,
    ) -> None:
        gauge = Gauge(origin, name, {"experiment": origin.experiment, **labels}, 0.0)
        is_sent = points.is_chosen(gauge, self.route.choice)
        size = points.point_bytes(points.fitted(gauge)) if is_sent else 0
        self.series[key] = _SentSeries(size, first_ns, alive)


def estimate(records: Iterable[Record], route: OtlpRoute) -> list[dict[str, Any]]:
    """A row for each experiment, as if it had been sent while it ran."""
    experiments: dict[str, dict[Origin, _WriterVolume]] = collections.defaultdict(dict)
    for record in records:
        if (origin := record.origin).writer:
            writers = experiments[origin.experiment]
            if origin not in writers:
                writers[origin] = _WriterVolume(route, _Lifetime(record.time_ns, record.time_ns))
            writers[origin].add(record)
    rows = (_bill(name, [*experiments[name].values()], route) for name in sorted(experiments))
    return [row for row in rows if row["usd"]]


def _bill(experiment: str, writers: list[_WriterVolume], route: OtlpRoute) -> dict[str, Any]:
    sent = [pair for writer in writers for pair in writer.sent_s()]
    sizes = {kind: float(sum(one.record_bytes[kind] for one in writers)) for kind in USD_PER_GB}
    # Even a series that lasts for a moment is sent, at the close.
    sizes["metrics"] = sum(size * max(1, seconds / route.interval_s) for size, seconds in sent)
    usd = sum(sizes[kind] / 1e9 * price for kind, price in USD_PER_GB.items())
    hours = max(_running_s(writer.alive for writer in writers), route.interval_s) / 3600
    return {
        "experiment": experiment,
        "series": len(sent),
        **{f"{kind}_bytes": round(size) for kind, size in sizes.items()},
        "usd": usd,
        "usd_per_month": usd / hours * MONTH_HOURS,
    }


def _running_s(lifetimes: Iterable[_Lifetime]) -> float:
    """For how long at least one of them lasted."""
    total_ns = reached_ns = 0
    for one in sorted(lifetimes, key=lambda one: one.first_ns):
        total_ns += max(0, one.last_ns - max(one.first_ns, reached_ns))
        reached_ns = max(reached_ns, one.last_ns)
    return total_ns / 1e9


def _rank_labels(subject: RunKey | None) -> dict[str, str]:
    return {"trial": subject.trial, "rank": str(subject.rank)} if subject else {}


def _record_bytes(record: Event | Span, content: dict[str, Any]) -> int:
    own = points.pairs_bytes({**content, **_rank_labels(record.subject), "name": record.name})
    return own + points.resource_bytes(record.origin) + _RECORD_BYTES
