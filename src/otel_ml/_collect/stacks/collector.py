"""The thread that samples stacks."""

import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator

from otel_ml._base.timing import Deadline
from otel_ml._collect.stacks.collectives import latest_collectives
from otel_ml._collect.stacks.frames import StackReader
from otel_ml._collect.stacks.pauses import PauseTimer
from otel_ml._collect.stacks.roots import RootFinder
from otel_ml._collect.stacks.stalls import StallWatch, dump_allowance
from otel_ml._collect.stacks.threads import ThreadChooser, thread_names
from otel_ml._collect.stacks.windows import WindowMaker
from otel_ml._format.stack_windows import StackSample
from otel_ml._model.records import Event, RunKey
from otel_ml._model.stacks import COLLECTIVES, StackDump, ThreadStack
from otel_ml._record.extensions import Collector
from otel_ml._record.run import ActiveRun
from otel_ml._record.session import Session

# Samples come less often where they would take more than this share of a core, as deep stacks do.
CPU_SHARE = 0.0028
SHORTEST_INTERVAL_S, LONGEST_INTERVAL_S = 0.05, 0.1
SAMPLES_PER_ADJUSTMENT = 40
WINDOW_MS = 2000
DISK_WAIT_S = 1.0
# How long `stop` waits for the last window.
LEAST_GRACE_S, MOST_GRACE_S = 0.05, 1.0


class StackCollector(Collector):
    """`on_stall` is called after each dump, and has the stacks of the rank's workers taken."""

    def __init__(self, session: Session, on_stall: Callable[[], None]) -> None:
        self._session, self._on_stall = session, on_stall
        self._thread: threading.Thread | None = None
        # Held until it is time to stop. Waiting for a lock costs less than for an Event.
        self._running = threading.Lock()
        self._stopped = False

    def start(self, subject: RunKey | None) -> None:
        if subject is None or self._thread:
            return
        with self._session.health.guard("Starting to sample stacks"):
            self._pauses = PauseTimer()
            sampler = _StackSampler(self._session, self._pauses, self._submit, self._on_stall)
            thread = threading.Thread(
                target=self._run, args=[sampler], name="otel_ml-stack-sampler", daemon=True
            )
            self._running.acquire()
            thread.start()
            self._thread = thread
            if "gc" in self._session.options.capture:
                self._pauses.open()

    def stop(self, deadline: Deadline) -> None:
        if self._thread is None:
            return
        self._pauses.close()
        if self._running.locked():
            self._running.release()
        self._thread.join(max(LEAST_GRACE_S, min(MOST_GRACE_S, deadline.remaining_s / 4)))
        self._stopped = True

    def _run(self, sampler: "_StackSampler") -> None:
        try:
            for wait_s in _waits():
                if self._running.acquire(timeout=wait_s):
                    break
                sampler.look()
            sampler.write_window()
        except Exception as error:  # It would only fail again, 20 times a second.
            self._pauses.close()
            self._session.health.note_bug("Sampling stacks", error)

    def _submit(self, record: Event) -> None:
        if not self._stopped:
            self._session.writer.submit(record)


def _waits() -> Iterator[float]:
    """They vary, or samples could fall on the same part of each step."""
    # A generator of our own leaves the user's seeded sequence alone.
    generator, interval_s = random.Random(), SHORTEST_INTERVAL_S
    while True:
        began_s = time.thread_time()
        factors = [generator.uniform(0.5, 1.5) for _ in range(SAMPLES_PER_ADJUSTMENT)]
        yield from [interval_s * factor for factor in factors]
        cost_s = (time.thread_time() - began_s) / SAMPLES_PER_ADJUSTMENT
        interval_s = min(max(cost_s / CPU_SHARE, SHORTEST_INTERVAL_S), LONGEST_INTERVAL_S)


