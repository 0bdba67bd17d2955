"""The `with` blocks of `span` and `timer`.

Not `contextlib.contextmanager`, which assigns to the traceback of an exception passing through.
"""

import contextvars
import time
from collections.abc import Mapping
from typing import Any

from otel_ml._base import limits
from otel_ml._model.params import clean, describe_error, encodable
from otel_ml._record import exits
from otel_ml._record.intake import new_span_id
from otel_ml._record.run import ActiveRun

# The run and id of the innermost open span of this thread or task.
_current: contextvars.ContextVar[tuple[ActiveRun, str] | None] = contextvars.ContextVar(
    "otel_ml.span", default=None
)


class SpanScope:
    def __init__(self, run: ActiveRun, name: str, attributes: Mapping[str, Any] | None) -> None:
        self._run, self._attributes = run, clean(attributes)
        self._name = encodable(str(name)[: limits.NAME_CHARS])

    def __enter__(self) -> None:
        self._id, self._outer, self._start_ns = new_span_id(), _current.get(), time.time_ns()
        _current.set((self._run, self._id))

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        run, outer = self._run, self._outer
        # Not `reset`, which raises if a callback ends the span on another thread.
        _current.set(outer)
        run.writer.span(
            self._name,
            run.subject,
            self._start_ns,
            time.time_ns(),
            self._attributes,
            error=None if error is None or exits.is_stop(error) else describe_error(error),
            span_id=self._id,
            parent_id=outer[1] if outer and outer[0] is run else None,
        )


class TimerScope:
    __slots__ = ("_name", "_run", "_start")

    def __init__(self, run: ActiveRun, name: str) -> None:
        self._run, self._name = run, name

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        self._run.time(str(self._name), time.perf_counter() - self._start)
