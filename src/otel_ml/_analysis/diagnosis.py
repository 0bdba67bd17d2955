"""Runs the detectors over a query, and ranks what they find."""

import collections
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from otel_ml._analysis import gpus, pauses, ranks, schedule, slowdowns, timeline
from otel_ml._analysis.finding import Finding, Inconclusive, count
from otel_ml._analysis.recording import Recording
from otel_ml._model.trials import Trial
from otel_ml._read import arrow
from otel_ml._read.arrow import FLOAT, INT, TEXT, TIME
from otel_ml._read.query import Query

MAX_ALIKE = 5  # Findings of one kind for one rank. The rest are summed up in one more.

_COLUMNS = {"experiment": TEXT, "kind": TEXT, "trial": TEXT, "rank": INT, "host": TEXT}
_COLUMNS |= {"gpu": TEXT, "start": TIME, "end": TIME, "lost_s": FLOAT, "evidence": TEXT}

_TrialKey = tuple[str, str]
_Known = dict[_TrialKey, tuple[object, list[Finding | Inconclusive]]]

# A page asks again and again, while most of an experiment's trials have long ended.
_known: "weakref.WeakKeyDictionary[Any, _Known]" = weakref.WeakKeyDictionary()


class Diagnosis(NamedTuple):
    """`doubts` has each thing that the data cannot tell, with its experiments and trials."""

    findings: Any
    doubts: dict[Inconclusive, list[_TrialKey]]


def findings(query: Query) -> Any:
    """A table with the most time lost first."""
    return diagnose(query).findings


def diagnose(query: Query) -> Diagnosis:
    found: list[tuple[_TrialKey, Finding]] = []
    doubts: dict[Inconclusive, list[_TrialKey]] = {}
    for experiment in dict.fromkeys(trial.experiment for trial in query.all_trials):
        for trial, verdict in _experiment(query, experiment):
            if isinstance(verdict, Finding):
                found.append(((experiment, trial), verdict))
            elif (experiment, trial) not in doubts.setdefault(verdict, []):
                doubts[verdict].append((experiment, trial))
    found.sort(key=lambda item: -item[1].lost_s)
    rows = [
        (
            *(experiment, f.kind, trial, f.rank, f.host, f.gpu),
            *(round(f.start * 1e6) * 1000, round(f.end * 1e6) * 1000),
            *(round(f.lost_s, 3), f.evidence),
        )
        for (experiment, trial), f in found
    ]
    return Diagnosis(arrow.table(_COLUMNS, rows), doubts)


def _experiment(query: Query, experiment: str) -> Iterator[tuple[str, Finding | Inconclusive]]:
    recording = Recording(query, experiment)
    known = _known.setdefault(query.generation, {})
    for trial in query.all_trials:
        if trial.experiment != experiment:
            continue
        key, version = (experiment, trial.name), recording.version(list(trial.runs.values()))
        if key not in known or known[key][0] != version:
            known[key] = (version, list(_fold(_trial(recording, trial))))
        for verdict in known[key][1]:
            yield trial.name, verdict
    yield from schedule.queued(recording)


def _trial(recording: Recording, trial: Trial) -> list[Finding | Inconclusive]:
    trainings = [attempt for attempt in trial.attempts if attempt.trains]
    verdicts: list[Finding | Inconclusive] = [*schedule.lost_work(recording, trainings)]
    judged = False
    for attempt in trial.starts:
        with np.errstate(all="ignore"):
            if (line := timeline.build(recording, attempt)) is None:
                continue
            judged = True
            # From the most specific cause to the least: each claims the steps that it explains.
            verdicts += pauses.stalls(line, attempt)
            verdicts += pauses.slow_checkpoints(line)
            verdicts += gpus.faults(line)
            verdicts += ranks.stragglers(line)
            verdicts += slowdowns.waits_for_input(line)
            verdicts += slowdowns.unexplained(line)
    if not judged and not trial.has_trials:
        advice = f"Report, or use ctx.timer(), in more than {timeline.FEWEST_INTERVALS} steps."
        verdicts.append(Inconclusive("It has too few timed reports to judge its pace.", advice))
    return verdicts


def _fold(verdicts: Iterable[Finding | Inconclusive]) -> Iterator[Finding | Inconclusive]:
    alike = collections.defaultdict(list)
    for verdict in verdicts:
        if isinstance(verdict, Finding):
            alike[verdict.kind, verdict.rank].append(verdict)
        else:
            yield verdict
    for group in alike.values():
        group.sort(key=lambda finding: -finding.lost_s)
        if len(group) <= MAX_ALIKE + 1:
            yield from group
            continue
        yield from group[:MAX_ALIKE]
        rest = group[MAX_ALIKE:]
        yield rest[0]._replace(
            start=min(finding.start for finding in rest),
            end=max(finding.end for finding in rest),
            lost_s=sum(finding.lost_s for finding in rest),
            evidence=f"{count(len(rest), 'smaller case')} together. One: {rest[0].evidence}",
        )
