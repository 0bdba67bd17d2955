"""The records of a journal, as both sides see them in memory."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# Names of events. `docs/internals/format.md` describes their bodies.
HEALTH = "otel_ml.health"
ALARM_FIRING = "otel_ml.alarm.firing"
ALARM_CLEARED = "otel_ml.alarm.cleared"
ALARM_ACTION = "otel_ml.alarm.action"
CHECKPOINT_COMMITTED = "otel_ml.checkpoint.committed"
CHECKPOINT_DELETED = "otel_ml.checkpoint.deleted"

# The attribute of a span that a tracer provider has handed us: the name of its tracer.
SPAN_SCOPE = "otel_ml.scope"


@dataclass(frozen=True, slots=True)
class Origin:
    """The writer that a record came from: its OTel resource."""

    experiment: str
    writer: str
    host: str
    resource: Mapping[str, Any] = field(default_factory=dict, compare=False)


class RunKey(NamedTuple):
    """What a record is about. A run is one process's part in one attempt of a trial."""

    trial: str
    run: str
    rank: int


class BlockTable(NamedTuple):
    """The reports of a block that have the same names."""

    names: tuple[str, ...]
    rows: Sequence[int]  # Positions in the block's `steps` and `times_ns`.
    values: "array[float]"  # Row by row.

    def column(self, index: int) -> "array[float]":
        return self.values[index :: len(self.names)]


class Point(NamedTuple):
    name: str
    step: int
    time_ns: int
    value: float


@dataclass(slots=True)
class Block:
    """Consecutive reports of one run."""

    origin: Origin
    subject: RunKey
    steps: "array[int]"
    times_ns: "array[int]"
    tables: list[BlockTable]
    seq: int = -1

    @property
    def time_ns(self) -> int:
        return self.times_ns[-1]

    @property
    def size(self) -> int:
        return sum(len(table.values) for table in self.tables)

    def points(self) -> Iterator[Point]:
        """Every value in the order reported. Convenient, not fast: bulk work uses `tables`."""
        places = sorted(
            (row, number, at)
            for number, table in enumerate(self.tables)
            for at, row in enumerate(table.rows)
        )
        for row, number, at in places:
            names, _, values = self.tables[number]
            for column, name in enumerate(names, at * len(names)):
                yield Point(name, self.steps[row], self.times_ns[row], values[column])


class Sample(NamedTuple):
    """One reading of a GPU, a host, a process or a cluster."""

    name: str
    value: float
    attributes: Mapping[str, str] = {}


@dataclass(slots=True)
class Samples:
    """Readings taken at one moment."""

    origin: Origin
    subject: RunKey | None
    time_ns: int
    samples: Sequence[Sample]
    seq: int = -1


@dataclass(slots=True)
class Event:
    origin: Origin
    subject: RunKey | None
    time_ns: int
    name: str
    body: Mapping[str, Any]
    seq: int = -1


@dataclass(slots=True)
class Span:
    """Ids are lower-case hex. `error` holds the `exception.*` attributes of a failure."""

    origin: Origin
    subject: RunKey | None
    name: str
    trace_id: str
    span_id: str
    parent_id: str | None
    start_ns: int
    end_ns: int
    attributes: Mapping[str, Any]
    error: Mapping[str, str] | None = None
    seq: int = -1

    @property
    def time_ns(self) -> int:
        return self.end_ns


Record = Block | Samples | Event | Span
