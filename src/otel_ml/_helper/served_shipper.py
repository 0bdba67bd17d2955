"""In the helper: runs the shipper that a job's `RemoteShipper` stands for."""

import collections
import contextlib
import itertools
import logging
import os
import queue
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from otel_ml._base.health import Health
from otel_ml._base.timing import Deadline
from otel_ml._destinations import registry
from otel_ml._destinations.latest import Gauge, LatestValues
from otel_ml._helper import gauge_pages, messages
from otel_ml._helper.messages import Message
from otel_ml._helper.relayed import RelayedEvent
from otel_ml._helper.surroundings import Surroundings
from otel_ml._ship.sender import SEND_TIMEOUT_S
from otel_ml._ship.shipper import Shipper
from otel_ml._ship.state import ShipperState
from otel_ml._storage import aws

# Not the lowest: on a machine that is full, `close` still has to meet its deadline.
NICENESS = 5
# A job whose GIL is held does not answer, and what it has written is sent all the same.
ANSWER_S = 1.0
LONGEST_AFTER_KILL_S = 60.0
RETELL_S = 0.25
MAX_UNTOLD = 1000
NEWS_PER_MESSAGE = 8
TEXT_CHARS = 1500

all_shippers: list["ServedShipper"] = []
_entering, _loading = threading.Lock(), threading.Lock()
_own = threading.local()


