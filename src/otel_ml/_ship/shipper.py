"""The thread that carries journals to one destination."""

import collections
import functools
import random
import threading
import time
from collections.abc import Callable
from pathlib import Path

from google.protobuf.message import DecodeError

from otel_ml._base.health import Health
from otel_ml._base.secrets import scrub
from otel_ml._base.timing import begin_work, yield_gil
from otel_ml._format import decode
from otel_ml._format.layout import Signal
from otel_ml._ship.backlog import SegmentFile, find_journals, payloads
from otel_ml._ship.cursor import Cursor
from otel_ml._ship.destination import Batch, Blocked, Busy, Destination, Rejected, Retry, TooLarge

SEND_TIMEOUT_S = 10.0
FIRST_BACKOFF_S = 0.25
LONGEST_BACKOFF_S = 15.0
AWAITED_BACKOFF_S = 0.5
LONGEST_RETRY_AFTER_S = 3600.0
# Short slices keep any one step short. Rests keep a backlog from slowing them all.
REST_PER_WORK = 40
GENTLE_S = 0.25


class Shipper:
    """Sends every journal under `root`, and never gives up on one that may yet be accepted.

    `produced` gives the bytes that this process has written there, so that the size of the
    backlog is known without touching the disk, even while a send hangs. A `gentle` shipper shares
    its process with training, and drains a backlog slowly unless somebody is waiting for it.
    """

    def __init__(
        self,
        destination: Destination,
        root: Path,
        health: Health,
        produced: Callable[[], int],
        *,
        gentle: bool = False,
    ) -> None:
        self.destination = destination
        self.cursors: dict[Path, Cursor] = {}
        self.sent_bytes = self.rejected = 0
        self.error: str | None = None
        self.caught_up = False  # The outcome of the last round.
        self._root, self._health, self._produced = root, health, produced
        self._unsent = self._produced_before = 0
        self._waiters: collections.deque[threading.Event] = collections.deque()
        self._wake, self._stopped = threading.Event(), threading.Event()
        self._publish_at = 0.0
        self._gentle, self._awaited = gentle, False
        self._failed: set[str] = set()
        self._jitter = random.Random()
        name = f"otel_ml-shipper {destination.name}"
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    @property
    def waiting_bytes(self) -> int:
        if not self.destination.signals:
            return 0
        return max(0, self._unsent + self._produced() - self._produced_before)

    def start(self) -> None:
        self._thread.start()

    def flush(self) -> threading.Event:
        """An event that is set once all that is on disk now is sent, or found to be blocked."""
        done = threading.Event()
        self._waiters.append(done)
        self._wake.set()
        return done

    def stop(self) -> None:
        """A send that hangs is left to its timeout, on a daemon thread."""
        self._stopped.set()
        self._wake.set()
        self.destination.close()

    def join(self, timeout_s: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout_s)

    def cursor(self, journal: Path) -> Cursor:
        if journal not in self.cursors:
            to = self.destination
            self.cursors[journal] = Cursor(journal, to.name, remembers=to.remembers)
            self.cursors[journal].load()
        return self.cursors[journal]

    def _run(self) -> None:
        # First requests are the dearest, so destinations do not make them at the same moment.
        pause = min(self.destination.interval_s, self._jitter.uniform(0.3, 1.0))
        backoff = FIRST_BACKOFF_S
        waiters: list[threading.Event] = []
        while True:
            self._wake.wait(pause)
            self._wake.clear()
            if self._stopped.is_set():
                return
            waiters += [self._waiters.popleft() for _ in range(len(self._waiters))]
            obstacles = [Retry("an unexpected error")]
            with self._health.guard(f"Sending to {self.destination.name}"):
                self._awaited = bool(waiters)
                begin_work(gentle_s=GENTLE_S if self._gentle and not waiters else 0)
                obstacles = self._round()
            self.caught_up = not obstacles
            if all(isinstance(obstacle, Blocked) for obstacle in obstacles):
                for done in waiters:
                    done.set()
                waiters = []
            if not obstacles:
                pause, backoff = self.destination.interval_s, FIRST_BACKOFF_S
                continue
            pause = min(backoff, AWAITED_BACKOFF_S) if waiters else backoff
            pause *= self._jitter.uniform(0.75, 1.25)
            backoff = min(2 * backoff, LONGEST_BACKOFF_S)
            # Not even a flush cuts short a wait that the server asked for.
            if asked_s := min(max(o.after_s for o in obstacles), LONGEST_RETRY_AFTER_S):
                self._stopped.wait(asked_s)
                pause = max(0.0, pause - asked_s)

    def _round(self) -> list[Retry]:
        """Send what there is, and return what stood in the way."""
        obstacles: dict[str, Retry] = {}
        produced = self._produced()
        try:
            journals = find_journals(self._root) if self.destination.signals else {}
        except OSError as error:
            journals, obstacles["disk"] = {}, Blocked(f"cannot read the journal: {error}")
        self.cursors = {path: cursor for path, cursor in self.cursors.items() if path in journals}
        behind = {path: self._bytes_behind(path, files) for path, files in journals.items()}
        self._unsent, self._produced_before = sum(behind.values()), produced
        busy = False
        for path in (path for path, size in behind.items() if size):
            with self.cursor(path).claim() as free:
                busy = busy or not free
                for signal in self.destination.signals if free else ():
                    # A backend may take logs and refuse traces: only an outage stops the round.
                    if signal not in obstacles and not _is_outage(obstacles):
                        self._ship(path, signal, journals[path], obstacles)
            self._unsent -= behind[path] - self._bytes_behind(path, journals[path])
        # A Collector whose archive is down refuses history, and may still take the latest values.
        hold = any(o.after_s or not isinstance(o, Busy | Blocked) for o in obstacles.values())
        failure = None if hold or self._stopped.is_set() else self._publish(self._awaited)
        if failure and not isinstance(failure, Blocked):
            obstacles["latest"] = failure
        if first := next(iter(obstacles.values()), failure):
            self._fail(first)
        else:
            self._recover()
        return [*obstacles.values(), *([Retry("another process is sending")] if busy else [])]

    def _bytes_behind(self, path: Path, files: list[SegmentFile]) -> int:
        places, signals = self.cursor(path).places, self.destination.signals
        return sum(f.bytes_after(places[f.signal]) for f in files if f.signal in signals)

    def _ship(
        self, path: Path, signal: Signal, files: list[SegmentFile], obstacles: dict[str, Retry]
    ) -> None:
        cursor, most = self.cursor(path), self.destination.batch_bytes
        try:
            for file in files:
                if file.signal != signal or not file.bytes_after(cursor.places[signal]):
                    continue
                damaged = functools.partial(self._damaged, file.path)
                began = time.thread_time()
                for payload, place in payloads(file, cursor.places[signal], most, damaged):
                    if self._stopped.is_set():
                        raise Retry("time ran out")
                    # Send first, then move the cursor. A crash in between repeats a batch,
                    # which readers discard; the other order would leave a hole.
                    try:
                        if payload:
                            self._send(Batch(signal, payload))
                    except DecodeError:
                        damaged(place.member, "what comes before is not valid OTLP")
                    yield_gil()
                    cursor.advance(signal, place)
                    if len(payload) > most / 2:
                        self._between_batches(time.thread_time() - began)
                    began = time.thread_time()
        except Retry as obstacle:
            obstacles[signal] = obstacle
        except decode.NewerFormat as error:
            obstacles[signal] = Blocked(f"cannot send {path}: {error}")
        except OSError as error:
            obstacles[signal] = Blocked(f"cannot read the journal: {error}")

    def _between_batches(self, worked_s: float) -> None:
        self._publish(False)  # Latest values do not wait for the past.
        if self._gentle and not self._awaited:
            awaited = self._wake.wait(REST_PER_WORK * worked_s)
            begin_work(gentle_s=0 if awaited else GENTLE_S)

    def _send(self, batch: Batch) -> None:
        try:
            self.destination.send(batch, SEND_TIMEOUT_S)
            self.sent_bytes += len(batch.payload)
        except Rejected as refusal:
            request = decode.REQUESTS[batch.signal].FromString(batch.payload)
            count = sum(map(len, decode.item_lists(batch.signal, request)))
            if isinstance(refusal, TooLarge) and count > 1:
                self._send(batch.part(0, count // 2))
                self._send(batch.part(count // 2, count))
                return
            self.rejected += count if refusal.count is None else refusal.count
            self._health.fail(
                f"rejected:{self.destination.name}",
                f"{self.destination.name} rejected data: {refusal}. It is still in the journal, "
                "and `otel-ml sync --from-start` sends it again.",
            )

    def _publish(self, awaited: bool) -> Retry | None:
        every_s = self.destination.publish_interval_s
        if every_s is None or not (awaited or time.monotonic() >= self._publish_at):
            return None
        try:
            self.destination.publish(SEND_TIMEOUT_S)
        except (Blocked, Rejected) as error:
            self._publish_at = time.monotonic() + every_s
            return Blocked(f"latest values were refused: {error}")
        except Retry as error:
            return error
        self._publish_at = time.monotonic() + every_s
        return None

    def _fail(self, obstacle: Retry) -> None:
        if not self._stopped.is_set():
            self.error, name = scrub(str(obstacle)).rstrip("."), self.destination.name
            key = f"send:{isinstance(obstacle, Blocked)}:{name}"
            self._health.fail(key, f"Cannot send to {name}: {self.error}. The data waits on disk.")
            self._failed.add(key)

    def _recover(self) -> None:
        self.error = None
        while self._failed:
            self._health.mark_over(self._failed.pop())

    def _damaged(self, path: str, offset: int, why: str) -> None:
        self._health.fail(f"damaged:{path}", f"{path} is damaged at byte {offset}: {why}.")


def _is_outage(obstacles: dict[str, Retry]) -> bool:
    return not all(isinstance(obstacle, Blocked) for obstacle in obstacles.values())
