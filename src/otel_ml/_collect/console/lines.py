"""From one stream's bytes to its lines: tidied, scrubbed, and capped in a flood."""

import os
from collections.abc import Callable, Mapping

from otel_ml._base.secrets import OutputScrubber
from otel_ml._collect.budget import RefillingBudget
from otel_ml._collect.console.flood import LINE_OVERHEAD_BYTES, Flood, after_this_row
from otel_ml._collect.console.screen import Screen, ScreenRow

CUT_MARK = " [otel_ml cut this line]"

# For lines as they come, and apart from that for the last lines of floods.
BURST_BYTES, BYTES_PER_S = 4 << 20, 16 << 10
LAST_LINES_BYTES, LAST_LINES_BYTES_PER_S = 128 << 10, 4 << 10
# Redrawing stores nothing, yet takes time. It is estimated, so that load does not change a log.
BURST_WORK_S, WORK_S_PER_S = 0.5, 0.05
WORK_S_PER_BYTE, WORK_S_PER_MOVE = 2e-8, 2e-6

SLICE_BYTES = 8 << 10
# A flood has paused when a window has no more lines than this.
WINDOW_NS, CALM_LINES = 400_000_000, 10
# The job may be killed before it does pause.
FLOOD_SAMPLE_NS = 10_000_000_000


class ConsoleLines:
    """One for each stream of a process. It does no I/O, and is for one thread at a time.

    `emit(time_ns, line)` gets times that never decrease. A line that was emitted unfinished comes
    again, whole, if more is added to it. The values of the secret-looking variables in
    `environment`, by default this process's, are scrubbed wherever they appear.
    """

    def __init__(
        self, emit: Callable[[int, str], None], environment: Mapping[str, str] | None = None
    ) -> None:
        self._emit = emit
        self._scrubber = OutputScrubber(os.environ if environment is None else environment)
        self._screen = Screen(self._show)
        self._room = RefillingBudget(BURST_BYTES, BYTES_PER_S)
        self._room_for_last_lines = RefillingBudget(LAST_LINES_BYTES, LAST_LINES_BYTES_PER_S)
        self._work = RefillingBudget(BURST_WORK_S, WORK_S_PER_S)
        self._paying = self._room
        self._flood: Flood | None = None
        self._window_ns = self._lines_before_window = 0
        self._inside_dropped_line = False
        self._emitted_ns = 0

    def feed(self, data: bytes, time_ns: int) -> None:
        """Takes the next bytes, which may be cut anywhere. In a flood it only copies and counts."""
        if self._inside_dropped_line:
            rest = after_this_row(data)
            if rest is None:
                return
            data, self._inside_dropped_line = rest, False
        if self._flood is not None:
            self._flood.add(data, time_ns)
            return
        self._refill(time_ns)
        for start in range(0, len(data), SLICE_BYTES):
            if self._room.left <= 0 or self._work.left <= 0:
                self._flood = Flood(time_ns)
                self._flood.add(data[start:], time_ns)
                self._window_ns, self._lines_before_window = time_ns, 0
                return
            self._draw(data[start : start + SLICE_BYTES], time_ns)

    def tick(self, time_ns: int) -> None:
        """Emits what has waited long enough. Call it about every 0.2 s."""
        self._refill(time_ns)
        flood = self._flood
        if flood is not None and abs(time_ns - self._window_ns) >= WINDOW_NS:
            has_paused = flood.lines - self._lines_before_window <= CALM_LINES
            self._window_ns, self._lines_before_window = time_ns, flood.lines
            room = self._room_for_last_lines.left
            if has_paused and room > 0:
                self._end_flood(flood, room)
            elif abs(time_ns - flood.began_ns) >= FLOOD_SAMPLE_NS:
                self._end_flood(flood, room / 2)  # The real end will need the other half.
        if self._flood is None:
            self._screen.tick(time_ns)

    def close(self, time_ns: int) -> None:
        """The process has gone: emits whatever is held."""
        if self._flood is not None:
            self._end_flood(self._flood, LAST_LINES_BYTES)
        self._screen.flush()

    def _refill(self, time_ns: int) -> None:
        for budget in (self._room, self._room_for_last_lines, self._work):
            budget.refill(time_ns)

    def _draw(self, data: bytes, time_ns: int) -> None:
        moves_before = self._screen.moves
        self._screen.feed(data, time_ns)
        moves = self._screen.moves - moves_before
        self._work.left -= len(data) * WORK_S_PER_BYTE + moves * WORK_S_PER_MOVE

    def _end_flood(self, flood: Flood, allowed_bytes: float) -> None:
        self._flood = None
        end = flood.end(allowed_bytes)
        if end.has_gap:
            begun_line_is_kept = self._screen.break_off()
            dropped = end.lines_dropped - begun_line_is_kept
            if dropped > 0:
                lines = "1 line" if dropped == 1 else f"{dropped:,} lines"
                self._put(flood.began_ns, f"[otel_ml left out {lines}: too much output]")
            self._scrubber.note_gap()
        self._inside_dropped_line = end.inside_line
        self._paying = self._room_for_last_lines
        try:
            self._screen.feed(end.data, flood.latest_ns)
        finally:
            self._paying = self._room

    def _show(self, row: ScreenRow, unfinished: bool) -> None:
        line = self._scrubber.scrub(row.text, unfinished=unfinished or row.is_cut)
        if row.is_redrawn or unfinished:
            line = line.rstrip()  # Bars are padded, to cover what was there.
        self._put(row.changed_ns, line + CUT_MARK if row.is_cut else line)

    def _put(self, time_ns: int, line: str) -> None:
        self._paying.left -= len(line.encode()) + LINE_OVERHEAD_BYTES
        self._emitted_ns = max(self._emitted_ns, time_ns)
        self._emit(self._emitted_ns, line)
