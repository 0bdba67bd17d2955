"""In the helper: turns what is seen of a process into records of the run that it concerns."""

import collections
import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from otel_ml._helper.messages import Message
from otel_ml._helper.printed import PrintedLine
from otel_ml._model.console import ConsoleLine
from otel_ml._model.life_cycle import RunEnd
from otel_ml._model.process_exit import ExitStatus, ProcessExit
from otel_ml._model.records import Origin, Record, RunKey
from otel_ml._model.stacks import DumpReason, StackDump, ThreadStack

if TYPE_CHECKING:
    from otel_ml._helper.side_journal import SideJournal

# A run that moves to other names takes this many of its lines along.
MAX_MOVED_LINES = 5000
# For this long after a run has ended, a kill may have kept its end off the disk.
UNWRITTEN_NS = 2 * 10**9


class _Period(NamedTuple):
    since_ns: int
    folder: str
    subject: RunKey
    keeps_lines: bool


class _EndedRun(NamedTuple):
    heard_ns: int
    folder: str
    key: RunKey
    ending: Message

    def end(self, time_ns: int, origin: Origin) -> RunEnd:
        return RunEnd.of(origin, self.key, time_ns, **self.ending)


class Witness:
    """Takes the states that `HelperCollector` describes."""

    def __init__(self) -> None:
        self._state: Message = {"version": -1, "capture": ()}
        self._periods: collections.deque[_Period] = collections.deque(maxlen=1000)
        self._described: dict[str, Message] = {}  # By folder, as are the journals.
        self._journals: dict[str, SideJournal] = {}
        self._movable: collections.deque[PrintedLine] = collections.deque(maxlen=MAX_MOVED_LINES)
        self._ended: collections.deque[_EndedRun] = collections.deque(maxlen=100)

    def wants(self, capture: str) -> bool:
        return capture in self._state["capture"]

    def follow(self, state: Message) -> None:
        if state["version"] <= self._state["version"]:
            return
        has_moved, folder = self._state.get("has_moved"), state["journal"]["folder"]
        self._note_ends(state)
        self._state = state
        self._described[folder] = state["journal"]
        period = _Period(
            state["since_ns"], folder, RunKey(*state["subject"]), self.wants("console")
        )
        if has_moved and self._periods[-1].folder != folder:
            self._periods.clear()
            self._periods.append(period)
            for _ in range(len(self._movable)):
                self.line(self._movable.popleft())
        else:
            if self._periods and self._periods[-1].subject != period.subject:
                self._movable.clear()
            self._periods.append(period)

    def line(self, line: PrintedLine) -> None:
        if not self._periods:
            return
        earlier = (one for one in reversed(self._periods) if one.since_ns <= line.time_ns)
        period = next(earlier, self._periods[0])
        if period.keeps_lines:
            self._write(period.folder, lambda origin: ConsoleLine.of(origin, period.subject, *line))
            self._movable.append(line)

    def dump(
        self,
        reason: DumpReason,
        step: int | None,
        threads: list[ThreadStack],
        worker: str | None = None,
    ) -> None:
        if not (threads and self.wants("stacks")):
            return
        _, folder, subject, _ = self._periods[-1]

        def make(origin: Origin) -> Record:
            now_ns = time.time_ns()
            return StackDump.of(
                origin, subject, now_ns, reason=reason, step=step, threads=threads, worker=worker
            )

        self._write(folder, make)
        self._journals[folder].wait_for_disk()

    def exit(self, time_ns: int, status: ExitStatus) -> None:
        """Also ends the runs that the process did not, or that it wrongly took for finished."""
        state, (_, folder, subject, _) = self._state, self._periods[-1]
        self._write(folder, lambda origin: ProcessExit.of(origin, subject, time_ns, status))
        if status.code is None and status.signal is None:
            return
        ending, error = status.ending()
        keys = state["open"] + (state["finished_at_exit"] if ending != "finished" else [])
        for key in keys:

            def make(origin: Origin, key: RunKey = RunKey(*key)) -> Record:  # noqa: B008
                reason = None if ending == "finished" else str(status)
                return RunEnd.of(
                    origin, key, time_ns, status=ending, reason=reason, error=error, observed=True
                )

            self._write(folder, make)
        if status.signal:
            # A new journal's numbers are the lowest, so a run's own end counts if it was written.
            self.close()
            for run in self._ended:
                if time_ns - run.heard_ns < UNWRITTEN_NS and list(run.key) not in keys:
                    self._write(run.folder, functools.partial(run.end, time_ns))

    def close(self) -> None:
        while self._journals:
            self._journals.popitem()[1].close()

    def ship(self) -> list[str]:
        from otel_ml._helper.shipping import ship

        return ship(list(self._described.values()))

    def _note_ends(self, state: Message) -> None:
        for key in self._state.get("open", ()):
            run, folder = RunKey(*key), self._state["journal"]["folder"]
            if ending := state["endings"].get(run.run):
                self._ended.append(_EndedRun(time.time_ns(), folder, run, ending))

    def _write(self, folder: str, make: Callable[[Origin], Record]) -> None:
        if folder not in self._journals:
            # Only now: the helper of a job that never hangs stays small.
            from otel_ml._helper.side_journal import SideJournal

            self._journals[folder] = SideJournal()
        self._journals[folder].write(self._described[folder], make)
