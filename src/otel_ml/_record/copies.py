"""Values that the script gave to another tracker. They wait a moment before they are recorded.

The script may be about to report the same name to us, before or after it tells its tracker. Its
own report wins, and a copy that is already in the journal could not be taken back.
"""

import time
from collections.abc import Callable, Set
from typing import Any

from otel_ml._model.records import RunKey
from otel_ml._record.device import Pending
from otel_ml._record.ticks import LONGEST_S, LOSS_S

# A copy is written by the first tick after its wait, and a kill may lose no more than `LOSS_S`.
WAIT_S = LOSS_S - LONGEST_S - 0.02
LONG_WAIT_S = 2.0

# The group of a copy's report. It adds nothing to the names, and no user's group is equal to it.
COPIED = ()


class TrackerCopy:
    """One step's values. It takes no lock: whoever pops a name from `values` has that value.

    `loop_step` says how far the run's loop has come, which need not be `step`.
    """

    __slots__ = ("_made_s", "due_s", "loop_step", "size", "step", "subject", "time_ns", "values")

    def __init__(
        self,
        subject: RunKey,
        time_ns: int,
        step: int,
        values: dict[str, Any],
        *,
        waits_long: bool,
        loop_step: Callable[[], int | None],
    ) -> None:
        self.subject, self.time_ns, self.step, self.values = subject, time_ns, step, values
        self.size = len(values)
        self.loop_step = loop_step
        self._made_s = time.monotonic()
        self.due_s = self._made_s + (LONG_WAIT_S if waits_long else WAIT_S)

    def hurry(self) -> None:
        self.due_s = self._made_s + WAIT_S

    def withdraw(self, name: str) -> bool:
        """Returns whether that was in time."""
        value = self.values.pop(name, None)
        if isinstance(value, Pending):
            value.abandon()
        return value is not None

    def take(self, reported: Set[str]) -> tuple[dict[str, Any], dict[str, Pending]]:
        """The numbers, and those still on a device, without the names in `reported`."""
        ready, pending = {}, {}
        for name in list(self.values):
            if name in reported:
                self.withdraw(name)
            elif isinstance(value := self.values.pop(name, None), Pending):
                pending[name] = value
            elif value is not None:
                ready[name] = value
        return ready, pending
