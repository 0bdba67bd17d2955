"""How a closing session sends what is left, and then a report of how that went."""

from collections.abc import Callable, Sequence
from typing import Protocol

from otel_ml._base.health import Health
from otel_ml._base.timing import Deadline
from otel_ml._record.journals import LAST_WRITE_S, Journals
from otel_ml._record.pulse import DestinationStates
from otel_ml._record.quota import Taker

# Kept from a destination that does not answer, so that the others can be told of it.
LAST_REPORT_S = 1.0


class Shipping(Protocol):
    """What a session needs of `_ship.delivery.Delivery`."""

    @property
    def shippers(self) -> Sequence[Taker]: ...
    def start(self, produced: Callable[[], int]) -> None: ...
    def hurry(self) -> None: ...
    def mark_end(self) -> None: ...
    def flush(self, deadline: Deadline, spare_s: float = 0.0) -> bool: ...
    def stop(self, deadline: Deadline) -> None: ...
    def status(self) -> DestinationStates: ...
    def unsent(self) -> list[str]: ...


class LastDelivery:
    """It marks where the journal ends for the destinations, so that the rest counts as unsent."""

    def __init__(self, journals: Journals, shipping: Shipping | None, health: Health) -> None:
        self._journals, self._shipping, self._health = journals, shipping, health
        self._written_at_mark: int | None = None

    def send(self, deadline: Deadline) -> None:
        journals, shipping = self._journals, self._shipping
        if journals.pulse.publish_health():
            journals.flush_numbers(deadline)
        if shipping is None or deadline.passed:
            return
        self._mark_end(shipping)
        with self._health.guard("Stopping delivery"):
            spare_s = min(LAST_REPORT_S, deadline.remaining_s / 5)
            is_over = shipping.flush(deadline, spare_s)
            # Twice, as a destination may catch up in the spare time, which outdates the report.
            for _ in range(2):
                if journals.pulse.publish_health(final=True):
                    journals.flush_numbers(deadline)
                elif is_over:
                    break
                if not deadline.passed:
                    shipping.flush(deadline)
                is_over = True

    def forget_mark(self) -> None:
        """More is about to be written."""
        self._written_at_mark = None

    def stop(self, deadline: Deadline) -> None:
        if shipping := self._shipping:
            with self._health.guard("Stopping delivery"):
                shipping.stop(deadline)
            if self._written_at_mark is None and shipping.status():
                self._journals.recorder.flush().wait(LAST_WRITE_S)
                self._mark_end(shipping)
        self._journals.pulse.publish_health(final=True)

    def mark_late_values(self) -> None:
        """Once the recorder has ended."""
        if self._shipping and self._written_at_mark != self._journals.journal.written:
            self._mark_end(self._shipping)

    def _mark_end(self, shipping: Shipping) -> None:
        self._written_at_mark = self._journals.journal.written
        shipping.mark_end()
