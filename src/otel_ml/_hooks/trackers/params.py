"""Adds trackers' configs to a run's parameters. The user's own come first."""

from collections.abc import Callable, Mapping
from typing import Any

from otel_ml._hooks.trackers.source import TrackerRun
from otel_ml._record.run import ActiveRun


class CopiedParams:
    """Of one run of ours. `label` names a tracker's run, for settings that an earlier one has."""

    def __init__(self, label: Callable[[TrackerRun], str]) -> None:
        self.sources: set[TrackerRun] = set()  # Those that have been added.
        self._label = label
        self._ours: dict[str, tuple[TrackerRun, Any]] = {}  # Who set each key, and to what.
        self._first_to_use: dict[tuple[str, str], tuple[TrackerRun, Any]] = {}
        self._differences: dict[TrackerRun, dict[str, Any]] = {}

    def add(self, run: ActiveRun, source: TrackerRun, changes: Mapping[str, Any]) -> None:
        """`changes` are part of the source's config. The first time, all of it is taken."""
        config = changes if source in self.sources else source.config
        self.sources.add(source)
        wanted = dict(source.names)
        for key, value in list(config.items()):
            first, first_value = self._first_to_use.get((source.tracker, key), (source, None))
            if first is source:
                self._first_to_use[source.tracker, key] = (source, value)
                wanted[key] = value
            elif value != first_value or key in self._differences.get(source, ()):
                differences = self._differences.setdefault(source, {})
                differences[key] = value
                wanted[self._label(source)] = differences.copy()

        params, added = run.info.params, {}
        for key, value in wanted.items():
            setter, old = self._ours.get(key, (None, None))
            may_change = setter is source and params.get(key) is old
            if key not in params or (may_change and value != old):
                self._ours[key], added[key] = (source, value), value
        if added:
            run.update(params={**params, **added})
