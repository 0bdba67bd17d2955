"""In the helper: has faulthandler write a process's stacks, and reads them."""

import codecs
import ctypes
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from otel_ml._model.stacks import CodeLine, ThreadStack

WRITTEN_WITHIN_S = 1.0
_MAX_BYTES = 4 << 20
_THREAD = re.compile(r"(?:Current thread|Thread) 0x([0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?+) in (.*)')


class DumpFile:
    """`thread` is the native id of the one thread that may be sent `number`, a signal."""

    def __init__(self, fd: int, pid: int, thread: int, number: int) -> None:
        self._fd, self._pid, self._thread, self._number = fd, pid, thread, number
        self._read = os.fstat(fd).st_size

    def take_now(self) -> str:
        """Empty if the process cannot be asked."""
        signal_thread = getattr(ctypes.CDLL(None), "tgkill", None)
        if not (signal_thread and self._is_caught()):
            return ""
        if signal_thread(self._pid, self._thread, self._number) != 0:
            return ""
        until, size = time.monotonic() + WRITTEN_WITHIN_S, self._read
        while time.monotonic() < until:
            time.sleep(0.05)
            size, before = os.fstat(self._fd).st_size, size
            if size == before > self._read:
                break
        return self.unread()

    def unread(self) -> str:
        data = os.pread(self._fd, _MAX_BYTES, self._read)
        self._read += len(data)
        return data.decode(errors="replace")

    def close(self) -> None:
        os.close(self._fd)

    def _is_caught(self) -> bool:
        """Without its handler, which goes as Python shuts down, the signal would kill."""
        try:
            status = Path(f"/proc/{self._pid}/status").read_text()
        except OSError:
            return False
        caught = re.search(r"SigCgt:\s*(\w+)", status)
        return bool(caught and int(caught[1], 16) >> (self._number - 1) & 1)


def threads_in(
    text: str, names: Mapping[str, str | None], training: int | None
) -> list[ThreadStack]:
    """`names` are by thread id, as text. Our own threads have None, and are left out."""
    found: dict[int, list[CodeLine]] = {}
    frames: list[CodeLine] = []
    for line in text.splitlines():
        if thread := _THREAD.match(line):
            frames = found[int(thread[1], 16)] = []
        elif frame := _FRAME.fullmatch(line):
            number = int(frame[2]) if frame[2].isdecimal() else 0
            frames.insert(0, CodeLine(_unescaped(frame[1]), number, _unescaped(frame[3])))
    threads = (
        ThreadStack(names.get(str(ident), f"Thread {ident:#x}") or "", frames, ident == training)
        for ident, frames in found.items()
    )
    return [one for one in threads if one.frames and one.name]


def _unescaped(text: str) -> str:
    """faulthandler writes only ASCII."""
    escape = r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})"
    return re.sub(escape, lambda match: codecs.decode(match[0], "unicode_escape"), text)
