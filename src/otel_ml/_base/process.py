"""A description of a process by which a reader on the same machine can tell if it has died."""

import contextlib
import functools
import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil


def describe_self() -> dict[str, Any]:
    return {"machine": _machine(), "pid": os.getpid(), "age_s": _start_after_boot(psutil.Process())}


def is_alive(description: Mapping[str, Any]) -> bool | None:
    """None if that cannot be seen from here."""
    if description.get("machine") != _machine():
        return None
    try:
        process = psutil.Process(description["pid"])
        same = abs(_start_after_boot(process) - description["age_s"]) < 2
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except (psutil.Error, OSError, LookupError, TypeError, ValueError):
        return None


def _start_after_boot(process: psutil.Process) -> float:
    # Unlike the start time itself, this does not move when the clock is set.
    return round(process.create_time() - psutil.boot_time(), 2)


@functools.cache
def _machine() -> str:
    """Names the space in which a pid means one process: this boot, this container."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()
