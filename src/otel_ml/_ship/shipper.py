"""The thread that carries journals to one destination."""

import collections
import contextlib
import functools
import random
import threading
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from opentelemetry import context

from otel_ml._base.health import Health
from otel_ml._base.timing import begin_work, yield_gil
from otel_ml._format import decode
from otel_ml._format.layout import Signal, is_media_journal
from otel_ml._ship.account import Account, Journals
from otel_ml._ship.backlog import SegmentFile, find_journals, payloads
from otel_ml._ship.backoff import Backoff
from otel_ml._ship.cursor import Place
from otel_ml._ship.destination import Batch, Blocked, Busy, Destination, Rejected, Retry
from otel_ml._ship.follower import Follower
from otel_ml._ship.sender import SEND_TIMEOUT_S, Progress, Sender
from otel_ml._ship.state import ShipperState
from otel_ml._ship.trouble import Trouble

# Short slices keep any one step short. Rests keep a backlog from slowing them all.
REST_PER_WORK = 40
GENTLE_S = 0.25


class _Elsewhere(Retry):
    """Another process is sending the same data, which is no fault."""


class Shipper:
    """Sends every journal under `root`, and never gives up on one that may yet be accepted.

    `produced` gives the bytes that the job has written there, so that the size of the
    backlog is known without touching the disk, even while a send hangs. A `gentle` shipper shares
    its process with training, and drains a backlog slowly unless somebody is waiting for it.
    `on_change` is called when `state` may have changed, with the journal if its cursor has.
    """

    def __init__(
        self,
        destination: Destination,
        root: Path,
        health: Health,
        produced: Callable[[], int],
        *,
        gentle: bool = False,
        on_change: Callable[[Path | None], None] = lambda _: None,
    ) -> None:
        self.destination = destination
        self.signals, self.keeps_history = destination.signals, destination.keeps_history
        self.sender, self.trouble = Sender(destination), Trouble(destination.name, health)
        self.account = Account(destination, root)
        self.refusals = 0  # How often this process was refused.
        self.served: set[Path] = set()  # The journals whose cursors it has moved.
        self.caught_up = False  # The outcome of the last round.
        self._root, self._health, self._produced = root, health, produced
        self._on_change = on_change
        self._waiters: collections.deque[threading.Event] = collections.deque()
        self._served_waiters: list[threading.Event] = []
        self._wake, self._stopped = threading.Event(), threading.Event()
        self._publish_at = 0.0
        self._gentle, self._hurried = gentle, False
        self._jitter = random.Random()
        # Apart, so that a backend which takes logs and refuses the rest gets them without delay.
        self._history = {signal: Backoff(self._jitter) for signal in self.signals}
        self._latest = Backoff(self._jitter)
        self._media = Backoff(self._jitter)  # Apart, so that a refused image delays no number.
        self._has_more_media, self._media_rest_ends = False, 0.0
        name = f"otel_ml-shipper {destination.name}"
        self._thread = threading.Thread(target=self.run, name=name, daemon=True)

    @property
    def state(self) -> ShipperState:
        others_waiting, own_sent = self.account.unsent()
        return ShipperState(
            sent_bytes=self.sender.sent_bytes,
            others_waiting_bytes=others_waiting,
            own_sent_bytes=own_sent,
            rejected=self.account.rejected,
            beyond_repair=self.account.beyond_repair,
            refusals=self.refusals,
            caught_up=self.caught_up,
            error=self.trouble.error,
        )

    def take_over(self, state: ShipperState) -> None:
        """Before it runs: go on with the counts and the trouble of one that is gone."""
        self.sender.sent_bytes, self.refusals = state.sent_bytes, state.refusals
        self.trouble.error = state.error

    def start(self) -> None:
        self._thread.start()

    def wait_until_ready(self, timeout_s: float) -> None:
        """It is from the start."""

    def flush(self, done: threading.Event | None = None) -> threading.Event:
        """An event that is set once all that is on disk now is sent, or found to be blocked.

        Whoever stops waiting sets it too: until then, failures are retried at short pauses.
        """
        done = done or threading.Event()
        self._waiters.append(done)
        self._wake.set()
        return done

    def hurry(self) -> None:
        """Send without waiting for the interval. It does not cut a backoff short."""
        self._hurried = True
        self._wake.set()

    def stop(self) -> None:
        """A send that hangs is left to its timeout, on a daemon thread."""
        self._stopped.set()
        self._wake.set()
        self.destination.close()

    def join(self, timeout_s: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout_s)

    def lacks(
        self, journal: Path, signal: Signal, number: int, size: int
    ) -> tuple[int, int] | None:
        cursor = self.account.cursors.get(journal)
        return cursor.lacks(signal, number, size) if cursor else None

    def in_child(self) -> Follower:
        return Follower(self.destination.name, self.signals, keeps_history=self.keeps_history)

    @property
    def _is_awaited(self) -> bool:
        return not all(done.is_set() for done in self._served_waiters)

    def run(self) -> None:
        """Until `stop`. In place of `start`, for a caller that has a thread to give."""
        # As in OTel's own exporters: an instrumented HTTP client must not trace our requests.
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        # First requests are the dearest, so destinations do not make them at the same moment.
        pause = min(self.destination.interval_s, self._jitter.uniform(0.3, 1.0))
        backoffs = [*self._history.values(), self._media, self._latest]
        while True:
            self._wake.wait(pause)
            self._wake.clear()
            if self._stopped.is_set():
                return
            self._served_waiters += [self._waiters.popleft() for _ in range(len(self._waiters))]
            self._served_waiters = [done for done in self._served_waiters if not done.is_set()]
            began, awaited = time.monotonic(), self._is_awaited
            hurried, self._hurried = self._hurried, False
            if hurried or awaited:
                self._media_rest_ends = 0.0
            begin_work(gentle_s=GENTLE_S if self._gentle and not (awaited or hurried) else 0)
            self._round(awaited)
            obstacles = [backoff.obstacle for backoff in backoffs if backoff.obstacle]
            refusal = self._latest.obstacle if isinstance(self._latest.obstacle, Blocked) else None
            self.caught_up = all(obstacle is refusal for obstacle in obstacles)
            self.caught_up &= not self._has_more_media
            self._on_change(None)
            if self._has_more_media:
                pause = 0.0
                continue
            if all(isinstance(obstacle, Blocked) for obstacle in obstacles):
                for done in self._served_waiters:
                    done.set()
            pause = min(self._pause_for(backoff, began) for backoff in backoffs)

    def _pause_for(self, backoff: Backoff, round_began: float) -> float:
        # Nobody waits for what is blocked, so a flush does not make it due again and again.
        due = backoff.due(self._is_awaited and not isinstance(backoff.obstacle, Blocked))
        # One that was due in this round either went well, or waits behind another's outage.
        if due <= round_began:
            return self.destination.interval_s
        return max(0.0, min(self.destination.interval_s, due - time.monotonic()))

    def _round(self, awaited: bool) -> None:
        """Try whatever is due, and note what stood in the way."""
        listing = functools.cache(self._list)
        tried, has_one_server = False, self.destination.has_one_server
        next_round, self._has_more_media = time.monotonic() + self.destination.interval_s, False
        for signal, backoff in self._history.items():
            if time.monotonic() >= backoff.due(awaited):
                tried |= self._try(backoff, functools.partial(self._ship_all, signal, listing))
            is_down = backoff.obstacle and not isinstance(backoff.obstacle, Blocked | _Elsewhere)
            if is_down and has_one_server:
                break
        found = (backoff.obstacle for backoff in self._history.values())
        faults = [one for one in found if one and not isinstance(one, _Elsewhere)]
        # A Collector whose archive is down refuses history, and may still take the latest values.
        is_up = all(isinstance(fault, Busy | Blocked) and not fault.after_s for fault in faults)
        if is_up or not has_one_server:
            tried |= self._publish_if_due(awaited)
        logs = self._history.get("logs")
        if logs is None or logs.obstacle:
            self._media.note(None)  # What holds up the numbers holds up these.
        elif time.monotonic() >= self._media.due(awaited):
            tried |= self._try(self._media, lambda: self._ship_media(listing, next_round))
        if self._media.obstacle and not isinstance(self._media.obstacle, _Elsewhere):
            faults.append(self._media.obstacle)
        if self._stopped.is_set():
            return
        if self.refusals and not self.account.rejected:  # Another process has sent it again.
            self.trouble.nothing_rejected()
        if not (fault := next(iter(faults), self._latest.obstacle)):
            self.trouble.can_send()
        elif tried:
            self.trouble.cannot_send(fault, data_waits=bool(faults))

    def _try(self, backoff: Backoff, attempt: Callable[[], None]) -> bool:
        """Returns whether it failed."""
        obstacle: Retry | None = Retry("an unexpected error")
        with self._health.guard(f"Sending to {self.destination.name}"):
            try:
                attempt()
                obstacle = None
            except Retry as error:
                obstacle = error
        backoff.note(obstacle)
        return obstacle is not None

    def _list(self) -> Journals:
        produced = self._produced()
        try:
            journals = find_journals(self._root)
        except OSError as error:
            raise Blocked(f"cannot read the journal: {error}") from None
        self.account.take_listing(journals, produced)
        self._on_change(None)
        return journals

    def _ship_all(self, signal: Signal, listing: Callable[[], Journals]) -> None:
        for _ in self._requests(signal, listing(), of_media=False):
            pass

    def _ship_media(self, listing: Callable[[], Journals], next_round: float) -> None:
        """Stops after any request once the numbers are due again, and goes on after them."""
        with contextlib.closing(self._requests("logs", listing(), of_media=True)) as requests:
            while self._rest_from_media(until=next_round):
                began = time.thread_time()
                if next(requests, None) is None:
                    return
                rest_s = REST_PER_WORK * (time.thread_time() - began)
                self._media_rest_ends = time.monotonic() + rest_s
                if self._wake.is_set() or time.monotonic() >= next_round:
                    break
        self._has_more_media = True

    def _rest_from_media(self, *, until: float) -> bool:
        """Returns whether the rest is over. If not, it goes on in the next round."""
        if not self._gentle or self._is_awaited or time.monotonic() >= self._media_rest_ends:
            return True
        woken = self._wake.wait(max(0.0, min(self._media_rest_ends, until) - time.monotonic()))
        begin_work(gentle_s=GENTLE_S)
        return not woken and self._media_rest_ends <= until

    def _requests(
        self, signal: Signal, journals: Journals, *, of_media: bool
    ) -> Generator[Progress, None, None]:
        """Yields after each. Raises Retry. A busy or unreadable journal holds up no other."""
        passed_over: Retry | None = None
        for path, files in journals.items():
            if not self.account.is_behind(path, signal) or is_media_journal(path.name) != of_media:
                continue
            recount = functools.partial(self._recount, path, signal, files)
            try:
                with self.account.cursor(path).claim() as free:
                    if not free:
                        passed_over = _Elsewhere("another process is sending")
                        continue
                    recount()  # Another process may have moved the cursor.
                    for file in (file for file in files if file.signal == signal):
                        for progress in self._ship(path, file):
                            self._advance(path, signal, progress)
                            recount()
                            yield progress
            except decode.NewerFormat as error:
                passed_over = Blocked(f"cannot send {path}: {error}")
            except OSError as error:
                passed_over = Blocked(f"cannot read the journal: {error}")
        if passed_over:
            raise passed_over

    def _recount(self, journal: Path, signal: Signal, files: list[SegmentFile]) -> None:
        self.account.recount(journal, signal, files)
        self._on_change(journal)

    def _ship(self, journal: Path, file: SegmentFile) -> Iterator[Progress]:
        """Yields after each request, for the cursor to be moved.

        A crash in between repeats a batch, which readers discard. The other order leaves a hole.
        """
        places, most = self.account.cursor(journal).places, self.sender.batch_bytes
        if not file.bytes_after(start := places[file.signal]):
            return
        start = start if start.segment == file.number else Place(file.number)
        damaged = functools.partial(self._damaged, file.path)
        began = time.thread_time()
        for payload, end in payloads(file, start, most, damaged):
            self._raise_if_stopped()
            try:
                for progress in self.sender.send(Batch(file.signal, payload), start, end):
                    yield progress
                    self._raise_if_stopped()
            except DecodeError:
                damaged(end.member, "what comes before is not valid OTLP")
                yield Progress(end)
            start = places[file.signal]
            if len(payload) > most / 2 and not is_media_journal(journal.name):
                self._between_batches(time.thread_time() - began)
            began = time.thread_time()

    def _advance(self, journal: Path, signal: Signal, progress: Progress) -> None:
        yield_gil()
        self.account.cursor(journal).advance(signal, progress.place, progress.rejection)
        self.served.add(journal)
        if progress.rejection:
            self.refusals += 1
            self.trouble.rejected(progress.why_rejected)

    def _raise_if_stopped(self) -> None:
        if self._stopped.is_set():
            raise Retry("time ran out")

    def _between_batches(self, worked_s: float) -> None:
        self._publish_if_due(False)  # Latest values do not wait for the past.
        if self._gentle and not self._is_awaited:
            woken = self._wake.wait(REST_PER_WORK * worked_s)
            begin_work(gentle_s=0 if woken else GENTLE_S)

    def _publish_if_due(self, awaited: bool) -> bool:
        """Returns whether it was tried and failed."""
        every_s = self.destination.publish_interval_s
        due = max(self._latest.due(awaited), 0.0 if awaited else self._publish_at)
        if every_s is None or time.monotonic() < due or self._stopped.is_set():
            return False
        failed = self._try(self._latest, self._publish)
        if not failed or isinstance(self._latest.obstacle, Blocked):
            self._publish_at = time.monotonic() + every_s
        return failed

    def _publish(self) -> None:
        try:
            self.destination.publish(SEND_TIMEOUT_S)
        except (Blocked, Rejected) as error:
            raise Blocked(f"latest values were refused: {error}") from None

    def _damaged(self, path: str, offset: int, why: str) -> None:
        self._health.fail(f"damaged:{path}", f"{path} is damaged at byte {offset}: {why}.")
