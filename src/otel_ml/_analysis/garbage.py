"""`gc`: pauses of Python's garbage collector. One rank's pause holds up all of them."""

import collections
from typing import NamedTuple

import numpy as np

from otel_ml._analysis import looks
from otel_ml._analysis.activities import code_of
from otel_ml._analysis.finding import Finding, count, length
from otel_ml._analysis.timeline import Timeline
from otel_ml._read.arrow import Array
from otel_ml._read.profiles import Sampled

SHARE = 0.08  # Of the time from the first pause to the last.
ONE_RANK = 0.7  # Of all ranks' pauses.
_EDGE_S = 30.0
_FEWEST_PLACED = 3  # One pause or two may fall on any line.

_ADVICE = (
    "Call gc.freeze() after set-up and keep fewer Python objects alive. Or call gc.disable(), and "
    "collect on all ranks at the same step, seldom."
)


class Collections(NamedTuple):
    finding: Finding
    seconds: Array  # Of each interval.


def collections_of(line: Timeline) -> Collections | None:
    if not (places := looks.some_ranks(line)):
        return None
    read = [looks.sampled(line, line.ranks[at], line.rows, len(places)) for at in places]
    paused = np.array([_by_interval(line, one.pause_time, one.pause_seconds) for one in read])
    # What is collected while a job validates or saves is part of that.
    paused = np.minimum(paused, line.spent)
    held = paused.max(axis=0)
    if not (total_s := float(held.sum())):
        return None
    first, last = np.searchsorted(held.cumsum(), (0.02 * total_s, 0.98 * total_s))
    rows = np.arange(first, last + 1)
    start, end = line.times(rows)
    seen_s = float(read[0].seconds[(read[0].time > start) & (read[0].time <= end)].sum())
    share = float(held[rows].sum()) / (end - start if read[0].is_whole else max(seen_s, total_s))
    lost_s = total_s
    if not read[0].is_whole and len(read[0].time):
        # Pauses that reach to the edge of what was read are taken to go on beyond it.
        first = line.rows[0] if start - read[0].time[0] < _EDGE_S else first
        last = line.rows[-1] if read[0].time[-1] - end < _EDGE_S else last
        start, end = line.times(rows := np.arange(first, last + 1))
        lost_s = share * (end - start)
    # A few collections in a row are a large share of the moment that they take.
    if min(share, 2 * lost_s / line.duration) < SHARE or lost_s < line.worth_s:
        return None

    totals = paused.sum(axis=1)
    top = int(totals.argmax())
    is_alone = totals[top] > ONE_RANK * totals.sum()
    rank = line.ranks[places[top]] if is_alone else None
    blamed = [read[top]] if is_alone else read
    pauses = np.concatenate([one.pause_seconds for one in blamed])
    who = (
        f"rank {rank.number}" if rank else "each rank in turn" if _in_turn(paused) else "all ranks"
    )
    evidence = (
        f"Python's garbage collector paused {who if len(line.ranks) > 1 else 'training'} for "
        f"{share:.0%} of the time {line.where(rows)}. The longest took {length(pauses.max())}."
    )
    if len(places) < len(line.ranks):
        evidence += f" That is of the {count(len(places), 'rank')} that were read."
    finding = line.finding(
        "gc", (start, end), lost_s, evidence, rank, code=_usual_code(blamed), advice=_ADVICE
    )
    if read[0].is_whole:
        return Collections(finding, held)
    # The pauses that were not read cannot be taken out, and must not pass for another fault.
    return Collections(finding._replace(rows=rows), np.zeros_like(held))


def _by_interval(line: Timeline, ends: Array, seconds: Array) -> Array:
    return np.bincount(looks.row_of(line, ends - seconds / 2), seconds, len(line.wall))


def _in_turn(paused: Array) -> bool:
    return bool(paused.max(axis=0).sum() > 1.5 * paused.sum(axis=1).mean())


def _usual_code(read: list[Sampled]) -> str | None:
    """The line that has most of the time, of the pauses whose place is known."""
    by_code: dict[str | None, list[float]] = collections.defaultdict(list)
    for one in read:
        for stack, pause_s in zip(one.pause_stacks, one.pause_seconds.tolist(), strict=True):
            if stack:
                by_code[code_of(stack)].append(pause_s)
    total_s = sum(map(sum, by_code.values()))
    for code, seconds in by_code.items():
        if len(seconds) >= _FEWEST_PLACED and sum(seconds) > 0.6 * total_s:
            return code
    return None
