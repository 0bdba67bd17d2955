"""Lets a command finish what it is doing when it is asked to stop."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred_stops() -> Iterator[list[int]]:
    """Only notes Ctrl-C and SIGTERM, in the list that it gives. A second one does not wait.

    For the main thread of our own commands: a job's signals are not ours to handle.
    """
    stops: list[int] = []
    previous: dict[int, Any] = {}

    def note(number: int, _: object) -> None:
        stops.append(number)
        signal.signal(number, previous[number])

    for number in (signal.SIGINT, signal.SIGTERM):
        previous[number] = signal.getsignal(number)  # First, since `note` may run at once.
        signal.signal(number, note)
    try:
        yield stops
    finally:
        for restored, handler in previous.items():
            signal.signal(restored, handler)
