"""The processes that descend from this one, and their memory."""

import collections
import contextlib
import ctypes
import os
import statistics
import time

import psutil

from support.soak import Repeated

_PR_SET_CHILD_SUBREAPER = 36
# The first of these that a command line has says what the process is.
_ROLES = {
    "otel_ml._helper.main": "helper",
    "otel_ml._helper.shipping_main": "shipper",
    "-m otel_ml run": "run",
    "-m otel_ml watch": "watch",
    "-m otel_ml ui": "ui",
    "-m otel_ml compact": "compact",
    "torch.distributed.run": "torchrun",
    "resuming_job.py": "rank",
}


class Family(Repeated):
    """Helpers leave their parents, so this process adopts them. All are killed at the end."""

    def __enter__(self):
        self._earlier = set(psutil.Process().children(recursive=True))
        self._sizes = collections.defaultdict(list)  # (time, MB), by role and process id.
        _adopt_orphans(True)
        return super().__enter__()

    def __exit__(self, *error):
        try:
            super().__exit__(*error)
        finally:
            while left := self._members():
                for process in left:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                psutil.wait_procs(left, timeout=1)
            _adopt_orphans(False)

    def living(self, role):
        return [process for process in self._members() if _role(process) == role]

    def once(self):
        for process in self._members():
            with contextlib.suppress(psutil.NoSuchProcess):
                if role := _role(process):
                    self._sizes[role, process.pid].append((time.time(), _megabytes(process)))

    def memory(self, since, until):
        """Of those that lived through this time: the role, and the MB in its first and last third.

        They are medians, so that a burst of work does not count.
        """
        third = (until - since) / 3
        for (role, _), sizes in sorted(self._sizes.copy().items()):
            if sizes[0][0] <= since and sizes[-1][0] >= until - 5 * self.pause_s:
                early = [size for at, size in sizes if since <= at <= since + third]
                late = [size for at, size in sizes if until - third <= at <= until]
                yield role, statistics.median(early), statistics.median(late)

    def save(self, path):
        with open(path, "w") as file:
            file.write("role,pid,time,mb\n")
            for (role, pid), sizes in sorted(self._sizes.copy().items()):
                file.writelines(f"{role},{pid},{at:.0f},{size:.2f}\n" for at, size in sizes)

    def peak(self, role):
        found = (sizes for (one, _), sizes in self._sizes.copy().items() if one == role)
        return max(size for sizes in found for _, size in sizes)

    def _members(self):
        return [p for p in psutil.Process().children(recursive=True) if p not in self._earlier]


def _adopt_orphans(is_on):
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, int(is_on), 0, 0, 0):
        raise OSError(os.strerror(ctypes.get_errno()))


def _role(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        command = " ".join(process.cmdline())
        if not command.startswith("/bin/sh"):  # The shell that starts a helper.
            return next((role for words, role in _ROLES.items() if words in command), None)
    return None


def _megabytes(process):
    """Less the pages of its libraries, which come and go as the system sees fit."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6
