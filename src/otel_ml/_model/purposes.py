"""Tells training from an evaluation or a note, which must never take its place."""

import collections
from collections.abc import Sequence

from otel_ml._model import grouping, names
from otel_ml._model.attempts import Attempt
from otel_ml._model.reports import Extent
from otel_ml._model.runs import Run


def mark_training(starts: Sequence[Attempt]) -> None:
    """Set `trains` of each of a trial's starts, which are in order."""
    if len(starts) < 2:
        return
    main = _main_names([start for start in starts if start.runs[0].info.purpose != "evaluation"])
    training = None
    for start in starts:
        if purpose := start.runs[0].info.purpose:
            start.trains = purpose != "evaluation"
        elif _only_starts_ranks(start, starts):
            start.trains = False
        elif start.has_reports:
            start.trains = not _only_evaluates(start, main)
        else:
            start.trains = training is None or _is_retry(start, training)
        training = start if start.trains else training
    if training is None:
        for start in starts:
            start.trains = True


def _main_names(starts: Sequence[Attempt]) -> set[str]:
    """The names that training reports most, such as its loss."""
    rows: collections.Counter[str] = collections.Counter()
    for start in starts:
        rows.update({name: extent.rows for name, extent in _results(start).items()})
    own = [name for name in rows if not names.is_held_out(name)] or list(rows)
    most = max((rows[name] for name in own), default=0)
    return {name for name in own if 2 * rows[name] >= most}


def _only_evaluates(start: Attempt, main: set[str]) -> bool:
    results = _results(start)
    if not main or not main.isdisjoint(results):
        return False
    if all(map(names.is_held_out, results)):
        return True
    return all(extent.lowest == extent.highest for extent in results.values())


def _only_starts_ranks(start: Attempt, starts: Sequence[Attempt]) -> bool:
    """Under `otel-ml run`: a script that has called `init`, and then spawned those that train."""
    info = start.runs[0].info
    if info.invocation is None or info.world_size != 1 or start.has_reports:
        return False
    others = (other.runs[0].info for other in starts)
    return any(o.invocation == info.invocation and (o.world_size or 1) > 1 for o in others)


def _is_retry(start: Attempt, training: Attempt) -> bool:
    """Whether a start that has reported nothing is meant as another try at `training`."""
    run, earlier = start.runs[0], training.runs[0]
    if run.is_imported or run.info.under_ray or run.is_driver:
        return True
    job = grouping.job_of(start)
    if job and job == grouping.job_of(training) and not _is_same_process(run, earlier):
        return True
    return not training.has_reports and start.params().keys() == training.params().keys()


def _is_same_process(run: Run, other: Run) -> bool:
    return bool(run.info.process) and run.info.process == other.info.process


def _results(start: Attempt) -> dict[str, Extent]:
    extents = start.extents.items()
    return {n: one for n, one in extents if not names.is_timer(n) and not names.is_counter(n)}
