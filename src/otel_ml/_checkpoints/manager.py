"""The checkpoints of one `init()`: the queue of commits, its thread, and who hears of failures."""

import contextlib
import hashlib
import os
import queue
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from otel_ml._base import limits
from otel_ml._base.errors import CheckpointError, ConfigError
from otel_ml._base.health import log
from otel_ml._base.timing import QUIET_WAIT_S, Deadline
from otel_ml._checkpoints.staging import Saved, sweep
from otel_ml._checkpoints.storage import open_storage, prepare_storage
from otel_ml._checkpoints.store import Checkpoint, Checkpoints
from otel_ml._checkpoints.trial import TrialCheckpoints
from otel_ml._checkpoints.trial_store import TrialStore
from otel_ml._format import layout
from otel_ml._model.life_cycle import Heartbeat
from otel_ml._model.nesting import flatten
from otel_ml._model.records import Record
from otel_ml._record.extensions import Listener
from otel_ml._record.run import ActiveRun
from otel_ml._record.session import Session
from otel_ml._record.values import whole_step

# One being uploaded and one behind it. Each is a whole copy on the local disk.
MAX_WAITING = 2
LOCAL_FOLDER = ".checkpoints"


@dataclass(eq=False)
class _Commit:
    trial: TrialCheckpoints
    saved: Saved
    step: int
    metrics: dict[str, float]
    awaited: bool
    done: threading.Event = field(default_factory=threading.Event)
    error: CheckpointError | None = None


