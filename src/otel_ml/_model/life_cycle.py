"""The records that say when a run starts, that it lives, and how it ends."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from otel_ml._model.records import Event, Origin, RunKey, Samples, Span
from otel_ml._model.run_info import RunInfo

HEARTBEAT_S = 10.0

TRIAL_START = "otel_ml.trial.start"
TRIAL_HEARTBEAT = "otel_ml.trial.heartbeat"
TRIAL_END = "otel_ml.trial.end"
TIMERS_PLACED = "otel_ml.timers.placed"

Ending = Literal["finished", "stopped", "failed"]


class RunStart(Event):
    """Has the time of the run's start, however often it is written. The last one counts."""

    __slots__ = ()

    @classmethod
    def of(cls, origin: Origin, subject: RunKey, time_ns: int, info: RunInfo) -> "RunStart":
        return cls(origin, subject, time_ns, TRIAL_START, info.body())

    @property
    def info(self) -> RunInfo:
        return RunInfo.from_body(self.body)


class RunUpdate(RunStart):
    """A start that is written again because its info has changed. It is read as a RunStart."""

    __slots__ = ()


class Heartbeat(Event):
    __slots__ = ()

    @classmethod
    def of(cls, origin: Origin, subject: RunKey, time_ns: int) -> "Heartbeat":
        return cls(origin, subject, time_ns, TRIAL_HEARTBEAT, {})


class RunEnd(Event):
    __slots__ = ()

    @classmethod
    def of(
        cls,
        origin: Origin,
        subject: RunKey,
        time_ns: int,
        *,
        status: str,
        reason: str | None = None,
        error: Mapping[str, str] | None = None,
        observed: bool = False,
    ) -> "RunEnd":
        body: dict[str, Any] = {"status": status, "reason": reason, "error": error}
        if observed:
            body["observed"] = True
        return cls(origin, subject, time_ns, TRIAL_END, body)

    @property
    def is_observed(self) -> bool:
        """Whether another process saw this one end. That outranks what it said of itself."""
        return self.body.get("observed") is True

    @property
    def status(self) -> str:
        said: str = self.body.get("status", "")
        return said if said in (*get_args(Ending), "lost") else "stopped"

    @property
    def reason(self) -> str | None:
        said = self.body.get("reason")
        return said if isinstance(said, str) else None

    @property
    def error(self) -> Mapping[str, Any] | None:
        """OTel's `exception.*` attributes."""
        said = self.body.get("error")
        return said if isinstance(said, Mapping) else None


class TimersPlaced(Event):
    """Gives the step of the timers that ended before their run's first report.

    They are written at once, at step 0, but a resumed run's first step is another.
    """

    __slots__ = ()

    @classmethod
    def of(cls, origin: Origin, subject: RunKey, time_ns: int, step: int) -> "TimersPlaced":
        return cls(origin, subject, time_ns, TIMERS_PLACED, {"step": step})

    @property
    def step(self) -> int:
        said = self.body.get("step")
        return said if isinstance(said, int) else 0


class RunSpan(Span):
    """The span of a whole run, written at its end. It is read as a Span."""

    __slots__ = ()


class HealthReport(Event):
    """A writer's own drops, errors and backlogs."""

    __slots__ = ()


class HealthSamples(Samples):
    """The counts of a HealthReport, for backends that take only numbers. Read as Samples."""

    __slots__ = ()


def error_text(error: Mapping[str, Any] | None) -> str | None:
    """The type and message of an error that is given as `exception.*` attributes."""
    if error is None:
        return None
    said = (error.get("exception.type"), error.get("exception.message"))
    return ": ".join(str(text) for text in said if text) or "error"
