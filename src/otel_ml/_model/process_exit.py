"""How a process ended, as another process saw it."""

import signal
from collections.abc import Mapping
from typing import Any, NamedTuple

from otel_ml._model.life_cycle import Ending
from otel_ml._model.records import Event, Origin, RunKey

PROCESS_EXIT = "otel_ml.process.exit"

# Somebody has ended the work. A shell, and many scripts, exit with 128 more than the signal.
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
STOP_CODES = (128 + signal.SIGINT, 128 + signal.SIGTERM)


class ExitStatus(NamedTuple):
    """Neither `code` nor `signal` is known of a process whose parent collected it unseen."""

    code: int | None = None
    signal: str | None = None  # Such as "SIGSEGV".
    out_of_memory: bool = False

    @classmethod
    def of(cls, returncode: int | None, *, out_of_memory: bool = False) -> "ExitStatus":
        """Takes a code as `subprocess` gives it: negative for a signal."""
        if returncode is None or returncode >= 0:
            return cls(code=returncode, out_of_memory=out_of_memory)
        names = {int(one): one.name for one in signal.Signals}
        name = names.get(-returncode, f"signal {-returncode}")
        return cls(signal=name, out_of_memory=out_of_memory)

    @classmethod
    def from_body(cls, body: Mapping[str, Any]) -> "ExitStatus":
        return cls(body.get("code"), body.get("signal"), bool(body.get("out_of_memory")))

    def ending(self) -> tuple[Ending, dict[str, str] | None]:
        """What it means for a run that the process did not end itself, and the run's error."""
        if self.code == 0:
            return "finished", None
        if self.signal in _STOP_SIGNALS or self.code in STOP_CODES:
            return "stopped", None
        return "failed", {"exception.message": str(self)}

    def __str__(self) -> str:
        if self.out_of_memory:
            return "killed by the system: out of memory"
        if self.signal:
            return f"killed by {self.signal}"
        return "gone, with an unknown exit code" if self.code is None else f"exit code {self.code}"


class ProcessExit(Event):
    __slots__ = ()

    @classmethod
    def of(cls, origin: Origin, subject: RunKey, time_ns: int, status: ExitStatus) -> "ProcessExit":
        return cls(origin, subject, time_ns, PROCESS_EXIT, status._asdict())
