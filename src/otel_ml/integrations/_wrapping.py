"""Wraps a method of one of a framework's objects, for as long as a loop lasts."""

import contextlib
from collections.abc import Callable
from types import TracebackType
from typing import Any


def wrap(
    owner: object, method: str, wrapper: Callable[..., Any], undo: contextlib.ExitStack
) -> None:
    """Until `undo` is closed, have the method call `wrapper(original, ...)`."""
    own, original = vars(owner), getattr(owner, method)
    if method in own:
        undo.callback(own.__setitem__, method, original)
    else:
        undo.callback(own.pop, method, None)
    own[method] = _Wrapped(original, wrapper)


class _Wrapped:
    """A copy or pickle of the owner gets the plain method, as nothing would unwrap it there."""

    def __init__(self, original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        self._original, self._wrapper = original, wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._wrapper(self._original, *args, **kwargs)
        except BaseException as error:
            BaseException.with_traceback(error, _without_ours(error.__traceback__))
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrapped, (self._original,)


def _without_ours(trace: TracebackType | None) -> TracebackType | None:
    """The traceback that the user would have seen, unless the error is our own."""
    theirs = trace
    while theirs and theirs.tb_frame.f_globals.get("__package__") == __package__:
        theirs = theirs.tb_next
    return theirs or trace


def _unwrapped(original: Callable[..., Any]) -> Callable[..., Any]:
    return original
