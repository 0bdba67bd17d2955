"""Where a process's threads were: samples of the training thread, and dumps of all."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from otel_ml._model.records import Event, Origin, RunKey

STACK_SAMPLES = "otel_ml.stacks.samples"
STACK_DUMP = "otel_ml.stacks.dump"
COLLECTIVES = "otel_ml.collectives"

# No step has come for a while; no Python thread can run; the process has had a fatal signal.
DumpReason = Literal["stall", "gil", "crash"]


class CodeLine(NamedTuple):
    file: str
    line: int
    function: str
    is_generator: bool = False  # Only samples tell.


Stack = tuple[CodeLine, ...]  # Outermost first.


class GcPause(NamedTuple):
    """One garbage collection, or the sum of several short ones, which has no step."""

    end_ns: int
    duration_ns: int
    generation: int
    step: int | None
    collections: int = 1


PauseWithStack = tuple[GcPause, Stack]  # The training thread's, which is empty if it is not known.


class ThreadStack(NamedTuple):
    name: str
    frames: Sequence[CodeLine]  # Outermost first.
    is_training: bool = False


class StackSamples(Event):
    """A few seconds of samples and pauses. `_format/stack_windows.py` has its body."""

    __slots__ = ()


class StackDump(Event):
    """All the threads of a rank, or of one of its workers, at one moment."""

    __slots__ = ()

    @classmethod
    def of(
        cls,
        origin: Origin,
        subject: RunKey,
        time_ns: int,
        *,
        reason: DumpReason,
        step: int | None,
        threads: Iterable[ThreadStack],
        worker: str | None = None,
    ) -> "StackDump":
        listed = [
            {
                "name": one.name,
                "training": one.is_training,
                "frames": [[frame.file, frame.line, frame.function] for frame in one.frames],
            }
            for one in threads
        ]
        body = {"reason": reason, "step": step, "worker": worker, "threads": listed}
        return cls(origin, subject, time_ns, STACK_DUMP, body)
