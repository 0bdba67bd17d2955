"""Turns what is in the inbox into numbered records. It never touches the disk."""

import collections
import heapq
import itertools
import threading
from collections.abc import Callable
from typing import Any

from otel_ml._base.timing import yield_gil
from otel_ml._format.kinds import kind_of
from otel_ml._model.life_cycle import RunEnd, TimersPlaced
from otel_ml._model.records import Event, Record, RunKey
from otel_ml._record.blocks import BlockBuilder
from otel_ml._record.copies import COPIED, TrackerCopy
from otel_ml._record.inbox import RECORD_WEIGHT, InboxItem, QueuedUpdate, Report
from otel_ml._record.intake import Intake

BLOCK_REPORTS = 1024
BLOCK_VALUES = 8192
SLICE_REPORTS = 256


class Gatherer:
    """Calls `tell` with each record, and holds it until `next_record` takes it.

    It holds about as much as the inbox does. Past that, a record is told and then dropped.
    """

    def __init__(self, writer: Intake, tell: Callable[[Record], None]) -> None:
        self._inbox, self._health, self._origin = writer.inbox, writer.health, writer.origin
        self._tell = tell
        self._lock = threading.Lock()
        self._builder = BlockBuilder(self._origin, self._health)
        self._numbers = itertools.count()
        self._unplaced: set[RunKey] = set()  # Runs that have timers, and no report yet.
        self._held: collections.deque[tuple[Record, int]] = collections.deque()
        self._weight_in = self._weight_out = 0
        self._unsealed = 0  # Values that have left the inbox, and are in no block yet.

    def count_waiting(self) -> int:
        """The items in the inbox, with the values that have arrived from a device by now."""
        with self._lock:
            self._collect_from_devices()
            return len(self._inbox.items)

    def gather(self, most: int) -> int:
        """Take up to `most` items, and no more than fill a block. Returns how many are left."""
        with self._lock:
            most = min(most, len(self._inbox.items))
            before = len(self._inbox.items)
            with self._health.guard("Recording"):
                return most - self._take_items(most)
            self._drop_unsealed()
            return most - max(1, before - len(self._inbox.items))

    def gather_copies(self, until_s: float) -> None:
        """Take the copies that are due. All that was reported by `until_s` has been gathered."""
        with self._lock:
            if self._inbox.copies:
                with self._health.guard("Recording"):
                    self._take_copies(lambda copy: copy.due_s <= until_s)

    def next_record(self) -> Record | None:
        """For one thread only."""
        if not self._held:
            return None
        record, weight = self._held.popleft()
        self._weight_out += weight
        return record

    def number(self, record: Record) -> Record:
        """For one that has not come through the inbox."""
        record.seq = next(self._numbers)
        return record

    def _take_items(self, most: int) -> int:
        items = self._inbox.items
        reports: list[Report] = []
        count = 0
        while count < most and count < BLOCK_REPORTS and self._unsealed < BLOCK_VALUES:
            item: Any = items.popleft()
            count += 1
            if type(item) is not tuple:
                self._take_reports(reports)
                self._take_record(item)
            elif item[2] is None or (self._unplaced and item[0] in self._unplaced):
                self._take_reports(reports)
                self._place_timers(item)
            else:
                self._unsealed += len(item[4])
                reports.append(item)
                if not count % SLICE_REPORTS:
                    self._take_reports(reports)
                    yield_gil()
        self._take_reports(reports)
        self._seal()
        return count

    def _take_reports(self, reports: list[Report]) -> None:
        if reports:
            self._builder.extend(reports)
            reports.clear()

    def _take_record(self, item: Record | QueuedUpdate) -> None:
        self._free(RECORD_WEIGHT)
        record = item.take() if isinstance(item, QueuedUpdate) else item
        record.origin = self._origin  # A forked child may have made it before it had its own.
        if isinstance(record, RunEnd) and record.subject:
            self._unplaced.discard(record.subject)
        if isinstance(record, Event):
            self._seal()  # An event keeps its place among the reports.
        if isinstance(record, RunEnd) and record.subject:
            self._take_copies(lambda copy: copy.subject == record.subject)
            self._builder.own_names.pop(record.subject, None)
        self._hand_on(record)

    def _take_copies(self, is_due: Callable[[TrackerCopy], bool]) -> None:
        waiting = self._inbox.copies
        due: list[TrackerCopy] = []
        later: list[TrackerCopy] = []
        for _ in range(len(waiting)):
            copy = waiting.popleft()
            (due if is_due(copy) else later).append(copy)
        waiting.extendleft(reversed(later))

        last_of: dict[RunKey, TrackerCopy] = {}
        for count, copy in enumerate(due, 1):
            if not count % BLOCK_REPORTS or self._unsealed >= BLOCK_VALUES:
                self._seal_copies(last_of)
            elif not count % SLICE_REPORTS:
                yield_gil()
            ready, pending = copy.take(self._builder.own_names[copy.subject])
            # What was withdrawn is neither reported nor lost.
            self._inbox.entered -= copy.size - len(ready) - len(pending)
            head = (copy.subject, copy.time_ns, copy.step, COPIED)
            if pending:
                self._inbox.on_device.append((*head, pending))
            if ready:
                self._unsealed += len(ready)
                self._builder.add((*head, ready))
                last_of[copy.subject] = copy
        self._seal_copies(last_of)

    def _seal_copies(self, last_of: dict[RunKey, TrackerCopy]) -> None:
        """Readers take a block's last row for the trial's step, and a copy's may count samples."""
        while last_of:
            subject, copy = last_of.popitem()
            if (step := copy.loop_step()) not in (None, copy.step):
                self._builder.add((subject, copy.time_ns, step, COPIED, {}))
        self._seal()

    def _place_timers(self, report: Report) -> None:
        """For a timer from before its run's first report, and for that report."""
        subject, time_ns, step, group, values = report
        if step is None:
            self._unplaced.add(subject)
        else:
            self._unplaced.remove(subject)
        if step:
            self._seal()
            self._hand_on(TimersPlaced.of(self._origin, subject, time_ns, step))
        self._unsealed += len(values)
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
                    self._health.skip(name, "bad_value", str(error))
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
        blocks = list(self._builder.seal())
        self._free(self._unsealed)
        self._unsealed = 0
        for block in blocks:
            yield_gil()
            self._hand_on(block)

    def _drop_unsealed(self) -> None:
        self._builder.discard()
        self._health.drop("internal_error", self._unsealed)
        self._free(self._unsealed)
        self._unsealed = 0

    def _hand_on(self, record: Record) -> None:
        record.seq, kind = next(self._numbers), kind_of(record)
        values = kind.values(record)
        if kind.life_cycle or self._weight_in - self._weight_out <= self._inbox.capacity:
            weight = values or RECORD_WEIGHT
            self._weight_in += weight
            self._held.append((record, weight))
        elif values:
            self._health.drop("queue_full", values)
            self._health.warn("queue", "The queue is full, so values are dropped. See queue_size.")
        else:
            self._health.drop("other_records")
        self._tell(record)
        yield_gil()

    def _free(self, values: int) -> None:
        if self._inbox.limit >= 0:
            self._inbox.limit += values


def _time_of(item: InboxItem) -> int:
    return item[1] if isinstance(item, tuple) else item.time_ns
