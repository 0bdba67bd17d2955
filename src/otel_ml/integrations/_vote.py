"""How ranks agree to stop. One that left alone would leave the others waiting for its gradients."""

import time
from collections.abc import Callable, Sequence

# Takes this rank's numbers, and gives every rank's. It waits for the device.
Gather = Callable[[list[int]], Sequence[Sequence[int]]]

EVERY_S = 1.0
MAX_STEPS = 100


class StopVote:
    """Asks the other ranks about once a second.

    They must all ask at the same step, and their clocks differ, so each vote also settles how
    many steps there are until the next.
    """

    def __init__(self, gather: Gather | None) -> None:
        self._gather, self._stop = gather, False
        self._steps = self._left = 1
        self._asked = time.monotonic()

    def cast(self, stop: bool) -> bool:
        if self._gather is None:
            return stop
        self._left -= 1
        if self._left == 0 and not self._stop:
            now = time.monotonic()
            fit = int(self._steps * EVERY_S / max(now - self._asked, 1e-6))
            votes = self._gather([int(stop), max(1, min(fit, 2 * self._steps, MAX_STEPS))])
            self._stop = any(wish for wish, _ in votes)
            self._steps = self._left = min(steps for _, steps in votes)
            self._asked = now
        return self._stop
