"""Hands what a tracker was told to the run that is being recorded, if there is one."""

import collections
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from otel_ml._base import limits
from otel_ml._hooks import target
from otel_ml._hooks.trackers.curves import AddPoint, CopiedCurves, Logged, time_within
from otel_ml._hooks.trackers.labels import CopiedLabels
from otel_ml._hooks.trackers.media import CopiedMedia
from otel_ml._hooks.trackers.params import CopiedParams
from otel_ml._hooks.trackers.scalars import is_scalar, read_scalars
from otel_ml._hooks.trackers.source import TrackerRun
from otel_ml._model.params import clean
from otel_ml._record.copies import TrackerCopy
from otel_ml._record.run import ActiveRun
from otel_ml._record.run import changes as run_changes

_MAX_WAITING = 16


class _Copies(NamedTuple):
    curves: CopiedCurves
    media: CopiedMedia
    params: CopiedParams
    labels: CopiedLabels


_of_run: "weakref.WeakKeyDictionary[ActiveRun, _Copies]" = weakref.WeakKeyDictionary()
# Those that were configured while no run was open. A launcher may do that for ever.
_waiting: collections.deque[TrackerRun] = collections.deque(maxlen=_MAX_WAITING)


def copy_values(logged: Logged) -> TrackerCopy | None:
    """Returns the copy, if one was queued."""
    if logged.step not in limits.STEP_RANGE or not any(map(is_scalar, logged.values.values())):
        return None
    if (run := _run_for_values(logged.source)) is None:
        return None
    with run.writer.health.guard(f"Copying from {logged.source.tracker}"):
        curves = _with_configs(run, logged.source).curves
        logged.values = read_scalars(logged.values, run.writer)
        return curves.add(run, logged)
    return None


def copy_media(logged: Logged) -> TrackerCopy | None:
    """Its values are `GivenMedia`. Returns the copy, if it waits."""
    source = logged.source
    if logged.step not in limits.STEP_RANGE or (run := _run_for_values(source)) is None:
        return None
    with run.writer.health.guard(f"Copying from {source.tracker}"):
        copies = _with_configs(run, source)
        return copies.media.add(
            run,
            source.tracker,
            {copies.curves.name(source, name): one for name, one in logged.values.items()},
            step=logged.step,
            time_ns=time_within(run, logged.time_ns),
            step_may_change=logged.step_may_change,
        )
    return None


def follower(source: TrackerRun, name: str) -> AddPoint | None:
    """After a copy of that name alone: a cheaper way for its next numbers, if there is one."""
    if (run := target.current("trackers")) is None:
        return None
    return _copies_of(run).curves.follower(run, source, name)


def copy_config(source: TrackerRun, config: Mapping[str, Any]) -> None:
    """Also after a change to its names, tags or notes. It does not show that the process trains."""
    changes = clean(config)
    source.config.update(changes)
    run = target.current("trackers")
    # Between two calls of `ctx.trial()`, a config is that of the trial to come.
    if run is None or (run.info.has_trials and source not in _copies_of(run).params.sources):
        if not source.has_values and source not in _waiting:
            _waiting.append(source)
            run_changes[0] += 1  # The next value brings it along, which no follower would.
        return
    with run.writer.health.guard(f"Copying from {source.tracker}"):
        _add_config(run, source, changes)


def hurry(source: TrackerRun | None) -> None:
    """That run is ending. The script takes its values for saved, and may call `os._exit`."""
    if source and (run := target.current("trackers")):
        _copies_of(run).curves.hurry(source)


def known_step(*, from_copies: bool) -> int | None:
    """How far the loop has come, for a value that its tracker gives no step."""
    if (run := target.current("trackers")) is None:
        return None
    step = run.steps.last_of_loop() if from_copies else run.steps.last_step
    return run.steps.timed if step is None else step


def _run_for_values(source: TrackerRun) -> ActiveRun | None:
    # From here on its config goes only where its values go.
    if not source.has_values:
        source.has_values = True
        if source in _waiting:
            _waiting.remove(source)
    target.note_training()
    return target.current("trackers")


def _with_configs(run: ActiveRun, source: TrackerRun) -> _Copies:
    """Before values: add their source's config, and those that have waited for a run."""
    copies = _copies_of(run)
    if source not in copies.params.sources:
        _add_config(run, source, {})
    while _waiting:
        _add_config(run, _waiting.popleft(), {})
    return copies


def _add_config(run: ActiveRun, source: TrackerRun, changes: Mapping[str, Any]) -> None:
    copies = _copies_of(run)
    copies.params.add(run, source, changes)
    copies.labels.add(run, source)


def _copies_of(run: ActiveRun) -> _Copies:
    if (found := _of_run.get(run)) is None:
        curves = CopiedCurves()
        copies = _Copies(curves, CopiedMedia(), CopiedParams(curves.label), CopiedLabels())
        found = _of_run.setdefault(run, copies)
    return found
