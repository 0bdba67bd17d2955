"""An allowance that refills with time."""


class RefillingBudget:
    """Starts full. `left` goes below zero when more is spent than there was."""

    def __init__(self, capacity: float, per_s: float) -> None:
        self.left = self._capacity = capacity
        self._per_s = per_s
        self._time_ns: int | None = None

    def refill(self, time_ns: int) -> None:
        if self._time_ns is not None and time_ns > self._time_ns:
            earned = (time_ns - self._time_ns) / 1e9 * self._per_s
            self.left = min(self._capacity, self.left + earned)
        self._time_ns = time_ns
