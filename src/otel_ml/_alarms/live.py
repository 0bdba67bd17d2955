"""Alarms inside a recording process."""

import collections
import contextlib
import functools
import hashlib
import sys
import threading
import time
from collections.abc import Callable, Sequence

from otel_ml._alarms.actions import actor, notice
from otel_ml._alarms.actions.actor import ActionResult, Actor, Firing
from otel_ml._alarms.actions.explaining import (
    AwaitedFindings,
    Explainer,
    Inquire,
    trials_to_explain,
)
from otel_ml._alarms.engine.evaluator import WATCHED, Evaluator
from otel_ml._alarms.engine.monitor import Change
from otel_ml._alarms.language import rules
from otel_ml._alarms.language.actions import Action
from otel_ml._base.health import log
from otel_ml._base.timing import Deadline, begin_work, yield_gil
from otel_ml._format.kinds import kind_of
from otel_ml._model import reblock
from otel_ml._model.life_cycle import RunStart
from otel_ml._model.records import Record
from otel_ml._record.extensions import Listener
from otel_ml._record.session import Session
from otel_ml._record.writer import Writer

if sys.platform != "win32":
    import fcntl

TICK_S = 0.5  # Waking, with cold caches, costs more than the rules do.
SLOWEST_TICK_S = 5.0
IN_FLIGHT_S = 0.3  # From the inbox to the listeners.
POLITE_S = 0.04  # As in the recorder: a burst must not outrun the alarms.
MAX_WAITING = 20_000
MAX_WAITING_VALUES = 4_000_000
UNSEEN_AFTER_S = 600
SAME_FIRING_S = 60
DISK_WAIT_S = 2.0
GATHER_S = 1.0  # For the latest records to reach the folder that a diagnosis reads.


class _OwnRuns:
    """Stopping, for a plain script: its loop looks at `ctx.should_stop`."""

    def __init__(self, writer: Writer) -> None:
        self.stopped: str | None = None
        self._writer = writer

    def stop_trial(self, trial: str | None, reason: str) -> None:
        self._writer.ask_to_stop(reason, trial)

    def stop_experiment(self, reason: str) -> None:
        self.stopped = reason
        self.stop_trial(None, reason)


