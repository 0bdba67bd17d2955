"""How far one destination has come in one writer's journal, and what it rejected on the way.

    {"destination": NAME, "logs": PLACE, "traces": PLACE,
     "rewinds": 0, "rejections": {"logs": {SEGMENT: REJECTION}, "traces": {}}}

The last two keys may be absent.
"""

import contextlib
import errno
import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from otel_ml._base.files import atomic_write, exclusive_lock
from otel_ml._format.layout import CURSORS, SIGNALS, Signal, segment_name

_DELETED = 0  # Stands for all the segments that are gone: their numbers start at 1.


class Place(NamedTuple):
    """Everything before it has been offered. `seen` is how much of the file that accounts for.

    So have the first `records` records after it, when a batch is going in pieces.
    """

    segment: int = 0
    member: int = 0
    skip: int = 0
    seen: int = 0
    records: int = 0


_PAST_ALL = Place(10**8)  # A segment's number has eight digits.


class Rejection(NamedTuple):
    """`refused` is the destination's own count. The others count all that the batches held."""

    refused: int = 0
    values: int = 0
    others: int = 0

    def plus(self, other: "Rejection") -> "Rejection":
        return Rejection(*map(sum, zip(self, other, strict=True)))


class Cursor:
    """Kept in memory too, so that a full or read-only disk does not cause endless repeats.

    One thread changes it, and any may read it.
    """

    def __init__(self, journal: Path, destination: str, *, remembers: bool) -> None:
        self.places: dict[Signal, Place] = dict.fromkeys(SIGNALS, Place())
        self._rejections: dict[Signal, dict[int, Rejection]] = {signal: {} for signal in SIGNALS}
        self._rewinds = 0
        digest = hashlib.sha256(destination.encode(errors="replace")).hexdigest()[:16]
        self._journal, self._path = journal, journal / CURSORS / f"{digest}.json"
        self._destination, self._remembers = destination, remembers

    @property
    def rejected(self) -> int:
        return sum(one.refused for own in self._rejections.values() for one in own.values())

    def rejected_and_deleted(self, signal: Signal, kept: Collection[int]) -> int:
        """Those that cannot be sent again. `kept` has the segments' numbers, as last listed."""
        newest = max(kept, default=_DELETED)
        own = self._rejections[signal].items()
        return sum(one.refused for number, one in own if number <= newest and number not in kept)

    def lacks(self, signal: Signal, number: int, size: int) -> tuple[int, int] | None:
        """The values and other records of a segment that were rejected. None until all is sent."""
        place = self.places[signal]
        if (place.segment, place.seen) < (number, size):
            return None
        rejection = self._rejections[signal].get(number, Rejection())
        return rejection.values, rejection.others

    def load(self) -> None:
        """Catch up with other processes. An unreadable cursor only causes repeats."""
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
            if self._remembers:
                self.catch_up(json.loads(self._path.read_bytes()))

    def catch_up(self, stored: Mapping[str, Any]) -> None:
        """With what `as_stored` gave in another process, unless this one is further."""
        rewinds = int(stored.get("rewinds", 0))
        for signal in SIGNALS:
            place = Place(*map(int, stored[signal]))
            if (rewinds, place) > (self._rewinds, self.places[signal]):
                listed = stored.get("rejections", {}).get(signal, {}).items()
                self._rejections[signal] = {int(n): Rejection(*map(int, r)) for n, r in listed}
                self.places[signal] = place
        self._rewinds = max(self._rewinds, rewinds)

    def as_stored(self) -> dict[str, Any]:
        stored: dict[str, Any] = {"destination": self._destination}
        for key, at in self.places.items():
            # Without a count of records, an earlier otel_ml can read the place too.
            stored[key] = at if at.records else at[:-1]
        return stored | {"rewinds": self._rewinds, "rejections": self._rejections.copy()}

    def advance(self, signal: Signal, place: Place, rejection: Rejection | None = None) -> None:
        # The rejection comes first, or the recorder might take the segment for safe to delete.
        if rejection:
            self._reject(signal, place.segment, rejection)
        self.places[signal] = place
        if self._remembers:
            with contextlib.suppress(OSError), atomic_write(self._path) as file:
                file.write(json.dumps(self.as_stored()).encode())

    def renumber(self, signal: Signal, new_numbers: Mapping[int, int]) -> None:
        """Keep what was rejected with the segments that have it now. `advance` stores that."""
        own = self._rejections[signal].items()
        self._rejections[signal] = {new_numbers.get(number, number): one for number, one in own}

    def pass_over(self) -> None:
        """For a journal that this destination has no use for, so that nobody waits for it."""
        if self.places["logs"] != _PAST_ALL:
            with contextlib.suppress(OSError):
                if self._remembers:
                    self._path.parent.mkdir(exist_ok=True)
            self.advance("logs", _PAST_ALL)

    def rewind(self) -> None:
        """Start again. Other processes follow once this one has sent something.

        What was rejected of segments that are gone stays lacking.
        """
        self._rewinds += 1
        self.places = dict.fromkeys(SIGNALS, Place())
        for signal, own in self._rejections.items():
            gone = {number: one for number, one in own.items() if not self._exists(signal, number)}
            self._rejections[signal] = gone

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
                    stack.enter_context(exclusive_lock(self._path.with_suffix(".lock"), wait=False))
            except OSError as error:
                free = error.errno != errno.EWOULDBLOCK
            if free:
                self.load()
            yield free

    def _exists(self, signal: Signal, number: int) -> bool:
        return (self._journal / segment_name(signal, number)).exists()

    def _reject(self, signal: Signal, number: int, rejection: Rejection) -> None:
        own = dict(self._rejections[signal])
        own[number] = rejection.plus(own.get(number, Rejection()))
        for old in sorted(own.keys() - {_DELETED}):
            if self._exists(signal, old):
                break
            own[_DELETED] = own.pop(old).plus(own.get(_DELETED, Rejection()))
        self._rejections[signal] = own


def stored_cursor(path: Path) -> Cursor | None:
    """The one that a journal has in this file, not yet loaded. None if that cannot be read."""
    try:
        destination = json.loads(path.read_bytes())["destination"]
        return Cursor(path.parent.parent, destination, remembers=True)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
