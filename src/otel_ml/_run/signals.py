"""Passes signals on to the command, except those that it has had already."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from typing import NoReturn

from otel_ml._helper.messages import is_ready

_NAMES = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "ABRT", "XCPU", "WINCH")
PASSED_ON = [getattr(signal, f"SIG{name}") for name in _NAMES if hasattr(signal, f"SIG{name}")]
# A scheduler signals a job's processes one by one.
SAME_SIGNAL_S = 0.05
REMEMBERED_S = 2.0

# It blocks the signals from its birth, and names each that it is sent. It ends with its input.
_LISTENER = """
import _thread, os, signal
_thread.start_new_thread(lambda: (os.read(0, 1), os._exit(0)), ())
while True:
    os.write(1, bytes([signal.sigwait(signal.pthread_sigmask(signal.SIG_BLOCK, ()))]))
"""


class SignalRelay:
    """The command is in our process group, so Ctrl-C and most schedulers reach it directly.

    A second signal would make many programs skip their last checkpoint. To tell the two cases
    apart, an idle process of the group says which signals it was sent too.
    """

    def __init__(self) -> None:
        self._received: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._sent_to_all: list[tuple[int, float]] = []  # With when we learned of it.
        self._listener = _start_listener()
        # One that is ignored, as under nohup, must still be so when the command starts.
        self._listen([one for one in PASSED_ON if signal.getsignal(one) != signal.SIG_IGN])

    def listen_to_all(self) -> None:
        """Once the command has started."""
        self._listen([*PASSED_ON, *([signal.SIGCHLD] if os.name == "posix" else [])])

    def _listen(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            signal.signal(number, lambda number, _: self._received.put(number))

    def pass_on(self, child: "subprocess.Popen[bytes]", wait_s: float) -> None:
        """Waits up to `wait_s` for a signal, such as the one that says that a child has ended."""
        numbers = []
        with contextlib.suppress(queue.Empty):
            numbers.append(self._received.get(timeout=wait_s))
        numbers += [self._received.get() for _ in range(self._received.qsize())]
        if not (numbers := [number for number in numbers if number in PASSED_ON]):
            return
        time.sleep(SAME_SIGNAL_S)
        now = time.monotonic()
        recent = [one for one in self._sent_to_all if now - one[1] < REMEMBERED_S]
        self._sent_to_all = recent + [(number, now) for number in self._ask_listener()]
        with contextlib.suppress(ProcessLookupError):
            shares_group = os.name != "posix" or os.getpgid(child.pid) == os.getpgrp()
            for number in numbers:
                if not (self._was_sent_to_all(number) and shares_group):
                    child.send_signal(number)

    def close(self) -> None:
        """From now on Ctrl-C and SIGTERM cut our own closing short, and others are ignored."""
        for number in PASSED_ON:
            stops = number in (signal.SIGINT, signal.SIGTERM)
            signal.signal(number, signal.default_int_handler if stops else signal.SIG_IGN)
        if self._listener:
            self._listener.kill()
            self._listener.communicate()

    def _was_sent_to_all(self, number: int) -> bool:
        if found := next((one for one in self._sent_to_all if one[0] == number), None):
            self._sent_to_all.remove(found)
        return found is not None or os.name != "posix"

    def _ask_listener(self) -> bytes:
        """Waiting signals come lowest first, so the highest marks the end of the answer."""
        said = b""
        if (listener := self._listener) and listener.stdout:
            listener.send_signal(signal.SIGIO)
            while signal.SIGIO not in said and is_ready(listener.stdout.fileno(), REMEMBERED_S):
                said += os.read(listener.stdout.fileno(), 64) or bytes([signal.SIGIO])
        return said


def _start_listener() -> "subprocess.Popen[bytes] | None":
    if os.name != "posix":
        return None
    command, pipe = [sys.executable, "-I", "-S", "-c", _LISTENER], subprocess.PIPE
    with contextlib.suppress(OSError), blocked([*PASSED_ON, signal.SIGIO]):
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    return None


@contextlib.contextmanager
def blocked(numbers: Iterable[int]) -> Iterator[None]:
    """They stay blocked in the threads and processes that are started meanwhile."""
    if os.name != "posix":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def exit_like(returncode: int) -> NoReturn:
    """A shell tells a death by signal from an exit code, and stops its loop at the first."""
    if returncode < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the command's.
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-returncode, signal.SIG_DFL)
        os.kill(os.getpid(), -returncode)
    sys.exit(128 - returncode if returncode < 0 else returncode)
