"""Puts results that a pool of threads delivers back into the order of their steps."""

import collections
import threading
from collections.abc import Callable, Mapping
from typing import Any

Values = Mapping[str, Any]


class StepSorter:
    """Passes each step's values on as soon as those of all the steps before it have come.

    `expect` is for the training thread, and takes no lock. Only the pool's threads wait for each
    other, and only for as long as `emit` takes.
    """

    def __init__(self, emit: Callable[[Values, int], None]) -> None:
        self._emit = emit
        self._expected: collections.deque[int] = collections.deque()
        self._held: dict[int, Values] = {}
        self._lock = threading.Lock()

    @property
    def is_waiting(self) -> bool:
        return bool(self._expected)

    def expect(self, step: int) -> None:
        self._expected.append(step)

    def put(self, values: Values, step: int) -> None:
        with self._lock:
            if step not in self._expected:  # A loop of the user's own need not announce a step.
                self._emit(values, step)
                return
            self._held[step] = values
            while self._expected and self._expected[0] in self._held:
                self._emit(self._held.pop(self._expected[0]), self._expected[0])
                self._expected.popleft()

    def flush(self) -> None:
        """Stop waiting for the steps that have not come."""
        with self._lock:
            self._expected.clear()
            for step in sorted(self._held):
                self._emit(self._held.pop(step), step)
