"""Finds a helper that ships, or starts one.

It is a process apart from the helper that watches. There, a shipper that lost the CPU while it had
the GIL would hold up the job's output, and destinations would not have the environment to
themselves.
"""

import contextlib
import json
import os
import socket
import struct
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from otel_ml._base import process
from otel_ml._base.files import exclusive_lock
from otel_ml._base.timing import Deadline
from otel_ml._helper import messages, starting
from otel_ml._helper.messages import HelperFolder

TURN_S = 1.0

_LINK_PREFIX = "ships-"
_started: list[HelperFolder] = []


def connect(refused: Collection[HelperFolder]) -> tuple[HelperFolder, socket.socket]:
    """To any but those that have `refused`. Does not wait for it to start. Raises OSError."""
    with _turn():
        for folder in _listed():
            if folder not in refused:
                with contextlib.suppress(OSError):
                    return folder, _connect_to_own(folder)
        if starting.adopts_orphans():
            raise OSError("this process would have to wait for it")
        folder = starting.start_program("shipping_main")
        _started[:] = [folder, *(one for one in _started if one.path.exists())]
        if shared := _shared_folder():
            with contextlib.suppress(OSError):
                (shared / f"{_LINK_PREFIX}{folder.path.name}").symlink_to(folder.path)
        return folder, messages.connect(folder)


def pid_of(folder: HelperFolder) -> int | None:
    """None if it has yet to start, has ended, or has its number in another container."""
    with contextlib.suppress(OSError, ValueError):
        if process.is_alive(identity := json.loads(folder.identity.read_text())):
            return int(identity["pid"])
    return None


def _connect_to_own(folder: HelperFolder) -> socket.socket:
    """Anyone may take the name of a helper that has ended, and would be sent the environment."""
    line = messages.connect(folder)
    _, user, _ = struct.unpack("iII", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.geteuid():
        line.close()
        raise OSError("it is another user's")
    return line


def _shared_folder() -> Path | None:
    """That of the helper that watches, which is one for all the ranks under `otel-ml run`."""
    return starting.known[0].path if starting.known else None


def _listed() -> list[HelperFolder]:
    found = _started.copy()
    if shared := _shared_folder():
        with contextlib.suppress(OSError):
            links = sorted(shared.glob(f"{_LINK_PREFIX}*"))
            found += [HelperFolder(Path(os.readlink(link))) for link in links]
    return found


@contextlib.contextmanager
def _turn() -> Iterator[None]:
    """Ranks start at one moment, and would each start a helper."""
    with contextlib.ExitStack() as stack:
        deadline, shared = Deadline(TURN_S), _shared_folder()
        while shared and not deadline.passed:
            try:
                stack.enter_context(exclusive_lock(shared / "turn", wait=False))
                break
            except BlockingIOError:
                time.sleep(0.005)
            except OSError:
                break
        yield
