"""Steps that are slow on every rank: `input_bound`, and what is left to explain."""

from collections.abc import Iterator

import numpy as np

from otel_ml._analysis import gpus, ranks, stretches
from otel_ml._analysis.finding import Finding, Inconclusive, count, length
from otel_ml._analysis.recording import POWER, UTILIZATION
from otel_ml._analysis.timeline import Timeline
from otel_ml._model import names
from otel_ml._read.arrow import Array

INPUT_SHARE = 0.25  # Of a step's time.
SLOWER = 1.3
BUSY = 0.85

_TIME_THE_INPUT = 'Put ctx.timer("data") around fetching a batch, and a timer around the rest.'


def waits_for_input(line: Timeline) -> Iterator[Finding | Inconclusive]:
    if not (timers := _input_timers(line)):
        return
    name = max(timers, key=lambda timer: line.phases[timer].sum())
    values = line.phases[name][[name in rank.timers for rank in line.ranks]]
    # What a straggler's peers spend in it may be their wait for the straggler.
    waited = np.where(line.claimed, values.min(axis=0), values.mean(axis=0))
    waited = np.minimum(waited, line.spent)
    level = INPUT_SHARE * 0.8
    for part in stretches.find(waited[line.rows], line.spent[line.rows], level, line.window):
        rows = line.rows[part]
        share, rest = waited[rows].sum() / line.spent[rows].sum(), line.outside(rows)
        usual_s = float(line.per_step(waited, rest)) if len(rest) else 0.0
        if usual_s > line.per_step(waited, rows) / 2:
            usual_s = 0.0
        lost = waited[rows] - usual_s * line.size[rows]
        if share < INPUT_SHARE or lost.sum() < line.worth_s or line.is_warm_up(rows):
            continue
        if not stretches.is_steady(lost, line.window):
            continue
        times = line.times(rows)
        if _kept_busy(line, rows, rest):
            if not line.claimed[rows].any():
                yield Inconclusive(
                    f"{name} is large, but the GPU was busy: the timer may hold the wait for "
                    "earlier CUDA work.",
                    "Leave the copy to the GPU out of that timer.",
                )
            continue
        line.claimed[rows] = True
        evidence = (
            f"The loop waited for input {line.where(rows)}: {name} took "
            f"{length(float(line.per_step(waited, rows)))} a step, {share:.0%} of the time"
            f"{f', against {length(usual_s)} otherwise' if usual_s else ''}"
        )
        evidence += gpus.aside(line, None, *times) + "."
        yield line.finding("input_bound", times, lost.sum(), evidence)


def unexplained(line: Timeline) -> Iterator[Finding | Inconclusive]:
    """Stretches that are slow against the attempt's own pace, judged by what its GPUs did."""
    free = line.rows[~line.claimed[line.rows]]
    if len(free) < 6:
        return
    scale = line.pace(free, 0.15) * line.size[free]
    parts = stretches.find(line.spent[free] - scale, scale, SLOWER - 1.1, line.window)
    calm = np.ones(len(free), bool)
    for part in parts:
        calm[part] = False
    if not calm.any():
        return
    rest, doubts = free[calm], []
    normal = line.pace(rest) if parts else 0.0
    for rows in (free[part] for part in parts):
        lost = line.spent[rows] - normal * line.size[rows]
        slow = float(line.per_step(line.spent, rows))
        if slow < SLOWER * normal or lost.sum() < line.worth_s or line.is_warm_up(rows):
            continue
        if stretches.is_steady(lost, line.window):
            what = f"a step took {length(slow)} instead of {length(normal)} {line.where(rows)}"
            verdict = _judge(line, rows, rest, float(lost.sum()), what, slow / normal)
            if isinstance(verdict, Finding):
                yield verdict
            else:
                doubts.append((lost.sum(), verdict))
    if doubts:
        yield max(doubts)[1]
    elif not _input_timers(line) and not line.claimed.any():
        use = [gpus.reading(line, rank, UTILIZATION, *line.times(free)) for rank in line.ranks[:1]]
        if use[0] is None or use[0] < BUSY:
            yield Inconclusive(
                "A wait for input that lasts the whole run would not show.", _TIME_THE_INPUT
            )


