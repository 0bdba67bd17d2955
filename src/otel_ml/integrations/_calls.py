"""Tells how a call of a framework's method ended.

Keras and Transformers have no hook for a loop that raises, and by a callback's first hook the call
is already under way. So the method has to be wrapped beforehand, on its class.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from otel_ml._hooks.tracebacks import drop_own_frame


@dataclass(eq=False)
class WatchedCall:
    owner: Any  # The method's `self`.
    method: str
    # Each is given the exception that ended the call, or None if it returned.
    on_end: list[Callable[[BaseException | None], None]] = field(default_factory=list)


class CallWatcher:
    """Wraps methods of `owner` for good. Their results, exceptions and signatures stay the same."""

    def __init__(self, owner: type, *methods: str) -> None:
        self.on_start: list[Callable[[WatchedCall], None]] = []  # They must not raise.
        self._current: ContextVar[WatchedCall | None] = ContextVar("otel_ml.call", default=None)
        for method in methods:
            setattr(owner, method, self._watched(getattr(owner, method), method))

    def current(self) -> WatchedCall | None:
        """This thread's innermost call."""
        return self._current.get()

    def _watched(self, method: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            watched = WatchedCall(args[0] if args else kwargs.get("self"), name)
            token = self._current.set(watched)
            try:
                for on_start in self.on_start:
                    on_start(watched)
                result = method(*args, **kwargs)
            except BaseException as error:
                drop_own_frame(error)
                for on_end in watched.on_end:
                    on_end(error)
                raise
            finally:
                self._current.reset(token)
            for on_end in watched.on_end:
                on_end(None)
            return result

        return call


@functools.cache
def trainer_calls(trainer: type) -> CallWatcher:
    """Of Transformers' `Trainer`."""
    return CallWatcher(trainer, "train", "evaluate", "predict")


@functools.cache
def model_calls(model: type) -> CallWatcher:
    """Of Keras's `Model`."""
    return CallWatcher(model, "fit", "evaluate")
