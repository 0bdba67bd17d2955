"""Plays bytes and time to the line assembler, and writes lines into an archive."""

import time

from otel_ml._collect.console.lines import ConsoleLines
from otel_ml._model.console import ConsoleLine

TICK_NS = 200_000_000


class PlayedConsole:
    def __init__(self, environment=None):
        self.lines, self.times = [], []
        self.now_ns = self._ticked_ns = 1_800_000_000 * 10**9
        self._assembler = ConsoleLines(self._take, environment or {})

    def _take(self, time_ns, line):
        self.times.append(time_ns)
        self.lines.append(line)

    def feed(self, data):
        self._assembler.feed(data, self.now_ns)

    def wait(self, seconds):
        self.now_ns += round(seconds * 1e9)
        while self._ticked_ns + TICK_NS <= self.now_ns:
            self._ticked_ns += TICK_NS
            self._assembler.tick(self._ticked_ns)

    def close(self):
        self._assembler.close(self.now_ns)
        return self.lines


def lines_of(*chunks, environment=None):
    console = PlayedConsole(environment)
    for chunk in chunks:
        console.feed(chunk)
    return console.close()


def record_lines(writer, subject, *messages, time_ns=None, stream="stdout"):
    """As the process that reads a rank's pipes does. `subject` may also be a run."""
    subject = getattr(subject, "subject", subject)
    for message in messages:
        line = ConsoleLine.of(writer.origin, subject, time_ns or time.time_ns(), message, stream)
        assert writer.submit(line)
