"""Runs, grouped into attempts and trials, each with its status.

Writers cannot number attempts: a restarted trial may be on another machine, with an empty disk.
"""

import collections
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from otel_ml._base import process
from otel_ml._read.catalogue import Catalogue
from otel_ml._read.part import error_text

# Heartbeats come every 10 s, and may spend a minute or two on their way to S3.
STALLED_S = 180
LOST_S = 600
STALLED_GAPS = 10  # So many of its usual gaps between reports, if that is longer than NO_REPORT_S.
NO_REPORT_S = 600
CLOCK_SKEW_S = 2

# A rank that failed decides the attempt; one that is still at work comes before one that is done.
_PRECEDENCE = ("failed", "lost", "stalled", "running", "stopped", "finished")


@dataclass
class Run:
    rank: int
    host: str
    start_ns: int
    seen_ns: int
    streams: list[int] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    end_ns: int | None = None
    ending: dict[str, Any] = field(default_factory=dict)
    overdue: bool = False  # Its reports have stopped coming.

    @property
    def error(self) -> str | None:
        return error_text(self.ending.get("error"))

    def status(self, now_ns: int) -> str:
        if self.end_ns is not None:
            said = self.ending.get("status")
            return said if said in _PRECEDENCE else "stopped"
        silent_s = (now_ns - self.seen_ns) / 1e9
        alive = process.is_alive(self.facts.get("process") or {})
        if alive is False or (alive is None and silent_s > LOST_S):
            return "lost"
        return "stalled" if self.overdue or silent_s > STALLED_S else "running"


@dataclass
class Attempt:
    """`runs` has one run per rank. `guests` joined an attempt that another process looks after."""

    number: int
    runs: list[Run]
    guests: list[Run] = field(default_factory=list)
    superseded: bool = False

    @property
    def everyone(self) -> list[Run]:
        return self.runs + self.guests

    def status_of(self, run: Run, now_ns: int) -> str:
        if run.end_ns is None and any(run is guest for guest in self.guests):
            return self.status(now_ns)
        status = run.status(now_ns)
        if run.end_ns is None and self.superseded and now_ns - run.seen_ns > STALLED_S * 1e9:
            return "lost"
        return status

    def status(self, now_ns: int) -> str:
        return min((self.status_of(run, now_ns) for run in self.runs), key=_PRECEDENCE.index)


Trials = dict[tuple[str, str], list[Attempt]]


def group(catalogue: Catalogue, streams: Iterable[int]) -> Trials:
    """The attempts of each trial, with trials in the order that they started."""
    runs: dict[tuple[str, str], dict[str, Run]] = collections.defaultdict(dict)
    for number in streams:
        stream, life = catalogue.streams.items[number], catalogue.lives[number]
        if stream.trial is None or not stream.run:
            continue
        blank = Run(stream.rank or 0, stream.host, life["first"], life["last"])
        run = runs[stream.experiment, stream.trial].setdefault(stream.run, blank)
        run.streams.append(number)
        run.seen_ns = max(run.seen_ns, life["last"])
        if "start" in life:
            run.start_ns, _, run.facts = life["start"]
            run.host = str(run.facts.get("host") or stream.host)
        if "end" in life:
            run.end_ns, _, run.ending = life["end"]
    trials = {key: _attempts(list(found.values())) for key, found in runs.items()}
    return dict(sorted(trials.items(), key=lambda item: item[1][0].runs[0].start_ns))


def is_overdue(first_ns: int, last_ns: int, count: int) -> bool:
    """Whether a series of reports has been silent for much longer than it used to be."""
    usual_s = (last_ns - first_ns) / 1e9 / (count - 1) if count > 1 else float("inf")
    return (time.time_ns() - last_ns) / 1e9 > max(NO_REPORT_S, STALLED_GAPS * usual_s)


def _attempts(runs: list[Run]) -> list[Attempt]:
    runs.sort(key=lambda run: run.start_ns)
    owners = [run for run in runs if not run.facts.get("guest")] or runs
    attempts: list[Attempt] = []
    for run in owners:
        home = next((a for a in reversed(attempts) if _same_launch(a, run)), None)
        if home and _has_room(home, run):
            home.runs.append(run)
        else:
            attempts.append(Attempt(len(attempts) + 1, [run]))
    for guest in (run for run in runs if owners is not runs and run.facts.get("guest")):
        _host_of(guest, attempts).guests.append(guest)
    for attempt in attempts[:-1]:
        attempt.superseded = True
    return attempts


def _same_launch(attempt: Attempt, run: Run) -> bool:
    first = attempt.runs[0].facts
    # A run whose start event has not arrived says nothing against it.
    return not (first and run.facts) or first.get("launch") == run.facts.get("launch")


def _has_room(attempt: Attempt, run: Run) -> bool:
    # Launchers reuse their ids, so a rank that comes again, or long after, starts a new attempt.
    late = run.start_ns > max(other.seen_ns for other in attempt.runs) + LOST_S * 1e9
    return not late and all(other.rank != run.rank for other in attempt.runs)


def _host_of(guest: Run, attempts: list[Attempt]) -> Attempt:
    def launch(attempt: Attempt) -> object:
        return attempt.runs[0].facts.get("launch")

    if named := [a for a in attempts if launch(a) and launch(a) == guest.facts.get("launch")]:
        return named[-1]
    # A worker that died early never told the driver its launch, and may have begun before it.
    unnamed = [attempt for attempt in attempts if not launch(attempt)] or attempts
    lasting = (a for a in unnamed if a.runs[0].seen_ns + CLOCK_SKEW_S * 1e9 > guest.seen_ns)
    return next(lasting, unnamed[-1])
