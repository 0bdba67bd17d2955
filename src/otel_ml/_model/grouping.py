"""Which runs were started together.

Writers cannot number attempts: a restarted trial may be on another machine, with an empty disk.
"""

import collections
import re
from collections.abc import Iterator, Sequence

from otel_ml._model import ordering
from otel_ml._model.attempts import LOST_S, Attempt
from otel_ml._model.runs import Run

# Between two processes on one host, or a Ray driver and its worker.
CLOCK_SLACK_NS = 2 * 10**9

# `JOB/RESTARTS/SLURM_RESTARTS`. Each torchrun agent counts only the failures on its own node, so
# the ranks of one start can differ in RESTARTS.
_TORCH_LAUNCH = re.compile(r"(.+)/\d+(/\d+)")


def group(runs: Sequence[Run]) -> tuple[list[list[Run]], list[Run]]:
    """The runs of each start, by rank, and the workers, which `place_workers` adds later."""
    owners = [run for run in runs if not run.info.is_worker]
    workers = [run for run in runs if run.info.is_worker] if owners else []
    owners = sorted(owners or runs, key=lambda run: (run.start_ns, run.key.run))
    by_job = collections.defaultdict(list)
    for run in owners:
        by_job[_job_of(run if run.has_start else _nearest_started(run, owners))].append(run)
    groups = [
        sorted(together, key=lambda run: run.rank)
        for of_job in by_job.values()
        for stretch in _without_long_silence(of_job)
        for together in _align_ranks(stretch)
    ]
    return groups, sorted(workers, key=lambda run: (run.start_ns, run.key.run))


def place_workers(workers: Sequence[Run], attempts: Sequence[Attempt]) -> None:
    by_launch = {attempt.runs[0].info.launch: attempt for attempt in attempts}
    # A worker that died early never told the driver its launch, and may have begun before it.
    unnamed = [attempt for attempt in attempts if not attempt.runs[0].info.launch] or attempts
    for worker in workers:
        home = by_launch.get(worker.info.launch) if worker.info.launch else None
        lasting = (a for a in unnamed if a.runs[0].seen_ns + CLOCK_SLACK_NS > worker.seen_ns)
        (home or next(lasting, unnamed[-1])).workers.append(worker)


def job_of(attempt: Attempt) -> str | None:
    """The launcher's id for it, which stays the same when the launcher restarts it."""
    return _job_of(attempt.runs[0])


def _job_of(run: Run) -> str | None:
    launch = run.info.launch
    match = _TORCH_LAUNCH.fullmatch(launch) if launch else None
    return match[1] + match[2] if match else launch


def _nearest_started(run: Run, runs: Sequence[Run]) -> Run:
    """A run whose start event is lost or late is taken to be of its neighbour's job."""
    started = (other for other in runs if other.has_start)
    return min(started, key=lambda other: abs(other.start_ns - run.start_ns), default=run)


def _without_long_silence(runs: Sequence[Run]) -> Iterator[list[Run]]:
    """Launchers reuse their ids, so a run that comes long after the others is no peer of theirs."""
    stretch: list[Run] = []
    seen_ns = 0
    for run in runs:
        if stretch and run.start_ns > seen_ns + LOST_S * 1e9:
            yield stretch
            stretch = []
        stretch.append(run)
        seen_ns = max(seen_ns, run.seen_ns)
    yield stretch


def _align_ranks(runs: Sequence[Run]) -> list[list[Run]]:
    """Each rank's first run goes with the others' first, and so on. That needs no common clock.

    Where a rank has missed a start, its first step says which one, or else the clocks.
    """
    by_rank: dict[int, list[Run]] = collections.defaultdict(list)
    for run in runs:
        by_rank[run.rank].append(run)
    if len(by_rank) == 1:
        return [[run] for run in runs]
    by_rank = {rank: _in_order(own) for rank, own in by_rank.items()}
    lone = _lone_runs(runs)
    by_rank[0] = [run for run in by_rank.get(0, ()) if run not in lone]
    longest, *others = sorted(filter(None, by_rank.values()), key=lambda o: (-len(o), o[0].rank))
    groups = [[run] for run in longest]
    for own in others:
        earliest = 0
        for done, run in enumerate(_in_order_of(longest, own)):
            latest = len(groups) - (len(own) - done)  # Leaves room for its later runs.
            if (place := _nearest_group(groups, run, earliest, latest)) is None:
                place = earliest + sum(g[0].start_ns <= run.start_ns for g in groups[earliest:])
                groups.insert(place, [])
            groups[place].append(run)
            earliest = place + 1
    return groups + [[run] for run in lone]


def _lone_runs(runs: Sequence[Run]) -> list[Run]:
    """A process that ran by itself, such as an evaluation, is not the first of several ranks."""
    sizes = {run: run.info.world_size or 1 for run in runs if run.has_start}
    if max(sizes.values(), default=1) == 1:
        return []
    return [run for run, size in sizes.items() if size == 1 and run.rank == 0]


def _in_order(runs: list[Run]) -> list[Run]:
    if len(runs) == 1:
        return runs
    return [attempt.runs[0] for attempt in ordering.in_order([Attempt([run]) for run in runs])]


def _in_order_of(leaders: list[Run], own: list[Run]) -> list[Run]:
    """Ranks that moved between hosts can differ on the order. Their steps pair them up."""
    for steps_of in (_first_and_last_step, _first_step):
        wanted = [steps_of(run) for run in leaders]
        if collections.Counter(wanted) == collections.Counter(map(steps_of, own)):
            by_steps = collections.defaultdict(list)
            for run in own:
                by_steps[steps_of(run)].append(run)
            return [by_steps[steps].pop(0) for steps in wanted]
    return own


def _first_and_last_step(run: Run) -> tuple[int | None, int | None]:
    return _first_step(run), run.reports.last_step if run.reports and run.outcome else None


def _first_step(run: Run) -> int | None:
    return run.reports.lowest_step if run.reports else None


def _nearest_group(groups: list[list[Run]], run: Run, earliest: int, latest: int) -> int | None:
    for end in (latest + 1, len(groups)):
        if places := [n for n in range(earliest, end) if _may_be_peers(groups[n][0], run)]:
            return min(places, key=lambda n: _distance(groups[n][0], run))
    return None


def _distance(one: Run, other: Run) -> tuple[int, int]:
    """Peers begin at the same step, unless they report at different paces."""
    steps = {_first_step(one), _first_step(other)}
    by_steps = 1 if None in steps else 0 if len(steps) == 1 else 2
    return by_steps, abs(one.start_ns - other.start_ns)


def _may_be_peers(one: Run, other: Run) -> bool:
    if not (one.has_start and other.has_start):
        return True
    sizes = one.info.world_size, other.info.world_size
    if (all(sizes) and sizes[0] != sizes[1]) or one.info.purpose != other.info.purpose:
        return False
    if one.info.launch == other.info.launch or one.host != other.host:
        return True
    # Their restart counts differ, and one clock shows whether they lived at the same time.
    earlier, later = sorted((one, other), key=lambda run: run.start_ns)
    return earlier.end_ns is None or earlier.end_ns + CLOCK_SLACK_NS > later.start_ns
