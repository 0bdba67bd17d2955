"""Each record of an archive, once: a later call reads only what is new."""

import collections
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from otel_ml._base.errors import ArchiveError
from otel_ml._base.text import natural
from otel_ml._format.layout import Selection
from otel_ml._format.segment import Position
from otel_ml._model.records import Record
from otel_ml._read.files import FileReader, can_grow
from otel_ml._read.source import Source
from otel_ml._storage.interface import Entry

Progress = Callable[[int, int], None]

_CHUNK_BITS = 10
_FULL_CHUNK = (1 << (1 << _CHUNK_BITS)) - 1


class _Mark(NamedTuple):
    size: int
    version: str
    member: int = 0
    skip: int = 0


class Changes(NamedTuple):
    entries: list[Entry]
    rewritten: bool  # A file that was read has since gone, shrunk or been replaced.


class Feed:
    """With `strict`, a file that was read before and now cannot be is an ArchiveError."""

    def __init__(
        self, source: Source, state: dict[str, Any] | None = None, *, strict: bool = False
    ) -> None:
        self._strict = strict
        state = state or {"marks": {}, "seen": {}, "problems": {}}
        self._source = source
        self._marks = {key: _Mark(*mark) for key, mark in state["marks"].items()}
        # A bit per sequence number, in chunks. A full one is -1, which has every bit set.
        self._seen: dict[str, dict[int, int]] = {
            writer: {int(at): int(bits, 16) for at, bits in chunks.items()}
            for writer, chunks in state["seen"].items()
        }
        self._problems: dict[str, str] = dict(state["problems"])

    @property
    def problems(self) -> list[str]:
        return list(self._problems.values())

    def state(self) -> dict[str, Any]:
        seen = {w: {at: f"{bits:x}" for at, bits in c.items()} for w, c in self._seen.items()}
        return {"marks": self._marks, "seen": seen, "problems": self._problems}

    def changes(self, selection: Selection) -> Changes:
        """Lists the archive, and reads no file. Raises ArchiveError."""
        listed = {entry.key: entry for entry in self._source.list(selection)}
        changed = [e for key, e in listed.items() if self._marks.get(key, ())[:2] != e[1:]]
        known = ((e, self._marks[e.key]) for e in changed if e.key in self._marks)
        rewritten = any(not (can_grow(e.key) and e.size > mark.size) for e, mark in known) or any(
            selection.admits(key) for key in self._marks.keys() - listed.keys()
        )
        changed.sort(key=lambda entry: natural(entry.key))
        return Changes(changed, rewritten)

    def read(self, entries: list[Entry], progress: Progress | None = None) -> Iterator[Record]:
        """The records in `entries` that have not been seen, in the order of their files."""
        for done, (entry, position, data) in enumerate(self._fetch_all(entries), 1):
            self._problems.pop(f"{entry.key}:end", None)
            if isinstance(data, OSError):
                if not isinstance(data, FileNotFoundError):
                    if self._strict and entry.key in self._marks:
                        raise ArchiveError(f"Cannot read {entry.key}: {data.strerror or data}.")
                    self._note(entry, "end", f"it cannot be opened ({data.strerror or data})")
            else:
                reader = FileReader(entry.key, data, position)
                yield from filter(self._is_new, reader.records())
                self._marks[entry.key] = _Mark(entry.size, entry.version, *reader.position)
                if reader.damage:
                    self._note(entry, "damage", reader.damage[0])
                # If it has grown since it was listed, its writer is merely in mid-write.
                elif reader.torn and position.member + len(data) == entry.size:
                    self._note(entry, "end", "it is cut off, and was read up to the cut")
            if progress:
                progress(done, len(entries))

    def _fetch_all(self, entries: list[Entry]) -> Iterator[tuple[Entry, Position, bytes | OSError]]:
        if self._source.parallel == 1:
            yield from map(self._fetch, entries)
            return
        ahead: collections.deque[Future[Any]] = collections.deque()
        with ThreadPoolExecutor(self._source.parallel, "otel_ml-fetch") as pool:
            for entry in entries:
                ahead.append(pool.submit(self._fetch, entry))
                if len(ahead) > 2 * self._source.parallel:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def _fetch(self, entry: Entry) -> tuple[Entry, Position, bytes | OSError]:
        mark = self._marks.get(entry.key)
        position = Position(*mark[2:]) if mark and entry.size > mark.size else Position()
        try:
            return entry, position, self._source.read(entry.key, position.member)
        except OSError as error:
            return entry, position, error

    def _is_new(self, record: Record) -> bool:
        if record.seq < 0:
            return True
        chunks = self._seen.setdefault(record.origin.writer, {})
        at, bit = record.seq >> _CHUNK_BITS, 1 << (record.seq % (1 << _CHUNK_BITS))
        if (bits := chunks.get(at, 0)) & bit:
            return False
        chunks[at] = -1 if bits | bit == _FULL_CHUNK else bits | bit
        return True

    def _note(self, entry: Entry, kind: str, why: str) -> None:
        root = self._source.uri.removesuffix(entry.key).rstrip("/")
        self._problems[f"{entry.key}:{kind}"] = f"{root}/{entry.key}: {why}."
