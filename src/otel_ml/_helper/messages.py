"""What a process and its helper tell each other. The socket keeps each message whole."""

import array
import contextlib
import json
import select
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from otel_ml._base.forks import close_in_children

MAX_BYTES = 1 << 18
# A process says this often that its Python threads can run, and the helper answers.
BEAT_S = 1.0

Message = dict[str, Any]


class HelperFolder(NamedTuple):
    """A private temporary folder, which the helper removes when it ends."""

    path: Path

    @property
    def address(self) -> str:
        return str(self.path / "socket")

    @property
    def identity(self) -> Path:
        """Of a helper that ships: its `describe_self`, for a job that has to wake or end it."""
        return self.path / "identity"

    def exit_note(self, pid: int) -> Path:
        """Made empty by a process whose end is to be recorded. Its parent fills it in."""
        return self.path / f"exit-{pid}"

    def note_exit(self, pid: int, returncode: int) -> None:
        with contextlib.suppress(OSError), self.exit_note(pid).open("r+") as note:
            note.write(str(returncode))


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def connect(folder: HelperFolder) -> socket.socket:
    """Does not wait. Raises OSError if no helper listens."""
    line = new_socket()
    try:
        line.setblocking(False)
        line.connect(folder.address)
    except OSError:
        line.close()
        raise
    close_in_children(line)
    return line


def send(connection: socket.socket, kind: str, fds: Sequence[int] = (), **fields: Any) -> bool:
    """Any thread may call it. It does not wait, and returns whether the message went."""
    data = json.dumps({"kind": kind, **fields}).encode()
    rights = array.array("i", fds)  # `socket.send_fds` ignores its flags.
    attached = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if fds else []
    try:
        connection.sendmsg([data], attached, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
    except OSError:
        return False
    return True


def receive(connection: socket.socket) -> Message | None:
    """For a socket that is ready. None once the other side has gone."""
    try:
        data, fds, _, _ = socket.recv_fds(connection, MAX_BYTES, 4)
    except ConnectionResetError:
        # Said once if it left ours unread, and ahead of its own last messages, which remain.
        return receive(connection)
    except OSError:
        return None
    return json.loads(data) | {"fds": fds} if data else None


def is_ready(fd: int, timeout_s: float) -> bool:
    # Not `select.select`, which refuses the high numbers that a job with many files gets.
    waiting = select.poll()
    waiting.register(fd, select.POLLIN)
    return bool(waiting.poll(timeout_s * 1000))
