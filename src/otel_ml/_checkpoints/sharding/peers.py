"""Telling the ranks of this attempt from those of an earlier one, and waiting for them.

Launchers give no id that is sure to be the same on all ranks and new after a restart. So a note
counts only if it has `seen` this run's random name, which no dead attempt can have done.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from otel_ml._base import process
from otel_ml._base.health import log
from otel_ml._checkpoints import beat
from otel_ml._checkpoints.sharding.notes import CommitTurn, Noticeboard, RankFailure, RankNote

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.01, 1.0
_MAX_NAMED = 8


@dataclass
class _Peer:
    rank: int
    note: RankNote | None = None
    is_current: bool = False  # Whether `note` is known to be of this attempt.
    heard_at: float = 0.0


class OtherRanks:
    """Rank 0 hears all other ranks, and they hear rank 0. `timeout_s` may change at any time."""

    def __init__(self, board: Noticeboard, timeout_s: float) -> None:
        self.timeout_s, self._board = timeout_s, board
        ranks = range(1, board.own.world_size) if board.rank == 0 else [0]
        self._peers = [_Peer(rank) for rank in ranks]

    def wait(
        self,
        turn: CommitTurn,
        is_ready: Callable[[int, RankNote], bool],
        since: float | None = None,
    ) -> dict[int, RankNote]:
        """Each peer's note, once it is ready. Raises RankFailure.

        Silence counts from `since`, so that the waits of queued commits do not add up.
        """
        ready: dict[int, RankNote] = {}
        waiting, pause_s, has_said = self._peers, FIRST_PAUSE_S, False
        for peer in waiting:
            peer.heard_at = max(peer.heard_at, since or time.monotonic())
        while True:
            for peer in waiting:
                if note := self._look(peer, turn, is_ready):
                    ready[peer.rank] = note
            if not (waiting := [peer for peer in waiting if peer.rank not in ready]):
                return dict(sorted(ready.items()))
            self._answer()
            if silent := _silent(waiting, self.timeout_s):
                raise RankFailure(self._explain_silence(silent))
            if not has_said and (silent := _silent(waiting, beat.SILENCE_S)):
                has_said = True
                log.warning(
                    "otel_ml: the checkpoint of step %d is waiting for %s, for up to %g s.",
                    *(turn.step, _name(peer.rank for peer in silent), self.timeout_s),
                )
            time.sleep(pause_s)
            pause_s = min(1.3 * pause_s, LONGEST_PAUSE_S)

    def check(self, turn: CommitTurn) -> None:
        """Raise RankFailure if a peer has given the turn up, or died."""
        for peer in self._peers:
            self._look(peer, turn, lambda rank, note: False)

    def seen(self) -> list[str]:
        return [peer.note.author for peer in self._peers if peer.note and self._fits(peer.note)]

    def _look(
        self, peer: _Peer, turn: CommitTurn, is_ready: Callable[[int, RankNote], bool]
    ) -> RankNote | None:
        # Asked first, so that the last note of a dead process is still read.
        before = peer.note
        dead = before.author if before and process.is_alive(before.process) is False else None
        self._read(peer)
        if (note := peer.note) is None:
            return None
        if peer.is_current and is_ready(peer.rank, note):
            return note
        if peer.is_current or (self._seems_current(note) and _silent([peer], beat.SILENCE_S)):
            if (outcome := note.outcome(turn)) and outcome.error:
                raise RankFailure(outcome.error, lacks_shard=outcome.lacks_shard)
            if note.closed or note.author == dead:
                ending = "closed" if note.closed else "died"
                raise RankFailure(f"rank {peer.rank} {ending} before it had done its part")
        return None

    def _seems_current(self, note: RankNote) -> bool:
        """A rank may fail before it has seen us. This is good enough to give up sooner by."""
        has_committed = any(not outcome.error for outcome in note.outcomes)
        return note.time_ns > self._board.own.started_ns and not has_committed

    def _read(self, peer: _Peer) -> None:
        note = self._board.read(peer.rank)
        if note is None or note == peer.note:
            return
        if peer.note and peer.is_current and note.author != peer.note.author:
            self._board.check_not_restarted(peer.rank, peer.note, note)
            return
        peer.note = note
        if self._fits(note):
            peer.heard_at = time.monotonic()
            peer.is_current = peer.is_current or self._board.own.author in note.seen

    def _fits(self, note: RankNote) -> bool:
        return note.world_size == self._board.own.world_size

    def _answer(self) -> None:
        board = self._board
        if board.is_posted and board.own.seen == self.seen():
            return
        try:
            board.post(seen=self.seen())
        except OSError as error:
            # The store may be full of a dead attempt's files until rank 0 has cleared them.
            may_pass = board.rank != 0 and not self._peers[0].is_current
            if isinstance(error, RankFailure) or not may_pass:
                raise

    def _explain_silence(self, silent: list[_Peer]) -> str:
        reason = (
            f"nothing was heard from {_name(peer.rank for peer in silent)} for "
            f"{self.timeout_s:g} s. Every rank has to save the step with sharded=True, under one "
            "trial name and in a store that all can see. For a slow rank, raise rank_timeout_s"
        )
        for peer in silent:
            if peer.note and not self._fits(peer.note):
                return f"{reason}. Rank {peer.rank} last had world_size={peer.note.world_size}"
        return reason


def _silent(peers: list[_Peer], seconds: float) -> list[_Peer]:
    return [peer for peer in peers if time.monotonic() - peer.heard_at > seconds]


def _name(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    more = f" and {len(numbers) - _MAX_NAMED} more" if len(numbers) > _MAX_NAMED else ""
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(numbers[:_MAX_NAMED])}{more}"
