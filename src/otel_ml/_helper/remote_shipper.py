"""Stands for a shipper that runs in a helper, and runs it here if no helper will."""

import contextlib
import itertools
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from otel_ml._base.errors import Error
from otel_ml._base.health import Health, log
from otel_ml._base.secrets import scrub
from otel_ml._base.timing import GENTLE_S, begin_work
from otel_ml._destinations import registry
from otel_ml._destinations.latest import LatestValues
from otel_ml._format.layout import Signal
from otel_ml._helper import gauge_pages, messages, shipping_helpers
from otel_ml._helper.messages import HelperFolder, Message
from otel_ml._helper.relayed import RelayedEvent
from otel_ml._helper.surroundings import Surroundings, current_keys
from otel_ml._ship.cursor import Cursor
from otel_ml._ship.delivery import AnyShipper
from otel_ml._ship.destination import Blocked, Destination
from otel_ml._ship.follower import Follower
from otel_ml._ship.shipper import Shipper
from otel_ml._ship.state import ShipperState
from otel_ml._ship.trouble import Trouble
from otel_ml._storage import aws

# A silent helper is woken at each look, is later asked for a sign of life, and at last replaced.
# Looks are counted, and not seconds, since a scheduler may suspend both processes together.
LOOK_S = 2.0
LOOKS_BEFORE_PING, LOOKS_BEFORE_KILL = 4, 15
# The job sends once this many helpers in a row are lost that neither sent anything nor lived long.
MAX_LOSSES, LONG_LIFE_S = 3, 60.0
RETRY_S = 60.0  # While neither a helper nor the job can send.


class HelperBug(Exception):
    """Its message is the traceback of an exception in the helper."""


def shipper_for_job(
    latest: LatestValues,
    timeout_s: float,
    destination: Destination,
    root: Path,
    health: Health,
    produced: Callable[[], int],
) -> AnyShipper:
    if destination.address is None:
        return Shipper(destination, root, health, produced, gentle=True)
    return RemoteShipper(destination, root, health, produced, latest=latest, timeout_s=timeout_s)