class CheckpointManager(Listener):
    """Raises ConfigError when it is made. Works whether or not the writer records anything."""

    def __init__(self, store: Checkpoints | str | os.PathLike[str], session: Session) -> None:
        self._store = store if isinstance(store, Checkpoints) else Checkpoints(store)
        self._writer, self._since_ns = session.writer, time.time_ns()
        self._begin(os.fspath(self._store.uri))
        prepare_storage(self._storage)
        key = hashlib.sha256(os.fsencode(self._storage.uri)).hexdigest()[:8]
        self._home = session.options.directory.absolute() / LOCAL_FOLDER / key
        # Started now, because a checkpoint saved by an exit handler could not start it.
        self._queue: queue.SimpleQueue[_Commit | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="otel_ml-checkpoints", daemon=True)
        self._thread.start()
        self._in_background = True

    def observe(self, record: Record) -> None:
        # Our own thread would be silent during a stuck upload, when the age matters most.
        subject = record.subject if isinstance(record, Heartbeat) else None
        if subject and (trial := self._trials.get(subject.run)):
            trial.sample_age()

    def stop(self, deadline: Deadline) -> None:
        self._stop()

    @contextlib.contextmanager
    def checkpoint(
        self, run: ActiveRun, *, step: int, metrics: Mapping[str, Any] | None, wait: bool
    ) -> Iterator[Path]:
        if run.subject.rank != 0:
            raise ConfigError(
                f"Only rank 0 saves checkpoints, and this is rank {run.subject.rank}. Save under "
                "`if ctx.rank == 0:`; every rank can restore. If this process trains a model of "
                "its own, give init() its own trial name, rank=0 and world_size=1."
            )
        trial, step, scores = self._trial(run), _check_step(step), self._scores(metrics)
        self._raise_failures(run)
        with trial.span("save", step=step) as attributes:
            for commit in self._unfinished(None)[: 1 - MAX_WAITING]:
                self._await(commit, "the store is slower than the loop saves")
            self._raise_failures(run)
            try:
                # Before saving, or attempts that die in their first save would fill the disk.
                sweep(trial.home, self._since_ns)
                saved = Saved(trial.home)
            except OSError as error:
                raise CheckpointError(
                    f"Cannot save a checkpoint in {trial.home}: {error.strerror}. "
                    "Set `directory` to a disk with room for it."
                ) from error
            try:
                yield saved.folder
            except BaseException:
                saved.discard()
                raise
            try:
                saved.seal()
            except OSError as error:
                raise trial.failure(saved, step, error) from None
            attributes.update(bytes=saved.size, path=trial.stored.address())
            commit = _Commit(trial, saved, step, scores, awaited=wait)
            self._submit(commit)
            if commit.awaited:
                commit.done.wait()
                self._raise_failures(run)

    def latest(self, run: ActiveRun) -> Checkpoint | None:
        return self._restore(run, best=False)

    def best(self, run: ActiveRun) -> Checkpoint | None:
        if self._store.by is None:
            raise ConfigError('best_checkpoint() needs a metric: Checkpoints(..., by="val/acc").')
        return self._restore(run, best=True)

    def finish(self, run: ActiveRun | None) -> None:
        """Wait for the run's commits, or for all and for good. There is no deadline.

        Raises CheckpointError for failed commits that nobody has been told of.
        """
        if os.getpid() != self._pid:
            return
        if run is None:
            self._stop()
        for commit in self._unfinished(run):
            self._await(commit, "it is not safe until then")
        if run is None:
            self._thread.join()
        else:
            self._trials.pop(run.subject.run, None)
        self._raise_failures(run)

    def _begin(self, uri: str) -> None:
        """Make all that a forked child cannot share with its parent. It gets no thread."""
        self._storage = open_storage(uri)
        self._pid, self._in_background = os.getpid(), False
        self._lock = threading.RLock()  # A signal handler may save while its thread holds this.
        self._commits: list[_Commit] = []  # Unfinished, or failed and not yet raised.
        self._trials: dict[str, TrialCheckpoints] = {}

    def _trial(self, run: ActiveRun) -> TrialCheckpoints:
        if os.getpid() != self._pid:
            self._begin(self._storage.address)
        if run.info.unnamed:
            self._say_once(
                f"This trial was given no name, so a restart may not find its checkpoints. Name it "
                f"with init(trial=...), or resume this one with trial={run.subject.trial!r}."
            )
        if (known := self._trials.get(run.subject.run)) is not None:
            return known
        experiment = layout.folder("experiment", self._writer.origin.experiment)
        folder = f"{experiment}/{layout.folder('trial', run.subject.trial)}"
        stored, home = TrialStore(self._storage, folder), self._home / folder
        trial = TrialCheckpoints(run, self._store, stored, home)
        return self._trials.setdefault(run.subject.run, trial)

    def _restore(self, run: ActiveRun, *, best: bool) -> Checkpoint | None:
        trial = self._trial(run)
        for commit in self._unfinished(run):
            self._await(commit, "it may be the one to restore")
        return trial.restore(best=best)

    def _submit(self, commit: _Commit) -> None:
        with self._lock:
            earlier = self._unfinished(None)
            self._commits.append(commit)
            if self._in_background:
                self._queue.put(commit)
                return
        # After close, and in a forked child, nobody would wait for a commit later.
        commit.awaited = True
        for other in earlier:
            other.done.wait()
        self._commit(commit)

    def _work(self) -> None:
        while commit := self._queue.get():
            self._commit(commit)

    def _commit(self, commit: _Commit) -> None:
        try:
            commit.trial.commit(commit.saved, commit.step, commit.metrics)
        except Exception as error:
            known = isinstance(error, CheckpointError)
            commit.error = CheckpointError(error if known else f"A commit failed: {error!r}.")
            commit.error.__cause__ = error.__cause__ or error
            if not commit.awaited:
                self._writer.health.fail(f"commit:{commit.saved.folder}", str(commit.error))
        finally:
            if commit.error is None:
                self._commits.remove(commit)
            commit.done.set()

    def _stop(self) -> None:
        with self._lock:
            self._in_background = False
            self._queue.put(None)

    def _unfinished(self, run: ActiveRun | None) -> list[_Commit]:
        return [commit for commit in self._of(run) if not commit.done.is_set()]

    def _of(self, run: ActiveRun | None) -> list[_Commit]:
        return [commit for commit in self._commits.copy() if run in (None, commit.trial.run)]

    def _await(self, commit: _Commit, why: str) -> None:
        if not commit.done.wait(QUIET_WAIT_S):
            what = f"the checkpoint of step {commit.step} ({commit.saved.size / 1e6:.1f} MB)"
            log.warning("otel_ml: waiting for %s to reach %s: %s.", what, self._storage.uri, why)
            commit.done.wait()

    def _raise_failures(self, run: ActiveRun | None) -> None:
        with self._lock:
            failed = {commit: commit.error for commit in self._of(run) if commit.error}
            for commit in failed:
                self._commits.remove(commit)
        if errors := list(failed.values()):
            raise CheckpointError("\n".join(map(str, errors))) from errors[0].__cause__

    def _scores(self, metrics: Mapping[str, Any] | None) -> dict[str, float]:
        if not isinstance(metrics, Mapping | None):
            raise ConfigError('A checkpoint\'s metrics are a dict, such as {"val/acc": 0.9}.')
        scores = {}
        for name, value in flatten(metrics or {}).items():
            try:
                # A tensor on a GPU is waited for, as saving the model would anyway.
                scores[name] = float(value.item() if hasattr(value, "item") else value)
            except Exception:
                self._say_once(
                    f"The checkpoint metric {name!r:.200} is no number, and is left out."
                )
        if self._store.by and self._store.by not in scores:
            self._say_once(
                f"A checkpoint has no {self._store.by!r} in its `metrics`, and so ranks last."
            )
        return scores

    def _say_once(self, message: str) -> None:
        self._writer.health.warn(message, message)
        self._writer.health.announce()  # With telemetry disabled there is no recorder to do it.


def _check_step(step: object) -> int:
    whole = whole_step(step)
    if whole is None or whole not in limits.STEP_RANGE:
        raise ConfigError(f"A checkpoint's step must be a whole number, not {step!r:.60}.")
    return whole
