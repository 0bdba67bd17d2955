"""Chooses the thread to sample: the run's own, unless that one only waits for another."""

import collections
import concurrent.futures
import math
import os
import selectors
import threading
from collections.abc import Callable

from otel_ml._collect.stacks.frames import StackReader, thread_ids
from otel_ml._model.code_roots import CodeRoots
from otel_ml._model.params import encodable
from otel_ml._model.stacks import Stack

SEARCH_INTERVAL_S = 0.25
SEARCHES_BEFORE_MOVING = 3

# With those of OTel's processors, which the recorder writes through.
_OUR_NAMES = ("otel_ml-", "OtelBatch")
_FUTURES = os.path.dirname(concurrent.futures.__file__)
_ASYNCIO = os.path.join(os.path.dirname(threading.__file__), "asyncio")


def thread_names() -> dict[int, str]:
    """Of every thread that is not ours, by id, the oldest first."""
    names = {thread.ident: thread.name for thread in threading.enumerate() if thread.ident}
    names |= {ident: f"Thread 0x{ident:x}" for ident in thread_ids() if ident not in names}
    return {at: encodable(name) for at, name in names.items() if not name.startswith(_OUR_NAMES)}


class ThreadChooser:
    """For one run. `thread_id` and `name` are those of the thread that was last read."""

    def __init__(self, reader: StackReader, roots: Callable[[], CodeRoots]) -> None:
        self.thread_id, self.name = 0, ""
        self._reader, self._roots = reader, roots
        self._home: int | None = None
        self._is_home_gone = False
        self._wait: Stack | None = None  # Where the run's own thread waits.
        self._step_at_wait: int | None = None
        self._other: int | None = None
        self._searches, self._searched_s = 0, -math.inf
        self._seen: dict[int, set[Stack]] = collections.defaultdict(set)

    def read(self, home: int, step: int | None, now_s: float) -> Stack:
        """The stack of the thread that trains. Empty if none is found."""
        if home != self._home:
            self._home, self._is_home_gone = home, home not in thread_names()
        stack = () if self._is_home_gone else self._reader.stack_of(home)
        # For good, because a later thread may be given the same id.
        self._is_home_gone = not stack
        if stack and not _waits_for_a_thread(stack):
            self._wait = None
            return self._choose(home, stack)
        if stack != self._wait:
            self._begin_search(stack, step)
        if self._other is None and now_s >= self._searched_s + SEARCH_INTERVAL_S:
            self._searched_s = now_s
            self._other = self._search(stack, step)
        if self._other is not None:
            if self._is_users(other := self._reader.stack_of(self._other)):
                return self._choose(self._other, other)
            self._begin_search(stack, step)
        return self._choose(home, stack)

    def _choose(self, thread_id: int, stack: Stack) -> Stack:
        if stack and thread_id != self.thread_id:
            self.thread_id, self.name = thread_id, thread_names().get(thread_id, "")
        return stack

    def _begin_search(self, wait: Stack, step: int | None) -> None:
        self._wait, self._step_at_wait, self._other, self._searches = wait, step, None, 0
        self._seen.clear()

    def _search(self, wait: Stack, step: int | None) -> int | None:
        has_stepped = step != self._step_at_wait
        if wait and step is not None and not has_stepped:
            return None  # Steps stopped when it began to wait, so it is the one that takes them.
        stacks = {ident: self._reader.stack_of(ident) for ident in thread_names()}
        working = [
            ident
            for ident, stack in stacks.items()
            if self._is_users(stack) and not _waits_for_a_thread(stack)
        ]
        for ident in working:
            self._seen[ident].add(stacks[ident])
        self._searches += 1
        if self._searches < SEARCHES_BEFORE_MOVING:
            return None
        # A thread that merely sleeps must not be taken for the training of a job that hangs.
        if wait and not has_stepped and not _is_joining(wait):
            working = [ident for ident in working if len(self._seen[ident]) > 1]
        # Helpers, such as those that prefetch, are mostly daemons.
        lasting = {thread.ident for thread in threading.enumerate() if not thread.daemon}
        return max(working, key=lambda one: (one in lasting, len(self._seen[one])), default=None)

    def _is_users(self, stack: Stack) -> bool:
        roots = self._roots()
        return any(roots.is_own(line.file) for line in stack)


def _is_joining(stack: Stack) -> bool:
    return any(
        line.file == threading.__file__ and line.function in ("join", "_shutdown")
        for line in stack[-2:]
    )


def _waits_for_a_thread(stack: Stack) -> bool:
    """In `join`, or for a future or an event. A wait for a queue is a loop's wait for its input."""
    if len(stack) < 2:
        return _is_joining(stack)
    caller, innermost = stack[-2:]
    if innermost.file == selectors.__file__:
        return caller.file.startswith(_ASYNCIO)
    if innermost.file != threading.__file__:
        return False
    is_for_a_result = caller.file == threading.__file__ or caller.file.startswith(_FUTURES)
    return _is_joining(stack) or (innermost.function == "wait" and is_for_a_result)
