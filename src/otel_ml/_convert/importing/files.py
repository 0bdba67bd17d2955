"""One log file, read by what it holds and, as it grows, from where the last reading ended."""

import gzip
import io
import itertools
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import IO

from otel_ml._base import limits
from otel_ml._convert.importing import json_logs, tables
from otel_ml._convert.importing.event_files import EventReader
from otel_ml._convert.importing.json_logs import JsonReader
from otel_ml._convert.importing.lines import Lines
from otel_ml._convert.importing.points import NotALog, ParsedFile, Unreadable
from otel_ml._convert.importing.printed_logs import PrintedReader
from otel_ml._convert.importing.rows import like_a_metric

EMPTY = "it is empty"

_HEAD_LINES = 60
_ANCHOR_BYTES = 4096
_DOCUMENT_CHARS = 256 << 20
_SURE_STEPS = ("step", "globalstep", "iteration", "epoch")
_TABLE = re.compile(r"(?i)\.[ct]sv(\.gz)?$")
_JSON = re.compile(r"(?i)\.(json|jsonl|ndjson)(\.gz)?$")
_OPENS_JSON = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|$))')


def is_event_file(name: str) -> bool:
    return "tfevents" in name and not name.endswith(".profile-empty")


class LogFile:
    """`named` is for a file that the user pointed at: it gets the benefit of the doubt."""

    def __init__(self, path: str, wanted: Sequence[str] = (), *, named: bool = False) -> None:
        self.path, self._wanted, self._named = path, wanted, named
        self._anchor: tuple[int, bytes] | None = None
        self._begin()

    def read(self, *, final: bool = True) -> ParsedFile:
        """The same Reading, extended, if the file has only grown. Raises Unreadable.

        Unless `final`, an unfinished last line or record is left for the next call.
        """
        try:
            with open(self.path, "rb") as raw:
                file = _inflated(raw) if self.path.lower().endswith(".gz") else raw
                anchor, self._anchor = self._anchor, None
                if anchor is None or anchor != _anchor_at(file, anchor[0]):
                    self._begin()
                size = file.seek(0, os.SEEK_END)
                if self._events:
                    self._events.read(file, size, final=final)
                else:
                    self._read_text(file, final)
                # The first few lines may not show yet what kind of file this is.
                settled = self._reader and self._lines.number >= _HEAD_LINES
                if not final and (self._events or settled):
                    self._anchor = _anchor_at(file, (self._events or self._lines).offset)
        except OSError as error:
            raise Unreadable(f"it cannot be read ({error.strerror or error})") from None
        if isinstance(self._reader, PrintedReader) and not (self._reader.convincing or self._named):
            raise NotALog("no line looks like a metric; --metric NAME takes one")
        if not any(self._reading.parts.values()) and not self._reading.part().params:
            found = "; ".join(self._reading.notes.lines().values())
            if not size:
                raise Unreadable(EMPTY)
            why = "no name given with --metric has a value" if self._is_filtered() else ""
            raise (Unreadable if found else NotALog)(found or why or "it holds no metrics")
        return self._reading

    def _is_filtered(self) -> bool:
        return bool(self._wanted) and isinstance(self._reader, PrintedReader)

    def _begin(self) -> None:
        self._events = EventReader() if is_event_file(os.path.basename(self.path)) else None
        self._reading = self._events.reading if self._events else ParsedFile()
        self._lines = Lines(self._reading.notes)
        self._reader: JsonReader | PrintedReader | None = None

    def _read_text(self, file: IO[bytes], final: bool) -> None:
        first = self._lines.number + 1
        lines = self._lines.read(file, final=final)
        if (reader := self._reader) is None:
            head = list(itertools.islice(lines, _HEAD_LINES))
            if not "".join([*head, self._lines.rest]).strip() and len(head) < _HEAD_LINES:
                raise Unreadable(EMPTY)
            lines = itertools.chain(head, lines)
            if (reader := self._choose(head, lines)) is None:
                return
        for number, line in enumerate(lines, first):
            reader.line(line, number)
            # Data sets come as JSON lines too, and are large.
            if number % 1000 == 0 and isinstance(reader, JsonReader):
                self._check_json(reader)
        self._reader = reader
        if isinstance(reader, JsonReader):
            if json_logs.parse(self._lines.rest) is not None:
                reader.line(self._lines.take_rest(), self._lines.number)
                self._lines.number -= 1
            self._check_json(reader)
            if reader.records == 1 and self.path.lower().endswith(".json"):
                self._check_lone_object(reader.rows.axis in _SURE_STEPS)

    def _choose(self, head: list[str], lines: Iterator[str]) -> JsonReader | PrintedReader | None:
        """A reader to give each line to, or None once the file has been read as a whole."""
        filled = [line for line in head if not json_logs.is_blank(line)] or [self._lines.rest]
        objects = sum(line[:1] == "{" and json_logs.parse(line) is not None for line in filled)
        is_json = bool(_JSON.search(self.path))
        unclosed = _OPENS_JSON.match(filled[0]) and filled[0].strip()[-1] in "{[,"
        if is_json and unclosed and not objects and json_logs.parse(filled[0]) is None:
            return self._read_document(lines)
        if is_json or 2 * objects > len(filled):
            return JsonReader(self._reading)
        is_table = bool(_TABLE.search(self.path))
        header = tables.find_header(head, lenient=is_table and self._named)
        if header and (is_table or not any("=" in line for line in head[header.line :])):
            tables.read(list(lines), header, self._reading)
            return None
        if is_table and any(head):
            raise _why_no_table(filled)
        return PrintedReader(self._reading, self._wanted)

    def _read_document(self, lines: Iterator[str]) -> JsonReader | None:
        text, size = [], 0
        for line in lines:
            text.append(line)
            if (size := size + len(line)) > _DOCUMENT_CHARS:
                raise Unreadable(f"it is over {_DOCUMENT_CHARS >> 20} MiB; write it as JSON lines")
        reader = JsonReader(self._reading)
        reader.document([*text, self._lines.take_rest()])
        if reader.records == 1:
            self._check_lone_object(False)
        self._check_json(reader)
        return None

    def _check_lone_object(self, is_a_step: bool) -> None:
        if self._reading.kind == "JSON" and not (is_a_step or self._named):
            raise NotALog("it is one JSON object, and no history")

    def _check_json(self, reader: JsonReader) -> None:
        if self._named or reader.rows.has_steps or not reader.records:
            return
        names = {name for points in self._reading.parts.values() for name in points.metrics()}
        if not any(map(like_a_metric, names)):
            raise NotALog("it has no step, epoch or loss; name the file itself to import it")


def _why_no_table(lines: list[str]) -> Unreadable:
    cells = re.split(r"[,;\t]", lines[0])
    if any(re.fullmatch(r"\s*-?\d[\d.e-]{0,40}\s*", cell) for cell in cells):
        return Unreadable("it has no header, so its columns have no names. Add the header line")
    if len(lines) == 1:
        return Unreadable("it has a header and no rows")
    return NotALog("no header has a step, epoch or loss above numbers")


def _anchor_at(file: IO[bytes], offset: int) -> tuple[int, bytes]:
    """The first and last bytes before `offset`: they differ if the file was written anew."""
    length = min(offset, _ANCHOR_BYTES)
    file.seek(0)
    first = file.read(length)
    file.seek(offset - length)
    return offset, first + file.read(length)


def _inflated(raw: IO[bytes]) -> IO[bytes]:
    try:
        data = gzip.GzipFile(fileobj=raw).read(limits.DECOMPRESSED_BYTES + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Unreadable(f"its compression is damaged ({error})") from None
    if len(data) > limits.DECOMPRESSED_BYTES:
        raise Unreadable(f"it inflates past {limits.DECOMPRESSED_BYTES >> 20} MiB; unpack it")
    return io.BytesIO(data)
