"""One rank's part in a sharded commit.

1. Each rank posts the list of its files.
2. Rank 0 merges the lists, begins the checkpoint and posts its id.
3. Each rank uploads its files, and posts their checksums.
4. Rank 0 writes the manifest, cleans up and posts the outcome.

So only the process that began a checkpoint can commit it, nothing is uploaded until every rank
has saved, and the store holds one unfinished checkpoint however far ahead a rank is.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from otel_ml._base.timing import Deadline
from otel_ml._checkpoints import beat
from otel_ml._checkpoints.manifest import Damaged, File, Manifest
from otel_ml._checkpoints.sharding.merge import merge
from otel_ml._checkpoints.sharding.notes import (
    CommitOutcome,
    CommitTurn,
    Noticeboard,
    RankFailure,
    RankNote,
)
from otel_ml._checkpoints.sharding.peers import OtherRanks
from otel_ml._checkpoints.staging import Saved
from otel_ml._checkpoints.trial_store import TrialStore
from otel_ml._storage.interface import digest_file

_MAX_OUTCOMES = 16


class ShardedRank:
    """Only `next_turn` and `hurry` do no I/O. Call the others one at a time, in order of turns."""

    def __init__(self, stored: TrialStore, board: Noticeboard, timeout_s: float) -> None:
        self.commits = 0
        self._stored, self._board, self._peers = stored, board, OtherRanks(board, timeout_s)
        self._repeats: collections.Counter[int] = collections.Counter()
        self._begun: str | None = None

    def next_turn(self, step: int) -> CommitTurn:
        self._repeats[step] += 1
        return CommitTurn(step, self._repeats[step] - 1)

    def hurry(self, timeout_s: float) -> None:
        self._peers.timeout_s = min(self._peers.timeout_s, timeout_s)

    def announce(self) -> None:
        """Replace the last attempt's note, so that a process of it that still lives gives way."""
        self._try_post()

    def give_up(self, turn: CommitTurn, reason: str) -> None:
        self._end(CommitOutcome(turn, f"on rank {self._board.rank}, {reason}", lacks_shard=True))

    def close(self) -> None:
        self.release()
        self._try_post(closed=True)

    def release(self) -> None:
        """Let clean-up take what is left of the last upload."""
        if self._begun:
            self._stored.release(self._begun)
            self._begun = None

    @contextlib.contextmanager
    def taking(self, turn: CommitTurn, pulse: beat.Beat) -> Iterator[None]:
        """Tell the other ranks that this one is at work, and then how the block ended."""
        try:
            with pulse.calling(self._board.post):
                yield
        except RankFailure as failure:
            self._end(CommitOutcome(turn, str(failure), failure.lacks_shard))
            raise
        except Exception as error:
            self._end(CommitOutcome(turn, f"on rank {self._board.rank}, {error}"))
            raise
        self.commits += 1
        self._end(CommitOutcome(turn))

    def lead(
        self,
        turn: CommitTurn,
        saved: Saved,
        shard: Manifest,
        pulse: beat.Beat,
        make_room: Callable[[], None],
    ) -> Manifest:
        """Rank 0's part. Raises OSError."""
        stored = self._stored
        self._board.post(turn=turn, closed=False)
        notes = self._peers.wait(turn, functools.partial(self._has_saved, turn), saved.sealed_at)
        if self._begun:  # Only now is it certain that no rank still writes into the failed one.
            self.release()
            make_room()
        merged = merge({0: shard} | _shards(notes))
        writers = [note.process for note in (self._board.own, *notes.values())]
        plan = stored.begin(merged.content, writers)
        self._begun = plan.id
        finished = {0: shard}

        def has_uploaded(rank: int, note: RankNote) -> bool:
            if note.turn == turn and note.uploaded:
                finished.update(_shards({rank: note}))
            return rank in finished

        try:
            self._board.post(seen=self._peers.seen(), id=plan.id, uploaders=merged.uploaders)
            with stored.showing_life(plan.id, pulse):
                files = [stored.upload(plan.id, saved, file) for file in saved.files]
                saved.check_unchanged()
                finished[0] = dataclasses.replace(shard, files=files)
                self._peers.wait(turn, has_uploaded)
            whole = merge(finished).content
            stored.check_not_cleared(plan)
        except OSError as error:
            files = [file for one in finished.values() for file in one.files]
            stored.withdraw(dataclasses.replace(plan, files=files), error)
            raise
        manifest = stored.publish(plan, whole.files)
        self.release()
        return manifest

    def follow(self, turn: CommitTurn, saved: Saved, shard: Manifest, pulse: beat.Beat) -> str:
        """Every other rank's part. Returns the id of the checkpoint. Raises OSError."""
        self._try_post(turn=turn, shard=shard, closed=False)
        order = self._peers.wait(
            turn, lambda _, note: note.turn == turn and bool(note.id), saved.sealed_at
        )[0]
        id, rank = str(order.id), self._board.rank
        own = [file for file in saved.files if order.uploaders.get(file.path, rank) == rank]
        try:
            with self._stored.showing_life(id, pulse):
                files = self._upload(turn, id, saved, own)
            for file in set(saved.files) - set(own):
                files.append(File(file.path, *digest_file(saved.folder / file.path)))
            saved.check_unchanged()
            self._peers.check(turn)
        except OSError as error:
            self._stored.withdraw(dataclasses.replace(shard, id=id, files=own), error)
            raise
        # From here on rank 0 may commit at any moment, so only it may remove the files.
        try:
            self._board.post(shard=dataclasses.replace(shard, files=files), uploaded=True)
            self._peers.wait(turn, lambda _, note: note.outcome(turn) == CommitOutcome(turn))
        except RankFailure as failure:
            try:
                self._stored.manifest(id)  # Rank 0 may have died just after writing it.
            except Damaged:
                raise failure from None
        return id

    def _upload(self, turn: CommitTurn, id: str, saved: Saved, files: list[File]) -> list[File]:
        uploaded, next_check = [], Deadline(beat.BEAT_S)
        for file in files:
            if next_check.passed:
                self._peers.check(turn)
                next_check = Deadline(beat.BEAT_S)
            uploaded.append(self._stored.upload(id, saved, file))
        return uploaded

    def _has_saved(self, turn: CommitTurn, rank: int, note: RankNote) -> bool:
        """If two ranks are at different steps, the lower step is given up, and they meet again."""
        if note.turn == turn:
            return True
        if note.turn and not note.outcome(turn) and not self._board.own.outcome(note.turn):
            if note.turn > turn:
                raise RankFailure(_skipped(rank, note.turn))
            refusal = CommitOutcome(note.turn, _skipped(0, turn), lacks_shard=True)
            self._board.post(seen=self._peers.seen(), outcomes=self._outcomes_with(refusal))
        return False

    def _end(self, outcome: CommitOutcome) -> None:
        self._try_post(
            seen=self._peers.seen(),
            outcomes=self._outcomes_with(outcome),
            turn=None,
            shard=None,
            uploaded=False,
            id=None,
            uploaders={},
        )

    def _outcomes_with(self, outcome: CommitOutcome) -> list[CommitOutcome]:
        return [outcome, *self._board.own.outcomes][:_MAX_OUTCOMES]

    def _try_post(self, **changes: Any) -> None:
        """If it fails, the others find out by waiting."""
        with contextlib.suppress(OSError):
            self._board.post(**changes)


def _shards(notes: dict[int, RankNote]) -> dict[int, Manifest]:
    return {rank: note.shard for rank, note in notes.items() if note.shard}


def _skipped(rank: int, reached: CommitTurn) -> str:
    return (
        f"rank {rank} did not save it, and went on to step {reached.step}. Every rank has to "
        "save the same steps"
    )
