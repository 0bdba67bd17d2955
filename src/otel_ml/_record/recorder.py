"""The thread that empties the inbox into the journal, once a tick."""

import collections
import dataclasses
import heapq
import threading
import time
from collections.abc import Callable
from typing import Any

from otel_ml._base.timing import begin_work, yield_gil
from otel_ml._format.kinds import kind_of
from otel_ml._model.life_cycle import RunEnd, RunStart, RunUpdate, TimersPlaced
from otel_ml._model.records import Event, Record, RunKey
from otel_ml._record.blocks import BlockBuilder
from otel_ml._record.inbox import RECORD_WEIGHT, Report
from otel_ml._record.journal import Journal
from otel_ml._record.pipeline import Pipeline
from otel_ml._record.writer import Writer

# Each tick starts with cold caches. Half of the 250 ms that a kill may lose is left for the work.
TICK_S = 0.125
BLOCK_REPORTS = 1024
BLOCK_VALUES = 8192
SLICE_REPORTS = 128
# Against a loop of pure Python, each pause costs the recorder 5 ms. Once a tick has taken this
# long it stops pausing, or a burst would outrun it and a kill would lose more than promised.
POLITE_S = 0.04


class Recorder:
    """Calls `tell` with each record, and `each_tick` at the start of each tick."""

    def __init__(
        self,
        writer: Writer,
        journal: Journal,
        *,
        tell: Callable[[Record], None],
        each_tick: Callable[[], None],
    ) -> None:
        self.finished = threading.Event()
        self._inbox, self._journal, self._health = writer.inbox, journal, writer.health
        self._tell, self._each_tick, self._is_open = tell, each_tick, writer.is_open
        self._origin = writer.origin
        self._builder = BlockBuilder(self._origin, self._health)
        self._pipeline = Pipeline(self._origin, journal, self._health)
        self._unplaced: set[RunKey] = set()  # Runs that have timers, and no report yet.
        self._flushes: collections.deque[threading.Event] = collections.deque()
        self._wake = threading.Event()
        self._stopping = False
        self._starts: dict[RunKey, RunStart] = {}  # Of the runs that have not ended.
        self._unwritten: dict[RunKey, RunUpdate] = {}  # Kept off the disk by the quota.
        self._generation = 0
        self._thread = threading.Thread(target=self._run, name="otel_ml-recorder", daemon=True)
        self._thread.start()

    def flush(self) -> threading.Event:
        """An event that is set when all that is in the inbox now has been offered to the disk."""
        done = threading.Event()
        self._flushes.append(done)
        self._wake.set()
        return self.finished if self._stopping else done

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def _run(self) -> None:
        due, last = time.monotonic() + TICK_S, False
        while not last:
            self._wake.wait(max(0.0, due - time.monotonic()))
            self._wake.clear()
            due, last = time.monotonic() + TICK_S, self._stopping
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            with self._health.guard("Recording"):
                self._tick(awaited=last or bool(flushes))
            for done in flushes:
                done.set()
        with self._health.guard("Closing the journal"):
            if stuck := sum(len(report[4]) for report in self._inbox.on_device):
                self._health.drop("device_behind", stuck)
            self._pipeline.close()
        self.finished.set()
        while self._flushes:
            self._flushes.popleft().set()

    def _tick(self, *, awaited: bool) -> None:
        begin_work(polite_s=0 if awaited else POLITE_S)
        self._journal.notice_deletion()
        self._repeat_lost_starts()
        self._each_tick()
        self._collect_from_devices()
        self._drain()
        self._seal()
        self._pipeline.flush()
        self._journal.catch_up(now=awaited)
        if awaited:
            self._journal.sync()
        self._health.announce()

    def _drain(self) -> None:
        items = self._inbox.items
        taken: list[Report] = []
        reports = values = 0
        # Only what is there now: a caller in a tight loop must not keep the tick from ending.
        for _ in range(len(items)):
            item: Any = items.popleft()
            if type(item) is not tuple:
                self._take_reports(taken)
                self._take_record(item)
                continue
            if item[2] is None or (self._unplaced and item[0] in self._unplaced):
                self._take_reports(taken)
                self._place_timers(item)
            else:
                taken.append(item)
            reports, values = reports + 1, values + len(item[4])
            if reports >= BLOCK_REPORTS or values >= BLOCK_VALUES:
                self._take_reports(taken)
                self._free(values)
                self._seal()
                reports = values = 0
            elif not reports % SLICE_REPORTS:
                self._take_reports(taken)
                yield_gil()
        self._take_reports(taken)
        self._free(values)

    def _take_reports(self, taken: list[Report]) -> None:
        self._builder.extend(taken)
        taken.clear()

    def _take_record(self, record: Record) -> None:
        self._free(RECORD_WEIGHT)
        if isinstance(record, RunEnd) and record.subject:
            self._unplaced.discard(record.subject)
            self._starts.pop(record.subject, None)
            if update := self._unwritten.pop(record.subject, None):
                self._store(update)
        elif isinstance(record, RunStart) and record.subject:
            self._unwritten.pop(record.subject, None)
            if self._is_open(record.subject):
                self._starts[record.subject] = record
        if isinstance(record, Event):
            self._seal()  # An event keeps its place among the reports.
        self._write(record)

    def _place_timers(self, report: Report) -> None:
        """For a timer from before its run's first report, and for that report."""
        subject, time_ns, step, group, values = report
        if step is None:
            self._unplaced.add(subject)
        else:
            self._unplaced.remove(subject)
        if step:
            self._seal()
            self._write(TimersPlaced.of(self._origin, subject, time_ns, step))
        self._builder.add((subject, time_ns, step or 0, group, values))

    def _collect_from_devices(self) -> None:
        """Move values that have arrived to the inbox, oldest first so that their order holds."""
        waiting = self._inbox.on_device
        arrived: list[Report] = []
        for _ in range(len(waiting)):
            *head, pending = waiting[0]
            values = {}
            for name, value in list(pending.items()):
                try:
                    if (number := value.take()) is None:
                        break
                    values[name] = number
                except Exception as error:
                    self._free(1)
                    self._health.drop("bad_value")
                    self._health.warn(f"value:{name:.200}", f"Skipped {name!r:.200}: {error}.")
                del pending[name]
            if values:
                arrived.append((*head, values))  # type: ignore[arg-type]
            if pending:
                break
            waiting.popleft()
            yield_gil()
        if arrived:
            # Merged by time, so that they keep their place among the reports of this tick.
            items = self._inbox.items
            queued = [items.popleft() for _ in range(len(items))]
            items.extendleft(reversed(list(heapq.merge(queued, arrived, key=_time_of))))

    def _seal(self) -> None:
        for block in self._builder.seal():
            yield_gil()
            self._write(block)

    def _write(self, record: Record) -> None:
        kind = kind_of(record)
        if kind.life_cycle or self._journal.has_room():
            self._store(record)
        elif values := kind.values(record):
            self._health.drop("quota", values)
        else:
            self._health.drop("other_records")
            if isinstance(record, RunUpdate) and record.subject:
                self._unwritten[record.subject] = record
        self._tell(record)
        yield_gil()

    def _store(self, record: Record) -> None:
        self._repeat_lost_starts()
        record.origin = self._origin  # A forked child may have made it before it had its own.
        self._pipeline.write(record)

    def _repeat_lost_starts(self) -> None:
        """A deleted segment may have held the only record of a run's parameters."""
        if self._generation != self._journal.generation:
            self._generation = self._journal.generation
            for start in self._starts.values():
                self._pipeline.write(dataclasses.replace(start))

    def _free(self, values: int) -> None:
        if self._inbox.limit >= 0:
            self._inbox.limit += values


def _time_of(item: Report | Record) -> int:
    return item[1] if isinstance(item, tuple) else item.time_ns