class ServedShipper:
    """One thread takes the job's messages, and another ships."""

    def __init__(self, line: socket.socket) -> None:
        self._line, self._is_connected = line, True
        self._surroundings: Surroundings | None = None
        self._shipper: Shipper | None = None
        self._produced, self._keys = 0, dict[str, str]()
        self._flushes: dict[int, threading.Event] = {}
        self._answers, self._questions = queue.SimpleQueue[Message | None](), itertools.count()
        # What the job has not been told. It stays here while the job does not read.
        self._news = collections.deque[tuple[object, ...]](maxlen=MAX_UNTOLD)
        self._moved: dict[str, Message] = {}  # Cursors, by their journal.
        self._last_cursor: tuple[Path, Message] | None = None
        self._told: ShipperState | None = None
        self._was_full = False
        self._telling = threading.RLock()
        all_shippers.append(self)

    def serve(self) -> None:
        """Whatever goes wrong here, the job sees the line close, and sends in another way."""
        try:
            if (request := messages.receive(self._line)) is None:
                return
            # As for a rank in a container. With no journal in sight, all would seem to be sent.
            if not os.path.isdir(request["root"]):
                return
            if not self._enter(Surroundings(*request["surroundings"])):
                messages.send(self._line, "refused")
                return
            shipper = self._shipper = self._open(request)
            threading.Thread(target=self._ship, args=[shipper], daemon=True).start()
            if not self._follow_job(shipper):
                self._is_connected = False
                self._answers.put(None)
                (done := shipper.flush()).wait(min(request["timeout_s"], LONGEST_AFTER_KILL_S))
                done.set()
        finally:
            self._leave()

    def _enter(self, own: Surroundings) -> bool:
        """A process has one environment, so it serves only jobs that agree on it."""
        with _entering:
            other = next(filter(None, (one._surroundings for one in all_shippers.copy())), None)
            if other is None:
                own.enter()
            elif own.is_like(other):
                own.join()
            else:
                return False
            self._surroundings = own
            return True

    def _leave(self) -> None:
        self._is_connected = False
        self._answers.put(None)
        with contextlib.suppress(Exception):
            if self._shipper:
                self._shipper.stop()
        with _entering:
            all_shippers.remove(self)
            if not any(one._surroundings for one in all_shippers.copy()):
                os.chdir("/")
        with self._telling:
            self._line.close()

    def _open(self, request: Message) -> Shipper:
        self._take_note(request)
        aws.key_variables.set(self._keys)
        latest = _JobsValues(self._ask, request["start_ns"])
        with _loading:  # Threads that import one library together may find it half made.
            destination = registry.open_one(request["address"], latest)
        destination.name, health = request["name"], _JobsHealth(self._news.append)
        root = Path(request["root"])
        shipper = Shipper(destination, root, health, self._ask_produced, on_change=self._tell)
        shipper.take_over(ShipperState(*request["state"]))
        return shipper

    def _ship(self, shipper: Shipper) -> None:
        _own.news = self._news
        with contextlib.suppress(OSError):
            os.nice(NICENESS)  # On Linux, of this thread alone.
        try:
            messages.send(self._line, "ready")
            shipper.run()
        finally:
            with contextlib.suppress(OSError):
                self._line.shutdown(socket.SHUT_RDWR)

    def _follow_job(self, shipper: Shipper) -> bool:
        """Returns whether it took its leave. If not, it was killed."""
        while message := self._next_message():
            self._take_note(message)
            match message["kind"]:
                case "answer":
                    self._answers.put(message)
                case "flush" if message["id"] not in self._flushes:
                    self._flush(shipper, message["id"])
                case "give_up" if done := self._flushes.get(message["id"]):
                    done.set()
                case "hurry":
                    shipper.hurry()
                case "ping":
                    messages.send(self._line, "ready")
                case "leaving":
                    return True
        return False

    def _next_message(self) -> Message | None:
        """The job may be waiting for news that did not fit, and the next round be far off."""
        while not messages.is_ready(self._line.fileno(), RETELL_S):
            if self._was_full:
                self._tell(None)
        return messages.receive(self._line)

    def _take_note(self, message: Message) -> None:
        self._produced = max(self._produced, message.get("produced", 0))
        if (keys := message.get("keys", self._keys)) != self._keys:
            self._keys.update(keys)
            for name in self._keys.keys() - keys.keys():
                del self._keys[name]

    def _flush(self, shipper: Shipper, number: int) -> None:
        def tell() -> None:
            self._flushes.pop(number, None)
            self._news.append(("flushed", number))
            self._tell(None)

        self._flushes[number] = done = RelayedEvent(tell)
        shipper.flush(done)

    def _tell(self, moved: Path | None) -> None:
        """Only what has changed, since each message wakes a thread of the job."""
        assert self._shipper
        with self._telling:
            if moved:
                cursor = self._shipper.account.cursor(moved).as_stored()
                if (moved, cursor) != self._last_cursor:
                    self._moved[str(moved)], self._last_cursor = cursor, (moved, cursor)
            state, self._was_full = self._shipper.state, False
            while self._is_connected and (self._news or self._moved or state != self._told):
                news = [self._news.popleft() for _ in range(min(len(self._news), NEWS_PER_MESSAGE))]
                cursors = dict(itertools.islice(self._moved.items(), NEWS_PER_MESSAGE))
                if not messages.send(self._line, "state", state=state, news=news, cursors=cursors):
                    self._news.extendleft(reversed(news))
                    self._was_full = True
                    return
                self._told = state
                for journal in cursors:
                    del self._moved[journal]

    def _ask_produced(self) -> int:
        self._ask("produced", ANSWER_S)
        return self._produced

    def _ask(self, what: str, timeout_s: float) -> Message | None:
        number, deadline = next(self._questions), Deadline(timeout_s)
        if self._is_connected and messages.send(self._line, "question", id=number, what=what):
            with contextlib.suppress(queue.Empty):
                while answer := self._answers.get(timeout=deadline.remaining_s):
                    if answer["id"] == number:
                        return answer
        return None


class _JobsValues(LatestValues):
    def __init__(self, ask: Callable[[str, float], Message | None], start_ns: int) -> None:
        super().__init__()
        self._ask, self.start_ns = ask, start_ns

    def gauges(self) -> Iterator[Gauge]:
        return gauge_pages.gauges_in(self._pages())

    def _pages(self) -> Iterator[str]:
        what = "gauges"
        while answer := self._ask(what, SEND_TIMEOUT_S):
            yield answer["page"]
            what = "more gauges"


class _JobsHealth(Health):
    def __init__(self, note: Callable[[tuple[object, ...]], None]) -> None:
        super().__init__()
        self._note = note

    def fail(self, key: str, message: str, *, bug: BaseException | None = None) -> None:
        trace = bug and "".join(traceback.format_exception(bug))[-TEXT_CHARS:]
        self._note(("fail", key, message[:TEXT_CHARS], trace))

    def mark_over(self, key: str) -> None:
        self._note(("over", key))


class LogRelay(logging.Handler):
    """Passes a destination's warnings on to the job that its thread works for."""

    def emit(self, record: logging.LogRecord) -> None:
        if (news := getattr(_own, "news", None)) is not None:
            news.append(("log", record.getMessage()[:TEXT_CHARS]))
