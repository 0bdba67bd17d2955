"""Tells apart the points of a sweep that one `SummaryWriter` logs through `add_hparams`."""

import weakref
from collections.abc import Mapping
from typing import Any

from otel_ml._hooks import target
from otel_ml._hooks.trackers.source import TrackerRun
from otel_ml._model.params import clean
from otel_ml._record.run import ActiveRun

# By writer: the points that have results in a run of ours, with the latest last.
_points: "weakref.WeakKeyDictionary[ActiveRun, dict[TrackerRun, list[TrackerRun]]]" = (
    weakref.WeakKeyDictionary()
)


def point_of(writer: TrackerRun, config: Mapping[str, Any], *, goes_on: bool) -> TrackerRun | None:
    """None if it is a new one. The first is the writer itself.

    A call that `goes_on` is for a later step, and may have the epoch among its settings.
    """
    if not (points := points_of(writer)):
        return writer
    if goes_on:
        return points[-1]
    settings = clean(config)
    return next((one for one in points if one.config == settings), None)


def note_result(writer: TrackerRun, point: TrackerRun) -> None:
    points = points_of(writer)
    points[:] = [*(one for one in points if one is not point), point]


def points_of(writer: TrackerRun) -> list[TrackerRun]:
    run = target.current("trackers")
    return _points.setdefault(run, {}).setdefault(writer, []) if run else []
