"""The queue of commits, its thread, and who hears of failures."""

import contextlib
import functools
import queue
import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from otel_ml._base.errors import CheckpointError
from otel_ml._base.health import Health, log
from otel_ml._base.timing import QUIET_WAIT_S
from otel_ml._checkpoints import beat
from otel_ml._checkpoints.sharding.notes import CommitTurn
from otel_ml._checkpoints.staging import Saved
from otel_ml._checkpoints.trial import MAX_WAITING, TrialCheckpoints
from otel_ml._record.run import ActiveRun


@dataclass(eq=False)
class Commit:
    trial: TrialCheckpoints
    saved: Saved
    step: int
    metrics: dict[str, float]
    turn: CommitTurn | None  # If it is sharded.
    awaited: bool
    pulse: beat.Beat = field(default_factory=beat.Beat)
    done: threading.Event = field(default_factory=threading.Event)
    error: CheckpointError | None = None


class CommitQueue:
    """Until `start` and after `stop`, the caller's thread does the work. A `run` of None is all."""

    def __init__(self, health: Health) -> None:
        self._health, self._in_background = health, False
        self._lock = threading.RLock()  # A signal handler may save while its thread holds this.
        self._commits: list[Commit] = []  # Unfinished, or failed and not yet raised.
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="otel_ml-checkpoints", daemon=True)

    def start(self) -> None:
        self._thread.start()
        self._in_background = True

    def stop(self) -> None:
        """The thread ends when it has done what is queued."""
        with self._lock:
            self._in_background = False
            self._tasks.put(None)

    def join(self, timeout_s: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout_s)

    def submit(self, commit: Commit) -> None:
        with self._lock:
            earlier = self._unfinished(None)
            self._commits.append(commit)
            if self._in_background:
                self._tasks.put(functools.partial(self._commit, commit))
                return
        # After close, and in a forked child, nobody would wait for a commit later.
        commit.awaited = True
        for other in earlier:
            other.done.wait()
        self._commit(commit)

    def afterwards(self, task: Callable[[], None]) -> None:
        """Run `task` after the commits that are queued."""
        with self._lock:
            if self._in_background:
                self._tasks.put(task)
                return
        for commit in self._unfinished(None):
            commit.done.wait()
        task()

    def wait(self, run: ActiveRun | None, why: str) -> None:
        for commit in self._unfinished(run):
            _await(commit, why)

    def wait_for_room(self) -> None:
        for commit in self._unfinished(None)[: 1 - MAX_WAITING]:
            _await(commit, "the store is slower than the loop saves")
        for commit in self._unfinished(None):
            # If the store is on the same disk, the room for the next one comes from clean-up.
            trial = commit.trial
            size = commit.saved.size * (trial.world_size if commit.turn else 1)
            with contextlib.suppress(OSError):
                if trial.stored.is_local and shutil.disk_usage(trial.home).free < 2 * size:
                    _await(commit, "the disk has little room for the next one")

    def raise_failures(self, run: ActiveRun | None) -> None:
        with self._lock:
            failed = {commit: commit.error for commit in self._of(run) if commit.error}
            for commit in failed:
                self._commits.remove(commit)
        if errors := list(failed.values()):
            raise CheckpointError("\n".join(map(str, errors))) from errors[0].__cause__

    def _work(self) -> None:
        while task := self._tasks.get():
            with self._health.guard("Saving checkpoints"):
                task()

    def _commit(self, commit: Commit) -> None:
        try:
            commit.trial.commit(
                commit.saved, commit.step, commit.metrics, commit.turn, commit.pulse
            )
        except Exception as error:
            known = isinstance(error, CheckpointError)
            commit.error = CheckpointError(error if known else f"A commit failed: {error!r}.")
            commit.error.__cause__ = error.__cause__ or error
            if not commit.awaited:
                self._health.fail(f"commit:{commit.saved.folder}", str(commit.error))
        finally:
            commit.pulse.stop()
            if commit.error is None:
                self._commits.remove(commit)
            commit.done.set()

    def _unfinished(self, run: ActiveRun | None) -> list[Commit]:
        return [commit for commit in self._of(run) if not commit.done.is_set()]

    def _of(self, run: ActiveRun | None) -> list[Commit]:
        return [commit for commit in self._commits.copy() if run in (None, commit.trial.run)]


def _await(commit: Commit, why: str) -> None:
    if not commit.done.wait(QUIET_WAIT_S):
        what = f"the checkpoint of step {commit.step} ({commit.saved.size / 1e6:.1f} MB)"
        where = commit.trial.stored.storage.uri
        log.warning("otel_ml: waiting for %s to reach %s: %s.", what, where, why)
        commit.done.wait()
