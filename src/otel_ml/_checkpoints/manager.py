"""The checkpoints of one `init()`: what `MetricsContext` calls, for any of its trials."""

import contextlib
import functools
import hashlib
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from otel_ml._base import limits
from otel_ml._base.errors import ConfigError
from otel_ml._base.timing import Deadline
from otel_ml._checkpoints import beat
from otel_ml._checkpoints.commits import Commit, CommitQueue
from otel_ml._checkpoints.sharding.notes import CommitTurn
from otel_ml._checkpoints.storage import open_storage, prepare_storage
from otel_ml._checkpoints.store import Checkpoint, Checkpoints
from otel_ml._checkpoints.trial import TrialCheckpoints
from otel_ml._checkpoints.trial_store import TrialStore
from otel_ml._format import layout
from otel_ml._model.life_cycle import Heartbeat
from otel_ml._model.nesting import flatten
from otel_ml._model.records import Record
from otel_ml._record import exits
from otel_ml._record.extensions import Listener
from otel_ml._record.run import ActiveRun
from otel_ml._record.scalars import is_missing
from otel_ml._record.session import Session
from otel_ml._record.steps import whole_step

LOCAL_FOLDER = ".checkpoints"


class CheckpointManager(Listener):
    """Raises ConfigError when it is made. Works whether or not the writer records anything."""

    def __init__(self, store: Checkpoints | str | os.PathLike[str], session: Session) -> None:
        self._store = store if isinstance(store, Checkpoints) else Checkpoints(store)
        self._writer, self._close_timeout_s = session.writer, session.options.close_timeout_s
        self._stored_as = session.options.stored_as
        self._begin(os.fspath(self._store.uri))
        prepare_storage(self._storage)
        key = hashlib.sha256(os.fsencode(self._storage.uri)).hexdigest()[:8]
        self._home = session.options.directory.absolute() / LOCAL_FOLDER / key
        # Started now, because a checkpoint saved by an exit handler could not start it.
        self._commits.start()

    def observe(self, record: Record) -> None:
        # Our own thread would be silent during a stuck upload, when the age matters most.
        subject = record.subject if isinstance(record, Heartbeat) else None
        if subject and (trial := self._trials.get(subject.run)):
            trial.sample_age()

    def stop(self, deadline: Deadline) -> None:
        self._commits.stop()

    @contextlib.contextmanager
    def checkpoint(
        self,
        run: ActiveRun,
        *,
        step: int,
        metrics: Mapping[str, Any] | None,
        wait: bool,
        sharded: bool,
    ) -> Iterator[Path]:
        _check_rank(run, sharded=sharded)
        trial, step = self._trial(run), _check_step(step)
        scores = _scores(metrics, trial.say_once)
        turn = self._next_turn(trial, step) if sharded and trial.world_size > 1 else None
        # A rank that left out its block would leave the others waiting in their collectives.
        if not turn:
            self._commits.raise_failures(run)
        with trial.span("save", step=step) as attributes:
            with self._telling_ranks_of_errors(trial, turn):
                self._commits.wait_for_room()
                if not turn:
                    self._commits.raise_failures(run)
                saved = trial.stage()
                try:
                    yield saved.folder
                except BaseException:
                    saved.discard()
                    raise
                try:
                    saved.seal()
                    if not saved.files and not turn:
                        raise OSError("nothing was saved into the folder that checkpoint() gave")
                except OSError as error:
                    raise trial.failure(saved, step, error) from None
            attributes.update(bytes=saved.size, path=trial.stored.address())
            commit = Commit(trial, saved, step, scores, turn, awaited=wait)
            self._commits.submit(commit)
            if commit.awaited:
                commit.done.wait()
            if commit.awaited or turn:
                self._commits.raise_failures(run)

    def latest(self, run: ActiveRun) -> Checkpoint | None:
        return self._restore(run, best=False)

    def best(self, run: ActiveRun) -> Checkpoint | None:
        if self._store.by is None:
            raise ConfigError('best_checkpoint() needs a metric: Checkpoints(..., by="val/acc").')
        return self._restore(run, best=True)

    def finish(self, run: ActiveRun | None) -> None:
        """Wait for the run's commits, or for all and for good. Only a missing rank is given up on.

        Raises CheckpointError for failed commits that nobody has been told of.
        """
        if os.getpid() != self._pid:
            return
        cause = exits.cause_of(sys.exc_info()[1] or exits.uncaught())
        for trial in list(self._trials.values()):
            if trial.shards and run in (None, trial.run):
                if cause and cause.error:  # Most likely a rank has died, and the job has to end.
                    trial.shards.hurry(max(self._close_timeout_s, beat.SILENCE_S))
                self._commits.afterwards(trial.shards.close)
        if run is None:
            self._commits.stop()
        self._commits.wait(run, "it is not safe until then")
        if run is None:
            self._commits.join(beat.SILENCE_S)  # All that it may have left is to tell the ranks.
        else:
            self._trials.pop(run.subject.run, None)
        self._commits.raise_failures(run)

    def _begin(self, uri: str) -> None:
        """Make all that a forked child cannot share with its parent. It gets no thread."""
        self._storage = open_storage(uri)
        self._pid, self._commits = os.getpid(), CommitQueue(self._writer.health)
        self._trials: dict[str, TrialCheckpoints] = {}

    def _trial(self, run: ActiveRun) -> TrialCheckpoints:
        if os.getpid() != self._pid:
            self._begin(self._storage.address)
        if (known := self._trials.get(run.subject.run)) is not None:
            return known
        experiment = self._folder("experiment", self._writer.origin.experiment)
        folder = f"{experiment}/{self._folder('trial', run.subject.trial)}"
        stored, home = TrialStore(self._storage, folder), self._home / folder
        trial = TrialCheckpoints(run, self._store, stored, home)
        if run.info.unnamed:
            trial.say_once(
                f"This trial was given no name, so a restart may not find its checkpoints. Name it "
                f"with init(trial=...), or resume this one with trial={run.subject.trial!r}."
            )
        if trial.retention.is_in_doubt:
            trial.say_once(
                f"{self._store.by!r} looks like a loss, but no mode is set. Checkpoints with the "
                "lowest and the highest values are both kept, and best_checkpoint() gives the "
                'HIGHEST. If lower is better, give Checkpoints mode="min".'
            )
        return self._trials.setdefault(run.subject.run, trial)

    def _folder(self, kind: Literal["experiment", "trial"], name: str) -> str:
        return layout.folder(kind, self._stored_as.get((kind, name), name))

    def _next_turn(self, trial: TrialCheckpoints, step: int) -> CommitTurn:
        if trial.shards is None:
            self._commits.afterwards(trial.as_rank().announce)
        return trial.as_rank().next_turn(step)

    @contextlib.contextmanager
    def _telling_ranks_of_errors(
        self, trial: TrialCheckpoints, turn: CommitTurn | None
    ) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if turn:
                reason = f"saving raised {type(error).__name__}"
                self._commits.afterwards(functools.partial(trial.as_rank().give_up, turn, reason))
            raise

    def _restore(self, run: ActiveRun, *, best: bool) -> Checkpoint | None:
        trial = self._trial(run)
        self._commits.wait(run, "it may be the one to restore")
        return trial.restore(best=best)


