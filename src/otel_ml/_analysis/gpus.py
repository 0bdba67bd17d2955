"""What GPU samples add: `throttled`, `gpu_contention`, and whether a GPU had work to do."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from otel_ml._analysis import recording, stretches
from otel_ml._analysis.finding import Finding, Inconclusive, Kind, count, length
from otel_ml._analysis.recording import CLOCK, OTHERS, POWER, REASONS, UTILIZATION, GpuReadings
from otel_ml._analysis.timeline import Rank, Timeline
from otel_ml._read.arrow import Array

LOWER_CLOCK = 0.87
SLOWER = 1.12
BUSY = 0.85

_MAX_LEVELS = 4
_HEAT, _HARDWARE = 32 | 64, 8 | 128
_REASONS = {
    _HEAT: "heat",
    _HARDWARE: "a hardware slowdown",
    4: "its power limit",
    2 | 16 | 256: "a clock setting",
}
_ADVICE = {
    "throttled": "Check that GPU's cooling, power and clock settings, or leave its node out.",
    "gpu_contention": "Give the job that GPU to itself. nvidia-smi lists who else is on it.",
}


def faults(line: Timeline) -> Iterator[Finding | Inconclusive]:
    for rank in line.ranks:
        for gpu in rank.gpus:
            for detect in (_throttled, _throttled_throughout, _contention):
                yield from (found := list(detect(line, rank, gpu)))
                line = line.claiming(found)


def busiest(line: Timeline, rank: Rank) -> GpuReadings | None:
    """A process may see many GPUs and use one."""
    if len(rank.gpus) < 2:
        return rank.gpus[0] if rank.gpus else None
    return max(rank.gpus, key=lambda gpu: gpu.mean(POWER, *line.times(line.rows)) or 0.0)


def reading(line: Timeline, rank: Rank, name: str, start: float, end: float) -> float | None:
    gpu = busiest(line, rank)
    return gpu.mean(name, start + rank.ahead_s, end + rank.ahead_s) if gpu else None


def usual(line: Timeline, rank: Rank, name: str, rows: Array) -> float | None:
    """The mean of a reading over the given intervals."""
    gpu = busiest(line, rank)
    if gpu is None or name not in gpu.readings:
        return None
    one, wanted = gpu.readings[name], np.zeros(len(line.edges) + 1, bool)
    wanted[rows + 1] = True
    values = one.value[wanted[np.searchsorted(line.edges, one.time - rank.ahead_s)]]
    values = values[np.isfinite(values)]
    return float(np.mean(values)) if len(values) else None


def worked(line: Timeline, start: float, end: float) -> bool:
    """Whether any GPU drew about as much as in training. One that waits in NCCL reads 100% busy."""
    for rank in line.ranks:
        if (power := reading(line, rank, POWER, start, end)) is not None:
            training = usual(line, rank, POWER, line.rows)
            # A model that hardly uses its GPU draws as little in training as in a stall.
            busy = (reading(line, rank, UTILIZATION, start, end) or 0) > 0.4
            if busy and training and power > 0.7 * training:
                return True
    return False


def kept_busy(line: Timeline, rows: Array, rest: Array) -> bool:
    """Whether the GPUs had work all along. Utilisation alone is fooled by waits in NCCL."""
    use = [usual(line, rank, UTILIZATION, rows) for rank in line.ranks]
    if not (known := [share for share in use if share is not None]) or np.mean(known) < BUSY:
        return False
    if not len(rest) or line.claimed[rows].any():
        return True
    return (power_ratio(line, rows, rest) or 1) > 0.9


def power_ratio(line: Timeline, rows: Array, rest: Array) -> float | None:
    pairs = [[usual(line, r, POWER, some) for some in (rows, rest)] for r in line.ranks]
    ratios = [now / before for now, before in pairs if now is not None and before]
    return float(np.mean(ratios)) if ratios else None


def aside(line: Timeline, rank: Rank | None, start: float, end: float) -> str:
    """The end of a sentence, on the power that a rank's GPU drew."""
    chosen = rank or line.ranks[0]
    gpu, power = busiest(line, chosen), reading(line, chosen, POWER, start, end)
    if gpu is None or power is None:
        return ""
    limit = gpu.readings.get(recording.POWER_LIMIT)
    of = f" of {limit.value[-1]:.0f}" if limit else ""
    return f", while {gpu.label} drew {power:.0f} W{of}"


