"""The names behind the integers in a store's columns, and the trials that its records tell of."""

from collections.abc import Hashable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from otel_ml._base.strict_json import strict
from otel_ml._model.life_cycle import TimersPlaced
from otel_ml._model.records import Record
from otel_ml._model.tracker import Tracker

_Item = TypeVar("_Item", bound=Hashable)


class Stream(NamedTuple):
    """The records of one writer about one run, or about none."""

    experiment: str
    writer: str
    host: str
    trial: str | None = None
    run: str | None = None
    rank: int | None = None


class Numbering(Generic[_Item]):
    def __init__(self, items: Iterable[_Item] = ()) -> None:
        self.items = list(items)
        self.ids = {item: number for number, item in enumerate(self.items)}

    def id_of(self, item: _Item) -> int:
        if (number := self.ids.get(item)) is None:
            number = self.ids[item] = len(self.items)
            self.items.append(item)
        return number


class Catalogue:
    def __init__(self, state: dict[str, Any] | None = None) -> None:
        blank = {"streams": [], "names": [], "labels": ["{}"], "periods": [], "runs": []}
        state = state or blank | {"timer_steps": []}
        self.streams = Numbering(Stream(*stream) for stream in state["streams"])
        self.names: Numbering[str] = Numbering(state["names"])
        self.labels: Numbering[str] = Numbering(state["labels"])
        # For each stream, the times of its first and last record.
        self.periods: list[tuple[int, int]] = [(first, last) for first, last in state["periods"]]
        # By stream: the step of the timers that came before its first report, if that is not 0.
        self.timer_steps: dict[int, int] = dict(state["timer_steps"])
        self.tracker = Tracker(state["runs"])

    def state(self) -> dict[str, Any]:
        lists = {name: getattr(self, name).items for name in ("streams", "names", "labels")}
        lists |= {"periods": self.periods, "timer_steps": list(self.timer_steps.items())}
        return {**lists, "runs": strict(self.tracker.state())}

    def note(self, record: Record) -> int:
        """Take in what a record says about its run, and return its stream's id."""
        origin, time_ns = record.origin, record.time_ns
        who = Stream(origin.experiment, origin.writer, origin.host, *(record.subject or ()))
        if (stream := self.streams.id_of(who)) == len(self.periods):
            self.periods.append((time_ns, time_ns))
        first_ns, last_ns = self.periods[stream]
        self.periods[stream] = min(first_ns, time_ns), max(last_ns, time_ns)
        self.tracker.observe(record)
        if isinstance(record, TimersPlaced):
            self.timer_steps[stream] = record.step
        return stream
