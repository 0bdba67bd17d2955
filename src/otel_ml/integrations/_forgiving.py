"""Keeps the faults of a callback that nobody asked for from the job."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from otel_ml._hooks.imports import leave_out

_Class = TypeVar("_Class", bound=type)


def forgiving(what: str, *others: str) -> Callable[[_Class], _Class]:
    """For a subclass of a callback: an error in a hook of ours, or in `others`, is one warning."""

    def decorate(kind: _Class) -> _Class:
        ours = {**vars(kind.__bases__[0]), **vars(kind)}
        for name, method in ours.items():
            if name.startswith("on_") or name in others:
                setattr(kind, name, _without_errors(method, what))
        return kind

    return decorate


def _without_errors(method: Callable[..., None], what: str) -> Callable[..., None]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> None:
        try:
            method(*args, **kwargs)
        except Exception as error:
            leave_out(what, error)

    return call
