"""Holds the end of a flood as raw bytes, and counts the lines before it."""

import re
from typing import NamedTuple

# What a record takes besides its text.
LINE_OVERHEAD_BYTES = 100
HELD_BYTES = 256 << 10

# Progress bars of several rows print a line feed for each row, and go back up with these.
_ONE_ROW_UP = (b"\x1b[A", b"\x1b[1A")
_ROW_START = re.compile(rb"\n|\r(?=[^\r\n])")


class FloodEnd(NamedTuple):
    data: bytes
    has_gap: bool  # Bytes were dropped, so `data` does not continue what came before the flood.
    lines_dropped: int
    inside_line: bool  # The rest of a dropped line is still to come.


class Flood:
    def __init__(self, time_ns: int) -> None:
        self.began_ns = self.latest_ns = time_ns
        self.lines = 0
        self._held = bytearray()
        self._has_gap = False

    def add(self, data: bytes, time_ns: int) -> None:
        self.latest_ns = time_ns
        self.lines += _count_lines(data)
        self._held += data
        if len(self._held) > HELD_BYTES:
            del self._held[:-HELD_BYTES]
            self._has_gap = True

    def end(self, allowed_bytes: float) -> FloodEnd:
        """The last lines, as many as are allowed, but one at least if its start is still held."""
        held = bytes(self._held)
        start = _start_of_last_lines(held, allowed_bytes)
        if start == 0 and self._has_gap:
            # Half a line might begin with half a secret, which could not be recognised.
            row = _ROW_START.search(held)
            if row is None:
                return FloodEnd(b"", has_gap=True, lines_dropped=self.lines, inside_line=True)
            start = row.end()
        kept = held[start:]
        dropped = self.lines - _count_lines(kept)
        return FloodEnd(kept, has_gap=start > 0, lines_dropped=dropped, inside_line=False)


def after_this_row(data: bytes) -> bytes | None:
    """What follows once a new row is begun, or this one redrawn. None if neither happens."""
    found = _ROW_START.search(data)
    return data[found.end() :] if found else None


def _count_lines(data: bytes) -> int:
    lines = data.count(b"\n")
    if lines and b"\x1b" in data:
        lines -= sum(map(data.count, _ONE_ROW_UP))
    return lines


def _start_of_last_lines(held: bytes, allowed_bytes: float) -> int:
    # The unfinished line, and the whole one before it.
    start = held.rfind(b"\n", 0, max(0, held.rfind(b"\n"))) + 1
    while start > 0:
        allowed_bytes -= LINE_OVERHEAD_BYTES
        earlier = held.rfind(b"\n", 0, start - 1) + 1
        if len(held) - earlier > allowed_bytes:
            # If that line is a bar, its last state may still fit.
            last_state = held.rfind(b"\r", earlier, max(0, start - len(b"\r\n"))) + 1
            return last_state if last_state and len(held) - last_state <= allowed_bytes else start
        start = earlier
    return start
