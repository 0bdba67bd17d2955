"""Showing other machines, through the store, that a commit is still going on."""

import contextlib
import threading
from collections.abc import Callable, Iterator

BEAT_S = 3.0
SILENCE_S = 10.0  # Three missed beats.


class Beat:
    """A thread that calls functions every BEAT_S, since one upload can take an hour.

    Make it when the commit is queued: once Python has begun to exit, it may start no thread.
    """

    def __init__(self) -> None:
        self._calls: list[Callable[[], object]] = []
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._work, name="otel_ml-beat", daemon=True)
        with contextlib.suppress(RuntimeError):
            self._thread.start()

    @contextlib.contextmanager
    def calling(self, function: Callable[[], object]) -> Iterator[None]:
        """No call is in progress once the block has ended. A call may raise OSError."""
        with self._lock:
            self._calls.append(function)
        try:
            yield
        finally:
            with self._lock:
                self._calls.remove(function)

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _work(self) -> None:
        while not self._stopped.wait(BEAT_S):
            with self._lock:
                for function in self._calls:
                    with contextlib.suppress(OSError):  # The commit will meet the same trouble.
                        function()
