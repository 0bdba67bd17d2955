"""Committing, cleaning up and restoring for one run, with the telemetry of each."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from otel_ml._base.errors import CheckpointError
from otel_ml._base.health import log
from otel_ml._checkpoints import staging
from otel_ml._checkpoints.beat import Beat
from otel_ml._checkpoints.manifest import Damaged, Deleted, Manifest
from otel_ml._checkpoints.retention import Retention
from otel_ml._checkpoints.sharding.notes import CommitTurn, Noticeboard, RankFailure
from otel_ml._checkpoints.sharding.rank import ShardedRank
from otel_ml._checkpoints.staging import Saved
from otel_ml._checkpoints.store import Checkpoint, Checkpoints
from otel_ml._checkpoints.trial_store import TrialStore
from otel_ml._model.params import describe_error
from otel_ml._model.records import CHECKPOINT_COMMITTED, CHECKPOINT_DELETED, Sample
from otel_ml._record import exits
from otel_ml._record.run import ActiveRun

AGE = "otel_ml.checkpoint.age"
# One being uploaded and one behind it. Each is a whole copy on the local disk.
MAX_WAITING = 2


class TrialCheckpoints:
    """`home` is the trial's folder on the local disk. Everything here blocks."""

    def __init__(self, run: ActiveRun, store: Checkpoints, stored: TrialStore, home: Path) -> None:
        self.run, self.stored, self.home = run, stored, home
        self.rank, self.world_size = run.subject.rank, run.info.world_size or 1
        self.retention = Retention(store, run.info.modes)
        self.shards: ShardedRank | None = None  # From the first sharded checkpoint on.
        self._rank_timeout_s = float(store.rank_timeout_s)
        self._committed_ns: int | None = None
        self._has_saved = False

    def as_rank(self) -> ShardedRank:
        """Does no I/O."""
        if self.shards is None:
            board = Noticeboard(self.stored, self.rank, self.world_size, self.run.start_ns)
            self.shards = ShardedRank(self.stored, board, self._rank_timeout_s)
        return self.shards

    def stage(self) -> Saved:
        """A folder to save into, after freeing the space that dead attempts have left."""
        try:
            staging.sweep(self.home, self.run.start_ns, self._is_replaced)
            is_first, self._has_saved = not self._has_saved, True
            if is_first and self.stored.is_local:
                # The store may be on the same disk, and then the saving itself needs the room.
                with staging.one_at_a_time(self.home):
                    self._make_room()
            return Saved(self.home, self.rank)
        except OSError as error:
            raise CheckpointError(
                f"Cannot save a checkpoint in {self.home}: {error.strerror}. "
                "Set `directory` to a disk with room for it."
            ) from error

    def commit(
        self,
        saved: Saved,
        step: int,
        metrics: Mapping[str, float],
        turn: CommitTurn | None,
        pulse: Beat,
    ) -> None:
        """`turn` is for a sharded checkpoint. Raises CheckpointError."""
        content = Manifest("", step, metrics, time.time_ns(), saved.files, saved.empty_folders)
        try:
            with self.as_rank().taking(turn, pulse) if turn else contextlib.nullcontext():
                if turn and self.rank != 0:
                    self._follow(saved, content, turn, pulse)
                else:
                    self._lead(saved, content, turn, pulse)
        except Exception as error:
            raise self.failure(saved, step, error) from error

    def failure(self, saved: Saved, step: int, cause: Exception) -> CheckpointError:
        """Leaves the saved files on the local disk, if they can be of use."""
        if isinstance(cause, RankFailure) and cause.lacks_shard:
            saved.discard()
        kept = saved.set_aside(step)
        return CheckpointError(
            f"The checkpoint of step {step} was not committed to {self.stored.address()}: "
            f"{_phrase(cause)}." + (f" Its files are in {kept}." if kept else "")
        )

    def restore(self, *, best: bool) -> Checkpoint | None:
        """Raises CheckpointError if the store fails: None would start the training again."""
        try:
            ids = self.stored.committed()
            staging.trim_cache(self.home, ids)
            staging.sweep(self.home, 0, self._is_replaced)
            manifests = self._readable(ids)
            for manifest in self.retention.ranked(list(manifests)) if best else manifests:
                with self._passing_over(manifest.id):
                    return self._fetch(manifest, best=best)
        except OSError as error:
            raise CheckpointError(
                f"Cannot restore from {self.stored.address()}: {_phrase(error)}."
            ) from error
        return None

    def sample_age(self) -> None:
        if self._committed_ns is not None:
            age_s = max(0.0, (time.time_ns() - self._committed_ns) / 1e9)
            self.run.writer.sample([Sample(AGE, age_s)], self.run.subject)

    @contextlib.contextmanager
    def span(self, name: str, **attributes: Any) -> Iterator[dict[str, Any]]:
        start_ns, error = time.time_ns(), None
        try:
            yield attributes
        except BaseException as raised:
            error = None if exits.is_stop(raised) else describe_error(raised)
            raise
        finally:
            times = (start_ns, time.time_ns())
            self.run.writer.span(
                f"checkpoint.{name}", self.run.subject, *times, attributes, error=error
            )

    def say_once(self, message: str) -> None:
        health = self.run.writer.health
        health.warn(message, message)
        health.announce()  # With telemetry disabled there is no recorder to do it.

    def _lead(self, saved: Saved, content: Manifest, turn: CommitTurn | None, pulse: Beat) -> None:
        with self.span("commit", step=content.step, bytes=saved.size) as attributes:
            if self.shards and not turn:
                self.shards.release()
            self._make_room()
            if turn:
                manifest = self.as_rank().lead(turn, saved, content, pulse, self._make_room)
            else:
                manifest = self.stored.commit(saved, content, pulse)
            attributes["path"] = self.stored.address(manifest.id)
        self._announce(CHECKPOINT_COMMITTED, manifest)
        self._note_commit(manifest.time_ns)
        saved.discard()
        if (by := self.retention.by) and by not in manifest.metrics:
            self.say_once(f"A checkpoint has no {by!r} in its `metrics`, and so ranks last.")
        health = self.run.writer.health
        with health.guard("Cleaning up checkpoints"):
            try:
                self._clean_up(spare=manifest.id)
            except (OSError, CheckpointError) as error:
                health.fail(
                    "checkpoint clean-up",
                    f"Cannot clean up {self.stored.address()}: {_phrase(error)}. The new "
                    "checkpoint is safe, and clean-up runs again at the next.",
                )

    def _follow(self, saved: Saved, content: Manifest, turn: CommitTurn, pulse: Beat) -> None:
        with self.span("commit", step=content.step, bytes=saved.size) as attributes:
            id = self.as_rank().follow(turn, saved, content, pulse)
            attributes["path"] = self.stored.address(id)
        self._note_commit(time.time_ns())
        saved.discard()
        if staging.has_cache(self.home):
            with contextlib.suppress(OSError):
                staging.trim_cache(self.home, self.stored.committed())

    def _note_commit(self, time_ns: int) -> None:
        self._committed_ns = time_ns
        self.sample_age()

    def _is_replaced(self, rank: int) -> bool:
        """Whether what a rank began to save before this run started is an earlier attempt's."""
        # A rank of this attempt may have started first, but it is at most MAX_WAITING ahead.
        all_have_caught_up = self.shards is not None and self.shards.commits >= MAX_WAITING
        return rank == self.rank or rank >= self.world_size or all_have_caught_up

    def _fetch(self, manifest: Manifest, *, best: bool) -> Checkpoint:
        with self.span("restore", **self._describe(manifest)):
            path = self.stored.restore(
                manifest, self.home, rank=self.rank, since_ns=self.run.start_ns
            )
        if not best:
            self._note_commit(manifest.time_ns)
        elif math.isnan(self.retention.score(manifest)):
            log.warning("otel_ml: No checkpoint has a %r: the newest is used.", self.retention.by)
        return Checkpoint(manifest.step, dict(manifest.metrics), path)

    def _make_room(self) -> None:
        """If the trouble lasts, the commit or the clean-up after it reports it."""
        with contextlib.suppress(OSError, CheckpointError):
            self._clean_up(spare=None)

    def _clean_up(self, spare: str | None) -> None:
        if self.retention.keep:
            self._prune(spare)
        self.stored.clear_abandoned()

    def _prune(self, spare: str | None) -> None:
        ids = self.stored.committed()
        for manifest in self.retention.surplus(list(self._readable(ids)), self.stored.damaged):
            if manifest.id != spare:
                with self.span("delete", **self._describe(manifest)):
                    self.stored.delete(manifest)
                self._announce(CHECKPOINT_DELETED, manifest)
                ids.remove(manifest.id)
        staging.trim_cache(self.home, ids)

    def _readable(self, ids: list[str]) -> Iterator[Manifest]:
        for id in ids:
            with self._passing_over(id):
                yield self.stored.manifest(id)

    @contextlib.contextmanager
    def _passing_over(self, id: str) -> Iterator[None]:
        try:
            yield
        except Deleted:
            pass
        except Damaged as damage:
            self.stored.damaged.add(id)
            message = f"Passed over the damaged checkpoint {self.stored.address(id)}: {damage}."
            self.run.writer.health.fail(f"checkpoint:{id}", message)

    def _describe(self, manifest: Manifest) -> dict[str, Any]:
        path = self.stored.address(manifest.id)
        return {"step": manifest.step, "bytes": manifest.size, "path": path}

    def _announce(self, name: str, manifest: Manifest) -> None:
        body = {"id": manifest.id, **self._describe(manifest), "metrics": manifest.metrics}
        self.run.writer.event(name, body, self.run.subject)


def _phrase(error: Exception) -> str:
    return (str(error) or type(error).__name__).rstrip(".")
