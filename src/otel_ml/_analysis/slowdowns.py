"""Stretches in which every rank is slower than otherwise: `slowdown`, or what is behind it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from otel_ml._analysis import gpus, inputs, looks, ranks, stretches
from otel_ml._analysis.finding import Finding, Inconclusive, count, length
from otel_ml._analysis.looks import Look
from otel_ml._analysis.peers import UNTIMED
from otel_ml._analysis.profile import CodePlace, TimeProfile, function_of, gains
from otel_ml._analysis.recording import POWER, UTILIZATION
from otel_ml._analysis.timeline import Timeline
from otel_ml._model import names
from otel_ml._read.arrow import Array

SLOWER = 1.3
# Times as long: where one function has grown, and where all have grown alike.
SLOWER_IN_ONE_PLACE, SLOWER_EVERYWHERE = 1.2, 1.8
_SURE = 3.0  # Standard errors.
_SHORTEST_OPENING_S = 0.25  # A host's first steps are quick until its GPU's queue is full.

_TIME_THE_INPUT = (
    'Start the job with otel-ml run. Or put ctx.timer("data") around fetching a batch, and a '
    "timer around the rest."
)


class _Slow(NamedTuple):
    rows: Array
    rest: Array  # The intervals that it is compared with.
    lost_s: float
    factor: float
    what: str


def slowdowns(line: Timeline) -> Iterator[Finding | Inconclusive]:
    free = line.rows[~line.claimed[line.rows]]
    if len(free) < 6 or not line.has_steps:
        return
    parts = stretches.slow(line, free)
    rest = np.setdiff1d(free, np.concatenate(parts), assume_unique=True) if parts else free
    if not len(rest):
        return
    normal, is_explained = line.pace(rest) if parts else 0.0, bool(line.claimed.any())
    doubts: list[Inconclusive] = []
    told = line.claimed.copy()
    for rows in parts:
        if slow := _compare(line, rows, rest, normal):
            verdict: Finding | Inconclusive | None = _by_stacks(line, slow)
            if verdict is None and slow.factor >= SLOWER:
                verdict = _by_gpus(line, slow)
            if isinstance(verdict, Finding):
                is_explained = True
                yield verdict
            elif verdict:
                doubts.append(verdict)
            if verdict:
                told[rows] = True
    yield from _since_the_opening(line, free[~told[free]])
    if doubts:
        yield max(doubts, key=lambda one: one.lost_s)._replace(lost_s=sum(d.lost_s for d in doubts))
    elif not inputs.timer_of(line) and not line.has_stacks and not is_explained:
        use = gpus.reading(line, line.ranks[0], UTILIZATION, *line.times(free))
        if use is None or use < gpus.BUSY:
            what = "A wait for input that lasts the whole run would not show."
            yield Inconclusive(what, _TIME_THE_INPUT)


def _compare(line: Timeline, rows: Array, rest: Array, normal: float) -> _Slow | None:
    """None unless `rows` are steadily slower than `normal`, which is the pace of `rest`."""
    lost = line.spent[rows] - normal * line.size[rows]
    pace = float(line.per_step(line.spent, rows))
    if lost.sum() < line.worth_s or line.is_warm_up(rows) or pace < SLOWER_IN_ONE_PLACE * normal:
        return None
    if not stretches.is_steady(lost, line.window):
        return None
    where = line.where(rows, is_compared=True)
    what = f"a step took {length(pace)} instead of {length(normal)} {where}"
    return _Slow(rows, rest, float(lost.sum()), pace / normal, what)


def _since_the_opening(line: Timeline, rows: Array) -> Iterator[Inconclusive]:
    """A slowdown that comes early sets the usual pace, and so hides from the search for stretches.

    It is only a doubt, since many jobs open with less work: frozen layers, a replay buffer to fill.
    """
    opening = stretches.quick_opening(line, rows)
    if len(opening) < 2 * line.window or line.spent[opening].sum() < _SHORTEST_OPENING_S:
        return
    later = rows[rows > opening[-1]]
    if len(later) < len(opening):
        return
    slow = _compare(line, later, opening, line.pace(opening))
    if slow is None or slow.factor < SLOWER:
        return
    if found := _by_stacks(line, slow):
        what = found.evidence
    elif slow.factor >= SLOWER_EVERYWHERE:
        what = f"Training got slower: {slow.what}."
    else:
        return
    yield Inconclusive(
        f"{what} Only the first steps were quicker, and they may have had less to do.",
        f"See whether the job is meant to do more from step {line.steps[opening[-1] + 1]:,} on.",
        is_open=True,
    )


def _by_stacks(line: Timeline, slow: _Slow) -> Finding | None:
    now, before = Look(line, slow.rows), Look(line, slow.rest)
    phase = _grown_phase(line, slow)
    if not now.profiles or not (before.profiles or phase):
        return None
    found, lost = gains(now.mean.shares, before.mean.shares, 1 / slow.factor), 1 - 1 / slow.factor
    cause = looks.cause_among(found, ("wait",))
    if cause is None or (found[0].place.activity == "wait" and cause.amount < lost / 4):
        cause = found[0]
    has_grown = _has_grown(cause.place, now.mean, before.mean) and cause.amount > lost / 3
    # Timers are exact, and leave the samples only to choose among the lines of one phase.
    if phase and not has_grown:
        activity = looks.activity_in(phase) or "work"
        within = [gain for gain in found if gain.place.activity == activity]
        is_wait = found[0].place.activity == "wait"
        if within and within[0].amount > lost / 5 and not is_wait:
            cause, has_grown = within[0], True
    # With CUDA, more work on the GPU shows at whichever line waits for it.
    if gpus.kept_busy(line, slow.rows, slow.rest):
        return None
    if not has_grown and slow.factor < SLOWER_EVERYWHERE:
        return None
    if has_grown and cause.place.activity == "backward" and slow.factor < SLOWER_EVERYWHERE:
        return None  # It may be the wait for a rank, or for the network.
    times, at_code = line.times(slow.rows), looks.at_code(cause.place)
    more: dict[str, Any] = {"code": cause.place.text, "rows": slow.rows}
    if has_grown and cause.place.activity == "input":
        evidence = f"The loop waited for input: {slow.what}, with the time{at_code or ' there'}."
        return line.finding(
            "input_bound", times, slow.lost_s, evidence, advice=inputs.ADVICE, **more
        )
    evidence = f"{'All ranks' if len(line.ranks) > 1 else 'Training'} got slower: {slow.what}."
    added = length(cause.amount * float(line.per_step(line.spent, slow.rows)))
    if cause.place.activity == "wait":
        evidence += f" The exchange between ranks{at_code} took {added} more."
        advice = "Check the network, and whether more data is exchanged from that step on."
    elif has_grown:
        evidence += f" The code{at_code} took {added} more." if at_code else ""
        advice = "See what that code does differently from that step on."
    else:
        evidence += f" All its parts grew alike, with {added} more{at_code}." if at_code else ""
        advice = "See whether the batches grew there, or something else ran on the host."
    return line.finding("slowdown", times, slow.lost_s, evidence, advice=advice, **more)


def _grown_phase(line: Timeline, slow: _Slow) -> str | None:
    """The one phase that has taken most of the added time on every rank, and a greater share."""
    if not line.phases:
        return None
    step_s = float(line.per_step(line.spent, slow.rows))
    untimed = line.walls - line.excused - sum(line.phases.values())
    for name, values in (line.phases | {UNTIMED: untimed}).items():
        now, before = (line.per_step(values, rows) for rows in (slow.rows, slow.rest))
        is_most = (now - before).min() > 0.5 * step_s * (1 - 1 / slow.factor)
        if is_most and (now - before * slow.factor).min() > 0.08 * step_s:
            return None if name == "time/backward" or names.role(name) == "wait" else name
    return None


def _has_grown(place: CodePlace, now: TimeProfile, before: TimeProfile) -> bool:
    """Whether a function's share of the step is surely greater. A busy host slows all alike."""
    own = function_of(place)
    new, old = (
        sum(share for other, share in one.shares.items() if function_of(other) == own)
        for one in (now, before)
    )
    return new - old > max(0.08, _SURE * math.hypot(now.error(new), before.error(old)))