class RemoteShipper:
    """Has `Shipper`'s interface. Its thread sleeps until the helper has news or a question.

    If this process is killed, the helper goes on sending for `timeout_s`. `surroundings` are
    given by a process that sends on another's behalf, and so is `state`, which holds until a
    sender has looked at the journals.
    """

    def __init__(
        self,
        destination: Destination,
        root: Path,
        health: Health,
        produced: Callable[[], int],
        *,
        latest: LatestValues,
        timeout_s: float,
        surroundings: Surroundings | None = None,
        state: ShipperState | None = None,
    ) -> None:
        self.destination, self.surroundings = destination, surroundings or Surroundings.now()
        self.signals, self.keeps_history = destination.signals, destination.keeps_history
        self._root, self._health, self._produced = root, health, produced
        self._latest, self._timeout_s = latest, timeout_s
        self._is_own = surroundings is None
        self._state, self._cursors = state or ShipperState(), dict[Path, Cursor]()
        self._pages: Iterator[str] = iter(())
        self._flushes: dict[int, threading.Event] = {}
        self._numbers = itertools.count()
        self._ready, self._stopped = threading.Event(), threading.Event()
        self._retry = threading.Event()
        self._refused: list[HelperFolder] = []
        self._losses, self._was_full = 0, False
        # Held to change who ships, and by whoever must not miss that.
        self._changing = threading.RLock()
        self._line: socket.socket | None = None
        self._helper: HelperFolder | None = None
        self._pid: int | None = None
        self._local: Shipper | None = None
        name = f"otel_ml-shipper {destination.name}"
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    @property
    def state(self) -> ShipperState:
        return self._local.state if self._local else self._state

    def start(self) -> None:
        # Not on the thread: a child that the job forked meanwhile would hold `subprocess`'s pipe.
        self._find_sender()
        self._thread.start()

    def wait_until_ready(self, timeout_s: float) -> None:
        self._ready.wait(timeout_s)

    def flush(self) -> threading.Event:
        number = next(self._numbers)

        def give_up() -> None:
            if self._flushes.pop(number, None):
                self._send("give_up", id=number)

        with self._changing:
            self._flushes[number] = done = RelayedEvent(give_up)
            self._ask_for_flush(number, done)
            if self._line:
                self._signal(signal.SIGCONT)
        self._retry.set()
        return done

    def hurry(self) -> None:
        if self._local:
            self._local.hurry()
        self._send("hurry")

    def stop(self) -> None:
        with self._changing:
            self._stopped.set()
            self._retry.set()
            if self._local:
                self._local.stop()
            if line := self._line:
                self._send("leaving")
                with contextlib.suppress(OSError):
                    line.shutdown(socket.SHUT_WR)
        self.destination.close()

    def join(self, timeout_s: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout_s)

    def lacks(
        self, journal: Path, signal: Signal, number: int, size: int
    ) -> tuple[int, int] | None:
        """Not from the stored cursor: the disk may be full, or the folder deleted."""
        if self._local:
            return self._local.lacks(journal, signal, number, size)
        cursor = self._cursors.get(journal)
        return cursor.lacks(signal, number, size) if cursor else None

    def in_child(self) -> Follower:
        return Follower(self.destination.name, self.signals, keeps_history=self.keeps_history)

    # Who ships

    def _run(self) -> None:
        while not self._stopped.is_set() or self._line:
            if self._local:
                self._local.run()
            elif line := self._line:
                self._follow(line)
                self._find_sender()
            else:
                self._retry.wait(RETRY_S)
                self._losses = MAX_LOSSES - 1
                self._find_sender()

    def _follow(self, line: socket.socket) -> None:
        began, sent_bytes, is_lost = time.monotonic(), self._state.sent_bytes, True
        with self._health.guard(f"Following the helper that sends to {self._name}"):
            is_lost = self._listen(line)
        with self._changing:
            self._line = self._pid = None
            line.close()
        if self._state.sent_bytes > sent_bytes or time.monotonic() - began > LONG_LIFE_S:
            self._losses = 0
        self._losses += is_lost

    def _find_sender(self) -> None:
        self._retry.clear()
        if self._stopped.is_set():
            return
        if self._losses < MAX_LOSSES:
            with contextlib.suppress(OSError):
                return self._hand_over()
        try:
            self._ship_here()
        except Exception as error:
            trouble = Trouble(self._name, self._health)
            trouble.cannot_send(Blocked(str(error)), data_waits=True)
            self._state = self._state._replace(error=trouble.error, caught_up=False)
            for done in self._flushes.copy().values():  # Nobody waits for what is blocked.
                done.set()
        self._ready.set()

    def _hand_over(self) -> None:
        """Raises OSError."""
        helper, line = shipping_helpers.connect(self._refused)
        is_sent = messages.send(
            line,
            "open",
            address=self.destination.address,
            name=self._name,
            root=str(self._root),
            surroundings=self.surroundings,
            timeout_s=self._timeout_s,
            start_ns=self._latest.start_ns,
            state=self._state,
            **self._changeable(),
        )
        if not is_sent:
            line.close()
            raise OSError("the helper does not take the request")
        with self._changing:
            self._helper, self._line = helper, line
            self._go_on()

    def _ship_here(self) -> None:
        if self.surroundings.leads_elsewhere_than(Surroundings.now()):
            raise Error(
                "no helper process can send it, and this process's AWS, OTLP or proxy variables "
                "have changed since init(), or name files in a directory that it has left"
            )
        if not self._is_own:
            aws.key_variables.set(self.surroundings.settings)
        destination = registry.open_one(self.destination.address, self._latest)
        destination.name = self._name
        local = Shipper(destination, self._root, self._health, self._produced, gentle=True)
        local.take_over(self._state)
        with self._changing:
            self._local = local
            self._go_on()

    def _go_on(self) -> None:
        """Tell a new sender what the last one was told."""
        for number, done in self._flushes.copy().items():
            self._ask_for_flush(number, done)
        if self._stopped.is_set():
            self.stop()

    def _ask_for_flush(self, number: int, done: threading.Event) -> None:
        if self._local:
            self._local.flush(done)
        else:
            self._send("flush", id=number, **self._changeable())

    # The line

    @property
    def _name(self) -> str:
        return self.destination.name

    def _send(self, kind: str, **fields: Any) -> None:
        if (line := self._line) and not messages.send(line, kind, **fields):
            self._was_full = True

    def _changeable(self) -> Message:
        keys = current_keys() if self._is_own else self.surroundings.settings
        return {"produced": self._produced(), "keys": keys}

    def _signal(self, number: int) -> None:
        """On our own thread, or with `_changing` held: the number must be this helper's."""
        assert self._helper
        if self._pid is None or number != signal.SIGCONT:
            self._pid = shipping_helpers.pid_of(self._helper)
        with contextlib.suppress(OSError):
            if pid := self._pid:
                os.kill(pid, number)

    def _listen(self, line: socket.socket) -> bool:
        """Returns True once the helper is gone, and False if it will not serve us."""
        assert self._helper
        looks = 0
        while looks < LOOKS_BEFORE_KILL:
            if messages.is_ready(line.fileno(), LOOK_S):
                if (message := messages.receive(line)) is None:
                    return True
                if message["kind"] == "refused":
                    self._refused.append(self._helper)
                    return False
                looks = 0
                getattr(self, f"_on_{message['kind']}")(message)
                self._repeat_flushes()
                continue
            self._signal(signal.SIGCONT)
            if self._stopped.is_set():
                return True
            if (looks := looks + 1) >= LOOKS_BEFORE_PING:
                self._send("ping")
        self._refused.append(self._helper)
        self._signal(signal.SIGKILL)  # It may hold the claim on a cursor.
        return True

    def _repeat_flushes(self) -> None:
        """A line fills up while the helper is suspended."""
        if self._was_full:
            self._was_full = False
            for number, done in self._flushes.copy().items():
                self._ask_for_flush(number, done)

    def _on_ready(self, message: Message) -> None:
        self._ready.set()

    def _on_question(self, message: Message) -> None:
        page = ""
        if message["what"] != "produced":
            begin_work(gentle_s=0 if self._flushes else GENTLE_S)
            if message["what"] == "gauges":
                self._pages = gauge_pages.pages_of(self._latest.gauges())
            page = next(self._pages, "")
        self._send("answer", id=message["id"], page=page, **self._changeable())

    def _on_state(self, message: Message) -> None:
        if self._stopped.is_set():  # The job is telling how things stood when it gave up.
            return
        for path, stored in message["cursors"].items():
            if (journal := Path(path)) not in self._cursors:
                self._cursors[journal] = Cursor(journal, self._name, remembers=False)
            self._cursors[journal].catch_up(stored)
        state = ShipperState(*message["state"])
        self._state = state._replace(error=state.error and scrub(state.error))
        for kind, subject, *details in message["news"]:
            if kind == "fail":
                text, trace = details
                self._health.fail(subject, text, bug=HelperBug(trace) if trace else None)
            elif kind == "over":
                self._health.mark_over(subject)
            elif kind == "log":
                log.warning("%s", subject)
            elif done := self._flushes.pop(subject, None):
                done.set()
