"""Times garbage collections.

The callbacks are made of built-ins alone. One written in Python would run on the training thread,
in the middle of anything: `torch.compile` would trace it, and a Ctrl-C that arrived during the
collection would be raised inside it, and there be printed and ignored.

Nor do they look at a frame. That would run the job's audit hooks, which are Python code, and in
Python 3.11 `sys._getframe` corrupts memory if the collection began while a generator was made.
"""

import collections
import contextlib
import functools
import gc
import operator
import time
from collections.abc import Sequence
from itertools import repeat, starmap
from typing import Any

from otel_ml._base import forks
from otel_ml._model.stacks import GcPause, PauseWithStack, Stack
from otel_ml._record.steps import StepCounter

# Shorter pauses are summed, and so are all but the longest of a window.
SHORT_NS = 1_000_000
MAX_LISTED = 16
# A pause holds the GIL, so the sampler is often waiting when it ends. But if another thread gets
# the GIL first, the training thread may have moved on by the time of the sample.
AT_ONCE_NS = 200_000
# They wait only while our thread cannot run.
MAX_WAITING = 100_000

# The times of its start and end by `time.monotonic_ns`, its generation, and the fields of `steps`.
TimedCollection = tuple[int | None, int, int, tuple[Any, ...]]


class PauseTimer:
    def __init__(self) -> None:
        self._steps = StepCounter()  # Those of the run that is under way.
        self._followed_ns = 0
        self._timed: collections.deque[TimedCollection] = collections.deque(maxlen=MAX_WAITING)
        self._stacks: dict[int, Stack] = {}  # By the start of a pause.
        notes: dict[str, Any] = {"began": None, "stop": {"generation": 0}}
        self._notes = notes
        clock = starmap(time.monotonic_ns, repeat(()))
        read_steps = operator.attrgetter(*(f"_steps.{name}" for name in StepCounter.__slots__))
        starts = map(notes.__setitem__, repeat("began"), clock)
        ends = zip(
            map(notes.pop, repeat("began"), repeat(None)),
            clock,
            map(operator.itemgetter("generation"), map(notes.__getitem__, repeat("stop"))),
            map(read_steps, repeat(self)),
            strict=False,
        )

        class Phases:
            """Reading an attribute advances its iterator."""

            start = property(functools.partial(next, starts))
            stop = property(functools.partial(next, map(self._timed.append, ends)))

        # Each is called with the phase, "start" or "stop", and a dict that has the generation.
        self._callbacks: list[Any] = [notes.__setitem__, functools.partial(getattr, Phases())]

    def open(self) -> None:
        forks.close_in_children(self)
        gc.callbacks.extend(self._callbacks)

    def close(self) -> None:
        for callback in reversed(self._callbacks):
            with contextlib.suppress(ValueError):
                gc.callbacks.remove(callback)

    def follow(self, steps: StepCounter) -> None:
        """Earlier pauses that are still to be taken have no step: theirs is another run's."""
        self._steps, self._followed_ns = steps, time.monotonic_ns()

    def note_sample(self, stack: Stack, monotonic_ns: int) -> None:
        """One that is within a pause, or follows it at once, shows where the thread was paused.

        A finalizer or another library's callback lets the sampler in before the end.
        """
        began_ns = self._notes.get("began")
        if began_ns is None and self._timed and 0 <= monotonic_ns - self._timed[-1][1] < AT_ONCE_NS:
            began_ns = self._timed[-1][0]
        if began_ns is not None:
            self._stacks[began_ns] = stack

    def take(self, until_ns: int | None = None) -> list[PauseWithStack]:
        """The pauses since the last call, or those that had ended by `until_ns`, in Unix time."""
        to_unix_ns, timed = time.time_ns() - time.monotonic_ns(), self._timed
        taken = []
        for _ in range(len(timed)):
            if until_ns is not None and timed[0][1] + to_unix_ns > until_ns:
                break
            began_ns, end_ns, generation, steps = timed.popleft()
            if began_ns is not None:  # None if it was under way when the callbacks came.
                stack = self._stacks.pop(began_ns, ())
                taken.append((end_ns - began_ns, end_ns, generation, steps, stack))
        taken.sort(key=operator.itemgetter(0), reverse=True)
        pauses, to_sum = [], collections.defaultdict(list)
        for place, (duration_ns, end_ns, generation, steps, stack) in enumerate(taken):
            if duration_ns >= SHORT_NS and place < MAX_LISTED:
                step = _step_of(steps) if end_ns > self._followed_ns else None
                pauses.append((GcPause(end_ns + to_unix_ns, duration_ns, generation, step), stack))
            else:
                to_sum[generation].append((end_ns, duration_ns))
        for generation, short in to_sum.items():
            ends, durations = zip(*short, strict=True)
            last_ns = max(ends) + to_unix_ns
            pauses.append((GcPause(last_ns, sum(durations), generation, None, len(short)), ()))
        return pauses


def _step_of(fields: Sequence[Any]) -> int | None:
    """`current` is Python code, so a callback copies the counter instead of asking it."""
    steps = StepCounter()
    for name, value in zip(StepCounter.__slots__, fields, strict=True):
        setattr(steps, name, value)
    return steps.current
