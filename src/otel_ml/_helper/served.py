"""In the helper: one process, from when it connects until it has left or ended."""

import contextlib
import os
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any

from otel_ml._helper import dumps, endings, messages, pump
from otel_ml._helper.compactions import Compactions
from otel_ml._helper.dumps import DumpFile
from otel_ml._helper.messages import BEAT_S, HelperFolder, Message
from otel_ml._helper.printed import PrintedOutput
from otel_ml._helper.pump import Tap
from otel_ml._helper.witness import Witness
from otel_ml._model.process_exit import ExitStatus
from otel_ml._model.stacks import CodeLine, DumpReason, ThreadStack

TICK_S = 0.1
# No Python thread has run for this long. Each further dump waits twice as long as the last.
GIL_HELD_S = 5.0
LONGEST_GAP_S = 3600.0
WORKER_ANSWERS_S = 1.0

all_served: list["ServedProcess"] = []
compactions = Compactions(is_shipping=lambda: any(one._is_ending for one in all_served.copy()))


class ServedProcess:
    """Its thread does all the waiting, so one that is stuck holds up no other."""

    def __init__(self, connection: socket.socket, folder: HelperFolder) -> None:
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self._connection, self._folder = connection, folder
        self._process = endings.ProcessHandle(struct.unpack("3i", peer)[0])
        self._hang_up = endings.HangUp(connection)
        self._memory_kills = endings.memory_kills_of(self._process.pid)
        self._witness = Witness()
        self._output = PrintedOutput(self._witness.line)
        self._dumps: DumpFile | None = None
        self._beat: Message = {}
        self._silent_s, self._dump_after_s = 0.0, GIL_HELD_S
        self._is_connected, self._has_left, self._has_exited = True, False, False
        self._stacks_came, self._stacks = threading.Event(), list[ThreadStack]()
        all_served.append(self)

    def run(self) -> None:
        try:
            while self._is_connected and not self._has_left and not self._process.has_ended:
                try:
                    self._serve()
                except Exception:  # It costs a record. To hang up would say that the helper died.
                    time.sleep(TICK_S)
            while self._is_connected and self._take_message(0):
                pass
            if not self._has_left:
                self._see_end()
        finally:
            with contextlib.suppress(Exception):
                self._finish()
            compactions.end(self)
            all_served.remove(self)

    def _serve(self) -> None:
        began, began_ns = time.monotonic(), time.time_ns()
        heard = self._take_message(TICK_S if self._output else BEAT_S)
        while self._take_message(0):
            pass
        self._output.make_lines(began_ns)  # All changes of trial up to then have been heard.
        # Asking the system takes longer than all else in a tick, and beats come once a second.
        if heard or (self._silent_s > 1.5 * BEAT_S and self._process.is_suspended):
            self._silent_s, self._dump_after_s = 0.0, GIL_HELD_S
            return
        # Bounded, since a scheduler may have suspended the helper along with the job.
        self._silent_s += min(time.monotonic() - began, 2 * BEAT_S)
        if self._silent_s > self._dump_after_s and self._witness.wants("stacks"):
            self._dump_after_s += min(self._dump_after_s, LONGEST_GAP_S)
            self._witness.dump("gil", self._beat.get("step"), self._stacks_by_signal())
            self._dump_workers()
            self._in_background(self._witness.ship)

    def _take_message(self, timeout_s: float) -> bool:
        if not self._is_connected or not messages.is_ready(self._connection.fileno(), timeout_s):
            return False
        if (message := messages.receive(self._connection)) is None:
            self._is_connected = False
            return False
        getattr(self, f"_on_{message['kind']}")(message)
        return True

    def _reply(self, request: Message, **fields: Any) -> None:
        messages.send(self._connection, "reply", id=request.get("id", ""), **fields)

    def _in_background(self, work: Callable[[], object]) -> None:
        threading.Thread(target=work, daemon=True).start()

    # Messages, by their kind

    def _on_beat(self, message: Message) -> None:
        self._beat = message
        self._reply(message, pid=os.getpid())
        self._memory_kills.look()
        if "state" in message:
            self._on_state(message)

    def _on_state(self, message: Message) -> None:
        self._witness.follow(message["state"])

    def _on_dumps(self, message: Message) -> None:
        pid, (fd,) = self._process.pid, message["fds"]
        self._dumps = DumpFile(fd, pid, message["thread"], message["signal"])

    def _on_console(self, message: Message) -> None:
        (reading, writing, sink), stream = message["fds"], message["stream"]

        def on_broken() -> None:
            messages.send(self._connection, "broken", stream=stream)

        pump.attach(tap := Tap(reading, on_broken), writing, sink)
        self._output.add(tap, stream, message["secrets"])

    def _on_compact(self, message: Message) -> None:
        compactions.begin(self, message)

    def _on_stalled(self, message: Message) -> None:
        self._dump_workers()

    def _on_stacks(self, message: Message) -> None:
        self._stacks = [
            ThreadStack(name, [CodeLine(*frame) for frame in frames], is_training)
            for name, frames, is_training in message["threads"]
        ]
        self._stacks_came.set()

    def _on_drain(self, message: Message) -> None:
        self._output.drain()
        self._reply(message)

    def _on_flush(self, message: Message) -> None:
        self._output.close()
        self._witness.close()
        self._reply(message)

    def _on_exiting(self, message: Message) -> None:
        self._has_exited = True

    def _on_leaving(self, message: Message) -> None:
        self._has_left = True

    def _on_settle(self, message: Message) -> None:
        """`otel-ml run` waits until all is recorded of the processes that have ended."""

        def wait() -> None:
            while any(one._is_ending for one in all_served.copy()):
                time.sleep(0.01)
            self._reply(message, unsent=_unsent.copy())

        self._in_background(wait)

    # Stacks

    def _stacks_by_signal(self) -> list[ThreadStack]:
        return self._parse(self._dumps.take_now()) if self._dumps else []

    def _parse(self, text: str) -> list[ThreadStack]:
        return dumps.threads_in(text, self._beat.get("threads", {}), self._beat.get("training"))

    def _dump_workers(self) -> None:
        pid = self._process.pid
        workers = [one for one in all_served.copy() if one._beat.get("worker_of") == pid]
        for worker in workers:
            worker._stacks_came.clear()
            messages.send(worker._connection, "dump")
        until = time.monotonic() + WORKER_ANSWERS_S
        for worker in workers:
            came = worker._stacks_came.wait(max(0.0, until - time.monotonic()))
            # One that only lacks a turn on the CPU must not be dumped while it changes its stack.
            is_stuck = not came and worker._silent_s > 2 * BEAT_S
            threads = worker._stacks if came else worker._stacks_by_signal() if is_stuck else []
            reason: DumpReason = "stall" if came else "gil"
            self._witness.dump(reason, self._beat.get("step"), threads, worker._beat["name"])

    # Its end

    @property
    def _is_ending(self) -> bool:
        return self._has_left or self._process.has_ended

    def _see_end(self) -> None:
        gone_ns, gone = self._hang_up.time_ns or time.time_ns(), time.monotonic()
        while not self._process.has_ended:  # It is freeing its memory, or runs another program.
            time.sleep(0.005 if time.monotonic() - gone < 10 else TICK_S)
            self._output.make_lines(time.time_ns())
        code = None
        if self._witness.wants("exits") or "worker_of" in self._beat:
            code = self._process.returncode(self._folder, exited=self._has_exited)
        out_of_memory = code == -signal.SIGKILL and self._memory_kills.claim()
        self._output.close()
        if self._dumps and "Fatal Python error" in (text := self._dumps.unread()):
            self._witness.dump("crash", self._beat.get("step"), self._parse(text))
        if self._witness.wants("exits"):
            self._witness.exit(gone_ns, ExitStatus.of(code, out_of_memory=out_of_memory))
            self._witness.close()
            _unsent.extend(self._witness.ship())

    def _finish(self) -> None:
        self._output.close()
        self._witness.close()
        if self._beat:  # A line that only asks for compaction is not the process's own.
            self._folder.exit_note(self._process.pid).unlink(missing_ok=True)
        for resource in (self._dumps, self._process, self._hang_up, self._connection):
            if resource:
                resource.close()


_unsent: list[str] = []
