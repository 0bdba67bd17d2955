"""What a shipper needs from the place it sends to."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from otel_ml._base.health import Health
from otel_ml._format import decode
from otel_ml._format.layout import SIGNALS, Signal
from otel_ml._model.records import Record


class Retry(Exception):
    """Nothing is wrong with the batch: send it again, not before `after_s`."""

    def __init__(self, message: str, after_s: float = 0.0) -> None:
        super().__init__(message)
        self.after_s = after_s


class Busy(Retry):
    """The server is there, and cannot take this now."""


class Unanswered(Retry):
    """The request went out, and no whole reply came in time. It may have been accepted."""


class Blocked(Retry):
    """Nothing will get through until a person acts. The data waits, but `close` does not."""


class Rejected(Exception):
    """Sending this again is pointless. `count` records were refused; None means all of them."""

    def __init__(self, message: str, count: int | None = None) -> None:
        super().__init__(message)
        self.count = count


class TooLarge(Rejected):
    """The batch may be accepted in halves."""


@dataclass(frozen=True)
class Batch:
    """A stretch of one writer's journal. `payload` is an OTLP export request in protobuf."""

    signal: Signal
    payload: bytes

    @functools.cached_property
    def count(self) -> int:
        """The number of records. Raises protobuf's DecodeError."""
        request = decode.REQUESTS[self.signal].FromString(self.payload)
        return sum(map(len, decode.item_lists(self.signal, request)))

    def records(self) -> Iterator[Record]:
        return decode.Decoder().parse(self.signal, self.payload)

    def part(self, first: int, end: int) -> "Batch":
        """The same batch with only the records from `first` up to `end`."""
        request = decode.REQUESTS[self.signal].FromString(self.payload)
        for items in decode.item_lists(self.signal, request):
            count = len(items)
            del items[max(0, end) :]
            del items[: max(0, first)]
            first, end = first - count, end - count
        return self._of(request)

    def only(self, keep: Sequence[bool]) -> "Batch":
        """The same batch with only the records for which `keep` is true."""
        request, kept = decode.REQUESTS[self.signal].FromString(self.payload), reversed(keep)
        for items in reversed(decode.item_lists(self.signal, request)):
            for at in reversed(range(len(items))):
                if not next(kept, False):
                    del items[at]
        return self._of(request)

    def _of(self, request: Any) -> "Batch":
        groups = decode.groups_of(self.signal, request)
        for at in reversed(range(len(groups))):
            if next(decode.items_of(self.signal, groups[at]), None) is None:
                del groups[at]
        return Batch(self.signal, request.SerializeToString())


class Destination:
    """The constructor and `load` raise ConfigError and do no network I/O. The rest runs on one
    thread.

    Delivery is at least once, and batches of one writer and signal arrive in order.
    """

    name: str  # Shown to users and stored, so it holds no credentials. It names the cursor too.
    signals: tuple[Signal, ...] = SIGNALS
    interval_s: float = 1.0
    batch_bytes: int = 1 << 20
    # Whether it is sent rich values, and what it has been sent may be deleted under the quota.
    keeps_history: bool = False
    remembers: bool = True  # Whether the cursor outlives the process.
    counts_repeats: bool = False  # Whether what is sent again counts twice there.
    has_one_server: bool = True  # Whether one signal's outage or Retry-After holds for the others.
    publish_interval_s: float | None = None
    address: str | None = None  # With its credentials. Set if the helper is to send to it.

    def can_load_elsewhere(self) -> bool:
        """Whether it would do the same in another process that had this one's environment."""
        return False

    def is_sure_to_load(self) -> bool:
        """False if only `load` can tell whether the settings are good."""
        return True

    def load(self) -> None:
        """Import its libraries and make its clients. Only the process that sends needs to."""

    def start(self, health: Health) -> None:
        """Begin any work of its own, which reports its failures to `health`."""

    def send(self, batch: Batch, timeout_s: float) -> None:
        """Return once the batch is safe there, or raise Retry, Blocked or Rejected."""
        raise NotImplementedError

    def publish(self, timeout_s: float) -> None:
        """Send the latest values. Called every `publish_interval_s`, and at flush and close."""

    def check(self, timeout_s: float) -> None:
        """Raise Retry or Rejected unless it answers and would accept data. Stores no record."""

    def close(self) -> None:
        """Release resources without waiting. May be called from another thread during `send`."""
