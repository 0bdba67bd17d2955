"""When to try again."""

import random
import time

from otel_ml._ship.destination import Blocked, Retry

FIRST_BACKOFF_S = 0.25
LONGEST_BACKOFF_S = 15.0
AWAITED_BACKOFF_S = 0.5
LONGEST_RETRY_AFTER_S = 3600.0


class Backoff:
    """For one signal of one destination. `obstacle` is what stopped the last try."""

    def __init__(self, jitter: random.Random) -> None:
        self.obstacle: Retry | None = None
        self._jitter, self._pause_s = jitter, FIRST_BACKOFF_S
        self._due = self._due_if_awaited = 0.0

    def due(self, awaited: bool) -> float:
        """The time of the next try, by `time.monotonic`. It is sooner while somebody waits."""
        return self._due_if_awaited if awaited else self._due

    def note(self, obstacle: Retry | None) -> None:
        """Take the outcome of a try."""
        self.obstacle = obstacle
        if obstacle is None:
            self._pause_s, self._due, self._due_if_awaited = FIRST_BACKOFF_S, 0.0, 0.0
            return
        now, scatter = time.monotonic(), self._jitter.uniform(0.75, 1.25)
        # A flush does not wait for what is blocked, so it tries that at once.
        short_s = 0.0 if isinstance(obstacle, Blocked) else min(self._pause_s, AWAITED_BACKOFF_S)
        # Not even a flush cuts short a wait that the server asked for.
        asked_s = min(obstacle.after_s, LONGEST_RETRY_AFTER_S)
        self._due = now + max(asked_s, scatter * self._pause_s)
        self._due_if_awaited = now + max(asked_s, scatter * short_s)
        self._pause_s = min(2 * self._pause_s, LONGEST_BACKOFF_S)
