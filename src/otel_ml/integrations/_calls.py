"""Tells how a call of a framework's method ended.

Keras and Transformers have no hook for a loop that raises, and by a callback's first hook the call
is already under way. So the method has to be wrapped beforehand, on its class.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

# Takes the exception that ended the call, or None if it returned.
OnEnd = Callable[[BaseException | None], None]


class CallWatcher:
    """Wraps methods of `owner` for good. Their results, exceptions and signatures stay the same."""

    def __init__(self, owner: type, *methods: str) -> None:
        self._waiting: ContextVar[list[OnEnd] | None] = ContextVar("otel_ml.call", default=None)
        for method in methods:
            setattr(owner, method, self._watched(getattr(owner, method)))

    def tell_at_end(self, on_end: OnEnd) -> bool:
        """Call `on_end` when this thread's innermost call ends. Returns whether there is one."""
        waiting = self._waiting.get()
        if waiting is not None:
            waiting.append(on_end)
        return waiting is not None

    def _watched(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            waiting: list[OnEnd] = []
            token = self._waiting.set(waiting)
            try:
                result = method(*args, **kwargs)
            except BaseException as error:
                # Leave this frame out, so that the user sees the traceback that they would have.
                error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
                for on_end in waiting:
                    on_end(error)
                raise
            finally:
                self._waiting.reset(token)
            for on_end in waiting:
                on_end(None)
            return result

        return call
