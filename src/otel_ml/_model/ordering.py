"""The order of a trial's attempts. Clocks decide only where nothing better is known."""

import graphlib
import heapq
import itertools
from collections.abc import Iterator, Sequence

from otel_ml._model import names
from otel_ml._model.attempts import Attempt

# Steps overrule the clocks only between starts that are this close.
MAX_SKEW_S = 3600
_MAX_APART = 32  # In starts. It bounds the work for a trial that crashes again and again.


def in_order(attempts: Sequence[Attempt]) -> list[Attempt]:
    ordered = sorted(attempts, key=_by_clock)
    if len(ordered) < 2:
        return ordered
    if len({attempt.runs[0].writer for attempt in ordered}) > 1:
        ordered = _after_what_they_continue(ordered)
    return _obeying(list(_known_orders(ordered)), ordered)


def _by_clock(attempt: Attempt) -> tuple[int, int, str]:
    return attempt.start_ns, attempt.runs[0].first_seq, attempt.runs[0].key.run


def _known_orders(attempts: Sequence[Attempt]) -> Iterator[tuple[int, int]]:
    """Pairs of positions of which the first is certain to have started earlier."""
    leaders = [attempt.runs[0] for attempt in attempts]
    position_of = {run.key.run: position for position, run in enumerate(leaders)}
    for position, run in enumerate(leaders):
        if (earlier := position_of.get(run.info.follows or "")) is not None:
            yield earlier, position
    # One writer numbers its records. An import writes files in any order, with their own times.
    numbered = sorted(
        (run.writer, run.first_seq, position)
        for position, run in enumerate(leaders)
        if not run.is_imported
    )
    for (writer, _, earlier), (next_writer, _, later) in itertools.pairwise(numbered):
        if writer == next_writer:
            yield earlier, later


def _obeying(pairs: list[tuple[int, int]], attempts: list[Attempt]) -> list[Attempt]:
    """The given order, except that an attempt waits for those that are known to be earlier."""
    if all(earlier < later for earlier, later in pairs):
        return attempts
    sorter = graphlib.TopologicalSorter[int](dict.fromkeys(range(len(attempts)), ()))
    for earlier, later in pairs:
        sorter.add(later, earlier)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return attempts
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        ordered.append(attempts[position := heapq.heappop(ready)])
        sorter.done(position)
    return ordered


def _after_what_they_continue(by_clock: list[Attempt]) -> list[Attempt]:
    """Move an attempt whose clock was behind to after the one that it took over from."""
    ordered = by_clock.copy()
    for position, attempt in enumerate(by_clock):
        until_ns = attempt.start_ns + MAX_SKEW_S * 1e9
        earlier, is_resumed = [], False
        for other in by_clock[position + 1 : position + 1 + _MAX_APART]:
            if other.start_ns >= until_ns:
                break
            is_resumed = is_resumed or _resumes(other, attempt)
            if _came_before(other, attempt, by_clock[:position], is_resumed=is_resumed):
                earlier.append(other)
        if earlier and (last := max(map(ordered.index, earlier))) > ordered.index(attempt):
            ordered.remove(attempt)
            ordered.insert(last, attempt)
    return ordered


def _came_before(
    other: Attempt, attempt: Attempt, before_both: Sequence[Attempt], *, is_resumed: bool
) -> bool:
    """Whether `other`, which is later by the clocks, was in truth the earlier one.

    `is_resumed` says that `other`, or a start between the two, goes on from `attempt`.
    """
    if other.runs[0].writer == attempt.runs[0].writer:
        return False
    # Attempts follow one another, so if they overlap then one of the clocks is wrong.
    overlap = other.start_ns < attempt.seen_ns
    if _resumes(attempt, other):
        return overlap or not any(_resumes(attempt, one) for one in before_both)
    broke_meanwhile = other.ending == "failed" and other.seen_ns < attempt.seen_ns
    on_other_host = other.runs[0].host != attempt.runs[0].host
    return broke_meanwhile and on_other_host and not is_resumed


def _resumes(attempt: Attempt, other: Attempt) -> bool:
    """Whether `attempt` begins in mid-training, at a step that `other` had come to."""
    shared = [n for n in attempt.extents if n in other.extents and not names.is_timer(n)]
    if not shared:
        return False
    name = max(shared, key=lambda name: (attempt.extents[name].rows, name))
    own, theirs = attempt.extents[name], other.extents[name]
    if not 0 < 2 * own.stride < own.lowest:
        return False
    if other.ending == "finished" and theirs.highest > own.lowest:
        return False  # Nobody resumes from the middle of what went well.
    if other.ending is None and theirs.highest > own.highest:
        return False  # It may be a fresh start that is still going.
    return theirs.lowest < own.lowest <= theirs.highest + 2 * max(own.stride, theirs.stride)
