"""Ports and locks that a forked child must not hold on to when its parent is gone."""

import contextlib
import os
import weakref
from typing import Protocol


class _Closable(Protocol):
    def close(self) -> None: ...


_parents_own: "weakref.WeakSet[_Closable]" = weakref.WeakSet()


def close_in_children(resource: _Closable) -> None:
    """For a socket or an unbuffered file: closing the child's copy leaves the parent's open."""
    _parents_own.add(resource)


def _close_all() -> None:
    for resource in list(_parents_own):
        with contextlib.suppress(OSError):
            resource.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)
