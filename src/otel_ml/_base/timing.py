"""How background work shares time with the training thread."""

import math
import threading
import time

from otel_ml._base.health import log

SLICE_S = 0.0005
GENTLE_S = 0.015
SHORT_PAUSE_S, LONG_PAUSE_S = 0.0001, 0.001
QUIET_WAIT_S = 1.0
LEAST_QUIET_S = 0.3  # What comes after a slow stage is not to be blamed for it.


class Deadline:
    """One time limit, shared by everything that must fit into it."""

    def __init__(self, timeout_s: float) -> None:
        self._start = time.monotonic()
        self._end = self._start + timeout_s
        self._said: set[str] = set()

    @property
    def remaining_s(self) -> float:
        return min(max(0.0, self._end - time.monotonic()), threading.TIMEOUT_MAX)

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._end

    def excuse(self, seconds: float) -> None:
        """That much of the time so far is no reason to say what is awaited."""
        self._start += seconds

    def wait(
        self, done: threading.Event, what: str, at_most_s: float = math.inf, detail: str = ""
    ) -> bool:
        """Wait for `done`. After the deadline's first second, say once what is awaited."""
        quiet_s = max(LEAST_QUIET_S, self._start + QUIET_WAIT_S - time.monotonic())
        if done.wait(min(quiet_s, at_most_s, self.remaining_s)):
            return True
        if at_most_s > quiet_s and not self.passed and what not in self._said:
            self._said.add(what)
            log.warning("otel_ml: waiting up to %.0f s for %s%s.", self.remaining_s, what, detail)
        return done.wait(max(0.0, min(at_most_s - quiet_s, self.remaining_s)))


class _Pace(threading.local):
    slice_end = gentle_until = polite_until = 0.0


_pace = _Pace()
_next_turn = 0.0  # Shared without a lock: a race only lets two slices meet.


def begin_work(*, gentle_s: float = GENTLE_S, polite_s: float = math.inf) -> None:
    """Set how this thread pauses from now on: long for `gentle_s`, and never after `polite_s`."""
    now = time.perf_counter()
    _pace.slice_end = now + SLICE_S
    _pace.gentle_until, _pace.polite_until = now + gentle_s, now + polite_s


def yield_gil() -> None:
    """Cuts a background loop into short slices: call it on every turn, after `begin_work`.

    A busy thread keeps the GIL for 5 ms at a time, and a training step pays that each time it
    comes back from native code. A short pause bounds each such wait. The long pauses, in which
    our threads take turns, also spread the work over many steps.
    """
    global _next_turn
    if not _pace.slice_end <= (now := time.perf_counter()) < _pace.polite_until:
        return
    # After sleep(0) this thread takes the GIL back before the waiting one has woken.
    pause = SHORT_PAUSE_S
    if now < _pace.gentle_until:
        turn = max(now + LONG_PAUSE_S, _next_turn)
        _next_turn, pause = turn + SLICE_S + LONG_PAUSE_S, turn - now
    time.sleep(pause)
    _pace.slice_end = time.perf_counter() + SLICE_S
