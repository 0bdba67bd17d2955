"""How far a shipper has come, in a form that can be told to another process."""

from typing import NamedTuple


class ShipperState(NamedTuple):
    sent_bytes: int = 0
    others_waiting_bytes: int = 0  # In spans, and in the journals below the job's own.
    own_sent_bytes: int = 0  # Of the bytes that the job has written, those that are no unsent log.
    rejected: int = 0  # Whichever process offered it.
    beyond_repair: int = 0  # Of the `rejected`, those that are no longer in a journal.
    refusals: int = 0  # How often this shipper was refused.
    caught_up: bool = False  # The outcome of the last round.
    error: str | None = None

    def waiting_bytes(self, produced: int) -> int:
        """What is unsent, less any logs that the job wrote after `produced` bytes."""
        return self.others_waiting_bytes + max(0, produced - self.own_sent_bytes)
