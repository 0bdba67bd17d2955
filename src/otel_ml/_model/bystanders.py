"""Which of the processes under `otel-ml run` are ranks.

A process records from its first moment, before it can know whether it will train or only start
those that do. They may be on other machines, so readers decide.
"""

import collections
from collections.abc import Iterable, Sequence

from otel_ml._model.runs import Run


def ranks_among(runs: Sequence[Run]) -> list[Run]:
    """Never none: a trial that has nothing else keeps the runs that moved away from it."""
    if not any(run.info.role for run in runs):
        return list(runs)
    by_invocation = collections.defaultdict(list)
    for run in runs:
        if run.info.role != "moved":
            by_invocation[run.info.invocation].append(run)
    chosen = {run for together in by_invocation.values() for run in _ranks_of(together)}
    return [run for run in runs if run in chosen] or list(runs)


def _ranks_of(runs: list[Run]) -> Iterable[Run]:
    training = [run for run in runs if not run.info.role]
    candidates = [run for run in runs if run.info.role == "candidate"]
    placed = [run for run in candidates if run.info.launch]
    if training:
        return training + _peers(placed, training)
    if placed or len(candidates) == 1:
        return placed or candidates
    # Of several scripts none has shown that it trains. The command's end speaks for them all.
    return [run for run in runs if run.info.role == "command"] or candidates


def _peers(placed: list[Run], training: list[Run]) -> list[Run]:
    """Ranks that a launcher started beside those that train, such as one that hung too early."""
    jobs = {(_job(run), run.info.world_size) for run in training}
    taken = {(run.info.launch, run.rank) for run in training}
    return [
        run
        for run in placed
        if (_job(run), run.info.world_size) in jobs and (run.info.launch, run.rank) not in taken
    ]


def _job(run: Run) -> str:
    """The launch, less its counts of restarts."""
    return (run.info.launch or "").partition("/")[0]
