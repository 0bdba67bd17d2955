"""Runs the detectors over a view, and ranks what they find."""

import collections
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from otel_ml._analysis import gpus, pauses, ranks, schedule, slowdowns, timeline
from otel_ml._analysis.finding import Finding, Inconclusive, count
from otel_ml._analysis.recording import Recording
from otel_ml._read import arrow
from otel_ml._read.arrow import FLOAT, INT, TEXT, TIME
from otel_ml._read.attempts import Attempt
from otel_ml._read.catalogue import Catalogue
from otel_ml._read.view import View

MAX_ALIKE = 5  # Findings of one kind for one rank. The rest are summed up in one more.

_COLUMNS = {"experiment": TEXT, "kind": TEXT, "trial": TEXT, "rank": INT, "host": TEXT}
_COLUMNS |= {"gpu": TEXT, "start": TIME, "end": TIME, "lost_s": FLOAT, "evidence": TEXT}

_Trial = tuple[str, str]
_Known = dict[_Trial, tuple[object, list[Finding | Inconclusive]]]

# A page asks again and again, while most of an experiment's trials have long ended.
_known: "weakref.WeakKeyDictionary[Catalogue, _Known]" = weakref.WeakKeyDictionary()


class Diagnosis(NamedTuple):
    """`doubts` has each thing that the data cannot tell, with its experiments and trials."""

    findings: Any
    doubts: dict[Inconclusive, list[_Trial]]


def findings(view: View) -> Any:
    """A table with the most time lost first."""
    return diagnose(view).findings


def diagnose(view: View) -> Diagnosis:
    found: list[tuple[_Trial, Finding]] = []
    doubts: dict[Inconclusive, list[_Trial]] = {}
    for experiment in dict.fromkeys(experiment for experiment, _ in view.by_trial):
        for trial, verdict in _experiment(view, experiment):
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


def _experiment(view: View, experiment: str) -> Iterator[tuple[str, Finding | Inconclusive]]:
    recording = Recording(view, experiment)
    known = _known.setdefault(view.store.catalogue, {})
    for key, attempts in view.by_trial.items():
        if key[0] != experiment:
            continue
        version = recording.version([run for attempt in attempts for run in attempt.everyone])
        if key not in known or known[key][0] != version:
            known[key] = (version, list(_fold(_trial(recording, attempts))))
        for verdict in known[key][1]:
            yield key[1], verdict
    if recording.queued:
        everyone = View(view.store, experiment, None).by_trial.values()
        runs = [run for attempts in everyone for attempt in attempts for run in attempt.runs]
        yield from schedule.queued(recording, runs)


def _trial(recording: Recording, attempts: Sequence[Attempt]) -> list[Finding | Inconclusive]:
    verdicts: list[Finding | Inconclusive] = [*schedule.lost_work(recording, attempts)]
    judged = False
    for attempt in attempts:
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
    if not judged and not any(run.facts.get("has_trials") for run in attempts[0].runs):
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
