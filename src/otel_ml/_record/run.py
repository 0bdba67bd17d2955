"""One process's part in one attempt of a trial."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from otel_ml._base import limits
from otel_ml._model.life_cycle import Ending, RunEnd, RunSpan, RunStart, RunUpdate
from otel_ml._model.records import RunKey
from otel_ml._model.run_info import RunInfo
from otel_ml._record.intake import Intake
from otel_ml._record.values import FlatReport, whole_step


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
        self.next_step: int | None = None
        self.stop_reason: str | None = None  # Set to ask the loop to stop.
        self.ended = False
        self._parent_id, self._span_name, self._release = parent_id, span_name, release
        self._update_dropped = False

    def announce(self) -> None:
        """Write the start event, whatever the limits."""
        self.writer.submit(RunStart.of(self.writer.origin, self.subject, self.start_ns, self.info))

    def update(self, **changes: Any) -> None:
        """Change fields of its info. If the queue is full, the change is written at the end."""
        self.info = self.info.changed(**changes)
        update = RunUpdate.of(self.writer.origin, self.subject, self.start_ns, self.info)
        self._update_dropped = not self.writer.submit(update)

    def report(
        self, values: object, step: Any = None, group: Any = None, time_ns: int | None = None
    ) -> None:
        """The general form of `MetricsContext.report`, for any values and a time of choice."""
        self.writer.leave_parent()
        with self.writer.health.guard("report()"):
            time_ns = time_ns or time.time_ns()
            whole = (self.next_step or 0) if step is None else whole_step(step)
            if whole is None or whole not in limits.STEP_RANGE:
                whole = self.next_step or 0
                self.writer.health.warn(
                    "step",
                    f"A step must be a 64-bit whole number on the CPU, and this "
                    f"{type(step).__name__} is not. Such reports get the next step.",
                )
            self.next_step = min(whole + 1, limits.STEP_RANGE[-1])
            self._put(FlatReport(values, self.writer.health), whole, group, time_ns)

    def time(self, phase: str, seconds: float) -> None:
        """Report a timer. It does not advance the step."""
        if self.writer.admit(1, ended=self.ended):
            report = (self.subject, time.time_ns(), self.next_step, "time", {phase: seconds})
            self.writer.inbox.items.append(report)

    def _put(self, report: FlatReport, step: int, group: Any, time_ns: int) -> None:
        writer, count = self.writer, len(report.ready) + len(report.pending)
        admitted = writer.admit(count, ended=self.ended)
        writer.refused += report.skipped
        if admitted:
            head = (self.subject, time_ns, step, None if group is None else str(group))
            if report.ready:
                writer.inbox.items.append((*head, report.ready))
            if report.pending:
                writer.inbox.on_device.append((*head, report.pending))
        else:
            for pending in report.pending.values():
                pending.abandon()

    def end(
        self,
        status: Ending,
        error: Mapping[str, str] | None = None,
        *,
        reason: str | None = None,
        time_ns: int | None = None,
    ) -> None:
        """Write the end event and the run's span. Only the first call counts."""
        self.ended = True
        writer = self.writer
        # A forked child has no runs of its own, and so never ends its parent's.
        if not self._release():
            return
        if self._update_dropped:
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
            parent_id=self._parent_id,
            start_ns=self.start_ns,
            end_ns=end_ns,
            attributes={"otel_ml.status": status},
            error=error,
        )
        writer.submit(span)
