"""Follows IPython's cells for a trial that has no `with` block to tell it how it ended."""

import re
import sys
from collections.abc import Callable
from typing import Any

from otel_ml._record import exits
from otel_ml._record.exits import Cause

_LEAVING = re.compile(r"\s*((exit|quit)(\(\))?)?\s*")


def current_shell() -> Any:
    """None outside IPython and Jupyter."""
    find = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return find() if find else None


class CellWatcher:
    """`reported` counts the trial's values.

    An error in a cell that started the trial or reported to it stands until a later cell reports
    without one. An error in any other cell, such as a slip in a plot, stands only if it is the
    last thing that was run.
    """

    def __init__(self, shell: Any, reported: Callable[[], int]) -> None:
        self._events, self._reported, self._reported_before = shell.events, reported, reported()
        self._own: Cause | None = None
        self._latest: Cause | None = None
        self._shown_id = id(getattr(sys, "last_value", None))
        self._first_cell: Any = None  # Known once that cell has ended.
        self._current_cell: Any = None
        self._hooks: dict[str, Any] = {"pre_run_cell": self._before, "post_run_cell": self._after}
        for event, hook in self._hooks.items():
            self._events.register(event, hook)

    def stop(self) -> None:
        while self._hooks:
            self._events.unregister(*self._hooks.popitem())

    @property
    def is_in_later_cell(self) -> bool:
        return self._first_cell is not None

    @property
    def is_first_cell_run_again(self) -> bool:
        first, current = self._first_cell, self._current_cell
        if first is None or current is None:
            return False
        # A notebook's cell keeps its id when it is edited. The terminal has only the text.
        if first.cell_id and current.cell_id:
            return bool(first.cell_id == current.cell_id)
        return bool(first.raw_cell == current.raw_cell)

    def cause(self) -> Cause | None:
        if not self.is_in_later_cell:  # `ipython train.py` runs no cell.
            return exits.cause_of(self._newly_shown_error())
        return self._own or self._latest

    def _before(self, cell: Any) -> None:
        self._current_cell = cell

    def _after(self, result: Any) -> None:
        shown = self._newly_shown_error()  # `%run` shows its script's error, and raises nothing.
        if result is None or result.error_before_exec or _LEAVING.fullmatch(result.info.raw_cell):
            return
        self._latest = exits.cause_of(result.error_in_exec or shown)
        if self._first_cell is None or self._reported() != self._reported_before:
            self._own = self._latest
        self._first_cell, self._reported_before = self._first_cell or result.info, self._reported()

    def _newly_shown_error(self) -> BaseException | None:
        shown = getattr(sys, "last_value", None)
        is_new, self._shown_id = id(shown) != self._shown_id, id(shown)
        return shown if is_new else None