class _Clock(NamedTuple):
    """The readings of a GPU's clock during training, and the reasons for each."""

    time: Array
    hertz: Array
    bits: Array
    top: float

    @property
    def ailing(self) -> Array:
        """A busy card often sits at its power limit, below its top clock, and that is no fault."""
        flags: Array = self.bits & (_HEAT | _HARDWARE) > 0
        return flags


def _lowered_clock(line: Timeline, rank: Rank, gpu: GpuReadings) -> _Clock | None:
    """None unless it was ever low, for a stated reason."""
    clock, reasons = gpu.readings.get(CLOCK), gpu.readings.get(REASONS)
    if clock is None or reasons is None or not reasons.figures.max > 1:
        return None
    top = float(clock.figures.max)
    if not clock.figures.min < LOWER_CLOCK * top:
        return None
    time = clock.time - rank.ahead_s
    bits = np.nan_to_num(reasons.value).clip(0, 2**31).astype(np.int64)
    bits = bits[np.searchsorted(reasons.time, clock.time).clip(max=len(bits) - 1)]
    during = (time >= line.edges[0]) & (time <= line.edges[-1]) & np.isfinite(clock.value)
    during &= clock.value > 0
    found = _Clock(time[during], clock.value[during], bits[during], top)
    return found if len(found.time) >= 3 else None


def _throttled(line: Timeline, rank: Rank, gpu: GpuReadings) -> Iterator[Finding]:
    if (clock := _lowered_clock(line, rank, gpu)) is None:
        return
    time, hertz, bits, _ = clock
    for normal in np.unique(np.quantile(hertz, (0.5, 0.9))).tolist():
        for part, rows in _during(line, time, (bits > 1) & (hertz < LOWER_CLOCK * normal)):
            lowered = float(np.median(hertz[part]))
            what = _slowed(line, rank, gpu, rows, bits[part], lowered, normal)
            # A clock that is a tenth lower does not explain steps that take twice as long.
            most = np.inf if clock.ailing[part].mean() > 0.5 else 1.1 * normal / lowered
            if found := _if_slower(line, "throttled", rank, gpu, rows, what, _gap_s(time), most):
                yield found
                line = line.claiming([found])


def _throttled_throughout(line: Timeline, rank: Rank, gpu: GpuReadings) -> Iterator[Finding]:
    if (clock := _lowered_clock(line, rank, gpu)) is None:
        return
    time, hertz, bits, top = clock
    for part, rows in _during(line, time, clock.ailing & (hertz < LOWER_CLOCK * top)):
        lowered = float(np.median(hertz[part]))
        lost_s = line.spent[rows].sum() * (1 - lowered / top)
        if lost_s > line.worth_s and not len(line.outside(rows)) and not line.claimed[rows].any():
            what = _slowed(line, rank, gpu, rows, bits[part], lowered, top)
            evidence = f"{_subject(line, rank, gpu)} {what}; the loss is estimated from that."
            yield line.finding(
                *("throttled", line.times(rows), lost_s, evidence, rank, gpu),
                advice=_ADVICE["throttled"],
                rows=rows,
            )


def _slowed(
    line: Timeline,
    rank: Rank,
    gpu: GpuReadings,
    rows: Array,
    bits: Array,
    hertz: float,
    normal: float,
) -> str:
    cause = max(_REASONS, key=lambda mask: min(0.3, float(np.mean(bits & mask > 0))))
    start, end = line.times(rows)
    heat = gpu.mean(recording.TEMPERATURE, start + rank.ahead_s, end + rank.ahead_s)
    where = line.where(rows, is_compared=len(line.outside(rows)) > 0)
    return (
        f"ran at {hertz / 1e6:,.0f} MHz instead of {normal / 1e6:,.0f} {where} because "
        f"of {_REASONS[cause]}{f' ({heat:.0f} °C)' if cause == _HEAT and heat else ''}"
    )


