"""Adds trackers' configs to a run's parameters. The user's own come first."""

from collections.abc import Callable, Mapping
from typing import Any

from otel_ml._hooks.trackers.source import TrackerRun
from otel_ml._record.run import ActiveRun


class CopiedParams:
    """Of one run of ours. `label` names a tracker's later run, whose settings are kept apart."""

    def __init__(self, label: Callable[[TrackerRun], str]) -> None:
        self.sources: set[TrackerRun] = set()  # Those that have been added.
        self._label = label
        self._ours: dict[str, tuple[TrackerRun, Any]] = {}  # Who set each key, and to what.
        self._first_to_use: dict[tuple[str, str], TrackerRun] = {}  # By tracker and key.
        self._differences: dict[TrackerRun, dict[str, Any]] = {}

    def add(self, run: ActiveRun, source: TrackerRun, changes: Mapping[str, Any]) -> None:
        """`changes` are part of the source's config. The first time, all of it is taken."""
        config = changes if source in self.sources else source.config
        self.sources.add(source)
        wanted, varied = dict(source.names), self._varied_run(source)
        for key, value in list(config.items()):
            first = self._first_to_use.get((source.tracker, key), varied)
            if first is source:
                self._first_to_use[source.tracker, key] = source
                wanted[key] = value
            elif value != first.config.get(key) or key in self._differences.get(source, ()):
                differences = self._differences.setdefault(source, {})
                differences[key] = value
                wanted[self._key_of(run, source)] = differences.copy()

        params, added = run.info.params, {}
        for key, value in wanted.items():
            setter, old = self._ours.get(key, (None, None))
            may_change = setter is source and params.get(key) is old
            if key not in params or (may_change and value != old):
                self._ours[key], added[key] = (source, value), value
        if added:
            run.update(params={**params, **added})

    def _varied_run(self, source: TrackerRun) -> TrackerRun:
        """An earlier run with values, all of whose settings this one has too. Or else this one."""
        for one in dict.fromkeys(list(self._first_to_use.values())):
            is_varied = one.has_values and one.config.keys() <= source.config.keys()
            if one is source or (is_varied and one.tracker == source.tracker):
                return one
        return source

    def _key_of(self, run: ActiveRun, source: TrackerRun) -> str:
        """A run may be named like a setting, as in a sweep that varies one at a time."""
        label = self._label(source)
        setter, _ = self._ours.get(label, (None, None))
        return f"{label}-run" if label in run.info.params and setter is not source else label
