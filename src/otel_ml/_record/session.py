"""The owner of a recording process's threads: it starts them, and stops them by one deadline."""

import os
import shlex
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from otel_ml._base.errors import ConfigError
from otel_ml._base.health import Health, log
from otel_ml._base.timing import Deadline
from otel_ml._format import layout
from otel_ml._model.life_cycle import RunEnd
from otel_ml._model.records import Record, RunKey
from otel_ml._record import accounts, exits
from otel_ml._record.extensions import Collector, Extension, Listener
from otel_ml._record.journals import LAST_WRITE_S, Journals
from otel_ml._record.last_delivery import LastDelivery, Shipping
from otel_ml._record.pipeline import new_origin
from otel_ml._record.pulse import DestinationStates
from otel_ml._record.quota import Taker
from otel_ml._record.run import changes as run_changes
from otel_ml._record.writer import Writer

DEVICE_WAIT_S = 3.0
# After Ctrl-C: for the listeners and the GPU, and again for the destinations.
INTERRUPTED_S = 1.0

_live: dict[int, "Session"] = {}


def live_sessions() -> list["Session"]:
    return list(_live.copy().values())


def has_closed(folder: Path) -> bool:
    """For a journal whose session was told to `mark_close_for_workers`."""
    return os.path.exists(folder / layout.CLOSED)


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
    trace_id: str | None = None

    # For the collectors and listeners.
    capture: frozenset[str] = frozenset()  # Of `_base.capture.NAMES`.
    compact_interval_s: float = 0  # 0 for never.
    on_standby: bool = False  # It may turn out to be no rank, and so publishes no latest values.
    sample_interval_s: float = 0
    sampler: Mapping[str, Any] = field(default_factory=dict)  # Which devices are this process's.
    checkpoints: Any = None
    # The script's own names, where `otel-ml run` gave others: checkpoints stay where they were.
    stored_as: Mapping[tuple[str, str], str] = field(default_factory=dict)  # By kind and name.
    alarms: Any = None
    # For a session that records on behalf of other processes: how an alarm stops them, and how
    # it makes their records safe before it does something destructive.
    alarm_controls: Any = None
    alarm_flush: Callable[[float], bool] | None = None


OpenSession = Callable[[Options], "Session"]