def _input_timers(line: Timeline) -> list[str]:
    return [name for name in line.phases if names.role(name) == "input"]


def _kept_busy(line: Timeline, rows: Array, rest: Array) -> bool:
    """Whether the GPUs had work all along. Utilisation alone is fooled by waits in NCCL."""
    use = [gpus.usual(line, rank, UTILIZATION, rows) for rank in line.ranks]
    if not (known := [share for share in use if share is not None]) or np.mean(known) < BUSY:
        return False
    if not len(rest) or line.claimed[rows].any():
        return True
    return (_power_ratio(line, rows, rest) or 1) > 0.9


def _power_ratio(line: Timeline, rows: Array, rest: Array) -> float | None:
    pairs = [[gpus.usual(line, r, POWER, some) for some in (rows, rest)] for r in line.ranks]
    ratios = [now / before for now, before in pairs if now is not None and before]
    return float(np.mean(ratios)) if ratios else None


def _judge(
    line: Timeline, rows: Array, rest: Array, lost_s: float, what: str, factor: float
) -> Finding | Inconclusive:
    times, idle_share = line.times(rows), 1 - 1 / factor
    if (at := _idle_alone(line, rows, rest, idle_share)) is not None:
        line.claimed[rows] = True
        rank = line.ranks[at]
        evidence = (
            f"Rank {rank.number} held back {count(len(line.ranks) - 1, 'other rank')}: {what}, "
            f"and its GPU alone stood idle{gpus.aside(line, rank, *times)}."
        )
        return line.finding("straggler", times, lost_s, evidence, rank, gpus.busiest(line, rank))

    growth = {
        name: (line.per_step(values, rows) - line.per_step(values, rest)).mean()
        for name, values in line.phases.items()
    }
    grown = [name for name in growth if growth[name] * line.size[rows].sum() > lost_s / 2]
    ratio = _power_ratio(line, rows, rest)
    idle = ratio is not None and ratio < 1 - max(0.08, 0.35 * idle_share)
    # With several ranks, a GPU also rests while it waits for one that is slow.
    use = [gpus.usual(line, rank, UTILIZATION, rows) for rank in line.ranks]
    waiting = len(use) > 1 and any(share is None or share > BUSY for share in use)
    inputs = _input_timers(line)
    fed = bool(inputs) and not set(inputs) & set(grown)
    if idle and not waiting and not fed and all(names.role(name) != "wait" for name in grown):
        line.claimed[rows] = True
        before = gpus.usual(line, line.ranks[0], POWER, rest)
        evidence = f"The GPU waited for the host, most likely for input: {what}"
        evidence += f", with the time in {grown[0]}" if grown else ""
        if power := gpus.aside(line, None, *times):
            evidence += power + (f", down from {before:.0f} W" if before else "")
        return line.finding("input_bound", times, lost_s, evidence + ".")

    cost = f"{what[0].upper()}{what[1:]}, which cost {length(lost_s)}"
    cost += f", mostly in {grown[0]}" if grown else ""
    if len(line.ranks) > 1 and not any(names.role(name) == "wait" for name in line.phases):
        advice = ranks.TIME_THE_RANKS
    elif not inputs:
        advice = _TIME_THE_INPUT
    else:
        advice = "If the work per step did not change there, time its parts with ctx.timer()."
    if ratio is not None and not idle:
        return Inconclusive(
            f"{cost}. The GPU stayed busy, so the steps may have had more work.", advice
        )
    return Inconclusive(f"{cost}. Nothing recorded shows the cause.", advice)


def _idle_alone(line: Timeline, rows: Array, rest: Array, idle_share: float) -> int | None:
    """The one rank whose GPU was idle for the added time, while the others' spun in NCCL."""
    pairs = [[gpus.usual(line, r, UTILIZATION, some) for some in (rows, rest)] for r in line.ranks]
    drops = [1 - now / before for now, before in pairs if now is not None and before]
    if len(drops) < max(2, len(pairs)):
        return None
    *_, second, first = np.sort(drops)
    return int(np.argmax(drops)) if first > idle_share / 2 and second < first / 3 else None
