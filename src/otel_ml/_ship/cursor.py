"""How far one destination has come in one writer's journal."""

import contextlib
import errno
import hashlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from otel_ml._base.files import atomic_write
from otel_ml._format.layout import CURSORS, SIGNALS, Signal

if sys.platform != "win32":
    import fcntl


class Place(NamedTuple):
    """Everything before it has been delivered. `seen` is how much of the file that accounts for."""

    segment: int = 0
    member: int = 0
    skip: int = 0
    seen: int = 0


class Cursor:
    """Kept in memory too, so that a full or read-only disk does not cause endless repeats."""

    def __init__(self, journal: Path, destination: str, *, remembers: bool) -> None:
        self.places: dict[Signal, Place] = dict.fromkeys(SIGNALS, Place())
        digest = hashlib.sha256(destination.encode(errors="replace")).hexdigest()[:16]
        self._path = journal / CURSORS / f"{digest}.json"
        self._destination, self._remembers = destination, remembers

    def load(self) -> None:
        """Catch up with other processes. An unreadable cursor only causes repeats."""
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
            stored = json.loads(self._path.read_bytes()) if self._remembers else {}
            for signal in SIGNALS:
                self.places[signal] = max(self.places[signal], Place(*map(int, stored[signal])))

    def advance(self, signal: Signal, place: Place) -> None:
        self.places[signal] = place
        if self._remembers:
            with contextlib.suppress(OSError), atomic_write(self._path) as file:
                file.write(json.dumps({"destination": self._destination, **self.places}).encode())

    def erase(self) -> None:
        self.places = dict.fromkeys(SIGNALS, Place())
        with contextlib.suppress(OSError):
            self._path.unlink()

    @contextlib.contextmanager
    def claim(self) -> Iterator[bool]:
        """Whether this process may send now: False while another one is sending the same data.

        Where locks are not to be had, both send, and readers drop the repeats.
        """
        with contextlib.ExitStack() as stack:
            free = True
            try:
                if self._remembers:
                    self._path.parent.mkdir(exist_ok=True)
                if self._remembers and sys.platform != "win32":
                    lock = stack.enter_context(open(self._path.with_suffix(".lock"), "ab"))
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    # Closing is not enough if a child was forked meanwhile: it shares the lock.
                    stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
            except OSError as error:
                free = error.errno != errno.EWOULDBLOCK
            if free:
                self.load()
            yield free
