"""Offers batches to a destination, in pieces of a size that it takes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from otel_ml._format.counts import values_and_others
from otel_ml._ship.cursor import Place, Rejection
from otel_ml._ship.destination import Batch, Destination, Rejected, TooLarge, Unanswered

SEND_TIMEOUT_S = 10.0
SLOW_LINK_BYTES = 32 << 10
GROW_AFTER_PIECES = 16


class Progress(NamedTuple):
    place: Place
    rejection: Rejection | None = None
    why_rejected: str = ""


class Sender:
    """Pieces shrink when one is too large or gets no answer, and grow again while all goes well."""

    def __init__(self, destination: Destination) -> None:
        self.sent_bytes = 0
        self._destination = destination
        self._piece_bytes = math.inf
        self._accepted_since_shrinking = 0

    @property
    def batch_bytes(self) -> int:
        return int(min(self._destination.batch_bytes, self._piece_bytes))

    def send(self, batch: Batch, start: Place, end: Place) -> Iterator[Progress]:
        """Send what lies between two places, and yield after each piece. Raises Retry."""
        done = start.records
        if not batch.payload or (done and done >= batch.count):
            yield Progress(end._replace(records=done - batch.count))
            return
        while True:
            piece, is_last = self._next_piece(batch, done)
            refusal = self._offer(piece)
            if isinstance(refusal, TooLarge) and piece.count > 1:
                self._shrink(len(piece.payload) / 2)
                continue
            if not is_last:
                done += piece.count
            place = end if is_last else start._replace(records=done)
            if refusal is None:
                yield Progress(place)
            else:
                refused = piece.count if refusal.count is None else refusal.count
                rejection = Rejection(refused, *values_and_others(piece.records()))
                yield Progress(place, rejection, str(refusal))
            if is_last:
                return

    def _next_piece(self, batch: Batch, done: int) -> tuple[Batch, bool]:
        rest = piece = batch.part(done, batch.count) if done else batch
        while len(piece.payload) > self._piece_bytes and piece.count > 1:
            piece = piece.part(0, max(1, int(piece.count * self._piece_bytes / len(piece.payload))))
        return piece, piece is rest

    def _offer(self, piece: Batch) -> Rejected | None:
        try:
            self._destination.send(piece, SEND_TIMEOUT_S)
        except Rejected as refusal:
            return refusal
        except Unanswered:
            # The link may be too slow for this much. And if it did arrive, less is repeated.
            if len(piece.payload) > SLOW_LINK_BYTES:
                self._shrink(len(piece.payload) / 2)
            raise
        self.sent_bytes += len(piece.payload)
        self._accepted_since_shrinking += 1
        if self._accepted_since_shrinking > GROW_AFTER_PIECES:
            self._piece_bytes *= 2
        return None

    def _shrink(self, size: float) -> None:
        self._piece_bytes, self._accepted_since_shrinking = size, 0
