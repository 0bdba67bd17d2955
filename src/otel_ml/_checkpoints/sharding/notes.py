"""What a rank tells the others. Each has one file in the store, `ranks/RANK`, and rewrites it."""

import dataclasses
import errno
import json
import os
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from otel_ml._base import process
from otel_ml._checkpoints import manifest
from otel_ml._checkpoints.manifest import Manifest
from otel_ml._checkpoints.trial_store import ID, TrialStore
from otel_ml._storage.interface import FileTooLarge


class CommitTurn(NamedTuple):
    """Which of a run's sharded checkpoints is meant: the same on every rank."""

    step: int
    repeat: int  # How often the run has saved this step before.


class CommitOutcome(NamedTuple):
    turn: CommitTurn
    error: str = ""  # Empty if it was committed.
    lacks_shard: bool = False


class RankFailure(OSError):
    """Why a checkpoint was given up, in words that any rank can pass on.

    If it `lacks_shard`, the other ranks' files are of no use.
    """

    def __init__(self, reason: str, *, lacks_shard: bool = True) -> None:
        super().__init__(reason)
        self.lacks_shard = lacks_shard


@dataclass(frozen=True)
class RankNote:
    author: str  # Random, and new with each run.
    started_ns: int
    process: Mapping[str, Any]
    world_size: int
    time_ns: int = 0
    seen: Sequence[str] = ()  # The authors of the notes that this rank has read.
    outcomes: Sequence[CommitOutcome] = ()
    closed: bool = False

    turn: CommitTurn | None = None  # What it is committing now. The rest is about that.
    shard: Manifest | None = None  # Its files, with checksums once they are `uploaded`.
    uploaded: bool = False
    id: str | None = None  # From rank 0: where to upload.
    uploaders: Mapping[str, int] = field(default_factory=dict)  # Of files that several ranks have.

    def outcome(self, turn: CommitTurn) -> CommitOutcome | None:
        return next((outcome for outcome in self.outcomes if outcome.turn == turn), None)


class Noticeboard:
    """One rank's access to the notes. Methods raise OSError when the store fails."""

    def __init__(self, stored: TrialStore, rank: int, world_size: int, started_ns: int) -> None:
        self.rank = rank
        self.own = RankNote(os.urandom(8).hex(), started_ns, process.describe_self(), world_size)
        self.is_posted = False  # Whether the store has `own`.
        self._storage, self._folder = stored.storage, f"{stored.folder}ranks/"
        self._has_posted = self._is_retired = False
        self._lock = threading.Lock()

    def post(self, **changes: Any) -> None:
        """The changes are kept for the next call, even if this one fails."""
        with self._lock:
            self.own = dataclasses.replace(self.own, time_ns=time.time_ns(), **changes)
            self.is_posted = False
            if self._has_posted and not self._is_retired:
                self.check_not_restarted(self.rank, self.own, self.read(self.rank))
            if self._is_retired:
                raise RankFailure("a later attempt of this trial has taken over")
            self._storage.write(f"{self._folder}{self.rank}", _encode(self.own))
            self.is_posted = self._has_posted = True

    def read(self, rank: int) -> RankNote | None:
        """It may be from any attempt."""
        try:
            data = self._storage.read(f"{self._folder}{rank}", max_bytes=manifest.MAX_BYTES)
            return _decode(data)
        except (FileNotFoundError, FileTooLarge, *manifest.MALFORMED):
            return None
        except OSError as error:
            if error.errno == errno.ESTALE:  # NFS, for a file that has just been replaced.
                return None
            raise

    def check_not_restarted(self, rank: int, known: RankNote, found: RankNote | None) -> None:
        """Once any rank is, this one posts no more: it would overwrite its successor's note."""
        if found and found.author != known.author and found.started_ns > known.started_ns:
            self._is_retired = True
            raise RankFailure(
                f"rank {rank} was started again by another process; restart all ranks together"
            )


def _encode(note: RankNote) -> bytes:
    return json.dumps(vars(note) | {"shard": note.shard and note.shard.body()}).encode()


def _decode(data: bytes) -> RankNote:
    body = json.loads(data)
    if body["id"] is not None and not ID.fullmatch(body["id"]):
        raise ValueError("not the id of a checkpoint")
    return RankNote(
        author=str(body["author"]),
        started_ns=int(body["started_ns"]),
        process=dict(body["process"]),
        world_size=int(body["world_size"]),
        time_ns=int(body["time_ns"]),
        seen=list(body["seen"]),
        outcomes=[CommitOutcome(CommitTurn(*turn), *rest) for turn, *rest in body["outcomes"]],
        closed=bool(body["closed"]),
        turn=CommitTurn(*body["turn"]) if body["turn"] else None,
        shard=manifest.from_body("shard", body["shard"]) if body["shard"] else None,
        uploaded=bool(body["uploaded"]),
        id=body["id"],
        uploaders=dict(body["uploaders"]),
    )
