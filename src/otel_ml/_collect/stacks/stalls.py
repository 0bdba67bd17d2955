"""Decides when the stacks of all threads are due."""

import collections
import math
import statistics

from otel_ml._collect.budget import RefillingBudget
from otel_ml._model.stacks import Stack

STALL_S = 5.0
STALL_STEPS = 5
# Evaluations and checkpoints look like stalls. After this many dumps, one is earned each minute.
BURST_DUMPS, EARN_DUMP_S = 8, 60.0


def dump_allowance() -> RefillingBudget:
    """In seconds of earning, of which a dump takes EARN_DUMP_S."""
    return RefillingBudget(BURST_DUMPS * EARN_DUMP_S, per_s=1)


class StallWatch:
    """Follows one run. Until it has a step, a change of its stack counts as progress."""

    def __init__(self, now_s: float, allowance: RefillingBudget) -> None:
        self._allowance = allowance
        self._step: int | None = None
        self._reported_ns = 0
        self._stack: Stack = ()
        self._progress_s = self._stepped_s = self._moved_s = now_s
        self._dumped_s = -math.inf
        self._step_times: collections.deque[float] = collections.deque(maxlen=15)

    def is_due(self, now_s: float, *, step: int | None, reported_ns: int, stack: Stack) -> bool:
        if stack != self._stack:
            self._stack, self._moved_s = stack, now_s
        if step != self._step:
            if self._step is not None:
                self._step_times.append(now_s - self._stepped_s)
            self._step, self._stepped_s, self._progress_s = step, now_s, now_s
        if reported_ns != self._reported_ns:
            self._reported_ns, self._progress_s = reported_ns, now_s
        if step is None:
            self._progress_s = max(self._progress_s, self._moved_s)
        if now_s - self._progress_s < STALL_S or not self._has_waited(now_s):
            return False
        self._allowance.refill(round(now_s * 1e9))
        if self._allowance.left < EARN_DUMP_S:
            return False
        self._allowance.left -= EARN_DUMP_S
        self._dumped_s = now_s
        return True

    def _has_waited(self, now_s: float) -> bool:
        usual_s = statistics.median_low(self._step_times) if self._step_times else 0.0
        patience_s, quiet_s = max(STALL_S, STALL_STEPS * usual_s), now_s - self._progress_s
        if self._dumped_s <= self._progress_s:
            return quiet_s >= patience_s
        has_doubled = quiet_s >= 2 * (self._dumped_s - self._progress_s)
        # A hang late in a long evaluation must not wait for the next doubling.
        has_come_to_rest = self._moved_s > self._dumped_s and now_s - self._moved_s >= patience_s
        return has_doubled or has_come_to_rest
