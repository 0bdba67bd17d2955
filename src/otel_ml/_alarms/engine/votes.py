"""The verdict of `any` or `all` over an experiment's trials."""

import collections
import math

from otel_ml._alarms.engine.terms import Fixed
from otel_ml._alarms.engine.verdicts import FALSE, TRUE, UNKNOWN
from otel_ml._alarms.engine.watched import WatchedTrial
from otel_ml._alarms.language.expression import Trials

MAX_VETOES = 100


class Votes(Fixed):
    """A veto outlives its trial: an early good result must not be forgotten before poor ones.

    One that rests on a result also stands while the trial's verdict is unknown, as after a retry.
    """

    def __init__(self, node: Trials, *, keeps_vetoes: bool) -> None:
        super().__init__()
        self._vetoes: set[str] = set()  # The names of trials that are forgotten.
        self.votes: dict[WatchedTrial, int] = {}
        self._counts: collections.Counter[int] = collections.Counter()
        self._decisive = TRUE if node.quantifier == "any" else FALSE
        self.veto = self._decisive if keeps_vetoes else None
        self.standing: set[WatchedTrial] = set()  # Those whose veto rests on a result.

    def vote(self, trial: WatchedTrial, verdict: int | None) -> None:
        if verdict in (TRUE, FALSE) and verdict != self.veto:
            self.standing.discard(trial)
            self._vetoes.discard(trial.name)
        elif trial in self.standing:
            verdict = self.veto
        if (before := self.votes.get(trial)) == verdict:
            return
        if before:
            self._counts[self.votes.pop(trial)] -= 1
        if verdict:
            self.votes[trial] = verdict
            self._counts[verdict] += 1
        self._count()

    def forget(self, trial: WatchedTrial, *, is_last: bool) -> None:
        ended_with_veto = trial.ended is not None and self.votes.get(trial, UNKNOWN) == self.veto
        is_veto = ended_with_veto or trial in self.standing
        self.standing.discard(trial)
        self.vote(trial, None)
        if is_last:
            self._vetoes.clear()
        elif is_veto and len(self._vetoes) < MAX_VETOES:
            self._vetoes.add(trial.name)
        self._count()

    def _count(self) -> None:
        if self._counts[self._decisive] or self._vetoes:
            self.full = float(self._decisive == TRUE)
        elif self._counts[UNKNOWN] or not self.votes:
            self.full = math.nan
        else:
            self.full = float(self._decisive != TRUE)
