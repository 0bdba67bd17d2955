"""All the destinations of one folder of journals."""

import shlex
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from otel_ml._base.health import Health
from otel_ml._base.timing import Deadline
from otel_ml._format.layout import Signal
from otel_ml._ship.backlog import find_journals
from otel_ml._ship.destination import Destination
from otel_ml._ship.follower import Follower
from otel_ml._ship.shipper import Shipper
from otel_ml._ship.state import ShipperState

# A short job may end before its helper has started, and that is not worth a warning.
QUIET_START_S = 3.0


class AnyShipper(Protocol):
    """A `Shipper`, or what stands for one that runs in the helper."""

    destination: Destination
    signals: tuple[Signal, ...]
    keeps_history: bool

    @property
    def state(self) -> ShipperState: ...
    def start(self) -> None: ...
    def wait_until_ready(self, timeout_s: float) -> None: ...
    def flush(self) -> threading.Event: ...
    def hurry(self) -> None: ...
    def stop(self) -> None: ...
    def join(self, timeout_s: float) -> None: ...
    def in_child(self) -> Follower: ...
    def lacks(
        self, journal: Path, signal: Signal, number: int, size: int
    ) -> tuple[int, int] | None: ...


MakeShipper = Callable[[Destination, Path, Health, Callable[[], int]], AnyShipper]


class Delivery:
    """One shipper per destination, so that a dead one holds up no other.

    `directory` is what `otel-ml sync` would be given. `feeds` are destinations inside the process,
    which are served before the others.
    """

    def __init__(
        self,
        root: Path,
        directory: Path,
        destinations: Sequence[Destination],
        health: Health,
        *,
        make_shipper: MakeShipper = Shipper,
        feeds: Sequence[Destination] = (),
    ) -> None:
        self._produced: Callable[[], int] = lambda: 0
        self._end: int | None = None
        self._health = health
        self._root, self._directory = root, directory
        self._make_shipper = make_shipper
        self.shippers = self._shippers_for(destinations)
        self._feeds = [Shipper(feed, root, health, lambda: 0) for feed in feeds]
        self._refusals = 0  # As of the last flush.

    def _shippers_for(self, destinations: Sequence[Destination]) -> list[AnyShipper]:
        return [
            self._make_shipper(one, self._root, self._health, lambda: self._produced())
            for one in destinations
        ]

    @property
    def own_shippers(self) -> list[Shipper]:
        """Those that run in this process."""
        return [shipper for shipper in self.shippers if isinstance(shipper, Shipper)]

    def rewind(self) -> None:
        """Before `start`: forget what was delivered."""
        for journal in find_journals(self._root):
            for shipper in self.own_shippers:
                shipper.account.cursor(journal).rewind()

    def start(self, produced: Callable[[], int] = lambda: 0) -> None:
        """`produced` gives the bytes that this process has written to the journal so far."""
        self._produced = produced
        self._start([*self._feeds, *self.shippers])

    def add(self, destinations: Sequence[Destination]) -> list[AnyShipper]:
        """After `start`. They too get all that the journals hold."""
        self._start(added := self._shippers_for(destinations))
        self.shippers = self.shippers + added
        return added

    def _start(self, shippers: Sequence[AnyShipper]) -> None:
        for shipper in shippers:
            shipper.destination.start(self._health)
            shipper.start()

    def hurry(self) -> None:
        """Send now, and do not wait for that."""
        for shipper in self.shippers:
            shipper.hurry()

    def mark_end(self) -> None:
        """From now on this process writes only about the delivery itself.

        That is sent too, but a destination that has all the rest is not said to be behind.
        """
        self._end = self._produced()

    def flush(self, deadline: Deadline, spare_s: float = 0.0) -> bool:
        """Whether every destination now has all that was on disk. Leaves `spare_s` unused."""
        for feed in self._feeds:
            deadline.wait(feed.flush(), "the journals to be read")
        waits = [(shipper, shipper.flush()) for shipper in self.shippers]
        outcomes = []
        try:
            self._wait_until_ready(deadline, spare_s)
            for shipper, done in waits:
                at_most_s = max(0.0, deadline.remaining_s - spare_s)
                detail = f" ({_size(self._waiting_bytes(shipper))} to send)"
                in_time = deadline.wait(done, shipper.destination.name, at_most_s, detail)
                outcomes.append(in_time and shipper.state.caught_up)
        finally:
            for _, done in waits:
                done.set()
        before, self._refusals = self._refusals, sum(s.state.refusals for s in self.shippers)
        return all(outcomes) and self._refusals == before

    def _wait_until_ready(self, deadline: Deadline, spare_s: float) -> None:
        began, quiet = (
            time.monotonic(),
            Deadline(min(QUIET_START_S, deadline.remaining_s - spare_s)),
        )
        for shipper in self.shippers:
            shipper.wait_until_ready(quiet.remaining_s)
        deadline.excuse(time.monotonic() - began)

    def close(self, deadline: Deadline) -> None:
        try:
            if not deadline.passed:
                self.flush(deadline)
        finally:
            self.stop(deadline)

    def stop(self, deadline: Deadline) -> None:
        """Like `close`, but it sends nothing more."""
        shippers = [*self._feeds, *self.shippers]
        for shipper in shippers:
            shipper.stop()
        for shipper in shippers:
            shipper.join(min(deadline.remaining_s, 0.1))

    def unsent(self) -> list[str]:
        """What is left, and what was rejected, each with the command that sends it."""
        lines = [
            f"{_size(size)} was not sent to {shipper.destination.name}."
            + self._advice("To send it", shipper.destination)
            for shipper in self.shippers
            if (size := self._waiting_bytes(shipper))
        ]
        return lines + self.rejections()

    def rejections(self) -> list[str]:
        lines = []
        for shipper in self.shippers:
            if not (count := shipper.state.rejected):
                continue
            to = shipper.destination
            twice = ", which doubles what it did accept" if to.counts_repeats else ""
            advice = self._advice(f"To send the journal again{twice}", to, "--from-start")
            if gone := shipper.state.beyond_repair:
                why = f" Of those, {gone:,} have left the journal, and cannot be sent again."
                advice = why + (advice if gone < count else "")
            lines.append(f"{to.name} lacks what it rejected ({count:,} in all).{advice}")
        return lines

    def status(self) -> dict[str, dict[str, Any]]:
        return {shipper.destination.name: self._status_of(shipper) for shipper in self.shippers}

    def _status_of(self, shipper: AnyShipper) -> dict[str, Any]:
        state = shipper.state
        return {
            "sent_bytes": state.sent_bytes,
            "waiting_bytes": self._waiting_bytes(shipper),
            "rejected": state.rejected,
            "error": state.error,
        }

    def _waiting_bytes(self, shipper: AnyShipper) -> int:
        produced = self._produced() if self._end is None else self._end
        return shipper.state.waiting_bytes(produced) if shipper.signals else 0

    def _advice(self, purpose: str, to: Destination, *flags: str) -> str:
        command = ["otel-ml", "sync", str(self._directory), "--send-to", to.name, *flags]
        return f" {purpose}, run: {shlex.join(command)}" if "://" in to.name else ""


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{max(count / 1e3, 0.1):.1f} kB"
