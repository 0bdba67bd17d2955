"""Ends a context that has no `with` block: at exit, or when a notebook opens its trial again."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from otel_ml._record import cells
from otel_ml._record.exit_code import ExitWatcher
from otel_ml._record.exits import Cause


class Identity(NamedTuple):
    """What `init` was asked for. `trial` is None if it is left to us to name."""

    directory: Path
    experiment: str
    trial: str | None
    rank: int


class Unattended:
    """Watches how things end, from `init` until the context is entered or closed."""

    def __init__(
        self, identity: Identity, reported: Callable[[], int], close: Callable[[], None]
    ) -> None:
        self._identity, self._close, self._pid = identity, close, os.getpid()
        self._watcher: cells.CellWatcher | ExitWatcher
        if shell := cells.current_shell():
            self._watcher = cells.CellWatcher(shell, reported)
        else:
            self._watcher = ExitWatcher()
        _open.append(self)

    def stop(self) -> None:
        self._watcher.stop()
        if self in _open:
            _open.remove(self)

    def cause(self) -> Cause | None:
        return self._watcher.cause()

    def _is_replaced_by(self, identity: Identity) -> bool:
        watcher = self._watcher
        if not isinstance(watcher, cells.CellWatcher) or self._pid != os.getpid():
            return False
        if identity != self._identity:
            return False
        return watcher.is_in_later_cell if identity.trial else watcher.is_first_cell_run_again


_open: list[Unattended] = []


def close_replaced(identity: Identity) -> None:
    """Close what an earlier cell opened for the same trial, which also frees its ports."""
    for earlier in _open.copy():
        if earlier._is_replaced_by(identity):
            earlier._close()
