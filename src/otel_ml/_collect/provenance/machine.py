"""The host's system, processor and memory. Runs no program, and makes no call to a GPU driver."""

import contextlib
import functools
import itertools
import os
import platform
from typing import Any

import psutil

from otel_ml._model.params import encodable

DRIVER_VERSION_FILE = "/sys/module/nvidia/version"

_CPU_LINES = 30  # The kernel works the file out as it is read, one CPU after another.


@functools.cache
def describe() -> dict[str, Any]:
    return {
        "os": _system(),
        "kernel": encodable(platform.release()),
        "architecture": platform.machine(),
        "cpu": _cpu_model(),
        "cpus": os.cpu_count(),
        "memory_bytes": _memory_bytes(),
        "driver": _driver(),
    }


def _system() -> str:
    with contextlib.suppress(OSError, ValueError):
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    return platform.system()


def _cpu_model() -> str | None:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in itertools.islice(lines, _CPU_LINES):
            if line.startswith("model name"):
                return " ".join(line.partition(":")[2].split())
    return None


def _memory_bytes() -> int | None:
    with contextlib.suppress(OSError, psutil.Error, RuntimeError, ValueError):
        return int(psutil.virtual_memory().total)
    return None


def _driver() -> str | None:
    with contextlib.suppress(OSError), open(DRIVER_VERSION_FILE, errors="replace") as file:
        return file.read().strip()
    return None
