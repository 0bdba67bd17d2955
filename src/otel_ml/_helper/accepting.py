"""In a helper: takes connections for as long as there is a use for it."""

import math
import shutil
import socket
import time
from collections.abc import Callable, Iterator

from otel_ml._helper import messages
from otel_ml._helper.endings import ProcessHandle
from otel_ml._helper.messages import HelperFolder

IDLE_CHECK_S = 0.5


def connections(
    folder: HelperFolder,
    listening: int,
    owner_pid: int,
    is_busy: Callable[[], bool],
    longest_idle_s: float = math.inf,
) -> Iterator[socket.socket]:
    """Ends, and removes the folder, once the helper is idle and its owner has ended."""
    owner, busy_at = ProcessHandle(owner_pid), time.monotonic()
    listener = socket.socket(fileno=listening)
    try:
        while True:
            if is_needed := is_busy():
                busy_at = time.monotonic()
            elif time.monotonic() - busy_at < longest_idle_s:
                is_needed = not owner.has_ended
            if messages.is_ready(listening, IDLE_CHECK_S if is_needed else 0):
                busy_at = time.monotonic()
                yield listener.accept()[0]
            elif not is_needed:
                return
    finally:
        shutil.rmtree(folder.path, ignore_errors=True)
