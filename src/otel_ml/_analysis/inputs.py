"""`input_bound`: every rank waits for its batches."""

from collections.abc import Iterator

import numpy as np

from otel_ml._analysis import gpus, looks, stretches
from otel_ml._analysis.finding import Finding, Inconclusive, length
from otel_ml._analysis.looks import Look
from otel_ml._analysis.profile import TimeProfile, gains
from otel_ml._analysis.timeline import Timeline
from otel_ml._model import names
from otel_ml._read.arrow import Array

INPUT_SHARE = 0.25  # Of a step's time.
ADVICE = "Do less for each batch, prepare the data ahead of time, or load it in more workers."

_GPU_WAS_BUSY = Inconclusive(
    "Fetching batches takes long, but the GPU was busy: that time may hold the wait for earlier "
    "CUDA work.",
    "Leave the copy to the GPU out of fetching a batch, and out of its timer.",
)


def timer_of(line: Timeline) -> str | None:
    timers = [name for name in line.phases if names.role(name) == "input"]
    return max(timers, key=lambda timer: line.phases[timer].sum(), default=None)


def timed_waits(line: Timeline, name: str) -> Array:
    """A row for each rank that has the timer."""
    values: Array = line.phases[name][[name in rank.timers for rank in line.ranks]]
    return values


def waits_for_input(line: Timeline) -> Iterator[Finding | Inconclusive]:
    name = timer_of(line)
    yield from (said := list(_by_timer(line, name)) if name else [])
    # The timer may miss much of it, as when a generator works on a DataLoader's batches.
    if line.has_stacks and not said and (not name or _untimed_share(line) >= INPUT_SHARE / 2):
        yield from _by_stacks(line)


def _untimed_share(line: Timeline) -> float:
    timed_s = sum(values[:, line.rows].mean(axis=0).sum() for values in line.phases.values())
    return float(1 - timed_s / line.spent[line.rows].sum())


def _by_timer(line: Timeline, name: str) -> Iterator[Finding | Inconclusive]:
    values = timed_waits(line, name)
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
        if stretches.is_steady(lost, line.window):
            what = (
                f"{name} took {length(float(line.per_step(waited, rows)))} a step, {share:.0%} of "
                f"the time{f', against {length(usual_s)} otherwise' if usual_s else ''}"
            )
            yield from _verdict(line, rows, float(lost.sum()), what, is_compared=usual_s > 0)


def _by_stacks(line: Timeline) -> Iterator[Finding | Inconclusive]:
    """Input that is slow only in some stretches is left to the search for slowdowns."""
    rows = line.rows[~line.claimed[line.rows]]
    if len(rows) < 6:
        return
    if slow := stretches.slow(line, rows) if line.has_steps else []:
        usual = np.setdiff1d(rows, np.concatenate(slow), assume_unique=True)
        if not (len(usual) and _has_much_input(Look(line, usual).mean)):
            return
    look = Look(line, rows)
    share = look.mean.share("input")
    lost_s = share * float(line.spent[rows].sum())
    if _has_much_input(look.mean) and lost_s >= line.worth_s:
        what = f"fetching batches took {share:.0%} of the time"
        for verdict in _verdict(line, rows, lost_s, what):
            # That search needs the usual steps unclaimed, to compare the slow ones with.
            yield verdict._replace(rows=None) if slow and isinstance(verdict, Finding) else verdict
    elif not slow and "time/forward" in line.phases and _untimed_share(line) >= INPUT_SHARE:
        yield from _unnamed_work(line, rows, look.mean)


def _has_much_input(seen: TimeProfile) -> bool:
    share = seen.share("input")
    return share - seen.error(share) >= INPUT_SHARE


def _unnamed_work(line: Timeline, rows: Array, seen: TimeProfile) -> Iterator[Inconclusive]:
    """What is slow from the first step has nothing to be compared with, and may well be meant."""
    busiest = next(iter(gains(seen.only("work"), {})), None)
    if not (busiest and busiest.place.code):
        return
    is_much = busiest.amount - seen.error(busiest.amount) >= INPUT_SHARE
    if is_much and not gpus.kept_busy(line, rows, line.outside(rows)):
        yield Inconclusive(
            f"Over {INPUT_SHARE:.0%} of the time goes on {busiest.place.code}, outside the model. "
            "That may be slow input, or work that the job needs.",
            "See whether it can be quicker, rarer, or done in a DataLoader's workers.",
            is_open=True,
        )


def _verdict(
    line: Timeline, rows: Array, lost_s: float, what: str, *, is_compared: bool = False
) -> Iterator[Finding | Inconclusive]:
    if gpus.kept_busy(line, rows, line.outside(rows)):
        if not line.claimed[rows].any():
            yield _GPU_WAS_BUSY
        return
    times, place = line.times(rows), looks.main_place(Look(line, rows).mean, "input")
    evidence = f"The loop waited for input {line.where(rows, is_compared=is_compared)}: {what}"
    evidence += f", mostly{at_code}" if (at_code := looks.at_code(place)) else ""
    evidence += gpus.aside(line, None, *times) + "."
    code = place and place.text
    yield line.finding("input_bound", times, lost_s, evidence, code=code, advice=ADVICE, rows=rows)
