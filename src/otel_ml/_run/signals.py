"""Passes signals on to the command, except those that it has had already."""

import contextlib
import os
import queue
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

_NAMES = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "ABRT", "XCPU", "WINCH")
PASSED_ON = [getattr(signal, f"SIG{name}") for name in _NAMES if hasattr(signal, f"SIG{name}")]
# A scheduler signals a job's processes one by one.
SAME_SIGNAL_S = 0.05


class SignalRelay:
    """The command is in our process group, so Ctrl-C and most schedulers reach it directly.

    A second signal would make many programs skip their last checkpoint. To tell the two cases
    apart, an idle process of the group blocks all these signals, and shows which it was sent.
    """

    def __init__(self) -> None:
        self._received: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._before: dict[int, Any] = {}
        self._idle = _start_idle()
        for number in PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup, for the command too.
                self._before[number] = signal.signal(number, lambda n, _: self._received.put(n))

    def pass_on(self, child: "subprocess.Popen[bytes]") -> None:
        if self._received.empty():
            return
        time.sleep(SAME_SIGNAL_S)
        numbers = [self._received.get() for _ in range(self._received.qsize())]
        sent_to_all = self._sent_to_all(numbers)
        with contextlib.suppress(ProcessLookupError):
            shares_group = os.name != "posix" or os.getpgid(child.pid) == os.getpgrp()
            for number in numbers:
                if not (shares_group and number in sent_to_all):
                    child.send_signal(number)

    def close(self) -> None:
        """From now on Ctrl-C and SIGTERM cut our own closing short, and others are ignored."""
        for number in self._before:
            stops = number in (signal.SIGINT, signal.SIGTERM)
            signal.signal(number, signal.default_int_handler if stops else signal.SIG_IGN)
        _end(self._idle)

    def _sent_to_all(self, numbers: list[int]) -> set[int]:
        pending = None
        with contextlib.suppress(OSError):
            if self._idle:
                status = Path(f"/proc/{self._idle.pid}/status").read_text()
                pending = re.search(r"ShdPnd:\s*(\w+)", status)
        if pending is None:  # The best guess: these come from a terminal.
            return {signal.SIGINT, getattr(signal, "SIGQUIT", 0)} if os.isatty(0) else set()
        if found := {number for number in numbers if int(pending[1], 16) >> (number - 1) & 1}:
            used, self._idle = self._idle, _start_idle()
            _end(used)
        return found


def _start_idle() -> "subprocess.Popen[bytes] | None":
    if sys.platform != "linux":
        return None
    before = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    try:
        nowhere = subprocess.DEVNULL
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)
    except OSError:
        return None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _end(idle: "subprocess.Popen[bytes] | None") -> None:
    if idle:
        idle.kill()
        idle.communicate()


def exit_like(returncode: int) -> NoReturn:
    """A shell tells a death by signal from an exit code, and stops its loop at the first."""
    if returncode < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the command's.
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-returncode, signal.SIG_DFL)
        os.kill(os.getpid(), -returncode)
    sys.exit(128 - returncode if returncode < 0 else returncode)
