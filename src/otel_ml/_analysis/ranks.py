"""`straggler`: the rank that the others wait for.

Synchronous ranks share one step time. What one rank spends more in one phase, the others spend
waiting in another, and that shift is what is looked for.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from otel_ml._analysis import gpus, stretches
from otel_ml._analysis.finding import Finding, Inconclusive, count, length
from otel_ml._analysis.timeline import Rank, Timeline
from otel_ml._model import names
from otel_ml._read.arrow import Array

LATE_SHARE = 0.12  # Of a step's time.

_UNTIMED = "its time outside the timers"
_WAITING = ""

TIME_THE_RANKS = (
    'On every rank, put ctx.timer("data") around fetching a batch and ctx.timer("sync") around '
    "a barrier before the gradients are exchanged."
)


class _Suspect(NamedTuple):
    sureness: int
    lost_s: float
    at: int
    rows: Array


class _Peers:
    """The ranks that have timers, and their phases in the order of a step."""

    def __init__(self, line: Timeline) -> None:
        timed = [at for at, r in enumerate(line.ranks) if line.phases.keys() & r.timers]
        self.ranks, self.walls = [line.ranks[at] for at in timed], line.walls[timed]
        self.work: dict[str, Array] = {}
        self.waits: dict[str, Array] = {}
        for name, values in line.phases.items():
            shared = all(name in rank.timers for rank in self.ranks)
            (self.waits if shared and names.role(name) == "wait" else self.work)[name] = values[
                timed
            ]
        self.work[_UNTIMED] = self.walls - sum((*self.work.values(), *self.waits.values()))
        self.waiting = np.sum(list(self.waits.values()), axis=0) if self.waits else None

    def signals(self) -> dict[str, Array]:
        """Series in which a late rank is high."""
        return ({} if self.waiting is None else {_WAITING: -self.waiting}) | self.work

    def leads(self, rows: Array, at: int) -> dict[str, float]:
        """For each phase, the seconds that a rank spent in it more than its peers."""
        phases = (self.work | self.waits).items()
        return {name: float(_above_peers(v[:, rows].sum(axis=1))[at]) for name, v in phases}

    def sureness(self, name: str, rows: Array, at: int, *, slower: bool) -> int:
        """0 if being high in this phase may as well mean that the rank waited in it."""
        if name == _WAITING:
            return 3
        totals, leads = self.work[name][:, rows].sum(axis=1), self.leads(rows, at)
        few = 2 * np.sum(totals > totals[at] - leads[name] / 2) < len(totals)
        if few and (slower or name == _UNTIMED):
            return 2
        # Work comes before the wait that it causes.
        order, shortest = [*self.work, *self.waits], min(leads, key=leads.__getitem__)
        return int(order.index(name) < order.index(shortest))

    def phase(self, rows: Array, at: int, lost_s: float) -> str | None:
        """The phase that made a rank late."""
        leads = self.leads(rows, at)
        timed = [name for name in self.work if name != _UNTIMED and leads[name] > lost_s / 2]
        return max(timed, key=leads.__getitem__, default=None)


def stragglers(line: Timeline) -> Iterator[Finding | Inconclusive]:
    if len(line.ranks) < 2:
        return
    if len((peers := _Peers(line)).ranks) < 2:
        yield Inconclusive(
            "Its ranks cannot be compared, so a straggler may be missed.", TIME_THE_RANKS
        )
        return
    suspects = [s for name, v in peers.signals().items() for s in _suspects(line, peers, name, v)]
    suspects.sort(key=lambda suspect: (-suspect.sureness, -suspect.lost_s))
    for suspect in suspects:
        if line.claimed[suspect.rows].mean() > 0.5:
            continue
        line.claimed[suspect.rows] = True
        also = {
            peers.ranks[other.at].number
            for other in suspects
            if (other.sureness == suspect.sureness and other.at != suspect.at)
            and np.isin(suspect.rows, other.rows).mean() > 0.8
            and other.lost_s > 0.7 * suspect.lost_s
        }
        yield _straggler(line, peers, suspect, sorted(also))


def last_to_arrive(line: Timeline, rows: Array, lost_s: float) -> tuple[Rank | None, str | None]:
    """The one rank that caused a pause, if the timers tell, and the phase that it was in."""
    if len(line.ranks) < 2 or len((peers := _Peers(line)).ranks) < 2:
        return None, None
    late = [
        (peers.sureness(name, rows, at, slower=True), at)
        for name, values in peers.signals().items()
        for at in np.flatnonzero(_above_peers(values[:, rows].sum(axis=1)) > lost_s / 2).tolist()
    ]
    sureness = max(late, default=(0, 0))[0]
    if not sureness or len(surest := {at for sure, at in late if sure == sureness}) > 1:
        return None, None
    at = surest.pop()
    return peers.ranks[at], peers.phase(rows, at, lost_s)


def _above_peers(values: Array) -> Array:
    """Each row less the lower median of the other rows."""
    middle = (len(values) - 2) // 2
    lower, upper = np.sort(values, axis=0)[middle : middle + 2]
    above: Array = values - np.where(values <= lower, upper, lower)
    return above


def _suspects(line: Timeline, peers: _Peers, name: str, values: Array) -> Iterator[_Suspect]:
    spent, excused = line.spent[line.rows], line.excused[line.rows]
    for at, late in enumerate(_above_peers(values[:, line.rows])):
        if np.maximum(late, 0).sum() < line.worth_s:
            continue
        # The others also wait while one rank validates or saves.
        late = np.sign(late) * np.maximum(np.abs(late) - excused, 0)
        for part in stretches.find(late, spent, LATE_SHARE * 2 / 3, line.window):
            rows, lost_s = line.rows[part], float(late[part].sum())
            if lost_s < max(line.worth_s, LATE_SHARE * spent[part].sum()):
                continue
            # Ranks that keep their own pace were not held back.
            alone = _above_peers(peers.walls[:, rows].sum(axis=1))[at] > lost_s / 2
            if alone or line.is_warm_up(rows) or not stretches.is_steady(late[part], line.window):
                continue
            rest = line.outside(rows)
            usual_s = line.pace(rest) * line.size[rows].sum() if len(rest) else np.inf
            slower = bool(spent[part].sum() - usual_s > lost_s / 2)
            if sureness := peers.sureness(name, rows, at, slower=slower):
                yield _Suspect(sureness, lost_s, at, rows)


def _straggler(line: Timeline, peers: _Peers, suspect: _Suspect, also: list[int]) -> Finding:
    _, lost_s, at, rows = suspect
    rank, steps = peers.ranks[at], line.size[rows].sum()
    if phase := peers.phase(rows, at, lost_s):
        own = float(line.per_step(peers.work[phase][at], rows))
        theirs = max(0.0, own - peers.leads(rows, at)[phase] / steps)
        how = f"{phase} took {length(own)} a step against its peers' {length(theirs)}"
    else:
        how = f"it came {length(lost_s / steps)} late to each step, and no timer shows why"
    held = count(len(line.ranks) - 1 - len(also), "other rank")
    evidence = f"Rank {rank.number} held back {held} {line.where(rows)}: {how}"
    evidence += gpus.aside(line, rank, *line.times(rows)) + "."
    if also:
        some = ", ".join(map(str, also[:8])) + (" and more" if len(also) > 8 else "")
        evidence += f" About as late: rank{'s' if len(also) > 1 else ''} {some}."
    gpu = gpus.busiest(line, rank)
    return line.finding("straggler", line.times(rows), lost_s, evidence, rank, gpu)
