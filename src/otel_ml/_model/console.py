"""What a process printed."""

from typing import Literal

from otel_ml._model.records import Event, Origin, RunKey

CONSOLE_LINE = "otel_ml.console"

# `both` is for a process whose two streams lead to one place, where they must keep their order.
ConsoleStream = Literal["stdout", "stderr", "both"]


class ConsoleLine(Event):
    __slots__ = ()

    @classmethod
    def of(
        cls, origin: Origin, subject: RunKey, time_ns: int, message: str, stream: ConsoleStream
    ) -> "ConsoleLine":
        return cls(origin, subject, time_ns, CONSOLE_LINE, {"message": message, "stream": stream})