def _contention(line: Timeline, rank: Rank, gpu: GpuReadings) -> Iterator[Finding | Inconclusive]:
    others = gpu.readings.get(OTHERS)
    if others is None or not others.figures.max > 0:
        return
    # In a container the count is absent while it is 0.
    beat = gpu.readings.get(POWER, others).time
    counts = np.zeros(len(beat))
    counts[np.searchsorted(beat, others.time).clip(max=len(beat) - 1)] = np.nan_to_num(others.value)
    time = beat - rank.ahead_s
    during = (time >= line.edges[line.rows[0]]) & (time <= line.edges[-1])
    time, counts = time[during], counts[during]
    if len(time) < 3:
        return
    least = np.quantile(counts, 0.05, method="lower")
    # A neighbour may come and do nothing, so each number of processes is tried, the highest first.
    for level in np.unique(counts[counts > least])[::-1][:_MAX_LEVELS]:
        for part, rows in _during(line, time, counts >= level):
            times = time[part][[0, -1]] + rank.ahead_s
            # A GPU that is fought over is no less busy than before.
            use, before = (usual(line, rank, UTILIZATION, r) for r in (rows, line.outside(rows)))
            if use is not None and before and use < 0.85 * before:
                continue
            held = gpu.mean(recording.OTHERS_MEMORY, *times)
            what = f"was shared with {count(int(level), 'other process', 'es')}"
            what += f" holding {held / 2**30:.1f} GiB" if held else ""
            what += f" {line.where(rows, is_compared=True)}"
            if found := _if_slower(line, "gpu_contention", rank, gpu, rows, what, _gap_s(time)):
                yield found
                line = line.claiming([found])
    if least > 0 and len(line.ranks) == 1 and recording.OTHERS_MEMORY in gpu.readings:
        yield Inconclusive(
            "Another process was on the GPU throughout, so what that cost is unknown.",
            "Run some steps with the GPU to itself.",
        )


def _during(line: Timeline, time: Array, flags: Array) -> Iterator[tuple[slice, Array]]:
    """Each stretch of flagged samples, with the ordinary intervals that it covers."""
    if not flags.any():
        return
    middles = (line.edges[line.rows] + line.edges[line.rows + 1]) / 2
    half = _gap_s(time) / 2
    # A sample in a pause says nothing about training.
    ordinary = np.zeros(len(line.edges) + 1, bool)
    ordinary[line.rows + 1] = line.excused[line.rows] < line.spent[line.rows]
    kept = np.flatnonzero(ordinary[np.searchsorted(line.edges, time)] | flags)
    for found in stretches.find(flags[kept].astype(float), np.ones(len(kept)), 0.4, 1):
        part = slice(kept[found.start], kept[found.stop - 1] + 1)
        reach = np.searchsorted(middles, (time[part.start] - half, time[part.stop - 1] + half))
        if len(rows := line.rows[slice(*reach)]) >= 2:
            yield part, rows


def _gap_s(time: Array) -> float:
    return float(np.median(np.diff(time)))


def _if_slower(
    line: Timeline,
    kind: Kind,
    rank: Rank,
    gpu: GpuReadings,
    rows: Array,
    what: str,
    gap_s: float,
    most: float = np.inf,
) -> Finding | None:
    """A finding, if the pace changed just when the GPU's state did, and by at most `most` times."""
    if not len(rest := line.outside(rows)) or line.claimed[rows].mean() > 0.5:
        return None
    rows = rows[~line.claimed[rows]]
    # Samples place an edge only to within the gap between them.
    blur = int(gap_s * len(rows) / line.spent[rows].sum())
    reach = max(3 * line.window, 3 * blur, 4)
    before, after = rest[rest < rows[0]][::-1], rest[rest > rows[-1]]
    sides = [(o, i) for o, i in ((before, rows), (after, rows[::-1])) if len(o) >= line.window + 1]
    jumps = [line.pace(inner[:reach]) / line.pace(outer[:reach]) for outer, inner in sides]
    if not jumps or max(jumps) < SLOWER or min(jumps) < (1 + SLOWER) / 2:
        return None
    # The nearest steps are the fairest comparison where the pace drifts.
    normal = min(line.pace(outer[: max(len(rows), reach)]) for outer, _ in sides)
    slow = line.pace(rows)
    lost_s = line.spent[rows].sum() - normal * line.size[rows].sum()
    if slow < SLOWER * normal or min(jumps) > most or lost_s < line.worth_s:
        return None
    # One edge can be chance, unless it accounts for most of the loss.
    if (len(jumps) == 2 or jumps[0] - 1 > 0.6 * (slow / normal - 1)) and not line.is_warm_up(rows):
        evidence = (
            f"{_subject(line, rank, gpu)} {what}: a step took {length(slow)} instead of "
            f"{length(normal)}{' on every rank' if len(line.ranks) > 1 else ''}."
        )
        return line.finding(
            kind, line.times(rows), lost_s, evidence, rank, gpu, advice=_ADVICE[kind], rows=rows
        )
    return None


def _subject(line: Timeline, rank: Rank, gpu: GpuReadings) -> str:
    name = gpu.label.replace("its", "The")
    return f"{name} of rank {rank.number}" if len(line.ranks) > 1 else name
