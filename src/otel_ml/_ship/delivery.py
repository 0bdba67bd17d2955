"""All the destinations of one folder of journals."""

import codecs
import functools
import gc
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from otel_ml._base.health import Health
from otel_ml._base.timing import Deadline
from otel_ml._format.layout import Signal
from otel_ml._ship.backlog import find_journals
from otel_ml._ship.destination import Destination
from otel_ml._ship.shipper import Shipper


class Delivery:
    """One shipper per destination, so that a dead one holds up no other.

    `directory` is what `otel-ml sync` would be given. `in_job` says that a training loop shares
    the process. `feeds` are destinations inside the process, which are served before the others.
    """

    def __init__(
        self,
        root: Path,
        directory: Path,
        destinations: Sequence[Destination],
        health: Health,
        *,
        in_job: bool,
        feeds: Sequence[Destination] = (),
    ) -> None:
        self._produced: Callable[[], int] = lambda: 0
        self._root, self._directory = root, directory
        if in_job:
            _warm_up(destinations)
        self._shippers = [
            Shipper(d, root, health, lambda: self._produced(), gentle=in_job) for d in destinations
        ]
        self._feeds = [Shipper(feed, root, health, lambda: 0) for feed in feeds]
        self._unsent: list[tuple[Destination, int]] = []
        self._rejected = 0  # As of the last flush.

    def rewind(self) -> None:
        """Before `start`: forget what was delivered."""
        for journal in find_journals(self._root):
            for shipper in self._shippers:
                shipper.cursor(journal).erase()

    def start(self, produced: Callable[[], int] = lambda: 0) -> None:
        """`produced` gives the bytes that this process has written to the journal so far."""
        self._produced = produced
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
        final = self._produced()
        self._produced = lambda: final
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


def _warm_up(destinations: Sequence[Destination]) -> None:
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
