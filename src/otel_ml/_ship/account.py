"""What one destination lacks of the journals under a folder."""

from pathlib import Path

from otel_ml._format.layout import Signal, is_media_journal
from otel_ml._ship.backlog import SegmentFile
from otel_ml._ship.cursor import Cursor
from otel_ml._ship.destination import Destination

Journals = dict[Path, list[SegmentFile]]


class Account:
    """Its shipper's thread changes it. Any thread may read it, and need not touch the disk."""

    def __init__(self, destination: Destination, root: Path) -> None:
        self.cursors: dict[Path, Cursor] = {}
        self._destination, self._root = destination, root
        self._rejected_of_deleted = 0
        self.beyond_repair = 0  # Of the `rejected`, those that are no longer in a journal.
        # The unsent bytes, with how many this process had written when they were listed.
        self._listed: tuple[dict[tuple[Path, Signal], int], int] = ({}, 0)

    @property
    def rejected(self) -> int:
        """Whichever process offered it."""
        return self._rejected_of_deleted + sum(c.rejected for c in self.cursors.copy().values())

    def unsent(self) -> tuple[int, int]:
        """The bytes that wait in all but the writer's own logs, and how much of those was sent."""
        unsent, produced = self._listed
        unsent = unsent.copy()
        own_logs = unsent.pop((self._root, "logs"), 0)
        return sum(unsent.values()), produced - own_logs

    def cursor(self, journal: Path) -> Cursor:
        if journal not in self.cursors:
            self.cursors[journal] = self._stored(journal)
        return self.cursors[journal]

    def take_listing(self, journals: Journals, produced: int) -> None:
        for path in self.cursors.keys() - journals.keys():
            self._rejected_of_deleted += self.cursors.pop(path).rejected
        for path in journals:
            if is_media_journal(path.name) and not self._destination.keeps_history:
                self.cursor(path).pass_over()
        self.beyond_repair = self._rejected_of_deleted + sum(
            self.cursor(path).rejected_and_deleted(signal, _numbers(files, signal))
            for path, files in journals.items()
            for signal in self._destination.signals
            if self.cursor(path).rejected
        )
        unsent = {
            (path, signal): _behind(self.cursor(path), signal, files)
            for path, files in journals.items()
            for signal in self._destination.signals
        }
        self._listed = ({key: size for key, size in unsent.items() if size}, produced)

    def is_behind(self, journal: Path, signal: Signal) -> bool:
        return bool(self._listed[0].get((journal, signal)))

    def recount(self, journal: Path, signal: Signal, files: list[SegmentFile]) -> None:
        """After the journal's cursor has moved."""
        self._listed[0][journal, signal] = _behind(self.cursor(journal), signal, files)

    def of(self, journals: Journals) -> dict[str, int]:
        """The `waiting_bytes` and `rejected` of some journals alone. It may read their cursors."""
        waiting = rejected = 0
        for path, files in journals.items():
            cursor = self.cursors.get(path) or self._stored(path)
            waiting += sum(_behind(cursor, signal, files) for signal in self._destination.signals)
            rejected += cursor.rejected
        return {"waiting_bytes": waiting, "rejected": rejected}

    def _stored(self, journal: Path) -> Cursor:
        cursor = Cursor(journal, self._destination.name, remembers=self._destination.remembers)
        cursor.load()
        return cursor


def _numbers(files: list[SegmentFile], signal: Signal) -> set[int]:
    return {file.number for file in files if file.signal == signal}


def _behind(cursor: Cursor, signal: Signal, files: list[SegmentFile]) -> int:
    return sum(file.bytes_after(cursor.places[signal]) for file in files if file.signal == signal)
