"""Prints one trial's console, with ranks and attempts told apart."""

import sys
from dataclasses import dataclass, field
from typing import Any

from otel_ml._api.archive import Archive
from otel_ml._base.errors import ArchiveError, ConfigError
from otel_ml._cli import common, render, trial_choice
from otel_ml._model.attempts import LIVE
from otel_ml._model.process_exit import PROCESS_EXIT
from otel_ml._read.logs import LogCursor
from otel_ml._read.query import Query


class NoTrials(ArchiveError):
    """The archive is empty, or still empty."""


@dataclass(frozen=True)
class TrialState:
    attempts: int = 0
    ranks: frozenset[int] = frozenset()  # Of all attempts.
    has_several_ranks: bool = False
    is_live: bool = False  # Any of its processes.
    last_record_ns: int = field(default=0, compare=False)
    # Of the last attempt.
    has_failed: bool = False
    lacks_ranks: bool = False
    have_all_exited: bool = False


def find(
    archive: Archive, experiment: str | None, trial: str | None, rank: int | None
) -> "LogPrinter":
    """Raises NoSuchTrial, NoTrials, or ConfigError for a name that several experiments have."""
    try:
        row = trial_choice.choose(archive, experiment, trial)
        if row is None:
            raise NoTrials(f"No trials in {archive.uri} yet. To record one: otel-ml run -- COMMAND")
    except (trial_choice.NoSuchTrial, NoTrials):
        # A launcher may have printed although no rank has started, or ever will.
        lines = archive.logs(experiment=experiment, trial=trial)
        row = next(iter(common.rows(lines.slice(max(0, len(lines) - 1)))), None)
        if row is None or row["trial"] is None:
            raise
    return LogPrinter(archive, row["experiment"], row["trial"], rank)


class LogPrinter:
    def __init__(self, archive: Archive, experiment: str, trial: str, rank: int | None) -> None:
        self.archive, self.experiment, self.trial = archive, experiment, trial
        self.state = TrialState()
        self._rank, self._cursor = rank, LogCursor()
        self._attempt: int | None = None  # Of the last line printed.
        self._lines_found = self._lines_printed = 0

    def print_new(self) -> int:
        """Reads on, and returns how many lines were new, those of other ranks included."""

        def ask(query: Query) -> tuple[TrialState, Any]:
            return _state(query), query.new_logs(self._cursor)

        self.state, lines = self.archive._query(self.experiment, self.trial, ask)
        for batch in lines.select(["attempt", "rank", "message"]).to_batches():
            for attempt, rank, message in zip(*batch.to_pydict().values(), strict=True):
                if self._rank is None or rank == self._rank:
                    self._print(attempt, rank, message)
        sys.stdout.flush()
        self._lines_found += len(lines)
        return len(lines)

    def explain_silence(self) -> None:
        """Says why nothing was printed, if so. Raises ConfigError for a rank that is not there."""
        if self._lines_printed:
            return
        ranks = self.state.ranks
        if self._rank is not None and ranks and self._rank not in ranks:
            known = ", ".join(map(str, sorted(ranks)))
            if len(ranks) > 2 and max(ranks) - min(ranks) < len(ranks):
                known = f"{min(ranks)} to {max(ranks)}"
            raise ConfigError(f"Trial {self.trial!r} has no rank {self._rank}, only {known}.")
        if self._lines_found:
            note(f"Rank {self._rank} of trial {self.trial!r} has no lines. Try without --rank.")
        else:
            note(
                f"Trial {self.trial!r} has no console output{' yet' * self.state.is_live}. To "
                "capture it, start the job with `otel-ml run -- COMMAND`, or give otel_ml.init() "
                'or the Ray callback capture="default,console".'
            )

    def _print(self, attempt: int | None, rank: int | None, message: str) -> None:
        if attempt is not None and attempt != self._attempt:
            self._attempt = attempt
            if self.state.attempts > 1:
                sys.stdout.write(f"--- attempt {attempt} ---\n")
        prefix = ""
        if self._rank is None and self.state.has_several_ranks:
            prefix = "[launcher] " if rank is None else f"[rank {rank}] "
        for line in render.safe(message, lines=True).split("\n"):
            sys.stdout.write(f"{prefix}{line}\n")
        self._lines_printed += 1


def note(words: str) -> None:
    print(render.safe(words), file=sys.stderr, flush=True)


def _state(query: Query) -> TrialState:
    last_record_ns = max((last_ns for _, last_ns in query.periods().values()), default=0)
    if not query.all_trials:
        return TrialState(lacks_ranks=True, last_record_ns=last_record_ns)
    (trial,) = query.all_trials
    last, runs = trial.leading, trial.runs.values()
    # Workers end with their attempt. A launcher is of no attempt, and may yet start another.
    passed_over = {
        run
        for start in trial.starts
        for run in (start.everyone if start.superseded else start.workers)
    }
    is_live = any(last.status_of(run, query.now) in LIVE for run in runs if run not in passed_over)
    exits = [] if is_live else common.rows(query.events([PROCESS_EXIT]))
    exited = {row["rank"] for row in exits if row["attempt"] == last.number}
    return TrialState(
        attempts=len(trial.attempts),
        ranks=frozenset(run.rank for run in runs),
        has_several_ranks=any(run.rank > 0 or (run.info.world_size or 1) > 1 for run in runs),
        is_live=is_live,
        last_record_ns=last_record_ns,
        has_failed=last.status(query.now) in ("failed", "lost"),
        lacks_ranks=len(last.ranks) < max(run.info.world_size or 1 for run in last.runs),
        have_all_exited=exited.issuperset(last.ranks),
    )
