"""The names behind the integers in a store's columns, and what is known of each run."""

from collections.abc import Hashable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from otel_ml._model.life_cycle import TRIAL_END, TRIAL_START
from otel_ml._model.records import Event, Record
from otel_ml._read.arrow import strict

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
    """`lives` has, per stream: `first` and `last` record times, and `start` and `end` events as
    `[time, seq, body]`."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        state = state or {"streams": [], "names": [], "labels": ["{}"], "lives": []}
        self.streams = Numbering(Stream(*stream) for stream in state["streams"])
        self.names: Numbering[str] = Numbering(state["names"])
        self.labels: Numbering[str] = Numbering(state["labels"])
        self.lives: list[dict[str, Any]] = state["lives"]

    def state(self) -> dict[str, Any]:
        lists = {name: getattr(self, name).items for name in ("streams", "names", "labels")}
        return {**lists, "lives": self.lives}

    def note(self, record: Record) -> int:
        """Take in the signs of life in a record, and return its stream's id."""
        origin, time_ns = record.origin, record.time_ns
        who = Stream(origin.experiment, origin.writer, origin.host, *(record.subject or ()))
        if (stream := self.streams.id_of(who)) == len(self.lives):
            self.lives.append({"first": time_ns, "last": time_ns})
        life = self.lives[stream]
        life["first"], life["last"] = min(life["first"], time_ns), max(life["last"], time_ns)
        if isinstance(record, Event) and record.name in (TRIAL_START, TRIAL_END):
            key = "start" if record.name == TRIAL_START else "end"
            if key not in life or record.seq > life[key][1]:
                life[key] = [time_ns, record.seq, strict(record.body)]
            # `import --follow` takes up again a run that an earlier import ended.
            _, seq, facts = life.get("start", (0, 0, {}))
            if facts.get("reopened") and "end" in life and seq > life["end"][1]:
                del life["end"]
        return stream
