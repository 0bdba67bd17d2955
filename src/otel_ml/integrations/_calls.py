"""Tells how a call of a framework's method ended.

Keras and Transformers have no hook for a loop that raises, and by a callback's first hook the call
is already under way. So the method has to be wrapped beforehand, on its class.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class WatchedCall:
    owner: Any  # The method's `self`.
    # Each is given the exception that ended the call, or None if it returned.
    on_end: list[Callable[[BaseException | None], None]] = field(default_factory=list)


class CallWatcher:
    """Wraps methods of `owner` for good. Their results, exceptions and signatures stay the same."""

    def __init__(self, owner: type, *methods: str) -> None:
        self._current: ContextVar[WatchedCall | None] = ContextVar("otel_ml.call", default=None)
        for method in methods:
            setattr(owner, method, self._watched(getattr(owner, method)))

    def current(self) -> WatchedCall | None:
        """This thread's innermost call."""
        return self._current.get()

    def _watched(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            watched = WatchedCall(args[0] if args else kwargs.get("self"))
            token = self._current.set(watched)
            try:
                result = method(*args, **kwargs)
            except BaseException as error:
                # Leave this frame out, so that the user sees the traceback that they would have.
                error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
                for on_end in watched.on_end:
                    on_end(error)
                raise
            finally:
                self._current.reset(token)
            for on_end in watched.on_end:
                on_end(None)
            return result

        return call
