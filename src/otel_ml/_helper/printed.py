"""In the helper: the lines of one process, made from what its taps have copied."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from otel_ml._collect.console.lines import ConsoleLines
from otel_ml._helper.pump import Tap
from otel_ml._model.console import ConsoleStream

DRAINED_WITHIN_S = 10.0


class PrintedLine(NamedTuple):
    time_ns: int
    message: str
    stream: ConsoleStream


class PrintedOutput:
    """Not on a pump's thread: making a line takes longer than passing it on."""

    def __init__(self, emit: Callable[[PrintedLine], None]) -> None:
        self._emit = emit
        self._lines: dict[Tap, ConsoleLines] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, tap: Tap, stream: ConsoleStream, secrets: Mapping[str, str]) -> None:
        self._lines[tap] = ConsoleLines(functools.partial(self._emit_line, stream), secrets)

    def drain(self) -> None:
        """Wait until all that was printed has been passed on. Any thread may call it."""
        for done in [tap.pump.drain(tap) for tap in list(self._lines) if tap.pump]:
            done.wait(DRAINED_WITHIN_S)

    def make_lines(self, until_ns: int) -> None:
        for tap, lines in self._lines.items():
            while tap.chunks and tap.chunks[0][0] <= until_ns:
                time_ns, data = tap.chunks.popleft()
                tap.bytes_out += len(data)
                lines.feed(data, time_ns)
            lines.tick(until_ns)

    def close(self) -> None:
        self.drain()
        for tap in self._lines:
            tap.is_copied = False
        self.make_lines(time.time_ns())
        while self._lines:
            self._lines.popitem()[1].close(time.time_ns())

    def _emit_line(self, stream: ConsoleStream, time_ns: int, message: str) -> None:
        self._emit(PrintedLine(time_ns, message, stream))