class _StackSampler:
    """Follows the session's newest run. Used by one thread."""

    def __init__(
        self,
        session: Session,
        pauses: PauseTimer,
        submit: Callable[[Event], None],
        on_stall: Callable[[], None],
    ) -> None:
        self._session, self._writer, self._pauses = session, session.writer, pauses
        self._submit, self._on_stall = submit, on_stall
        self._wants_stacks = "stacks" in session.options.capture
        self._reader, self._roots = StackReader(), RootFinder().find
        self._dictionaries, self._allowance = itertools.count(), dump_allowance()
        # The time of the last look, on the wall clock and on the monotonic one.
        self._looked_ns, self._looked_ms = time.time_ns(), time.monotonic_ns() // 1_000_000
        self._follow(self._writer.newest)

    def look(self) -> None:
        # The time is read first, so that no record is later than its run's end.
        now_ns, monotonic_ns = time.time_ns(), time.monotonic_ns()
        now_ms = monotonic_ns // 1_000_000
        if (run := self._writer.newest) is not self._run:
            self._change_run(run, now_ns, now_ms)
        is_stalled = run is not None and self._wants_stacks and self._sample(run, monotonic_ns)
        self._looked_ns, self._looked_ms = now_ns, now_ms
        if is_stalled or now_ms - self._written_ms >= WINDOW_MS:
            self.write_window()
        if run and is_stalled:
            self._dump(run)

    def write_window(self, *, pauses_until_ns: int | None = None) -> None:
        self._written_ms, pauses = self._looked_ms, self._pauses.take(pauses_until_ns)
        if self._run and (record := self._windows.take(self._looked_ns, pauses)):
            self._submit(record)

    def _change_run(self, run: ActiveRun | None, now_ns: int, now_ms: int) -> None:
        is_new = run is not None and run.start_ns > self._looked_ns
        self.write_window(pauses_until_ns=run.start_ns if run and is_new else None)
        if run and is_new:
            self._looked_ms = max(self._looked_ms, now_ms - (now_ns - run.start_ns) // 1_000_000)
        self._follow(run)

    def _follow(self, run: ActiveRun | None) -> None:
        self._run, self._written_ms = run, self._looked_ms
        if run:
            self._pauses.follow(run.steps)
            self._threads = ThreadChooser(self._reader, self._roots)
            self._stalls = StallWatch(self._looked_ms / 1000, self._allowance)
            self._windows = WindowMaker(self._writer, run.subject, self._roots, self._dictionaries)

    def _sample(self, run: ActiveRun, monotonic_ns: int) -> bool:
        """Returns whether a dump is due."""
        now_ms = monotonic_ns // 1_000_000
        step, threads, windows = run.steps.current, self._threads, self._windows
        stack = threads.read(run.thread_id, step, now_ms / 1000)
        self._pauses.note_sample(stack, monotonic_ns)
        # A window is of one thread, and has no gap.
        if windows.samples and (threads.name != windows.thread or not stack):
            self.write_window()
        if stack:
            windows.thread = threads.name
            windows.samples.append(StackSample(stack, max(0, now_ms - self._looked_ms), step))
        reported_ns = max(run.steps.last[1], run.steps.copied_ns)
        return self._stalls.is_due(now_ms / 1000, step=step, reported_ns=reported_ns, stack=stack)

    def _dump(self, run: ActiveRun) -> None:
        """The stacks go to the disk first: the rest runs other people's code, and may fail."""
        origin, step, time_ns = self._writer.origin, run.steps.current, self._looked_ns
        threads = [
            ThreadStack(name, stack, is_training=ident == self._threads.thread_id)
            for ident, name in thread_names().items()
            if (stack := self._reader.stack_of(ident))
        ]
        self._submit(
            StackDump.of(origin, run.subject, time_ns, reason="stall", step=step, threads=threads)
        )
        self._session.wait_for_disk(DISK_WAIT_S)
        with self._writer.health.guard("Asking for the workers' stacks"):
            self._on_stall()
        try:
            groups = latest_collectives()
        except Exception as error:
            self._writer.health.warn(
                "collectives",
                "Collectives are not recorded, because this torch's Flight Recorder could not be "
                f"read ({type(error).__name__}: {error}). The job goes on.",
            )
            return
        if groups:
            body = {"step": step, "groups": groups}
            self._submit(Event(origin, run.subject, time_ns, COLLECTIVES, body))
            self._session.wait_for_disk(DISK_WAIT_S)