class LiveAlarms(Listener):
    """Evaluates a session's alarms on all that it records. Raises ConfigError when it is made."""

    def __init__(self, session: Session, inquire: Inquire) -> None:
        self._session, self._writer, options = session, session.writer, session.options
        self._own, alarms = _OwnRuns(session.writer), rules.gather(options.alarms)
        flush = options.alarm_flush or session.flush
        self._actor = Actor(
            alarms,
            controls=options.alarm_controls or self._own,
            flush=lambda _, timeout_s: flush(timeout_s),
            tell=self._tell,
        )
        if alarms and not session.is_open:
            log.warning("otel_ml: nothing is recorded, so no alarm can fire.")
        self._evaluator = Evaluator(alarms, yield_gil, in_job=True)
        self._inquire, self._explainer = inquire, Explainer(self._gather_and_inquire)
        self._firings: collections.deque[Firing] = collections.deque()
        self._explain_by = Deadline(0)  # Set at the close.
        self._records: collections.deque[Record] = collections.deque()
        self._entered = self._taken = 0  # Values. Each has one thread that writes it.
        self._stopping, self._finished = threading.Event(), threading.Event()
        self._advance_at, self._warn_at = 0.0, time.monotonic() + UNSEEN_AFTER_S
        self._world_size, self._has_first_rank = 1, False

    def start(self) -> None:
        self._actor.start()
        threading.Thread(target=self._run, name="otel_ml-alarms", daemon=True).start()

    def observe(self, record: Record) -> None:
        if not isinstance(record, WATCHED) or self._finished.is_set():
            return
        behind = self._entered - self._taken > MAX_WAITING_VALUES
        if (behind or len(self._records) > MAX_WAITING) and not kind_of(record).life_cycle:
            self._writer.health.fail("alarms:behind", "The alarms fell behind, and skip steps.")
        else:
            self._entered += getattr(record, "size", 0)
            self._records.append(record)

    def _run(self) -> None:
        last = False
        while not last:
            last = self._stopping.wait(TICK_S)
            begin_work(polite_s=0 if last else POLITE_S)
            with self._writer.health.guard("Evaluating alarms"):
                self._tick(last)
            with self._writer.health.guard("Announcing alarms"):
                self._pass_on(last)
        self._finished.set()

    def _tick(self, last: bool) -> None:
        horizon = self._horizon()
        for record in reblock.joined(self._records.popleft() for _ in range(len(self._records))):
            self._taken += getattr(record, "size", 0)
            if isinstance(record, RunStart):
                self._world_size = record.info.world_size or 1
                self._has_first_rank |= not (record.subject and record.subject.rank)
            self._handle(self._evaluator.observe(record))
        if self._own.stopped:  # For trials that have started since.
            self._own.stop_experiment(self._own.stopped)
        if (began := time.monotonic()) >= self._advance_at or last:
            cpu_s = time.thread_time()
            self._handle(self._evaluator.advance(horizon))
            # With a thousand trials, look less often.
            self._advance_at = began + min(500 * (time.thread_time() - cpu_s), SLOWEST_TICK_S)
        # Other ranks often report nothing.
        if (began >= self._warn_at or last) and self._has_first_rank:
            self._warn_at = float("inf")
            for line in self._evaluator.unseen():
                self._writer.health.warn(line, line)

    def _horizon(self) -> int:
        """The time up to which all reports have come: a slow disk is not a silent trial."""
        horizon = time.time_ns()
        with contextlib.suppress(IndexError):
            oldest = self._writer.inbox.items[0]
            horizon = min(horizon, oldest[1] if isinstance(oldest, tuple) else oldest.time_ns)
        return horizon - int(IN_FLIGHT_S * 1e9)

    def _handle(self, changes: list[Change]) -> None:
        writer = self._writer
        for change in changes:
            sent = [name for name in self._session.destinations() if name.startswith("s3://")]
            told = notice.describe(change, [str(self._session.options.directory), *sent])
            subject = change.trial.subject if change.trial else None
            firing = Firing(change, told, writer, subject, change.alarm.dry_run)
            if not change.cleared:
                self._actor.stop_trials(firing)
            self._firings.append(firing)
            yield_gil()

    def _pass_on(self, last: bool) -> None:
        """After the tick, whose later records may show that the trial has failed."""
        while self._firings:
            firing = self._firings.popleft()
            speaks = functools.cache(functools.partial(self._speaks, firing.change))
            trials = trials_to_explain(firing.change)
            announce = functools.partial(self._announce, firing, speaks)
            self._explainer.add(firing, announce, trials if trials and speaks() else ())
            yield_gil()
        if last:
            self._explainer.close(lambda: self._explain_by.passed)
        else:
            self._explainer.tend()

    def _announce(self, firing: Firing, speaks: Callable[[], bool]) -> None:
        firing.record("job")
        if firing.change.cleared:
            log.info("otel_ml: %s", firing.notice.text)
        else:
            self._actor.act(firing, outward=speaks)
            log.warning("otel_ml: %s", firing.notice.text.replace("\n", "\n  "))

    def _gather_and_inquire(
        self, experiment: str, trials: Sequence[str], timeout_s: float
    ) -> AwaitedFindings:
        wait_s = GATHER_S
        if self._stopping.is_set():
            wait_s = min(wait_s, self._explain_by.remaining_s)
        (self._session.options.alarm_flush or self._session.wait_for_disk)(wait_s)
        return self._inquire(experiment, trials, timeout_s)

    def _speaks(self, change: Change) -> bool:
        """Of ranks that share `directory` and fire together, one speaks for all."""
        if self._world_size < 2 or sys.platform == "win32":
            return True
        # If the disk has stalled, a notice from each rank is better than none.
        is_first = functools.partial(self._is_first_rank, change)
        return actor.call_with_timeout(is_first, DISK_WAIT_S, otherwise=True)

    def _is_first_rank(self, change: Change) -> bool:
        me, digest = self._writer.origin.writer, hashlib.sha256(ascii(change.key).encode())
        path = self._session.folder.parent / f".alarm-{digest.hexdigest()[:16]}"
        with contextlib.suppress(OSError), open(path, "a+", errors="replace") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            speaker, _, at = file.read().partition(" ")
            if speaker != me and at.isdecimal() and abs(time.time() - int(at)) < SAME_FIRING_S:
                return False
            file.truncate(0)
            file.write(f"{me} {time.time():.0f}")
        return True

    def _tell(self, firing: Firing, action: Action, outcome: ActionResult) -> None:
        line = actor.sentence(firing, action, outcome)
        if outcome.ok:
            (log.warning if firing.dry_run else log.info)("otel_ml: %s", line)
        else:
            self._writer.health.fail(f"alarm:{firing.notice.alarm}:{action}", line)

    def stop(self, deadline: Deadline) -> None:
        share = Deadline(0.8 * deadline.remaining_s)  # Their results are still to be delivered.
        self._explain_by = Deadline(share.remaining_s / 2)  # The rest is for the actions.
        self._stopping.set()
        if not share.wait(self._finished, "the alarms") and self._records:
            self._writer.health.warn("alarms:close", "The alarms did not see the last steps.")
        self._actor.close(share)
