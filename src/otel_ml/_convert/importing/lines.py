"""The lines of a text file, in whichever encoding and with whichever line ends it has."""

import codecs
import re
from collections.abc import Iterator
from typing import IO

from otel_ml._base.text import encoding_of
from otel_ml._convert.importing.notes import Notes
from otel_ml._convert.importing.points import NotALog, Unreadable

MAX_LINE_CHARS = 64 << 20
_PIECE_BYTES = 1 << 20
_END = re.compile(r"\r*\n|\r+")
_UNDECODED = re.compile("[\udc80-\udcff]")
_CONTROL = re.compile("[\x01-\x07\x0e-\x19\x1c-\x1f]")
_COMMENT = re.compile(r"\s*(//|#|```|$)")


def is_blank(line: str) -> bool:
    """Whether a line is empty, a comment or a fence of Markdown."""
    return bool(_COMMENT.match(line))


class Lines:
    """Reads on from `offset` at each call, and holds back a line until it has ended."""

    def __init__(self, notes: Notes) -> None:
        self.offset = self.number = 0
        self.rest = ""
        self._notes = notes
        self._decoder: codecs.IncrementalDecoder | None = None
        self._after_return = False

    def read(self, file: IO[bytes], *, final: bool) -> Iterator[str]:
        file.seek(self.offset)
        while piece := file.read(_PIECE_BYTES):
            if self._decoder is None and len(piece) < 4 and not final:
                return
            text = self._decode(piece)
            self.offset += len(piece)
            text = text.removeprefix("\n") if self._after_return else text
            self._after_return = text.endswith("\r")
            *ended, rest = _END.split(text) if "\r" in text else text.split("\n")
            for line in ended:
                line, self.rest = self.rest + line, ""
                yield self._tidy(line)
            self.rest += rest
            if len(self.rest) > MAX_LINE_CHARS:
                raise Unreadable(
                    f"line {self.number + 1} is longer than {MAX_LINE_CHARS >> 20} MiB"
                )
        if final and self.rest:
            yield self.take_rest()

    def take_rest(self) -> str:
        line, self.rest = self.rest, ""
        return self._tidy(line)

    def _decode(self, piece: bytes) -> str:
        if self._decoder is not None:
            return self._decoder.decode(piece)
        name = encoding_of(piece)
        errors = "surrogateescape" if name == "utf_8" else "replace"
        self._decoder = codecs.getincrementaldecoder(name)(errors)
        text = self._decoder.decode(piece)
        if len(_CONTROL.findall(text[:4096])) > 4 + len(text[:4096]) // 40:
            raise NotALog("it is not text")
        return text

    def _tidy(self, line: str) -> str:
        self.number += 1
        if not line.isascii():
            # Files that were joined have a byte-order mark in the middle.
            line = line.lstrip("\ufeff")
            if _UNDECODED.search(line):
                self._notes.add(
                    "read text that is not UTF-8 as Windows-1252; if names look wrong, save the "
                    "file as UTF-8",
                    f"line {self.number}",
                )
                line = line.encode(errors="surrogateescape").decode("cp1252", "replace")
        if "\0" in line:
            # A crash leaves zeros in place of lost bytes: what lies either side must not join up.
            self._notes.add("found zero bytes, where text may be lost", f"line {self.number}")
            line = re.sub("\0+", "\ufffd", line.lstrip("\0"))
        return line
