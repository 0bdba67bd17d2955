"""One process's stacks, for those who ask about a stretch of time and not for a table of all."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from otel_ml._format.stack_windows import StackDictionary, StackWindow
from otel_ml._model.code_roots import CodeRoots
from otel_ml._model.stacks import STACK_DUMP, CodeLine
from otel_ml._read import stack_records
from otel_ml._read.arrow import Array
from otel_ml._read.stack_records import MALFORMED, Frame, Frames, StoredDump, frame_of, own_frame
from otel_ml._read.text_rows import TextRows

__all__ = ["Dump", "DumpedThread", "Frame", "Frames", "RunStacks", "Sampled", "own_frame"]

# A window can be read only with the earlier ones of its dictionary, which has at most this many.
# So a long stretch is thinned in blocks of about two minutes, and not window by window.
BLOCK_WINDOWS = 60
BLOCKS = 4


class DumpedThread(NamedTuple):
    name: str
    is_training: bool
    stack: Frames


class Dump(NamedTuple):
    """All the threads of a rank, or of one of its DataLoader workers. `time` is in seconds."""

    time: float
    reason: str
    step: int | None
    worker: str | None
    threads: list[DumpedThread]


class Sampled(NamedTuple):
    """Samples in order. Each stands for the `seconds` before its `time`."""

    time: Array
    seconds: Array
    step: Array  # Floats, and NaN where there is none.
    stack: Array  # Places in `stacks`.
    stacks: list[Frames]  # One that was lost has no frames.
    pause_time: Array  # The ends of pauses for garbage collection.
    pause_seconds: Array
    pause_stacks: list[Frames]  # One whose place is not known has no frames.
    is_whole: bool  # False if the stretch was thinned.


class _ReadWindow(NamedTuple):
    stream: int
    window: StackWindow


class RunStacks:
    """Parses only what is asked for, once. A record that cannot be read counts as missing."""

    def __init__(self, table: TextRows, rows: Array) -> None:
        """`rows` are in order of time."""
        self._table = table
        is_dump = table.has_name(STACK_DUMP)[rows]
        self._dump_rows, self._rows = rows[is_dump], rows[~is_dump]
        self._ends = table.time_ns[self._rows] / 1e9
        self._windows: dict[int, _ReadWindow | None] = {}
        self._dictionaries: dict[tuple[int, int], StackDictionary] = {}
        self._frames: dict[tuple[int, int, int], Frames] = {}

    @property
    def has_windows(self) -> bool:
        return len(self._rows) > 0

    @property
    def last_sampled(self) -> float:
        """Only if it has windows."""
        return float(self._ends[-1])

    @property
    def has_dumps(self) -> bool:
        return len(self._dump_rows) > 0

    @functools.cached_property
    def roots(self) -> CodeRoots:
        """Which files are the user's own, as the process last said."""
        last_block = max(0, len(self._rows) - 1) // BLOCK_WINDOWS * BLOCK_WINDOWS
        for at in reversed(range(max(0, last_block - BLOCK_WINDOWS), len(self._rows))):
            if (read := self._parsed(at)) and read.window.roots:
                return read.window.roots
        return CodeRoots()

    def frames(self, lines: Iterable[CodeLine]) -> Frames:
        """For a stack of this process that comes from elsewhere, such as a traceback."""
        roots = self.roots
        return tuple(frame_of(roots, line) for line in lines)

    @functools.cached_property
    def dumps(self) -> list[Dump]:
        """In order of time."""
        found = []
        for row in self._dump_rows.tolist():
            if isinstance(dump := self._record(row), StoredDump):
                threads = [
                    DumpedThread(one.name, one.is_training, self.frames(one.frames))
                    for one in dump.threads
                ]
                time = float(self._table.time_ns[row] / 1e9)
                found.append(Dump(time, dump.reason, dump.step, dump.worker, threads))
        return found

    def samples(
        self, start: Any, end: Any, blocks: int = BLOCKS, windows: int = BLOCK_WINDOWS
    ) -> Sampled:
        """Those taken in a stretch, or in one of several that are apart and in order.

        Of a long time, `blocks` evenly spread parts of about two minutes each are read, and of
        each part the first `windows`, which have two seconds each.
        """
        starts, ends = np.atleast_1d(start), np.atleast_1d(end)
        first = np.searchsorted(self._ends, starts)
        after = np.minimum(np.searchsorted(self._ends, ends) + 1, len(self._ends))
        marks = len(self._ends) + 1
        depth = np.bincount(first, minlength=marks) - np.bincount(after, minlength=marks)
        wanted = np.flatnonzero(depth.cumsum() > 0)
        touched = np.unique(wanted // BLOCK_WINDOWS)
        if not (is_whole := len(touched) <= blocks):
            chosen = touched[((np.arange(blocks) + 0.5) * len(touched) / blocks).astype(int)]
            wanted = wanted[np.isin(wanted // BLOCK_WINDOWS, chosen)]
        places = np.arange(len(wanted)) - np.searchsorted(
            wanted, wanted // BLOCK_WINDOWS * BLOCK_WINDOWS
        )
        is_whole &= bool((places < windows).all())
        wanted = wanted[places < windows]
        found = self._of_windows(wanted.tolist())
        kept = _inside(found.time, starts, ends)
        paused = _inside(found.pause_time - found.pause_seconds / 2, starts, ends)
        return Sampled(
            *(found.time[kept], found.seconds[kept], found.step[kept], found.stack[kept]),
            *(found.stacks, found.pause_time[paused], found.pause_seconds[paused]),
            pause_stacks=list(itertools.compress(found.pause_stacks, paused)),
            is_whole=is_whole,
        )

    def _of_windows(self, wanted: Sequence[int]) -> Sampled:
        places: dict[tuple[int, int, int], int] = {}
        stack: list[int] = []
        steps: list[int | None] = []
        milliseconds: list[int] = []
        ends, sizes, pauses = [], [], []
        for at in wanted:
            if (read := self._with_dictionary(at)) is None:
                continue
            stream, window = read
            for number in window.stacks:
                stack.append(places.setdefault((stream, window.dictionary, number), len(places)))
            steps += window.steps
            milliseconds += window.milliseconds
            ends.append(self._ends[at])
            sizes.append(len(window.stacks))
            for pause, where in zip(window.pauses, window.paused_at, strict=True):
                frames = () if where is None else self._stack((stream, window.dictionary, where))
                pauses.append(((pause.end_ns / 1e9, pause.duration_ns / 1e9), frames))
        seconds = np.array(milliseconds, float) / 1000
        passed = np.append(0.0, seconds.cumsum())
        # The last sample of a window has the window's time.
        time = np.repeat(ends - passed[np.cumsum(sizes, dtype=int)], sizes) + passed[1:]
        pauses.sort(key=lambda one: one[0])
        pause_time, pause_seconds = np.array([times for times, _ in pauses], float).reshape(-1, 2).T
        return Sampled(
            *(time, seconds, np.array(steps, float), np.array(stack, int)),
            *([self._stack(key) for key in places], pause_time, pause_seconds),
            pause_stacks=[frames for _, frames in pauses],
            is_whole=True,
        )

    def _stack(self, key: tuple[int, int, int]) -> Frames:
        if (frames := self._frames.get(key)) is None:
            lines = self._dictionaries[key[:2]].stack(key[2])
            frames = self._frames[key] = self.frames(lines or ())
        return frames

    def _with_dictionary(self, at: int) -> _ReadWindow | None:
        read = self._parsed(at)
        for earlier in reversed(range(max(0, at - BLOCK_WINDOWS), at) if read else ()):
            other = self._parsed(earlier)
            if other and read and other.window.dictionary != read.window.dictionary:
                break
        return read

    def _parsed(self, at: int) -> _ReadWindow | None:
        if at not in self._windows:
            row, read = int(self._rows[at]), None
            if isinstance(window := self._record(row), StackWindow):
                read = _ReadWindow(int(self._table.stream[row]), window)
                key = read.stream, window.dictionary
                self._dictionaries.setdefault(key, StackDictionary()).add(window)
            self._windows[at] = read
        return self._windows[at]

    def _record(self, row: int) -> StackWindow | StoredDump | None:
        table = self._table
        with contextlib.suppress(*MALFORMED):
            return stack_records.parse(table.name(row), table.body(row), int(table.time_ns[row]))
        return None


def _inside(times: Array, starts: Array, ends: Array) -> Array:
    inside: Array = np.searchsorted(starts, times, "right") > np.searchsorted(ends, times)
    return inside
