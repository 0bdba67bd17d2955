"""Finds this process's helper, or starts one."""

import os
import shutil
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
from otel_ml._helper.main import serve
serve(folder, int(listener), int(owner))
"""

# The helpers that may serve this process: that of `otel-ml run`, and any that it has started.
known: list[HelperFolder] = []


def start() -> HelperFolder:
    """Returns at once, with a helper that can be connected to. Raises OSError."""
    if sys.platform != "linux":
        raise OSError("it needs Linux")
    if getattr(sys, "frozen", False) or not Path(sys.executable).name.startswith("py"):
        raise OSError(f"{sys.executable!r} is no plain Python")
    folder = HelperFolder(Path(tempfile.mkdtemp(prefix="otel_ml-")))
    try:
        with messages.new_socket() as listener:
            listener.bind(folder.address)
            listener.listen(1024)
            arguments = [str(folder.path), str(listener.fileno()), str(os.getpid())]
            arguments += map(os.path.abspath, sys.path)
            subprocess.call(
                ["/bin/sh", "-c", _DETACH, "sh", sys.executable, "-I", "-c", _PROGRAM, *arguments],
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
    known.append(folder)
    return folder
