"""One process's part in one attempt of a trial."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from opentelemetry import trace

from otel_ml._base import limits
from otel_ml._model.life_cycle import Ending, RunEnd, RunSpan, RunStart, RunUpdate
from otel_ml._model.names import TIMER_GROUP
from otel_ml._model.records import RunKey
from otel_ml._model.run_info import RunInfo
from otel_ml._record.blocks import name_of
from otel_ml._record.inbox import QueuedUpdate
from otel_ml._record.intake import Intake
from otel_ml._record.media.inbox import QueuedMedia
from otel_ml._record.media.value import RichValue
from otel_ml._record.scalars import Refused
from otel_ml._record.steps import StepCounter, read_step
from otel_ml._record.values import FlatReport

# The first and last step that the hooks have seen an optimizer take, and when the last one ended.
CountedSteps: TypeAlias = tuple[int, int, int]

# Changes whenever a run of this process starts or ends, or there is other news for the hooks, so
# that they need not look at each step.
changes = [0]


class ActiveRun:
    """Made by `Writer.start_run`. Its id is also the id of its span. No method blocks or raises.

    `release` takes it off its writer's open runs, and returns whether it was among them.
    """

    def __init__(
        self,
        writer: Intake,
        subject: RunKey,
        info: RunInfo,
        *,
        start_ns: int,
        parent_id: str | None,
        span_name: str,
        release: Callable[[], bool],
    ) -> None:
        self.writer, self.subject, self.info, self.start_ns = writer, subject, info, start_ns
        self.steps = StepCounter()
        self.stop_reason: str | None = None  # Set to ask the loop to stop.
        self.ended = False
        self.ending: tuple[Ending, Mapping[str, str] | None] | None = None  # With its error.
        self.thread_id = threading.get_ident()  # Of the thread that trains, as far as is known.
        self.context: Any = None  # Its `MetricsContext`, if this process has started it with one.
        self.is_unasked = False  # Whether it was started for a script that has not called `init`.
        self.has_framework_loop = False  # Whether a framework's callback is recording to it.
        self.own_timers: set[str] = set()  # The user's. No phase of such a name is timed for them.
        self.own_media: set[str] = set()  # The rich values' names. No copy is kept of these.
        self.next_timed_step = 0  # After the last one whose phases were reported.
        self.counted: CountedSteps | None = None
        self.before_end: list[Callable[[], None]] = []  # For those that hold reports back.
        self.place_under(parent_id)
        self._span_name, self._release = span_name, release
        self._has_placed_timers = False
        self._update: QueuedUpdate | None = None

    def place_under(self, parent_id: str | None) -> None:
        """Also notes OTel's current span, which is outside the run, and no parent of its spans."""
        self.parent_id = parent_id
        self.began_in = trace.get_current_span().get_span_context().span_id

    def announce(self) -> None:
        """Write the start event, whatever the limits."""
        self._update = None
        self.writer.submit(RunStart.of(self.writer.origin, self.subject, self.start_ns, self.info))

    def forget_parent(self) -> None:
        """In a forked child, which from now on tells only of the parameters that it adds."""
        self.info = self.info.changed(params={}, from_child=True)
        self.before_end = []
        changes[0] += 1

    def update(self, **changes: Any) -> None:
        """Change fields of its info. All changes that wait share one place in the queue."""
        self.info = self.info.changed(**changes)
        self.writer.leave_parent()
        update = RunUpdate.of(self.writer.origin, self.subject, self.start_ns, self.info)
        if not (self._update and self._update.replace(update)):
            self._update = QueuedUpdate(update, time.time_ns())
            if not self.writer.submit(self._update):
                self._update = None

    def report(
        self, values: object, step: Any = None, group: Any = None, time_ns: int | None = None
    ) -> None:
        """The general form of `MetricsContext.report`, for any values and a time of choice."""
        self.writer.leave_parent()
        with self.writer.health.guard("report()"):
            self._put(
                time_ns=time_ns or time.time_ns(),
                step=None if step is None else self._usable_step(step),
                group=None if group is None else str(group),
                report=FlatReport(values, self.writer.health),
            )

    def report_media(
        self, values: Mapping[str, RichValue], step: int, time_ns: int | None = None
    ) -> None:
        """Report at `step`, and leave the numbering of other reports as it is."""
        self.writer.leave_parent()
        with self.writer.health.guard("report()"):
            report = FlatReport(values, self.writer.health)
            self.writer.refused += report.skipped
            self._put_media(report, step, None, time_ns or time.time_ns())

    def time(self, phase: str, seconds: float) -> None:
        """Report a timer. It does not advance the step."""
        self.own_timers.add(phase)
        step, now_ns = self.steps.under_way, time.time_ns()
        if step is None and self.counted:
            step = self._counted_step(self.counted, start_ns=now_ns - int(seconds * 1e9))
        self.report_times(TIMER_GROUP, {phase: seconds}, step, now_ns)

    def report_times(
        self, group: str, seconds: dict[str, float], step: int | None, time_ns: int | None = None
    ) -> None:
        """Report at `step`, and leave the numbering of other reports as it is."""
        inbox, count = self.writer.inbox, len(seconds)
        if inbox.entered + count <= inbox.limit and not self.ended:
            inbox.entered += count
        elif not self.writer.admit(count, ended=self.ended):
            return
        if count:
            inbox.items.append((self.subject, time_ns or time.time_ns(), step, group, seconds))

    def _counted_step(self, counted: CountedSteps, *, start_ns: int) -> int | None:
        """For a timer of a script that has reported nothing. In the first step it still may."""
        first, last, end_ns = counted
        step = last + (start_ns > end_ns)
        if step == first:
            return None
        if not self._has_placed_timers and self.writer.admit(0, ended=self.ended):
            # The timers of the first step have none yet, and take that of the next report.
            self._has_placed_timers = True
            self.writer.inbox.items.append((self.subject, start_ns, first, None, {}))
        return step

    def _usable_step(self, step: Any) -> int | None:
        if type(step) is int and step in limits.STEP_RANGE:
            return step
        try:
            number = read_step(step)
            whole = math.floor(number)
            if whole not in limits.STEP_RANGE:
                raise Refused("bad_value", "this one does not fit in 64 bits")
        except Refused as refusal:
            self.writer.health.warn(
                "step",
                f"A step must be a whole number in the host's memory, and {refusal}. Such "
                "reports get the next step. Count steps in a Python int, and pass that.",
            )
            return None
        if whole != number:
            self.writer.health.warn(
                "step:fraction",
                f"Steps are whole numbers, so {number:g} is stored as {whole}, and others like it "
                "are rounded down too. To keep them apart, pass a count of batches as the step, "
                'and report the fraction as a value, such as "epoch".',
            )
        return whole

    def _put(
        self, *, time_ns: int, step: int | None, group: str | None, report: FlatReport
    ) -> None:
        writer, steps = self.writer, self.steps
        names = {**report.ready, **report.pending, **dict.fromkeys(report.media)}
        admitted = writer.admit(len(report.ready) + len(report.pending), ended=self.ended)
        writer.refused += report.skipped
        # The gatherer must see the first report, as earlier timers take its step.
        is_needed = report.ready or (report.media and steps.last_step is None)
        if step is None:
            stamped = steps.stamp(self.subject, time_ns, group, names)
        else:
            if step < steps.last[2]:
                steps.go_back(step, group, names)
            steps.last = stamped = (self.subject, time_ns, step, group, names)
        if admitted:
            if is_needed:
                writer.inbox.items.append((self.subject, time_ns, stamped[2], group, report.ready))
            if report.pending:
                writer.inbox.on_device.append((*stamped[:4], report.pending))
        else:
            for pending in report.pending.values():
                pending.abandon()
        if report.media and len(self.own_media) < limits.METRIC_NAMES_PER_WRITER:
            self.own_media.update(name_of(f"{group}/" if group else "", k) for k in report.media)
        self._put_media(report, stamped[2], group, time_ns)

    def _put_media(self, report: FlatReport, step: int, group: str | None, time_ns: int) -> None:
        for key, snapshot in report.media.items():
            name = name_of(f"{group}/" if group else "", key)
            item = QueuedMedia(self.subject, time_ns, step, name, snapshot)
            self.writer.submit_media(item, ended=self.ended)

    def end(
        self,
        status: Ending,
        error: Mapping[str, str] | None = None,
        *,
        reason: str | None = None,
        time_ns: int | None = None,
    ) -> None:
        """Write the end event and the run's span. Only the first call counts."""
        writer, holders, self.before_end = self.writer, self.before_end, []
        for hand_over in holders:
            with writer.health.guard("Reporting the last steps"):
                hand_over()
        self.ended, self.ending = True, self.ending or (status, error)
        # A forked child has no runs of its own, and so never ends its parent's.
        if not self._release():
            return
        changes[0] += 1
        if self._update:  # A limit may have kept it off the disk.
            self.announce()
        origin, subject, end_ns = writer.origin, self.subject, time_ns or time.time_ns()
        reason = reason or self.stop_reason
        writer.submit(RunEnd.of(origin, subject, end_ns, status=status, reason=reason, error=error))
        span = RunSpan(
            origin=origin,
            subject=subject,
            name=self._span_name,
            trace_id=writer.trace_id,
            span_id=subject.run,
            parent_id=self.parent_id,
            start_ns=self.start_ns,
            end_ns=end_ns,
            attributes={"otel_ml.status": status},
            error=error,
        )
        writer.submit(span)
