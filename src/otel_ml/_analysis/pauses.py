"""Times when no step ended: `stall` and `slow_checkpoint`, and the pauses that are routine."""

import itertools
from collections.abc import Iterator

import numpy as np

from otel_ml._analysis import gpus, ranks, stretches
from otel_ml._analysis.finding import Finding, Inconclusive, count, length
from otel_ml._analysis.timeline import Timeline
from otel_ml._model import names
from otel_ml._model.attempts import Attempt
from otel_ml._read.arrow import Array

STALL_S, STALL_STEPS = 1.0, 10
HUNG_S = 60.0
UNUSUAL = 3.0  # Times the usual length of a validation or a save.
SAVING_SHARE = 0.1
_MAX_PAUSES = 300

_NAME_THEM = 'Put validation in ctx.span("validation") and saving in ctx.checkpoint().'


def stalls(line: Timeline, attempt: Attempt) -> Iterator[Finding | Inconclusive]:
    """Also takes every long pause out of `line.rows`."""
    rows, pace = line.rows, line.pace(line.rows)
    excess = line.spent - pace * line.size
    plain = rows[~line.validated[rows]]
    if len(plain) < 5:
        plain = rows
    # Some loops are irregular by nature, so a stall must stand out from their other long steps.
    place = len(plain) - max(5, len(plain) // 100)
    tail = float(np.partition(excess[plain], place)[place])
    long_s = max(STALL_STEPS * pace, 1.5 * pace * line.steps_each)
    stall_s = max(STALL_S, long_s, line.worth_s, 4 * tail)
    long = np.zeros(len(excess), bool)
    long[rows] = excess[rows] > long_s
    pauses = np.flatnonzero(long)
    pauses = np.sort(pauses[np.argsort(-excess[pauses])[:_MAX_PAUSES]])
    groups = stretches.runs_of(long & (excess > stall_s))
    # Three long intervals in a row are slow training, not a pause.
    alone = [row for g in groups if g.stop - g.start < 3 for row in range(g.start, g.stop)]
    alone = sorted(alone, key=lambda row: -excess[row])[:_MAX_PAUSES]
    ordinary = np.zeros(len(excess), bool)
    ordinary[plain], ordinary[alone] = True, False
    line.rows = np.flatnonzero(ordinary) if ordinary.sum() >= 3 else rows

    validations = [excess[part].max() for part in stretches.runs_of(line.validated)]
    unnamed_s = 0.0
    for row in alone:
        lost_s = float(excess[row])
        if line.validated[row]:
            usual_s = float(np.median(validations))
            # The first validation warms up too.
            if lost_s < UNUSUAL * usual_s + stall_s or not line.validated[: max(0, row - 2)].any():
                continue
            lost_s -= usual_s
        if _is_routine(line, row, pauses, excess) or gpus.worked(line, *_idle(line, row, pace)):
            unnamed_s += lost_s
        else:
            yield _stall(line, row, lost_s, pace)
    if unnamed_s > SAVING_SHARE * line.duration:
        what = f"Pauses that look planned took {length(unnamed_s)}, and nothing names them."
        yield Inconclusive(what, _NAME_THEM)
    longest_s = float(np.delete(line.wall, alone).max())
    yield from _hang(line, attempt, pace, max(HUNG_S, stall_s, UNUSUAL * longest_s))


def slow_checkpoints(line: Timeline) -> Iterator[Finding]:
    saves = stretches.runs_of(line.saving > 1e-4)
    if len(saves) == 1 and saves[0].stop - saves[0].start > 2:  # One in every interval.
        saves = [slice(row, row + 1) for row in range(saves[0].start, saves[0].stop)]
    if not saves:
        return
    held = np.array([line.saving[save].sum() for save in saves])
    usual_s = float(np.quantile(held, 0.5 if len(held) > 4 else 0))
    slow = np.flatnonzero(held > max(UNUSUAL * usual_s, usual_s + max(STALL_S, line.worth_s)))
    rest_s = float(np.delete(held, slow).sum() + usual_s * len(slow))

    def times(first: int, last: int) -> tuple[float, float]:
        return float(line.edges[saves[first].start]), float(line.edges[saves[last].stop])

    if len(slow):
        step = line.steps[saves[slow[0]].start]
        which = f"The checkpoint after step {step:,} held the loop for {length(held[slow[0]])}"
        if len(slow) > 1:
            which = (
                f"{count(len(slow), 'checkpoint')} from step {step:,} on held the loop for "
                f"{length(held[slow].mean())} each"
            )
        evidence = f"{which}; the others took {length(usual_s)}."
        lost_s = (held[slow] - usual_s).sum()
        yield line.finding("slow_checkpoint", times(slow[0], slow[-1]), lost_s, evidence)
    if rest_s > max(SAVING_SHARE * line.duration, line.worth_s):
        evidence = (
            f"{count(len(held), 'checkpoint')} held the loop for {length(rest_s / len(held))} "
            f"each, {rest_s / line.duration:.0%} of the run."
        )
        yield line.finding("slow_checkpoint", times(0, -1), rest_s, evidence)


def _idle(line: Timeline, row: int, pace: float) -> tuple[float, float]:
    """The part of an interval that is surely pause: its steps may come before or after."""
    steps_s = pace * line.size[row]
    return line.edges[row] + steps_s, line.edges[row + 1] - steps_s


def _is_routine(line: Timeline, row: int, pauses: Array, excess: Array) -> bool:
    """Whether it is one of three like pauses at equal distances, in steps or in time.

    The start of the run counts as one, as it does for whoever wrote `step % 1000 == 0`.
    """
    alike = pauses[(excess[pauses] > excess[row] / UNUSUAL) & (pauses != row)]
    near = alike[np.argsort(np.abs(alike - row))[:8]].tolist()
    usual_s = float(line.wall[line.rows[len(line.rows) // 2]])
    for ends, starts, slack in (
        (line.positions[:-1], line.positions[:-1], 2.0 * line.steps_each),
        (line.edges[:-1], line.edges[:-1], 3 * usual_s),
        (line.edges[1:], line.edges[:-1], 3 * usual_s),
    ):
        places = [(starts[0], starts[0]), *((starts[other], ends[other]) for other in near)]
        for two in itertools.combinations(places, 2):
            first, second, third = sorted([*two, (starts[row], ends[row])])
            before, after = second[0] - first[1], third[0] - second[1]
            if abs(before - after) <= slack < before / 2:
                return True
    return False


def _stall(line: Timeline, row: int, lost_s: float, pace: float) -> Finding:
    rows = np.array([row])
    start, end = line.times(rows)
    evidence = (
        f"Training stood still for {length(lost_s)} after step {line.steps[row]:,}, where a step "
        f"takes {length(pace)}"
    )
    rank, phase = ranks.last_to_arrive(line, rows, lost_s)
    if rank:
        evidence += f": the other ranks waited for rank {rank.number}"
        evidence += f", which was in {phase}" if phase else ""
    elif inside := [n for n, v in line.phases.items() if v[:, row].min() > lost_s / 2]:
        evidence += f": the time went in {inside[0]}"
    elif spans := [s for s in line.spans if _fills(s.start, s.end, start, end)]:
        evidence += f": the time went in the span {spans[0].name}"
    elif line.phases and all(v[:, row].max() < lost_s / 2 for v in line.phases.values()):
        evidence += ": the time went outside the timers"
    evidence += gpus.aside(line, rank, *_idle(line, row, pace))
    return line.finding("stall", (start, end), lost_s, evidence + ".", rank)


def _fills(start: float, end: float, low: float, high: float) -> bool:
    return low <= start and end <= high and end - start > (high - low) / 2


def _hang(line: Timeline, attempt: Attempt, pace: float, least_s: float) -> Iterator[Finding]:
    """Silence after the last step. A run that finishes has spent it on its closing work."""
    if any(run.outcome and run.outcome.status == "finished" for run in attempt.runs):
        return
    start = float(line.edges[-1])
    ahead = {rank.number: rank.ahead_s for rank in line.ranks}
    end = max((run.end_ns or run.seen_ns) / 1e9 - ahead[run.rank] for run in attempt.runs)
    planned = (s for s in line.spans if names.role(s.name) in ("aside", "checkpoint"))
    start = max([start, *(span.end for span in planned)])
    if end - start > least_s and not gpus.worked(line, start, end):
        evidence = (
            f"No step followed step {line.steps[-1]:,} for {length(end - start)} though the "
            f"process lived, where a step takes {length(pace)}{gpus.aside(line, None, start, end)}."
        )
        yield line.finding("stall", (start, end), end - start, evidence)