class Session:
    """Raises ConfigError when it is made, and nothing afterwards.

    Made directly, it only writes a journal. `_api.wiring.open_session` adds all else that the
    options ask for. `ship` is given the journal's folder, and opens the destinations.
    With `parent_folder` it is like a forked child of that journal's process: it starts at its first
    record, in a folder that the parent ships. Unlike a fork, it stops once the parent has closed.
    With `inside`, its journal is a folder of that one, and it lives by itself.
    One that `is_idle` never opens.
    """

    def __init__(
        self,
        options: Options,
        ship: Callable[[Path, Health], Shipping] | None = None,
        *,
        parent_folder: Path | None = None,
        inside: Path | None = None,
        is_idle: bool = False,
    ) -> None:
        self.options, self.is_child, self._has_journal = options, False, False
        self.writer = Writer(new_origin(options.experiment), options.queue_size, options.trace_id)
        self.folder = options.directory / layout.folder("experiment", options.experiment)
        self.extensions: list[Extension] = []
        self.takers: list[Taker] = []  # Of its journal, and of those in folders below it.
        self.after_close: list[Callable[[], None]] = []
        self._shipping: Shipping | None = None
        self._stopped: list[Extension] = []
        self._subject: RunKey | None = None
        self._has_finished = False
        self._gave_up = False
        self._sender_folder = parent_folder
        self._entered_at_look = 0
        self._cancel_exit: Callable[[], None] = lambda: None
        self._telling, self._closing = threading.Lock(), threading.Lock()
        if is_idle:
            return
        if is_disabled():
            log.warning("otel_ml: OTEL_SDK_DISABLED is set, so nothing is recorded.")
            return
        if parent_folder:
            self.folder = parent_folder
            self._forget_parent()
            return
        self.folder = (inside or self.folder) / self.writer.origin.writer
        self._shipping = ship(self.folder, self.health) if ship else None
        self._make_folder()
        self._open()

    @property
    def health(self) -> Health:
        return self.writer.health

    @property
    def is_open(self) -> bool:
        return self.writer.state == "open"

    @property
    def has_finished(self) -> bool:
        """Whether the end of its own run has been recorded as `finished`."""
        return self._has_finished

    @property
    def listeners(self) -> list[Listener]:
        return [one for one in self.extensions if isinstance(one, Listener)]

    def add(self, extension: Extension) -> None:
        """A listener starts now, and a collector not before `collect`."""
        if isinstance(extension, Listener) and self.is_open:
            extension.start()
        elif isinstance(extension, Collector) and self.is_open and self._subject:
            self._start(extension)
        self.extensions.append(extension)

    def remove(self, collector: Collector) -> None:
        self._stop(collector, "Stopping the samplers", Deadline(LAST_WRITE_S))
        self.extensions = [one for one in self.extensions if one is not collector]
        self._stopped.remove(collector)

    def set_options(self, options: Options) -> None:
        """The experiment and the directory cannot change."""
        before, self.options, inbox = self.options, options, self.writer.inbox
        if options.capture != before.capture:
            run_changes[0] += 1
        if options.trace_id:
            self.writer.join_trace(options.trace_id)
        if self.is_open:
            self._journals.set_limit(options.max_disk_mb)
            inbox.limit += options.queue_size - inbox.capacity
            inbox.capacity = options.queue_size

    def collect(self, subject: RunKey | None) -> None:
        """Start the collectors. What they find is about `subject`, the process's own run."""
        self._subject = subject
        for extension in self.extensions:
            if isinstance(extension, Collector) and self.is_open:
                self._start(extension)

    def _start(self, collector: Collector) -> None:
        with self.health.guard("Starting a collector"):
            collector.start(self._subject)

    def tell(self, record: Record) -> None:
        """Show a record to the listeners, which expect one thread at a time."""
        if isinstance(record, RunEnd) and record.subject == self._subject:
            self._has_finished = record.status == "finished"
        with self._telling:
            for listener in self.listeners:
                with self.health.guard("A listener"):
                    listener.observe(record)

    def flush(self, timeout_s: float) -> bool:
        """Whether all that was reported before is now on disk and at every destination."""
        if not self.is_open:
            return self.writer.state != "closed" or not self._losses()
        deadline = Deadline(timeout_s)
        recorded = self._journals.flush_numbers(deadline, for_devices=Deadline(timeout_s / 2))
        recorded &= self._journals.flush_media(
            deadline, for_devices=Deadline(deadline.remaining_s / 2)
        )
        delivered = self._shipping is None or self._shipping.flush(deadline)
        return recorded and delivered

    def mark_close_for_workers(self) -> None:
        if self._has_journal:
            self._journals.journal.marks_close = True

    def wait_for_disk(self, timeout_s: float) -> None:
        """Until the inbox has been offered to the disk. It says nothing if time runs out."""
        if self.is_open:
            self._journals.recorder.flush().wait(timeout_s)

    def destinations(self) -> DestinationStates:
        return self._shipping.status() if self._shipping else {}

    def stats(self) -> dict[str, Any]:
        written = self._journals.written if self._has_journal else 0
        return accounts.stats(self.writer, written, self.destinations(), gave_up=self._gave_up)

    def trouble(self) -> list[str]:
        """All that has gone wrong, in sentences."""
        return self.health.errors + self._losses()

    def _losses(self) -> list[str]:
        lines = accounts.drops_in_words(self.stats()["dropped"])
        if self._shipping and self.writer.state == "closed":
            lines += self._shipping.unsent()
        return lines

    def close(self, timeout_s: float | None = None) -> None:
        """Stop every thread within one deadline. Runs that are still open end as `stopped`.

        Ctrl-C is raised again once the inbox is on disk. A second one does not wait for that.
        """
        # The lock is never released: it lets exactly one of any number of callers through.
        if not self.is_open or not self._closing.acquire(blocking=False):
            return
        deadline = Deadline(self.options.close_timeout_s if timeout_s is None else timeout_s)
        delivery = LastDelivery(self._journals, self._shipping, self.health)
        try:
            self._journals.stop_waiting_for_room_in(deadline.remaining_s / 3)
            self._wind_down(deadline, deadline)
            delivery.send(deadline)
        except (KeyboardInterrupt, SystemExit):
            for_disk, deadline = deadline, Deadline(0)
            delivery.forget_mark()
            self._cut_short(for_disk)
            deadline = Deadline(min(INTERRUPTED_S, for_disk.remaining_s))
            delivery.send(deadline)
            raise
        finally:
            try:
                self._stop_threads(delivery, deadline)
            finally:
                for tell in self.after_close:
                    tell()
                self._say_how_it_went(delivery)

    def _wind_down(self, deadline: Deadline, for_extensions: Deadline) -> None:
        """Whatever makes records stops before whatever takes them."""
        for extension in self.extensions:
            if isinstance(extension, Collector):
                self._stop(extension, "Stopping the samplers", for_extensions)
        for run in self.writer.runs:
            run.end("stopped")
        # After a CUDA error or a hung collective values never arrive, and the rest must still go.
        for_devices = Deadline(min(DEVICE_WAIT_S, for_extensions.remaining_s / 3))
        self._journals.flush_numbers(deadline, for_devices)
        for listener in self.listeners:
            self._stop(listener, "Closing", for_extensions)
            self._journals.flush_numbers(deadline)
        self._journals.finish_media(for_extensions, device_wait_s=DEVICE_WAIT_S)

    def _stop(self, extension: Extension, stage: str, deadline: Deadline) -> None:
        if extension not in self._stopped:
            with self.health.guard(stage):
                extension.stop(deadline)
            self._stopped.append(extension)

    def _cut_short(self, deadline: Deadline) -> None:
        """Only the disk is given the whole deadline. Of a run's two ends, the later one counts."""
        self._journals.stop_waiting_for_room_in(0)
        self._wind_down(deadline, Deadline(min(INTERRUPTED_S, deadline.remaining_s)))
        if self._subject and self._has_finished:
            reason, origin = "interrupted while closing", self.writer.origin
            end = RunEnd.of(origin, self._subject, time.time_ns(), status="stopped", reason=reason)
            self.writer.submit(end)
            self._journals.flush_numbers(deadline)

    def _stop_threads(self, delivery: LastDelivery, deadline: Deadline) -> None:
        try:
            delivery.stop(deadline)
        finally:
            self._shut()
        self._journals.recorder.finished.wait(max(deadline.remaining_s, LAST_WRITE_S))

    def _shut(self) -> None:
        """Take no more records. The recorder writes those that it has, and ends."""
        self.writer.shut()
        _live.pop(id(self), None)
        self._journals.stop()

    def _say_how_it_went(self, delivery: LastDelivery) -> None:
        if not self._journals.recorder.finished.is_set():
            self._gave_up = True
            self.health.fail("stalled", f"Writing to {self.folder} did not finish in time.")
        delivery.mark_late_values()
        self.health.announce()
        if trouble := self.trouble():
            log.warning("otel_ml: closed with trouble:%s", "".join(f"\n  {t}" for t in trouble))

    def _hurry(self) -> None:
        if self._shipping:
            self._shipping.hurry()

    def _make_folder(self) -> None:
        try:
            self.folder.mkdir(parents=True)
        except OSError as error:
            if self._shipping:
                self._shipping.stop(Deadline(0))
            raise ConfigError(
                f"Cannot record to {self.options.directory}: {error.strerror}. "
                "Set `directory` or OTEL_ML_DIRECTORY to a folder that you can write to."
            ) from error

    def _open(self) -> None:
        self._journals = Journals(
            self.writer,
            self.folder,
            max_disk_mb=self.options.max_disk_mb,
            takers=self.takers,
            destinations=self.destinations,
            tell=self.tell,
            each_tick=self._tick,
            hurry=self._hurry,
        )
        journal = self._journals.journal
        if self._shipping:
            self.takers += self._shipping.shippers
            self._shipping.start(produced=lambda: journal.bytes_written)
        self._has_journal = True
        self.writer.open()
        _live[id(self)] = self

    def _tick(self) -> None:
        if self._sender_folder and self.is_open:
            self._follow_sender(self._sender_folder)

    def _follow_sender(self, folder: Path) -> None:
        """A pool may serve a whole sweep, and must not keep threads and files for every trial."""
        entered = self.writer.inbox.entered + self.writer.media.entered
        if has_closed(folder) and self._closing.acquire(blocking=False):
            for run in self.writer.runs:
                run.end("stopped")
            self.mark_close_for_workers()
            self._cancel_exit()
            self._shut()
            if self.writer.inbox.entered + self.writer.media.entered != self._entered_at_look:
                self._warn_unsent("This worker recorded after close()")
        self._entered_at_look = entered

    def _warn_unsent(self, cause: str) -> None:
        command = shlex.join(["otel-ml", "sync", str(self.options.directory), "--send-to"])
        self.health.warn(
            "unsent",
            f"{cause}, so the process that called init() will not send its records. To send them, "
            f"run on {self.writer.origin.host}: {command} DESTINATION",
        )

    def _forget_parent(self) -> None:
        """In a forked child: drop what belongs to the parent, and start nothing."""
        self.writer.forget_parent(self._open_child)
        self.extensions, self._shipping, self.is_child, self._has_journal = [], None, True, False
        self.takers, self._subject = [taker.in_child() for taker in self.takers], None
        self._telling, self._closing, self.after_close = threading.Lock(), threading.Lock(), []

    def _open_child(self) -> None:
        """A forked child that reports becomes a writer, in a folder that its parent ships."""
        if not self.folder.is_dir():
            self._warn_unsent(f"This worker cannot see {self.folder}")
        self.writer.origin = new_origin(self.options.experiment)
        self.folder /= self.writer.origin.writer
        self._open()
        self._cancel_exit = exits.call_at_exit(self.close)


def _after_fork() -> None:
    for session in live_sessions():
        session._forget_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
