"""In the helper: how a process that is not its child has ended."""

import contextlib
import ctypes
import fcntl
import os
import re
import select
import socket
import struct
import threading
import time
from pathlib import Path

from otel_ml._collect.control_group import memory_folders
from otel_ml._helper.messages import HelperFolder

# For the parent to collect the process, which may have much memory to give back first.
COLLECTED_WITHIN_S = 2.0
NOTED_WITHIN_S = 0.5
# From the system's decision to kill until the process is gone.
KILL_TAKES_S = 30.0

_PIDFD_OPEN = 434  # The same number on every architecture.
# linux/pidfd.h: PIDFD_GET_INFO fills in 64 bytes, of which the last four are the wait status.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
# Fields of /proc/PID/stat, counted from the one after the name.
_STATE, _THREADS, _STARTED, _WAIT_STATUS = 0, 17, 19, 49


class ProcessHandle:
    """Stays true to one process, even once its number is used again."""

    def __init__(self, pid: int) -> None:
        self.pid, self._started = pid, None
        self._started = (self._stat() or [""] * 20)[_STARTED]
        # conda's Python has no `os.pidfd_open`.
        pidfd: int = ctypes.CDLL(None).syscall(_PIDFD_OPEN, pid, 0)
        self._pidfd = pidfd if pidfd >= 0 else None

    @property
    def has_ended(self) -> bool:
        stat = self._stat()
        return stat is None or (stat[_STATE] in "ZX" and int(stat[_THREADS]) <= 1)

    @property
    def is_suspended(self) -> bool:
        stat = self._stat()
        return stat is not None and stat[_STATE] in "Tt"

    def returncode(self, folder: HelperFolder, *, exited: bool) -> int | None:
        """Once it has ended. `exited` says that it ran its exit handlers.

        The code is to be had while the process waits to be collected, from a Python parent that
        collects it, and since Linux 6.15 afterwards too.
        """
        until = time.monotonic() + COLLECTED_WITHIN_S
        while time.monotonic() < until:
            if (stat := self._stat()) is None:
                until = min(until, time.monotonic() + NOTED_WITHIN_S)
            # Sandboxes show 0 for every process.
            elif len(stat) > _WAIT_STATUS and ((status := int(stat[_WAIT_STATUS])) or exited):
                return os.waitstatus_to_exitcode(status)
            with contextlib.suppress(OSError, ValueError):
                return int(folder.exit_note(self.pid).read_text())
            if (code := self._kept_by_kernel()) is not None:
                return code
            time.sleep(0.01)
        return None

    def close(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)

    def _kept_by_kernel(self) -> int | None:
        with contextlib.suppress(OSError):
            if self._pidfd is not None:
                asked = struct.pack("Q56x", _PIDFD_INFO_EXIT)
                has, status = struct.unpack(
                    "Q52xi", fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, asked)
                )
                return os.waitstatus_to_exitcode(status) if has & _PIDFD_INFO_EXIT else None
        return None

    def _stat(self) -> list[str] | None:
        try:
            fields = (
                Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
            )
        except OSError:
            return None
        return fields if fields and self._started in (None, fields[_STARTED]) else None


class HangUp:
    """Notes when a connection's other end closes, on a thread that does nothing else.

    The order of the ranks' ends says which one failed, so it must not depend on who is busy.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.time_ns: int | None = None
        self._thread = threading.Thread(target=self._wait, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Before the connection is closed."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._thread.join()

    def _wait(self) -> None:
        waiting = select.poll()
        waiting.register(self._connection, select.POLLRDHUP)
        waiting.poll()
        self.time_ns = time.time_ns()


class MemoryKills:
    """The system's count of kills for lack of memory in one control group."""

    def __init__(self, counter: Path | None) -> None:
        self._counter, self._lock = counter, threading.Lock()
        self._count = self._read()
        self._unclaimed: list[float] = []

    def look(self) -> None:
        """Call it now and then, so that an old kill is not taken for a new one."""
        with self._lock:
            count, now = self._read(), time.monotonic()
            if count is not None and self._count is not None:
                self._unclaimed += [now] * (count - self._count)
            self._count = self._count if count is None else count
            self._unclaimed = [at for at in self._unclaimed if now - at < KILL_TAKES_S]

    def claim(self) -> bool:
        """For a process that has died of SIGKILL. Each kill explains one death."""
        self.look()
        with self._lock:
            return bool(self._unclaimed) and bool(self._unclaimed.pop())

    def _read(self) -> int | None:
        with contextlib.suppress(OSError):
            if self._counter and (
                line := re.search(r"^oom_kill (\d+)", self._counter.read_text(), re.M)
            ):
                return int(line[1])
        return None


_by_counter: dict[Path | None, MemoryKills] = {}


def memory_kills_of(pid: int, root: Path = Path("/")) -> MemoryKills:
    counter = _counter_of(pid, root)
    return _by_counter.get(counter) or _by_counter.setdefault(counter, MemoryKills(counter))


def _counter_of(pid: int, root: Path) -> Path | None:
    with contextlib.suppress(OSError):
        for folder in memory_folders(pid, root):
            for name in ("memory.oom_control", "memory.events"):
                if (counter := folder / name).exists():
                    return counter
    return None