def _by_gpus(line: Timeline, slow: _Slow) -> Finding | Inconclusive:
    rows, rest, lost_s, factor, what = slow
    times, idle_share = line.times(rows), 1 - 1 / factor
    if (at := _idle_alone(line, rows, rest, idle_share)) is not None:
        rank = line.ranks[at]
        evidence = (
            f"Rank {rank.number} held back {count(len(line.ranks) - 1, 'other rank')}: {what}, "
            f"and its GPU alone stood idle{gpus.aside(line, rank, *times)}."
        )
        return line.finding(
            *("straggler", times, lost_s, evidence, rank, gpus.busiest(line, rank)),
            advice=f"Find what the host of rank {rank.number} did meanwhile.",
            rows=rows,
        )

    growth = {
        name: (line.per_step(values, rows) - line.per_step(values, rest)).mean()
        for name, values in line.phases.items()
    }
    grown = [name for name in growth if growth[name] * line.size[rows].sum() > lost_s / 2]
    ratio = gpus.power_ratio(line, rows, rest)
    idle = ratio is not None and ratio < 1 - max(0.08, 0.35 * idle_share)
    # With several ranks, a GPU also rests while it waits for one that is slow.
    use = [gpus.usual(line, rank, UTILIZATION, rows) for rank in line.ranks]
    waiting = len(use) > 1 and any(share is None or share > gpus.BUSY for share in use)
    timer = inputs.timer_of(line)
    fed = timer is not None and timer not in grown
    if idle and not waiting and not fed and all(names.role(name) != "wait" for name in grown):
        before = gpus.usual(line, line.ranks[0], POWER, rest)
        evidence = f"The GPU waited for the host, most likely for input: {what}"
        evidence += f", with the time in {grown[0]}" if grown else ""
        if power := gpus.aside(line, None, *times):
            evidence += power + (f", down from {before:.0f} W" if before else "")
        return line.finding(
            "input_bound", times, lost_s, evidence + ".", advice=inputs.ADVICE, rows=rows
        )

    cost = f"{what[0].upper()}{what[1:]}, which cost {length(lost_s)}"
    cost += f", mostly in {grown[0]}" if grown else ""
    if line.has_stacks:
        advice = "See whether the batches grew there, or something else ran on the host."
    elif len(line.ranks) > 1 and not any(names.role(name) == "wait" for name in line.phases):
        advice = ranks.TIME_THE_RANKS
    elif not timer:
        advice = _TIME_THE_INPUT
    else:
        advice = "If the work per step did not change there, time its parts with ctx.timer()."
    why = "Nothing recorded shows the cause."
    if ratio is not None and not idle:
        why = "The GPU stayed busy, so the steps may have had more work."
    return Inconclusive(f"{cost}. {why}", advice, is_open=True, lost_s=lost_s)


def _idle_alone(line: Timeline, rows: Array, rest: Array, idle_share: float) -> int | None:
    """The one rank whose GPU was idle for the added time, while the others' spun in NCCL."""
    pairs = [[gpus.usual(line, r, UTILIZATION, some) for some in (rows, rest)] for r in line.ranks]
    drops = [1 - now / before for now, before in pairs if now is not None and before]
    if len(drops) < max(2, len(pairs)):
        return None
    *_, second, first = np.sort(drops)
    return int(np.argmax(drops)) if first > idle_share / 2 and second < first / 3 else None
