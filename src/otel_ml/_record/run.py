"""One process's part in one attempt of a trial."""

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from otel_ml._base import limits
from otel_ml._model.records import TRIAL_END, TRIAL_START, Event, RunKey, Span
from otel_ml._record.values import FlatReport, whole_step

if TYPE_CHECKING:
    from otel_ml._record.writer import Writer

Ending = Literal["finished", "stopped", "failed"]


def new_span_id() -> str:
    # Not `random`: that would shift the user's seeded sequence, and repeat across ranks.
    return os.urandom(8).hex()


class ActiveRun:
    """Made by `Writer.start_run`. Its id is also the id of its span. No method blocks or raises.

    `facts` is the body of the start event; `docs/format.md` lists its keys.
    """

    def __init__(
        self,
        writer: "Writer",
        subject: RunKey,
        facts: dict[str, Any],
        *,
        start_ns: int,
        parent_id: str | None,
        span_name: str,
    ) -> None:
        self.writer, self.subject, self.facts, self.start_ns = writer, subject, facts, start_ns
        self.next_step: int | None = None
        self.stop_reason: str | None = None  # Set to ask the loop to stop.
        self.ended = False
        self._parent_id, self._span_name = parent_id, span_name

    def announce(self, **changes: Any) -> None:
        """Write the start event, or write it again with changed facts: readers take the last."""
        self.facts = {**self.facts, **changes}
        facts = {**self.writer.facts, **self.facts}
        event = Event(self.writer.origin, self.subject, self.start_ns, TRIAL_START, facts)
        self.writer.submit(event, always=True)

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

    def _put(self, snapshot: FlatReport, step: int, group: Any, time_ns: int) -> None:
        writer, count = self.writer, len(snapshot.ready) + len(snapshot.pending)
        admitted = writer.admit(count, ended=self.ended)
        writer.refused += snapshot.skipped
        if admitted:
            head = (self.subject, time_ns, step, None if group is None else str(group))
            if snapshot.ready:
                writer.inbox.items.append((*head, snapshot.ready))
            if snapshot.pending:
                writer.inbox.on_device.append((*head, snapshot.pending))
        else:
            for pending in snapshot.pending.values():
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
        if writer.runs.pop(self.subject.run, None) is None:
            return
        end_ns = time_ns or time.time_ns()
        body = {"status": status, "reason": reason or self.stop_reason, "error": error}
        writer.submit(Event(writer.origin, self.subject, end_ns, TRIAL_END, body), always=True)
        ids = (writer.trace_id, self.subject.run, self._parent_id)
        times, attributes = (self.start_ns, end_ns), {"otel_ml.status": status}
        span = Span(writer.origin, self.subject, self._span_name, *ids, *times, attributes, error)
        writer.submit(span, always=True)
