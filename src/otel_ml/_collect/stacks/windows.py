"""Gathers the samples and pauses of one run, and makes a record of them every few seconds."""

from collections.abc import Callable, Iterator, Sequence

from otel_ml._format.stack_windows import StackSample, WindowEncoder
from otel_ml._model.code_roots import CodeRoots
from otel_ml._model.records import RunKey
from otel_ml._model.stacks import STACK_SAMPLES, PauseWithStack, StackSamples
from otel_ml._record.writer import Writer

# A reader that lacks one window may lack the stacks of the rest of its dictionary.
WINDOWS_PER_DICTIONARY = 60


class WindowMaker:
    """`dictionaries` gives numbers that this writer has not used."""

    def __init__(
        self,
        writer: Writer,
        subject: RunKey,
        roots: Callable[[], CodeRoots],
        dictionaries: Iterator[int],
    ) -> None:
        self.thread = ""
        self.samples: list[StackSample] = []
        self._writer, self._subject = writer, subject
        self._roots, self._dictionaries = roots, dictionaries
        self._windows_left = self._dropped = 0

    def take(self, time_ns: int, pauses: Sequence[PauseWithStack]) -> StackSamples | None:
        """`time_ns` is that of the last sample. None if there is nothing to record."""
        samples, self.samples = self.samples, []
        if not (samples or pauses):
            return None
        # An earlier window may be among these, if the queue or the disk was full.
        dropped = self._writer.health.dropped.get("other_records", 0)
        if not self._windows_left or dropped != self._dropped:
            self._encoder = WindowEncoder(next(self._dictionaries))
            self._windows_left, self._dropped = WINDOWS_PER_DICTIONARY, dropped
        self._windows_left -= 1
        body = self._encoder.body(
            time_ns, thread=self.thread, roots=self._roots(), samples=samples, pauses=pauses
        )
        return StackSamples(self._writer.origin, self._subject, time_ns, STACK_SAMPLES, body)