def _scores(metrics: Mapping[str, Any] | None, warn: Callable[[str], None]) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise ConfigError('A checkpoint\'s metrics are a dict, such as {"val/acc": 0.9}.')
    scores = {}
    for name, value in flatten(metrics or {}).items():
        try:
            if is_missing(value):
                scores[name] = math.nan
            else:  # A tensor on a GPU is waited for, as saving the model would anyway.
                scores[name] = float(value.item() if hasattr(value, "item") else value)
        except Exception:
            warn(f"The checkpoint metric {name!r:.200} is no number, and is left out.")
    return scores


def _check_rank(run: ActiveRun, *, sharded: bool) -> None:
    rank, world_size = run.subject.rank, run.info.world_size or 1
    if sharded and rank >= world_size:
        raise ConfigError(
            f"A sharded checkpoint needs to know all its ranks, and this is rank {rank} of "
            f"{world_size}. Give init() the job's world_size."
        )
    if not sharded and rank != 0:
        raise ConfigError(
            f"Only rank 0 saves checkpoints, and this is rank {rank}. Save under "
            "`if ctx.rank == 0:`, or on every rank with sharded=True; every rank can restore. If "
            "this process trains a model of its own, give init() its own trial name, rank=0 and "
            "world_size=1."
        )


def _check_step(step: object) -> int:
    whole = whole_step(step)
    if whole is None or whole not in limits.STEP_RANGE:
        raise ConfigError(f"A checkpoint's step must be a whole number, not {step!r:.60}.")
    return whole
