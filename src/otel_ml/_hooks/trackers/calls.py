"""Watches a tracker's methods. They take, return and raise what they did before."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from otel_ml._hooks import imports
from otel_ml._hooks.tracebacks import drop_own_frame


class TrackerHooks:
    """The hooks into one tracker. If any of them fails, all are left out, with one warning."""

    def __init__(self, what: str) -> None:
        self._what, self._is_on = what, True

    def when_imported(self, module: str, install: Callable[[Any], None]) -> None:
        imports.when_imported(module, self._what, functools.partial(self._attempt, install))

    def after(self, owner: type, method: str, see: Callable[..., None]) -> None:
        """Call `see` with the method's result and arguments, unless it has raised."""
        _replace(owner, method, see=functools.partial(self._attempt, see))

    def during(
        self, owner: type, method: str, variable: ContextVar[Any], make: Callable[..., Any]
    ) -> None:
        """While the method runs, `variable` is what `make` returns for its arguments."""

        def enter(*args: Any, **kwargs: Any) -> Callable[[], None]:
            return functools.partial(
                variable.reset, variable.set(self._attempt(make, *args, **kwargs))
            )

        _replace(owner, method, enter=enter)

    def _attempt(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on:
            return None
        try:
            return work(*args, **kwargs)
        except Exception as error:
            self._is_on = False
            imports.leave_out(self._what, error)
            return None


def _replace(
    owner: type,
    method: str,
    *,
    enter: Callable[..., Callable[[], None]] | None = None,
    see: Callable[..., None] | None = None,
) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        leave = enter(*args, **kwargs) if enter else None
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise
        finally:
            if leave:
                leave()
        if see:
            see(result, *args, **kwargs)
        return result

    setattr(owner, method, watched)
