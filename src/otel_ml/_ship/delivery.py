"""All the destinations of one folder of journals."""

import codecs
import functools
import gc
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from otel_ml._base.health import Health
from otel_ml._base.timing import Deadline, yield_gil
from otel_ml._destinations import registry
from otel_ml._destinations.latest import LatestValues
from otel_ml._format.layout import Signal
from otel_ml._model.records import Record
from otel_ml._ship.backlog import find_journals
from otel_ml._ship.destination import Batch, Destination
from otel_ml._ship.shipper import Shipper


class Delivery:
    """One shipper per destination, so that a dead one holds up no other. Raises ConfigError.

    The latest values come from the owner, who passes each record to `listeners`, or, with
    `from_disk`, from the journals themselves. `directory` is what `otel-ml sync` would be given.
    """

    def __init__(
        self,
        root: Path,
        directory: Path,
        send_to: Sequence[Any],
        health: Health,
        *,
        from_disk: bool = False,
    ) -> None:
        self.produced: Callable[[], int] = lambda: 0
        self._root, self._directory = root, directory
        latest = LatestValues()
        destinations = registry.open_all(send_to, latest)
        if not from_disk:
            _warm_up(destinations)
        self._shippers = [
            Shipper(d, root, health, lambda: self.produced(), gentle=not from_disk)
            for d in destinations
        ]
        self._unsent: list[tuple[Destination, int]] = []
        self._rejected = 0  # As of the last flush.
        self._feeds: list[Shipper] = []
        self.listeners: list[Callable[[Record], None]] = []
        if latest.wanted and from_disk:
            self._feeds.append(Shipper(_LatestFromDisk(latest), root, health, lambda: 0))
        elif latest.wanted:
            self.listeners.append(latest.observe)

    def rewind(self) -> None:
        """Before `start`: forget what was delivered."""
        for journal in find_journals(self._root):
            for shipper in self._shippers:
                shipper.cursor(journal).erase()

    def start(self) -> None:
        for shipper in self._feeds + self._shippers:
            shipper.start()

    def flush(self, deadline: Deadline) -> bool:
        """Whether every destination now has all that was on disk."""
        for feed in self._feeds:
            deadline.wait(feed.flush(), "the journals to be read")
        waits = [(shipper, shipper.flush()) for shipper in self._shippers]
        outcomes = [
            deadline.wait(done, f"{s.destination.name} ({_size(s.waiting_bytes)} to send)")
            and s.caught_up
            for s, done in waits
        ]
        before, self._rejected = self._rejected, sum(s.rejected for s in self._shippers)
        return all(outcomes) and self._rejected == before

    def close(self, deadline: Deadline) -> None:
        try:
            if not deadline.passed:
                self.flush(deadline)
        finally:
            for shipper in self._feeds + self._shippers:
                shipper.stop()
        # What is written from here on is only the journal's closing bytes.
        final = self.produced()
        self.produced = lambda: final
        self._unsent = [(s.destination, s.waiting_bytes) for s in self._shippers if s.waiting_bytes]
        for shipper in self._feeds + self._shippers:
            shipper.join(min(deadline.remaining_s, 0.1))

    def unsent(self) -> list[str]:
        """After `close`: what was left, with the command that sends it."""
        lines = []
        for destination, size in self._unsent:
            line = f"{_size(size)} was not sent to {destination.name}."
            if "://" in destination.name:
                command = ["otel-ml", "sync", str(self._directory), "--send-to", destination.name]
                line += f" To send it, run: {shlex.join(command)}"
            lines.append(line)
        return lines

    def status(self) -> dict[str, dict[str, Any]]:
        return {
            shipper.destination.name: {
                "sent_bytes": shipper.sent_bytes,
                "waiting_bytes": shipper.waiting_bytes,
                "rejected": shipper.rejected,
                "error": shipper.error,
            }
            for shipper in self._shippers
        }

    def is_archived(self, signal: Signal, number: int) -> bool:
        """Whether a segment of `root` has gone everywhere, and is kept whole somewhere."""
        readers = [s for s in self._shippers if signal in s.destination.signals]
        cursors = [shipper.cursors.get(self._root) for shipper in readers]
        return all(cursor and cursor.places[signal].segment > number for cursor in cursors) and any(
            shipper.destination.keeps_history and not shipper.rejected for shipper in readers
        )


class _LatestFromDisk(Destination):
    name = "latest values"
    signals = ("logs",)
    remembers = False

    def __init__(self, latest: LatestValues) -> None:
        self._latest = latest

    def send(self, batch: Batch, timeout_s: float) -> None:
        for record in batch.records():
            self._latest.observe(record)
            yield_gil()


def _warm_up(destinations: list[Destination]) -> None:
    """Pay during set-up for what would otherwise hold up a training step."""
    for destination in destinations:
        destination.warm_up()
    if destinations:
        codecs.lookup("idna")  # The first connection would import it.
    if gc.isenabled() and any(destination.is_bulky for destination in destinations):
        _collect_once()


@functools.cache  # It takes as long as the user's heap is large, and a sweep calls `init` often.
def _collect_once() -> None:
    gc.collect()


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
