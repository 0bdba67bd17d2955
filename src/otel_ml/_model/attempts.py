"""One start of a trial's processes, and its status."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from otel_ml._model import reports
from otel_ml._model.reports import Extent
from otel_ml._model.runs import Run

# Heartbeats come every 10 s, and may spend a minute or two on their way to S3.
STALLED_S = 180
LOST_S = 600
# An attempt is also stalled after this many of its usual gaps between reports, but no sooner than
# after NO_REPORT_S.
STALLED_GAPS = 10
NO_REPORT_S = 600

LIVE = ("running", "stalled")

# A rank that failed decides the attempt; one that is still at work comes before one that is done.
_PRECEDENCE = ("failed", "lost", "stalled", "running", "stopped", "finished")


class Moment(NamedTuple):
    """When and where a status is asked for. `is_alive` takes `RunInfo.process`; None is unknown."""

    ns: int
    is_alive: Callable[[Mapping[str, Any]], bool | None] = lambda process: None


class RankRuns(NamedTuple):
    """One rank of an attempt. Under Ray it has the driver's run and then the worker's own."""

    runs: list[Run]

    @property
    def owner(self) -> Run:
        """The run whose start and end are the rank's."""
        return self.runs[0]

    @property
    def host(self) -> str:
        return self.runs[-1].host  # A worker is the process itself, and knows best where it runs.

    @property
    def pid(self) -> int | None:
        infos = [run.info for run in reversed(self.runs)]
        pids = [info.pid for info in infos] + [info.process.get("pid") for info in infos]
        return next(filter(None, pids), None)

    @property
    def gpus(self) -> Sequence[Mapping[str, Any]]:
        return next((run.info.gpus for run in reversed(self.runs) if run.info.gpus), ())

    @property
    def attributes(self) -> dict[str, Any]:
        return {key: value for run in self.runs for key, value in run.info.attributes.items()}

    @property
    def seen_ns(self) -> int:
        return max(run.seen_ns for run in self.runs)


@dataclass(eq=False)
class Attempt:
    """`runs` has one run per rank. `workers` joined it, and end when it ends.

    A start that only evaluated, or only left a note, shares the number of the training that it
    belongs to, and is among that attempt's `asides`.
    """

    runs: list[Run]
    workers: list[Run] = field(default_factory=list)
    number: int = 0
    position: int = 0  # Among all of its trial's starts, from 0.
    trains: bool = True  # Only training supersedes steps, and gives the trial its step.
    superseded: bool = False  # Later training has begun.
    asides: list["Attempt"] = field(default_factory=list)

    @property
    def is_aside(self) -> bool:
        """Whether it only evaluated or left a note, and ended well."""
        return not self.trains and self.ending in ("finished", "stopped")

    @property
    def everyone(self) -> list[Run]:
        return self.runs + self.workers

    @property
    def ranks(self) -> dict[int, RankRuns]:
        found: dict[int, list[Run]] = {}
        for run in self.everyone:
            found.setdefault(run.rank, []).append(run)
        return {rank: RankRuns(found[rank]) for rank in sorted(found)}

    @functools.cached_property
    def start_ns(self) -> int:
        return min(run.start_ns for run in self.runs)

    @property
    def seen_ns(self) -> int:
        return max(run.seen_ns for run in self.everyone)

    @property
    def is_open(self) -> bool:
        return any(run.outcome is None for run in self.runs)

    @property
    def end_ns(self) -> int | None:
        return None if self.is_open else max(run.end_ns or 0 for run in self.runs)

    @property
    def ending(self) -> str | None:
        """Its status as far as end events say. A rank that failed settles it at once."""
        said = [run.outcome.status for run in self.runs if run.outcome]
        worst = min(said, key=_PRECEDENCE.index, default=None)
        return worst if worst == "failed" or not self.is_open else None

    @property
    def has_reports(self) -> bool:
        return any(run.reports for run in self.everyone)

    @functools.cached_property
    def extents(self) -> dict[str, Extent]:
        """Each reported name's steps, in one unit: a Ray worker's count only if it is alone."""
        reporters = [run for run in self.everyone if run.reports]
        chosen = [run for run in reporters if not run.counts_own_steps] or reporters
        return reports.extents(run.reports for run in chosen if run.reports)

    def params(self, rank: int | None = None) -> dict[str, Any]:
        """Of one rank, or of all with the lowest rank's first. Asides only add new keys."""
        merged: dict[str, Any] = {}
        runs = self.everyone if rank is None else [r for r in self.everyone if r.rank == rank]
        for run in sorted(runs, key=lambda run: -run.rank):
            merged.update(run.info.params)
        for aside in reversed(self.asides):
            merged |= {k: v for k, v in aside.params(rank).items() if k not in merged}
        return merged

    def status(self, now: Moment) -> str:
        return min((self.status_of(run, now) for run in self.runs), key=_PRECEDENCE.index)

    def status_of(self, run: Run, now: Moment) -> str:
        if run.outcome:
            return run.outcome.status
        if run.info.is_worker and run in self.workers:
            return self.status(now)
        silent_s, alive = (now.ns - run.seen_ns) / 1e9, now.is_alive(run.info.process)
        given_up = (alive is None and silent_s > LOST_S) or (
            self.superseded and silent_s > STALLED_S
        )
        if alive is False or given_up:
            return "lost"
        return "stalled" if silent_s > STALLED_S or now.ns > self._report_due_ns else "running"

    @functools.cached_property
    def _report_due_ns(self) -> float:
        """When its reports will have been missing for much longer than they used to be."""
        found = [run.reports for run in self.everyone if run.reports]
        count = max((extent.rows for extent in reports.extents(found).values()), default=0)
        if count < 2:
            return float("inf")
        first_ns, last_ns = min(one.first_ns for one in found), max(one.last_ns for one in found)
        return last_ns + max(NO_REPORT_S * 1e9, STALLED_GAPS * (last_ns - first_ns) / (count - 1))
