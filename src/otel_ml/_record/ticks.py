"""When the recorder's next tick is due.

A tick starts with cold caches, so it costs nearly as much for one report as for a hundred. Ticks
are therefore as far apart as the promise allows: a report must be on disk within `LOSS_S`.
"""

LOSS_S = 0.25
SHORTEST_S, LONGEST_S = 0.125, 0.18
# The next tick is left this many times as long as the slowest recent one took.
MARGIN = 5
FADE = 0.95  # How much of a slow tick is remembered one tick later.


class TickTimes:
    """Starts with short intervals, and goes back to them after a tick that was late or long."""

    def __init__(self, now_s: float) -> None:
        self.due_s = now_s + SHORTEST_S
        self._slowest_s = (LOSS_S - SHORTEST_S) / MARGIN

    def note_tick(self, began_s: float, ended_s: float) -> None:
        took_s = ended_s - min(began_s, self.due_s)
        self._slowest_s = max(took_s, FADE * self._slowest_s)
        interval_s = LOSS_S - MARGIN * self._slowest_s
        self.due_s = began_s + min(max(interval_s, SHORTEST_S), LONGEST_S)
