"""Finds this process's helper, or starts one."""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from otel_ml._helper import messages
from otel_ml._helper.messages import HelperFolder

# A shell starts it and leaves: a job that waits for all its children must not wait for this one.
# Schedulers signal every process of a job, and this one is to see how the others end.
_DETACH = 'trap "" HUP INT QUIT TERM USR1 USR2 XCPU; "$@" &'
_PROGRAM = """
import sys
folder, listener, owner, *sys.path[:] = sys.argv[1:]
from otel_ml._helper.{main} import serve
serve(folder, int(listener), int(owner))
"""
_PR_GET_CHILD_SUBREAPER = 37
_MAX_PLACE = 80  # A socket's whole path must fit in 107 bytes.

# The helpers that may serve this process: that of `otel-ml run`, and any that it has started.
known: list[HelperFolder] = []


def adopts_orphans() -> bool:
    """As a container's first process does. A helper would then be its child after all."""
    is_subreaper = ctypes.c_int(0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper), 0, 0, 0)
    return os.getpid() == 1 or bool(is_subreaper.value)


def _new_folder() -> HelperFolder:
    """Left to choose, `tempfile` would remember its choice, and ignore a script's own TMPDIR."""
    places = (os.environ.get("TMPDIR", ""), "/tmp", "/dev/shm")
    usable = (p for p in places if len(os.fsencode(p)) < _MAX_PLACE and os.access(p, os.W_OK))
    place = os.path.abspath(next(usable, "/tmp"))
    return HelperFolder(Path(tempfile.mkdtemp(prefix="otel_ml-", dir=place)))


def _above_streams(one: socket.socket) -> socket.socket:
    import fcntl

    return socket.socket(fileno=fcntl.fcntl(one, fcntl.F_DUPFD_CLOEXEC, 3))


def start() -> HelperFolder:
    """Returns at once, with a helper that can be connected to. Raises OSError."""
    known.append(folder := start_program("main"))
    return folder


def start_program(main: str) -> HelperFolder:
    """Like `start`. `main` is the module of this package whose `serve` the process runs."""
    if sys.platform != "linux":
        raise OSError("it needs Linux")
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.startswith("py"):
        raise OSError(f"{sys.executable!r} is no plain Python")
    folder = _new_folder()
    try:
        # With a stream closed, the socket would get its number, and be replaced in the child.
        with messages.new_socket() as first, _above_streams(first) as listener:
            listener.bind(folder.address)
            listener.listen(1024)
            arguments = [str(folder.path), str(listener.fileno()), str(os.getpid())]
            # Imports pass over an entry that is no text, such as the None of an unset variable.
            arguments += (os.path.abspath(one) for one in sys.path if isinstance(one, str))
            program = _PROGRAM.format(main=main)
            subprocess.call(
                ["/bin/sh", "-c", _DETACH, "sh", sys.executable, "-I", "-c", program, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                cwd="/",
                start_new_session=True,  # Signals to the job's group must not reach it.
            )
    except OSError:
        shutil.rmtree(folder.path, ignore_errors=True)
        raise
    return folder
