"""A destination that another process serves, as its stored cursors show it."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from otel_ml._format.layout import SIGNALS, Signal
from otel_ml._ship.cursor import Cursor

FRESH_S = 0.05


class Follower:
    """A `Taker` for a journal that a parent process or a Ray agent ships."""

    def __init__(
        self, name: str, signals: tuple[Signal, ...] = SIGNALS, *, keeps_history: bool = True
    ) -> None:
        self.signals, self.keeps_history, self.name = signals, keeps_history, name
        self._cursors: dict[Path, tuple[Cursor, float]] = {}

    def lacks(
        self, journal: Path, signal: Signal, number: int, size: int
    ) -> tuple[int, int] | None:
        cursor, read_at = self._cursors.get(journal, (None, 0.0))
        if cursor is None or time.monotonic() - read_at > FRESH_S:
            cursor = Cursor(journal, self.name, remembers=True)
            cursor.load()
            self._cursors[journal] = (cursor, time.monotonic())
        return cursor.lacks(signal, number, size)

    def hurry(self) -> None:
        """The other process keeps its own pace."""

    def in_child(self) -> "Follower":
        return self


def describe_followers(takers: Sequence[Any]) -> list[tuple[str, tuple[Signal, ...], bool]]:
    """What must have another process's segment before it is deleted. With none, nothing is."""
    in_child = [taker.in_child() for taker in takers]
    found = [(t.name, t.signals, t.keeps_history) for t in in_child if isinstance(t, Follower)]
    return found if len(found) == len(takers) else []


def followers_from(described: Iterable[Any]) -> list[Follower]:
    return [
        Follower(name, tuple(signals), keeps_history=keeps_history)
        for name, signals, keeps_history in described
    ]
