"""From a series of verdicts to firings and clearings."""

from otel_ml._alarms.engine.verdicts import FALSE, TRUE

# A noisy metric can cross its threshold a hundred times a second. An alarm that has fired
# FLAPS times in FLAPS_WITHIN_S stays on until its condition has not held for CALM_S.
FLAPS = 10
FLAPS_WITHIN_S = 600
CALM_S = 60


class Trigger:
    """Unknown neither fires nor clears: a gap in the data must not make an alarm act twice."""

    __slots__ = ("_calm", "_fired", "_for", "_held", "_since", "firing")

    def __init__(self, for_s: float) -> None:
        self.firing = False
        self._for = round(for_s * 1e9)
        self._since: int | None = None
        self._held = self._calm = 0
        self._fired: tuple[int, ...] = ()

    def flips(self, verdict: int, now: int) -> bool:
        """Take one verdict, and return whether `firing` has changed."""
        if verdict != TRUE:
            self._since = None
            if self.firing and verdict == FALSE and now - self._held >= self._calm:
                self.firing = False
                return True
            return False
        self._held = now
        if self.firing:
            return False
        self._since = now if self._since is None else self._since
        if now - self._since < self._for:
            return False
        self._fired = (*self._fired[1 - FLAPS :], now)
        flapping = len(self._fired) == FLAPS and now - self._fired[0] < FLAPS_WITHIN_S * 10**9
        self.firing, self._since, self._calm = True, None, flapping * CALM_S * 10**9
        return True

    def passes(self, possible: int, until: int) -> bool:
        """Take all verdicts up to `until` at once, if none of them can change `firing`.

        `possible` has a flag for each verdict that may come.
        """
        if not possible & TRUE:
            if self.firing and possible & FALSE and until - self._held >= self._calm:
                return False
            self._since = None
            return True
        is_waiting = self._since is not None and until - self._since < self._for
        if possible != TRUE or not (self.firing or is_waiting):
            return False
        self._held = until
        return True

    def set(self, firing: bool) -> None:
        self.firing, self._since = firing, None
