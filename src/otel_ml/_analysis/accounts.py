"""Divides one attempt's time among the parts of goodput."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from otel_ml._analysis import gpus, inputs, looks
from otel_ml._analysis.evidence import START_UP_S, Evidence
from otel_ml._analysis.finding import Finding, Inconclusive
from otel_ml._analysis.looks import Look
from otel_ml._analysis.peers import Peers
from otel_ml._analysis.profile import profile_of
from otel_ml._analysis.timeline import Timeline
from otel_ml._model import names
from otel_ml._model.attempts import Attempt
from otel_ml._read.arrow import Array

GoodputPart = Literal[
    "productive",
    "input",
    "waiting_for_ranks",
    "slow_steps",
    "start_up",
    "validation",
    "checkpoints",
    "shutdown",
    "repeated_work",
    "diverged",
    "restarts",
    "queue",
    "hangs",
    "unexplained",
]
PARTS: tuple[GoodputPart, ...] = get_args(GoodputPart)
AT = {part: at for at, part in enumerate(PARTS)}

_SLOWED = ("slowdown", "gc", "throttled", "gpu_contention")
_SPOILT: dict[str, GoodputPart] = {"lost_work": "repeated_work", "diverged": "diverged"}
_Verdicts = Sequence[Finding | Inconclusive]


class TimeSheet(NamedTuple):
    """`seconds` has a row for each part, and a column for each stretch between two `edges`."""

    edges: Array
    seconds: Array


def life_of(attempt: Attempt) -> tuple[float, float]:
    end_ns = attempt.end_ns or attempt.seen_ns
    return attempt.start_ns / 1e9, max(attempt.start_ns, end_ns) / 1e9


def sheet_of(evidence: Evidence, verdicts: _Verdicts) -> TimeSheet:
    """Takes the timeline with all that the detectors have learnt."""
    attempt, line = evidence.attempt, evidence.line
    start, end = life_of(attempt)
    found = [one for one in verdicts if isinstance(one, Finding)]
    reports = [run.reports for run in attempt.everyone if run.reports]
    if not attempt.trains:
        is_work = bool(reports) or attempt.runs[0].info.purpose == "evaluation"
        return _whole(start, end, "validation" if is_work else "start_up")
    if not (line or reports) and attempt.runs[0].is_imported:  # Dumps show only its last moment.
        return _whole(start, end, "unexplained")
    if line and line.has_steps:
        steps = TimeSheet(line.edges, _of_steps(line, verdicts))
        first_s = line.pace(line.rows) * line.steps_each
    elif reports:
        first, last = min(r.first_ns for r in reports) / 1e9, max(r.last_ns for r in reports) / 1e9
        gaps = max((extent.rows for extent in attempt.extents.values()), default=1) - 1
        steps, first_s = _whole(first, last, "productive"), (last - first) / max(1, gaps)
        if not gaps:  # One result at the end says nothing of the time before it.
            steps = _without_steps(line, start, last, "unexplained")
    else:
        hung = [one.start for one in found if one.is_ending and one.kind == "hang"]
        until = max(start, min([end, *hung]))
        never_began = any(one.is_ending for one in found) and until - start < START_UP_S
        steps = _without_steps(line, start, until, "start_up" if never_began else "unexplained")
        first_s = 0.0

    before, after = np.zeros((2, len(PARTS)))
    before[AT["productive"]] = min(first_s, max(0.0, steps.edges[0] - start))
    opening: GoodputPart = "restarts" if attempt.number > 1 else "start_up"
    before[AT[opening]] = max(0.0, steps.edges[0] - start) - before[AT["productive"]]
    for part, seconds in _after_steps(
        evidence, found, float(steps.edges[-1]), end, first_s
    ).items():
        after[AT[part]] += seconds
    edges = np.concatenate([[min(start, steps.edges[0])], steps.edges, [max(end, steps.edges[-1])]])
    sheet = TimeSheet(edges, np.column_stack([before, steps.seconds, after]))
    for one in found:
        if one.kind in _SPOILT:
            _spoil(sheet, one, _SPOILT[one.kind])
    return sheet


def _whole(start: float, end: float, part: GoodputPart) -> TimeSheet:
    seconds = np.zeros((len(PARTS), 1))
    seconds[AT[part]] = max(0.0, end - start)
    return TimeSheet(np.array([start, max(start, end)]), seconds)


def _of_steps(line: Timeline, verdicts: _Verdicts) -> Array:
    """Each part takes its seconds from what is left of an interval. The rest is productive."""
    seconds, left = np.zeros((len(PARTS), len(line.wall))), line.wall.copy()

    def take(part: GoodputPart, wanted: Array) -> None:
        if np.count_nonzero(wanted):
            taken = np.minimum(np.maximum(wanted, 0), left)
            seconds[AT[part]] += taken
            np.subtract(left, taken, out=left)

    def lost_to(*kinds: str) -> Array:
        lost = np.zeros(len(left))
        for one in verdicts:
            if isinstance(one, Finding) and one.kind in kinds and one.rows is not None:
                lost[one.rows] += one.lost_s * line.spent[one.rows] / line.spent[one.rows].sum()
        return lost

    take("checkpoints", line.saving)
    take("validation", line.aside)
    take("slow_steps", line.collecting)
    take("hangs", lost_to("hang", "stall"))
    if len(line.rows) < len(left):
        pauses = left - line.pace(line.rows) * line.size
        pauses[line.rows] = 0
        take("validation", pauses * line.validated)
        pauses *= ~line.validated
        is_early = np.arange(len(left)) < line.rows[0]
        take("start_up", pauses * is_early)
        take("unexplained", pauses * ~is_early)

    # Only stacks give a finding without intervals, so a timer has missed that input.
    is_untimed = any(
        isinstance(one, Finding) and one.kind == "input_bound" and one.rows is None
        for one in verdicts
    )
    fetching, waiting = _fetching_and_waiting(
        line, more_input=lost_to("input_bound"), slowed=lost_to("slowdown"), is_untimed=is_untimed
    )
    late, ranks = lost_to("straggler"), len(line.ranks)
    take("input", np.maximum(fetching, lost_to("input_bound")))
    take("waiting_for_ranks", np.maximum(waiting, late * (1 - 1 / ranks) + lost_to("imbalance")))
    take("slow_steps", np.maximum(late / ranks - fetching, 0) + lost_to(*_SLOWED))
    doubted_s = sum(one.lost_s for one in verdicts if isinstance(one, Inconclusive))
    if is_untimed:  # Input has had its share of the slower steps too.
        doubted_s *= 1 - fetching.sum() / line.spent.sum()
    if doubted_s and left.sum():
        take("unexplained", left * doubted_s / left.sum())
    seconds[AT["productive"]] = left
    return seconds


def _fetching_and_waiting(
    line: Timeline, *, more_input: Array, slowed: Array, is_untimed: bool
) -> tuple[Array, Array]:
    """Seconds of each interval, as the mean of the ranks.

    `more_input` and `slowed` are the seconds that findings say were added to the usual steps.
    """
    timer, peers = None if is_untimed else inputs.timer_of(line), Peers.of(line)
    fetching = waiting = np.zeros(len(line.wall))
    has_gpus = any(rank.gpus for rank in line.ranks)
    needs_stacks = timer is None or (peers is None and len(line.ranks) > 1)
    free = line.rows[~line.claimed[line.rows]]
    seen = Look(line, free).mean if needs_stacks and line.has_stacks else None
    if timer:
        fetching = inputs.timed_waits(line, timer).mean(axis=0)
    elif seen:
        fetching = seen.share("input") * np.maximum(line.spent - more_input - slowed, 0)
        fetching += more_input
    # A host that fetches while its GPU works loses nothing.
    if has_gpus and gpus.kept_busy(line, line.rows, line.rows[:0]):
        fetching = np.zeros(len(line.wall))
    if peers and peers.waiting is not None:
        waiting = peers.waiting.mean(axis=0) - line.excused
    elif peers and (peers.is_of_gpus or not has_gpus):
        waiting = (peers.unevenness() - line.excused) * ~line.claimed
    elif seen:
        waiting = seen.share("wait") * line.spent
    return fetching, waiting


def _without_steps(line: Timeline | None, start: float, end: float, rest: GoodputPart) -> TimeSheet:
    """Only stacks can say what a job did that shows no steps."""
    sheet = _whole(start, end, rest)
    if line is None or end <= start:
        return sheet
    rows = np.flatnonzero(line.edges[:-1] < end)
    seen = Look(line, rows, without=()).mean
    shares: dict[GoodputPart, float] = {
        "productive": seen.share("model", "backward"),
        "input": seen.share("input"),
        "waiting_for_ranks": seen.share("wait"),
        "start_up": seen.share("start_up"),
        "validation": seen.share("validation"),
        "checkpoints": seen.share("checkpoint"),
    }
    sheet.seconds[AT[rest]] *= max(0.0, 1 - sum(shares.values()))
    for part, share in shares.items():
        sheet.seconds[AT[part]] += share * (end - start)
    return sheet


def _after_steps(
    evidence: Evidence, found: Sequence[Finding], start: float, end: float, step_s: float
) -> dict[GoodputPart, float]:
    recording, _, attempt, line = evidence
    if (left_s := end - start) <= 0:
        return {}
    endings = {one.kind for one in found if one.is_ending}
    if endings & {"hang", "stall"}:
        return {"hangs": left_s}
    runs, planned = next(iter(attempt.ranks.values())).runs, {"checkpoint": 0.0, "aside": 0.0}
    for span in recording.spans(runs):
        if (role := names.role(span.name)) in planned and span.end > start:
            planned[role] += min(span.end, end) - min(max(span.start, start), end)
    if line and line.has_stacks and (stacks := line.ranks[looks.some_ranks(line)[0]].stacks):
        sampled = stacks.samples(start, end)
        seen, seen_s = profile_of(sampled), sampled.seconds.sum() if sampled.is_whole else left_s
        planned["checkpoint"] = max(planned["checkpoint"], seen.share("checkpoint") * seen_s)
        planned["aside"] = max(planned["aside"], seen.share("validation") * seen_s)
    saving_s = min(planned["checkpoint"], left_s)
    aside_s = min(planned["aside"], left_s - saving_s)
    rest: GoodputPart = "shutdown"
    if "crash" in endings or attempt.superseded:
        rest = "restarts"
    elif attempt.is_open:
        rest = "productive" if left_s < 3 * step_s + 15 else "unexplained"
    return {"checkpoints": saving_s, "validation": aside_s, rest: left_s - saving_s - aside_s}


def _spoil(sheet: TimeSheet, finding: Finding, part: GoodputPart) -> None:
    """All that was done in the finding's time was for nothing. A hang stays a hang."""
    lengths = np.diff(sheet.edges)
    inside = np.diff(sheet.edges.clip(finding.start, finding.end)) / np.where(lengths, lengths, 1)
    moved = sheet.seconds * inside
    moved[[AT["hangs"], AT["restarts"], AT["start_up"], AT["shutdown"]]] = 0
    np.subtract(sheet.seconds, moved, out=sheet.seconds)
    sheet.seconds[AT[part]] += moved.sum(axis=0)
