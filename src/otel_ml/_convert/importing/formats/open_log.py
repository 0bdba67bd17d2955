"""A log file as formats see it during one reading."""

import functools
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from otel_ml._convert.importing.lines import Lines, is_blank
from otel_ml._convert.importing.options import ImportOptions
from otel_ml._convert.importing.points import EMPTY, ParsedFile, Unreadable

_HEAD_LINES = 60


@dataclass(kw_only=True)
class OpenLog:
    """`parsed` and `lines` carry over from the last reading if the file has only grown."""

    path: str
    file: IO[bytes]  # Already inflated, if it is gzipped.
    size: int
    final: bool  # If not, an unfinished last line or record is left for the next reading.
    named: bool  # The user pointed at this very file, so it gets the benefit of the doubt.
    options: ImportOptions
    subfolder: str  # Where it lies within its trial's folder, if it is not at the top.
    parsed: ParsedFile
    lines: Lines

    def __post_init__(self) -> None:
        self._first_number = self.lines.number + 1
        self._unread = self.lines.read(self.file, final=self.final)
        self._peeked: list[str] = []

    @property
    def file_name(self) -> str:
        return os.path.basename(self.path)

    @functools.cached_property
    def head(self) -> list[str]:
        """The first lines, to recognise a format by. Raises Unreadable if there is no text."""
        head = self._peeked = list(itertools.islice(self._unread, _HEAD_LINES))
        if len(head) < _HEAD_LINES and not "".join([*head, self.lines.rest]).strip():
            raise Unreadable(EMPTY)
        return head

    @property
    def filled_head(self) -> list[str]:
        """`head` without blank lines and comments, or else the line that has not ended yet."""
        return [line for line in self.head if not is_blank(line)] or [self.lines.rest]

    def new_lines(self) -> Iterator[tuple[int, str]]:
        """Each line that no earlier reading had, with its number."""
        return enumerate(itertools.chain(self._peeked, self._unread), self._first_number)

    def lines_offset(self) -> int | None:
        """What a reader of lines returns. A short file may yet turn out to be another format."""
        return self.lines.offset if self.lines.number >= _HEAD_LINES else None
