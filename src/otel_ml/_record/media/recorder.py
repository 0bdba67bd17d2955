"""The thread that encodes rich values and writes them, so that no number waits behind one."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from otel_ml._base.health import Health
from otel_ml._base.timing import begin_work, yield_gil
from otel_ml._format.log_encoder import LogEncoder
from otel_ml._model.media import MediaValue
from otel_ml._record import pool_worker
from otel_ml._record.journal import Journal
from otel_ml._record.media.inbox import MediaInbox, QueuedMedia
from otel_ml._record.media.journal import MediaJournal
from otel_ml._record.media.value import content_of, refusal_of
from otel_ml._record.pipeline import LogMaker, new_origin
from otel_ml._record.quota import Quota

POLITE_S = 0.25  # After this long it stops pausing, so that a backlog shrinks.
TASK_END_WAIT_S = 5.0
_ENVELOPE_BYTES = 256  # Of a log record.

_Item = TypeVar("_Item")


class MediaRecorder:
    """A writer of its own, whose journal lies in `numbers`. It sleeps until `tick` finds work."""

    def __init__(
        self,
        inbox: MediaInbox,
        health: Health,
        *,
        experiment: str,
        numbers: Journal,
        quota: Quota,
        trace_id: Callable[[], str | None],
    ) -> None:
        self.finished = threading.Event()
        # Whether the disk has refused some. The journal's own flag is also set during a write.
        self.is_behind = False
        self._inbox, self._health = inbox, health
        self._origin = new_origin(experiment)
        self.journal = MediaJournal(
            numbers.folder, self._origin.writer, health, quota, numbers=numbers
        )
        self._make_log = LogMaker(self._origin, trace_id)
        self._encode, self._seq = LogEncoder(), 0
        self._batch: list[Any] = []  # Log records, which keep their items' room until written.
        self._batch_bytes = self._batch_room = 0
        self._on_device: collections.deque[QueuedMedia] = collections.deque()
        self._flushes: collections.deque[threading.Event] = collections.deque()
        self._flushed = 0  # How many had been finished at the last fsync.
        self._wake, self._stopping = threading.Event(), threading.Event()
        self._stop_following_tasks = pool_worker.call_after_each_task(self._record_task)
        # Now, because the first value may come when Python no longer starts threads, at its exit.
        threading.Thread(target=self._run, name="otel_ml-media", daemon=True).start()

    def tick(self) -> None:
        if self._inbox.waiting or self.is_behind:
            self._wake.set()

    def flush(self) -> threading.Event:
        """An event that is set when all that can be encoded now has been offered to the disk."""
        done = threading.Event()
        if self._flushed == self._inbox.entered:
            done.set()
            return done
        self._flushes.append(done)
        self._wake.set()
        return self.finished if self._stopping.is_set() else done

    def give_up(self) -> None:
        """For any thread: count what waits for its turn as dropped."""
        cause = "media_disk_error" if self.is_behind else "media_close_timeout"
        for items, reason in ((self._on_device, "device_behind"), (self._inbox.items, cause)):
            for item in _emptying(items):
                self._health.drop(reason)
                self._inbox.finish(1, item.size)

    def stop(self) -> None:
        """It writes what it has, and ends."""
        self._stop_following_tasks()
        self._stopping.set()
        self._wake.set()

    def _record_task(self) -> None:
        self.flush().wait(TASK_END_WAIT_S)

    def _run(self) -> None:
        last = False
        while not last:
            self._wake.wait()
            self._wake.clear()
            last, flushes = self._stopping.is_set(), list(_emptying(self._flushes))
            with self._health.guard("Recording rich values"):
                self._round(awaited=last or bool(flushes))
            for done in flushes:
                done.set()
        with self._health.guard("Closing the journal of rich values"):
            self.give_up()
            self.journal.close()
        self.finished.set()
        for done in _emptying(self._flushes):
            done.set()

    def _round(self, *, awaited: bool) -> None:
        begin_work(polite_s=0 if awaited else POLITE_S)
        self.journal.notice_deletion()
        self.journal.catch_up(now=awaited)
        self.is_behind = self.journal.behind
        # While the disk refuses, they stay in the inbox, where the budget counts them.
        due = itertools.chain(_emptying(self._on_device), _emptying(self._inbox.items))
        while not self.is_behind and (item := next(due, None)):
            self._take(item)
            if self._batch_bytes >= self.journal.batch_bytes:
                self._write_batch()
            yield_gil()
        self._write_batch()
        if awaited and not self.is_behind:
            self.journal.sync()
            self._flushed = self._inbox.finished

    def _take(self, item: QueuedMedia) -> None:
        try:
            if not item.snapshot.has_arrived():
                self._on_device.append(item)
                return
            content = content_of(item.snapshot)
        except Exception as error:
            refusal = refusal_of(error)
            self._health.skip(item.name, refusal.reason, str(refusal))
            self._inbox.finish(1, item.size)
            return
        where = (self._origin, item.subject, item.time_ns)
        record = MediaValue.of(*where, item.name, item.step, content)
        record.seq, self._seq = self._seq, self._seq + 1
        size = _ENVELOPE_BYTES + len(item.name + item.subject.trial) + len(content.data)
        if size >= self.journal.batch_bytes:  # If it finds no room, the small ones still may.
            self._write_batch()
        self._batch.append(self._make_log(record))
        self._batch_bytes += size
        self._batch_room += item.size

    def _write_batch(self) -> None:
        batch, room = self._batch, self._batch_room
        self._batch, self._batch_bytes, self._batch_room = [], 0, 0
        try:
            if batch:
                self.journal.offer("logs", self._encode(batch).SerializeToString(), len(batch))
        except Exception as error:
            self._health.note_bug("Writing rich values", error)
            self._health.drop("media_internal_error", len(batch))
        self.is_behind = self.journal.behind
        self._inbox.finish(len(batch), room)


def _emptying(items: collections.deque[_Item]) -> Iterator[_Item]:
    """Takes no more than are there when it starts, and lets another thread take some."""
    with contextlib.suppress(IndexError):
        for _ in range(len(items)):
            yield items.popleft()
