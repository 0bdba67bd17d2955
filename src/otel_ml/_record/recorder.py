"""The thread that empties the inbox into the journal, once a tick."""

import collections
import math
import threading
import time
from collections.abc import Callable

from otel_ml._base.timing import begin_work, yield_gil
from otel_ml._format.kinds import kind_of
from otel_ml._model.life_cycle import RunEnd, RunStart
from otel_ml._model.records import Record, RunKey
from otel_ml._record import pool_worker
from otel_ml._record.gatherer import Gatherer
from otel_ml._record.journal import Journal
from otel_ml._record.pipeline import Pipeline
from otel_ml._record.ticks import TickTimes
from otel_ml._record.writer import Writer

# Against a loop of pure Python, each pause costs the recorder 5 ms. Once a tick has taken this
# long it stops pausing, or a burst would outrun it and a kill would lose more than promised.
POLITE_S = 0.04
STALL_S = 0.5
TASK_END_WAIT_S = 1.0


class Recorder:
    """Calls `tell` with each record, `each_tick` at the start of each tick, and `last_record` once
    all else is written.

    While the disk holds it up, a second thread empties the inbox, so that `tell` goes on.
    """

    def __init__(
        self,
        writer: Writer,
        journal: Journal,
        *,
        tell: Callable[[Record], None],
        each_tick: Callable[[], None],
        last_record: Callable[[], Record | None],
    ) -> None:
        self.finished = threading.Event()
        self._inbox, self._journal, self._health = writer.inbox, journal, writer.health
        self._each_tick, self._is_open = each_tick, writer.is_open
        self._last_record = last_record
        self._gatherer = Gatherer(writer, tell)
        self._pipeline = Pipeline(
            writer.origin, journal, self._health, trace_id=writer.known_trace_id
        )
        # Each has its event, and whether it wants an fsync.
        self._flushes: collections.deque[tuple[threading.Event, bool]] = collections.deque()
        self._wake, self._stopping = threading.Event(), threading.Event()
        self._starts: dict[RunKey, RunStart] = {}  # Of the runs that have not ended.
        self._generation = 0
        self._gathered_at = time.monotonic()
        self._recorded = 0  # How much had entered the inbox when the last whole tick began.
        self._stop_following_tasks = pool_worker.call_after_each_task(self._record_task)
        for name, work in (("recorder", self._run), ("stand-in", self._stand_in)):
            threading.Thread(target=work, name=f"otel_ml-{name}", daemon=True).start()

    def flush(self, *, sync: bool = True) -> threading.Event:
        """An event that is set when all that is in the inbox now has been offered to the disk."""
        done = threading.Event()
        self._flushes.append((done, sync))
        self._wake.set()
        return self.finished if self._stopping.is_set() else done

    def stop(self) -> None:
        self._stop_following_tasks()
        self._stopping.set()
        self._wake.set()

    def _run(self) -> None:
        times, last = TickTimes(time.monotonic()), False
        while not last:
            self._wake.wait(max(0.0, times.due_s - time.monotonic()))
            self._wake.clear()
            began_s, last = time.monotonic(), self._stopping.is_set()
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            entered, sync = self._inbox.entered, last or any(sync for _, sync in flushes)
            with self._health.guard("Recording"):
                self._tick(awaited=last or bool(flushes), sync=sync)
            self._recorded = -1 if self._inbox.copies else entered
            for done, _ in flushes:
                done.set()
            times.note_tick(began_s, time.monotonic())
        with self._health.guard("Closing the journal"):
            if stuck := sum(len(report[4]) for report in self._inbox.on_device):
                self._health.drop("device_behind", stuck)
            if record := self._last_record():
                self._pipeline.write_numbered(self._gatherer.number(record))
            self._pipeline.close()
        self.finished.set()
        while self._flushes:
            self._flushes.popleft()[0].set()

    def _stand_in(self) -> None:
        while not self._stopping.wait(STALL_S):
            if time.monotonic() - self._gathered_at < STALL_S:
                continue
            with self._health.guard("Recording"):
                begin_work(polite_s=POLITE_S)
                began_s, left = time.monotonic(), self._gatherer.count_waiting()
                while left > 0:
                    left = self._gatherer.gather(left)
                self._gatherer.gather_copies(began_s)

    def _record_task(self) -> None:
        if self._recorded != self._inbox.entered:
            self.flush(sync=False).wait(TASK_END_WAIT_S)

    def _tick(self, *, awaited: bool, sync: bool) -> None:
        begin_work(polite_s=0 if awaited else POLITE_S)
        with self._health.guard("Looking after the journal"):
            self._journal.notice_deletion()
            self._repeat_lost_starts()
        with self._health.guard("Writing a heartbeat"):
            self._each_tick()
        # Only what is there now: a caller in a tight loop must not keep the tick from ending.
        began_s, left = time.monotonic(), self._gatherer.count_waiting()
        while True:
            left = self._gatherer.gather(left)
            if left <= 0:
                self._gatherer.gather_copies(math.inf if awaited else began_s)
            self._gathered_at = time.monotonic()
            while record := self._gatherer.next_record():
                self._write(record)
            if left <= 0:
                break
        self._pipeline.flush()
        self._journal.catch_up(now=awaited)
        with self._health.guard("Making room in the journal"):
            self._journal.share_room()
        if sync:
            self._journal.sync()
        self._health.announce()

    def _write(self, record: Record) -> None:
        if isinstance(record, RunEnd) and record.subject:
            self._repeat_lost_starts()
            self._starts.pop(record.subject, None)
        elif isinstance(record, RunStart) and record.subject and self._is_open(record.subject):
            self._starts[record.subject] = record
        kind, has_room = kind_of(record), True
        with self._health.guard("Making room in the journal"):
            has_room = kind.life_cycle or self._journal.has_room()
        if has_room:
            self._repeat_lost_starts()
            self._pipeline.write_numbered(record)
        elif values := kind.values(record):
            self._health.drop("quota", values)
        else:
            self._health.drop("other_records")
        yield_gil()

    def _repeat_lost_starts(self) -> None:
        """A deleted segment may have held the only record of a run's parameters."""
        if self._generation != self._journal.generation:
            self._generation = self._journal.generation
            # Each keeps its number, so it cannot override a later one that is still on its way.
            for start in self._starts.values():
                self._pipeline.write_numbered(start)
