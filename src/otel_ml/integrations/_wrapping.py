"""Wraps a method of one of a framework's objects, for as long as a loop lasts."""

import contextlib
from collections.abc import Callable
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
        return self._wrapper(self._original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrapped, (self._original,)


def _unwrapped(original: Callable[..., Any]) -> Callable[..., Any]:
    return original
