"""One recording process: its inbox, its threads and its runs."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from otel_ml._base import process
from otel_ml._base.errors import ConfigError
from otel_ml._base.health import Health, log
from otel_ml._base.timing import Deadline
from otel_ml._collect.sampler import Sampler
from otel_ml._format import layout
from otel_ml._model.params import clean
from otel_ml._model.records import (
    HEALTH,
    TRIAL_HEARTBEAT,
    Event,
    Record,
    RunKey,
    Sample,
    Samples,
    Span,
)
from otel_ml._record import exits
from otel_ml._record.inbox import RECORD_WEIGHT, Inbox
from otel_ml._record.journal import Journal
from otel_ml._record.pipeline import new_origin
from otel_ml._record.recorder import Listener, Recorder
from otel_ml._record.run import ActiveRun, new_span_id
from otel_ml._ship.delivery import Delivery

HEARTBEAT_S = 10.0
# Even a deadline of 0 leaves this long to write the end of the run to the disk.
LAST_WRITE_S = 0.4
DEVICE_WAIT_S = 3.0

_live: dict[int, "Writer"] = {}


def live_writers() -> list["Writer"]:
    return list(_live.copy().values())


def is_disabled() -> bool:
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


@dataclass(frozen=True)
class Options:
    experiment: str
    directory: Path
    send_to: Sequence[Any] = ()
    close_timeout_s: float = 10.0
    queue_size: int = 2_000_000
    max_disk_mb: float = 10_000.0


class Writer:
    """Raises ConfigError when it is made, and nothing afterwards.

    Listeners see every record, on the recorder's thread, and must return at once. Each of
    `at_close` is stopped after the last report has been recorded, and may still submit records.
    """

    def __init__(self, options: Options, *, trace_id: str | None = None) -> None:
        self.options, self.directory = options, options.directory
        self.origin = new_origin(options.experiment)
        self.trace_id = trace_id or os.urandom(16).hex()
        self.inbox, self.health = Inbox(options.queue_size), Health()
        self.runs: dict[str, ActiveRun] = {}
        self.facts: dict[str, Any] = {"process": process.describe_self()}
        self.listeners: list[Listener] = []
        self.at_close: list[Callable[[Deadline], None]] = []
        self.refused = 0  # Values that were reported but never entered the inbox.
        self.state: Literal["open", "forked", "closed", "disabled"] = "disabled"
        self.folder = options.directory / layout.folder("experiment", options.experiment)
        self._weight_of_records = 0
        self._sampler: Sampler | None = None
        self._once = {"close"}
        self.is_child = False
        if is_disabled():
            log.warning("otel_ml: OTEL_SDK_DISABLED is set, so nothing is recorded.")
            return
        self._open(options.send_to)

    def start_sampler(self, subject: RunKey | None, *, interval_s: float, **where: Any) -> None:
        """`where` holds the Sampler's arguments that say which devices are this writer's."""

        def found(gpus: list[dict[str, str]]) -> None:
            self.facts = {**self.facts, "gpus": gpus}
            for run in list(self.runs.values()):
                run.announce()

        if self.state == "open" and interval_s > 0:
            self._sampler = Sampler(
                emit=lambda samples: self.sample(samples, subject),
                on_gpus=found,
                health=self.health,
                interval_s=interval_s,
                directory=self.directory,
                **where,
            )
            self._sampler.start()

    def start_run(
        self,
        trial: str,
        facts: dict[str, Any],
        *,
        rank: int = 0,
        parent_id: str | None = None,
        span_name: str = "trial",
        start_ns: int | None = None,
    ) -> ActiveRun:
        self.leave_parent()
        subject, start_ns = RunKey(trial, new_span_id(), rank), start_ns or time.time_ns()
        run = ActiveRun(
            self, subject, facts, start_ns=start_ns, parent_id=parent_id, span_name=span_name
        )
        self.runs[subject.run] = run
        run.announce()
        return run

    def event(self, name: str, body: Mapping[str, Any], subject: RunKey | None = None) -> None:
        self.submit(Event(self.origin, subject, time.time_ns(), name, clean(body)), always=True)

    def sample(self, samples: Sequence[Sample], subject: RunKey | None = None) -> None:
        self.submit(Samples(self.origin, subject, time.time_ns(), samples))

    def span(
        self,
        name: str,
        subject: RunKey | None,
        start_ns: int,
        end_ns: int,
        attributes: Mapping[str, Any] | None = None,
        *,
        error: Mapping[str, str] | None = None,
        span_id: str | None = None,
        parent_id: str | None = None,
    ) -> None:
        """Record a span that has ended. Its parent is the subject's run unless another is given."""
        parent_id = parent_id or (subject.run if subject and subject.run else None)
        ids = (self.trace_id, span_id or new_span_id(), parent_id)
        times = (start_ns, max(start_ns, end_ns))
        self.submit(Span(self.origin, subject, name, *ids, *times, clean(attributes), error))

    def submit(self, record: Record, *, always: bool = False) -> None:
        """Queue a record other than a block. With `always`, even if the inbox is full."""
        self.leave_parent()
        inbox = self.inbox
        if self.state == "open" and (always or inbox.entered + RECORD_WEIGHT <= inbox.limit):
            inbox.entered += RECORD_WEIGHT
            self._weight_of_records += RECORD_WEIGHT
            inbox.items.append(record)
        elif self.state == "open":
            self.health.drop("other_records")

    def admit(self, count: int, *, ended: bool) -> bool:
        """Take room in the inbox for `count` values, or count them as dropped."""
        self.leave_parent()
        if self.state == "disabled":
            return False
        if ended or self.state == "closed":
            self.health.drop("closed", count)
            self.health.warn("closed", "report() was called after close(), and is ignored.")
            if self.state == "closed":
                self.health.announce()  # No thread is left to do it.
        elif self.inbox.entered + count > self.inbox.limit:
            self.health.drop("queue_full", count)
            self.health.warn("queue", "The queue is full, so values are dropped. See queue_size.")
        else:
            self.inbox.entered += count
            return True
        self.refused += count
        return False

    def flush(self, timeout_s: float) -> bool:
        """Whether all that was reported before is now on disk and at every destination."""
        if self.state != "open":
            return self.state != "closed" or not self.trouble()
        deadline = Deadline(timeout_s)
        recorded = self._record_all(deadline, for_devices=Deadline(timeout_s / 2))
        return self._delivery.flush(deadline) and recorded

    def stats(self) -> dict[str, Any]:
        started = self.state in ("open", "closed")
        reported = self.inbox.entered - self._weight_of_records + self.refused
        written, dropped = self._journal.written if started else 0, self.health.dropped
        lost = sum(count for reason, count in dropped.items() if reason != "other_records")
        return {
            "reported": reported,
            "written": written,
            "queued": max(0, reported - written - lost),
            "dropped": dropped,
            "errors": self.health.errors,
            "destinations": self._delivery.status() if started else {},
        }

    def trouble(self) -> list[str]:
        """All that has gone wrong, in sentences."""
        lines = self.health.errors
        if dropped := self.health.dropped:
            lines.append(f"Dropped: {', '.join(f'{n} ({why})' for why, n in dropped.items())}.")
        return lines + (self._delivery.unsent() if self.state == "closed" else [])

    def close(self, timeout_s: float | None = None) -> None:
        """Stop every thread within one deadline. Runs that are still open end as `stopped`."""
        if self.state != "open" or not _take(self._once, "close"):
            return
        deadline = Deadline(self.options.close_timeout_s if timeout_s is None else timeout_s)
        try:
            self._wind_down(deadline)
        finally:
            self.state, self.inbox.limit = "closed", -1
            _live.pop(id(self), None)
            self._recorder.stop()
        if not self._recorder.finished.wait(max(deadline.remaining_s, LAST_WRITE_S)):
            self.health.drop("close_timeout", self.stats()["queued"])
            self.health.fail("stalled", f"Writing to {self.folder} did not finish in time.")
        self.health.announce()
        if trouble := self.trouble():
            log.warning("otel_ml: closed with trouble:%s", "".join(f"\n  {t}" for t in trouble))

    def _wind_down(self, deadline: Deadline) -> None:
        with self.health.guard("Stopping the samplers"):
            if self._sampler:
                self._sampler.stop(deadline)
        for run in list(self.runs.values()):
            run.end("stopped")
        # After a CUDA error or a hung collective values never arrive, and the rest must still go.
        self._record_all(
            deadline, for_devices=Deadline(min(DEVICE_WAIT_S, deadline.remaining_s / 3))
        )
        for stop in self.at_close:
            with self.health.guard("Closing"):
                stop(deadline)
            self._record_all(deadline)
        if self._publish_health():
            self._record_all(deadline)
        with self.health.guard("Stopping delivery"):
            self._delivery.close(deadline)
        self._publish_health()

    def _record_all(self, deadline: Deadline, for_devices: Deadline | None = None) -> bool:
        while deadline.wait(self._recorder.flush(), f"the disk ({self.folder})"):
            if not self.inbox.on_device:
                return not self._journal.behind
            if for_devices is None or for_devices.passed:
                break
            for_devices.wait(threading.Event(), "values from the GPU", at_most_s=0.02)
        return False

    def _open(self, send_to: Sequence[Any]) -> None:
        self.folder = self.folder / self.origin.writer
        self._delivery = Delivery(self.folder, self.directory, send_to, self.health)
        try:
            self.folder.mkdir(parents=True)
        except OSError as error:
            if self.state != "forked":
                self._delivery.close(Deadline(0))
                raise ConfigError(
                    f"Cannot record to {self.directory}: {error.strerror}. "
                    "Set `directory` or OTEL_ML_DIRECTORY to a folder that you can write to."
                ) from error
        self._journal = Journal(self.folder, self.health, self.options.max_disk_mb * 1e6)
        self._journal.may_delete = self._delivery.is_archived
        self._delivery.produced = lambda: self._journal.bytes_written
        self._next_beat = time.monotonic() + HEARTBEAT_S
        self._published: object = ({}, [], {})
        self.listeners.extend(self._delivery.listeners)
        self._recorder = Recorder(
            self.origin,
            self.inbox,
            self._journal,
            self.health,
            listeners=self.listeners,
            each_tick=self._each_tick,
            is_open=lambda subject: subject.run in self.runs,
        )
        self._delivery.start()
        self.inbox.limit, self.state = self.inbox.capacity, "open"
        _live[id(self)] = self

    def _each_tick(self) -> None:
        if time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + HEARTBEAT_S
            for run in list(self.runs.values()):
                self.event(TRIAL_HEARTBEAT, {}, run.subject)
            self._publish_health()

    def _publish_health(self) -> bool:
        """Record our own drops, failures and backlogs, if they have changed."""
        dropped, errors, status = self.health.dropped, self.health.errors, self._delivery.status()
        # Of a destination that is well, only the first sight and each doubling past 1 MiB are news.
        ailing = {
            name: s if s["error"] or s["rejected"] else (s["waiting_bytes"] >> 20).bit_length()
            for name, s in status.items()
        }
        changed = (dropped, errors, ailing) != self._published
        self._published = (dropped, errors, ailing)
        if changed:
            self.event(HEALTH, {"dropped": dropped, "errors": errors, "destinations": status})
        # As samples they expire unless repeated.
        if (dropped or errors) and (changed or self.runs):
            samples = [Sample("otel_ml.dropped", n, {"reason": why}) for why, n in dropped.items()]
            samples.append(Sample("otel_ml.errors", self.health.error_count))
            self.submit(Samples(self.origin, None, time.time_ns(), samples), always=True)
        return changed

    def _forget_parent(self) -> None:
        """In a forked child: drop what belongs to the parent, and start nothing."""
        self.inbox.reset()
        self.state, self.health, self._sampler = "forked", Health(), None
        self.runs, self.listeners, self.at_close = {}, [], []
        self.refused = self._weight_of_records = 0
        self._once, self._opening, self.is_child = {"close", "open"}, threading.RLock(), True

    def leave_parent(self) -> None:
        """A forked child that reports becomes a writer, in a folder that its parent ships."""
        if self.state != "forked":
            return
        # The one wait on a caller's path: a second thread must not overtake the first one here.
        with self._opening, self.health.guard("Starting a forked child's journal"):
            if _take(self._once, "open"):
                self.origin = new_origin(self.options.experiment)
                self._open(())
                exits.call_at_exit(self.close)


def _take(tokens: set[str], token: str) -> bool:
    """True for exactly one of any number of threads."""
    try:
        tokens.remove(token)
    except KeyError:
        return False
    return True


def _after_fork() -> None:
    for writer in live_writers():
        writer._forget_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
