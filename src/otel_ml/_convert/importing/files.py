"""One log file, read by what it holds and, as it grows, from where the last reading ended."""

import gzip
import io
import os
import zlib
from typing import IO

from otel_ml._base import limits
from otel_ml._convert.importing.formats import registry
from otel_ml._convert.importing.formats.open_log import OpenLog
from otel_ml._convert.importing.formats.protocol import LogReader
from otel_ml._convert.importing.lines import Lines
from otel_ml._convert.importing.options import ImportOptions
from otel_ml._convert.importing.points import EMPTY, NotALog, ParsedFile, Unreadable

_ANCHOR_BYTES = 4096


class LogFile:
    """`named` is for a file that the user pointed at: it gets the benefit of the doubt."""

    def __init__(self, path: str, options: ImportOptions, *, named: bool, subfolder: str) -> None:
        self.path, self._options, self._named, self._subfolder = path, options, named, subfolder
        self._anchor: tuple[int, bytes] | None = None
        self._reader: LogReader | None = None
        self._start_over()

    def read(self, *, final: bool = True) -> ParsedFile:
        """The same ParsedFile, extended, if the file has only grown. Raises Unreadable.

        Unless `final`, an unfinished last line or record is left for the next call.
        """
        try:
            with open(self.path, "rb") as raw:
                file = _inflated(raw) if self.path.lower().endswith(".gz") else raw
                return self._read(file, final)
        except OSError as error:
            raise Unreadable(f"it cannot be read ({error.strerror or error})") from None

    def _read(self, file: IO[bytes], final: bool) -> ParsedFile:
        anchor, self._anchor = self._anchor, None
        if anchor is None or anchor != _anchor_at(file, anchor[0]):
            self._start_over()
        log = OpenLog(
            path=self.path,
            file=file,
            size=file.seek(0, os.SEEK_END),
            final=final,
            named=self._named,
            options=self._options,
            subfolder=self._subfolder,
            parsed=self._parsed,
            lines=self._lines,
        )
        if not log.size:
            raise Unreadable(EMPTY)
        reader = self._reader = self._reader or registry.reader_for(log)
        offset = reader.read(log)
        if offset is not None and not final:
            self._anchor = _anchor_at(file, offset)
        reader.check(log)
        if self._parsed.is_empty():
            if notes := self._parsed.notes.lines():
                raise Unreadable("; ".join(notes.values()))
            raise NotALog("it holds no metrics")
        return self._parsed

    def _start_over(self) -> None:
        self._parsed = ParsedFile()
        self._lines = Lines(self._parsed.notes)
        self._reader = None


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
