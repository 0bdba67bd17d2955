"""Rows of two kinds in one log, each counting its own steps: batches, say, and epochs."""

from collections.abc import Collection

from otel_ml._convert.importing.points import IGNORED_FOR_RESTARTS, Points

_MAX_KINDS = 1_000


class RowKinds:
    """A name that both kinds have, such as `time`, would go back and forth as if at restarts."""

    def __init__(self, points: Points) -> None:
        self._points = points
        self._names: Collection[str] = ()  # Of the last row of the main kind.
        self._step = 0
        self._shared: dict[frozenset[str], set[str]] = {}  # By the names of another kind of row.

    def set_apart(self, values: dict[str, float], step: int, where: str) -> dict[str, float]:
        """`values`, with other names for those that belong to a second curve."""
        shared = self._shared.get(frozenset(values)) if self._shared else None
        if shared is None and step < self._step and len(self._shared) < _MAX_KINDS:
            shared = self._shared_with_main(values, step)
        if not shared:
            self._names, self._step = values, step
            return values
        self._shared[frozenset(values)] = shared
        what = "some rows count steps of their own, so names that they share with others end in (2)"
        for name in sorted(shared):
            self._points.notes.add_name(what, where, name)
        return {f"{name} (2)" if name in shared else name: v for name, v in values.items()}

    def _shared_with_main(self, values: dict[str, float], step: int) -> set[str] | None:
        """None if the step may have gone back because the job did."""
        names, main = set(values) - IGNORED_FOR_RESTARTS, set(self._names) - IGNORED_FOR_RESTARTS
        if names <= main or main <= names:
            return None
        lasts = (self._points.last_step(name) for name in names - main)
        return names & main if all(last is None or last < step for last in lasts) else None
