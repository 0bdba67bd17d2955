"""The end of a task in a process pool.

`with Pool()` kills its workers as soon as it has their results, which for short tasks is before
the recorder's next tick. A handler for that signal would keep the pool from ending a worker that
hangs in native code, so a worker's result waits for the recorder instead.
"""

import multiprocessing
import os
from collections.abc import Callable
from typing import Any

# The second argument of each one's worker function is its queue of results.
_POOLS = (
    "multiprocessing.pool",
    "concurrent.futures.process",
    "joblib.externals.loky.process_executor",
)

_callbacks: list[Callable[[], None]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_callbacks.clear)


def call_after_each_task(callback: Callable[[], None]) -> Callable[[], None]:
    """Call it before this worker sends a result, if this is one. Returns how to cancel that."""
    if (pipe := _pipe_of_results()) is None:
        return lambda: None
    if "send_bytes" not in vars(pipe):
        _wrap(pipe)
    _callbacks.append(callback)
    return lambda: _callbacks.remove(callback) if callback in _callbacks else None


def _pipe_of_results() -> Any:
    """These attributes are private. Without them, a task has to call `flush` itself."""
    process = multiprocessing.current_process()
    if getattr(getattr(process, "_target", None), "__module__", None) not in _POOLS:
        return None
    arguments: Any = getattr(process, "_args", ())
    return getattr(arguments[1], "_writer", None) if len(arguments) > 1 else None


def _wrap(pipe: Any) -> None:
    send = pipe.send_bytes

    def send_after_callbacks(*arguments: Any, **options: Any) -> None:
        for callback in _callbacks.copy():
            callback()
        send(*arguments, **options)

    pipe.send_bytes = send_after_callbacks
