"""Learns that a process is leaving through `sys.exit(1)`, which Python hides from exit handlers.

Hydra and many scripts catch the error that ends them, print it, and exit that way.
"""

import dis
import functools
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from otel_ml._record import exits
from otel_ml._record.exits import Cause


class ExitWatcher:
    """`sys.exit` is wrapped for as long as any watcher has not been stopped."""

    def __init__(self) -> None:
        # A description, because the exception would keep its frames and their tensors alive.
        self._cause: Cause | None = None
        self._outermost: FrameType | None = None
        _watchers.append(self)
        if not hasattr(sys.exit, _MARK):
            sys.exit = _wrap(sys.exit)

    def stop(self) -> None:
        if self in _watchers:
            _watchers.remove(self)
        if not _watchers:
            sys.exit = getattr(sys.exit, _MARK, sys.exit)

    def cause(self) -> Cause | None:
        """For an exit handler. None if the exit was caught, and the program ran to its end."""
        if (frame := self._outermost) is None:
            return None
        last_instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        return None if last_instruction.startswith("RETURN") else self._cause


_MARK = "_otel_ml_original"
_watchers: list[ExitWatcher] = []


def _wrap(original: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def exit_(*status: Any) -> None:
        try:
            original(*status)
        except SystemExit as leaving:
            if threading.current_thread() is threading.main_thread():
                _note(leaving, sys._getframe().f_back)
            leaving.with_traceback(None)  # A bare `raise` does not add this frame again.
            raise

    setattr(exit_, _MARK, original)
    return exit_


def _note(leaving: SystemExit, caller: FrameType | None) -> None:
    """The exception has yet to pass through its callers, so it is lent their traceback."""
    trace = None
    for frame, line in traceback.walk_stack(caller) if caller else ():
        trace = TracebackType(trace, frame, frame.f_lasti, line or 0)
    cause = None if leaving.code in (None, 0) else exits.cause_of(leaving.with_traceback(trace))
    for watcher in _watchers:
        watcher._cause, watcher._outermost = cause, trace.tb_frame if trace else None
