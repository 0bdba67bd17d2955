"""One alarm over one experiment."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from otel_ml._alarms.engine import terms
from otel_ml._alarms.engine.case import Case
from otel_ml._alarms.engine.columns import STEP, BlockColumns
from otel_ml._alarms.engine.rule import Rule
from otel_ml._alarms.engine.skipping import Skipper
from otel_ml._alarms.engine.stretch import BlockStretches
from otel_ml._alarms.engine.terms import AlarmScope, Best, Fixed, Nonfinite, TermState
from otel_ml._alarms.engine.trigger import Trigger
from otel_ml._alarms.engine.verdicts import TRUE, UNKNOWN
from otel_ml._alarms.engine.votes import Votes
from otel_ml._alarms.engine.watched import Turn, WatchedAttempt, WatchedTrial
from otel_ml._alarms.language.expression import Term
from otel_ml._alarms.language.rules import Alarm
from otel_ml._model.attempts import Attempt
from otel_ml._model.records import Samples

MAX_NAMED = 10
FED_ROWS = 512  # Laying out more at a time would keep the GIL for too long.

Reason = Literal["recovered", "ended", "restarted", "lost"]


@dataclass(frozen=True)
class Change:
    """A firing, or with `cleared` its end. `among` names the trials that met a quantifier."""

    alarm: Alarm
    experiment: str
    trial: WatchedTrial | None
    step: int | None
    time_ns: int
    values: dict[str, float | None]
    cleared: Reason | None = None
    among: tuple[WatchedTrial, ...] = ()
    unheard_s: float = 0  # How long the trial had given no sign of life.
    attempt: Attempt | None = None  # Of `trial`, or of the first of `among`. It may restart since.

    @property
    def key(self) -> tuple[str, str, str, str | None]:
        trial = self.trial.name if self.trial else None
        return self.alarm.name, self.alarm.when, self.experiment, trial


class Monitor:
    """Each trial has its own clock, which its reports and `advance` move forward."""

    def __init__(
        self, rule: Rule, experiment: str, emit: Callable[[Change], None], pause: Callable[[], None]
    ) -> None:
        self.rule, self._experiment, self._emit, self._pause = rule, experiment, emit, pause
        self._cases: dict[WatchedTrial, Case] = {}  # Of the judged attempts.
        self._all_cases: dict[WatchedTrial, dict[WatchedAttempt, Case]] = {}
        self._tallies = [
            Votes(node, keeps_vetoes=node in rule.open_to_veto) for node in rule.quantifiers
        ]
        self._copies = {term: Fixed() for term in rule.terms if term.is_shared}
        self._shared = AlarmScope([terms.make(term) for term in self._copies])
        self._whole = self._case(None)
        self._skipper = Skipper(rule, self._tallies, self._whole)

    def follow(self, trial: WatchedTrial, turn: Turn | None, now: int) -> None:
        """Catch up with a review of the trial. After a turn, `begin` or `end` follows."""
        known, cases = self._all_cases.get(trial, {}), dict[WatchedAttempt, Case]()
        for attempt, training in trial.attempts.items():
            before = cases[training] if training else None
            cases[attempt] = known.get(attempt) or self._case_after(before, trial)
            if attempt.lost_a_run and attempt.top_step is not None:
                self._correct_step(cases[attempt].scope, attempt.top_step)
        if turn:
            old = self._cases[trial]
            old.spent = old.spent or old.trigger.firing  # It must not act again on its next turn.
            is_over = turn is Turn.BACK and not trial.at_work
            self._clear(old, "ended" if is_over else "restarted", now)
        self._all_cases[trial], self._cases[trial] = cases, cases[trial.judged]

    def begin(self, trial: WatchedTrial, now: int) -> None:
        """The trial is at work, for the first time or again."""
        case = self._cases[trial]
        case.scope.ended = False
        case.scope.now = max(case.scope.now, now)
        self._vote(case)

    def reopen(self, trial: WatchedTrial) -> None:
        """An attempt that had ended goes on, so it may fire anew."""
        self._cases[trial].spent = False

    def expect(self, trial: WatchedTrial, since: int, *, delegating: bool = False) -> None:
        """A report is due from `since` on, unless the trial's process is busy with others."""
        scope = self._cases[trial].scope
        scope.expected, scope.delegating = max(scope.expected or 0, since), delegating
        scope.now = max(scope.now, since)

    def end(self, trial: WatchedTrial, now: int) -> None:
        case = self._cases[trial]
        case.scope.ended = True
        if not self.rule.outlives_trial:
            case.spent = case.spent or case.trigger.firing
            self._clear(case, "ended", now)
        self._settle(case, now, "ended")

    def follow_cut_down(self, trial: WatchedTrial, now: int) -> None:
        """A rank has failed and the others have gone quiet, or they are heard again.

        That ends an alarm that is on. One that waits for a silence has yet to tell of it.
        """
        case = self._cases[trial]
        has_met = any(tally.votes.get(trial) == TRUE for tally in self._tallies)
        is_told = case.trigger.firing or (self._whole.trigger.firing and has_met)
        if trial.is_cut_down and (is_told or self.rule.stands_after_end):
            self.end(trial, now)
        elif not trial.is_cut_down and case.scope.ended:
            self.reopen(trial)
            self.begin(trial, now)

    def settle(self, trial: WatchedTrial, now: int) -> None:
        """The trial's status has changed, though some of its ranks have not ended."""
        self._settle(self._cases[trial], now, "ended" if trial.attempt.ending else "recovered")

    def forget(self, trial: WatchedTrial | None, now: int) -> None:
        case = self._cases.pop(trial) if trial else self._whole
        is_lost = trial and not (case.scope.ended or trial.is_cut_down)
        self._clear(case, "lost" if is_lost else "ended", now)
        if trial:
            del self._all_cases[trial]
            for tally in self._tallies:
                tally.forget(trial, is_last=not self._cases)

    def take_block(
        self, trial: WatchedTrial, attempt: WatchedAttempt, stretches: BlockStretches
    ) -> None:
        block = stretches.block
        if attempt is not trial.judged:
            shelved = self._all_cases[trial][attempt].scope
            for _ in self._feed(shelved, block, block.times, 0, len(block.times)):
                pass  # Remember it, and judge nothing.
            return
        case = self._cases[trial]
        scope, ended = case.scope, case.scope.ended
        scope.ended = False  # Values from a GPU can follow the end of their run.
        case.spent = case.spent and ended
        # The error that ends a hang also ends the timers around it, and that is no recovery.
        is_firing = case.trigger.firing or self._whole.trigger.firing
        signs = block.starts if is_firing else block.times
        for start, end in self._skipper.rows_to_judge(case, stretches, signs):
            self._judge_each(case, block, signs, start, end)
        if ended:
            self.end(trial, scope.now)

    def take_samples(self, trial: WatchedTrial | None, record: Samples, heard: set[Term]) -> None:
        """Without `trial`, the samples of the whole experiment; with it, the others."""
        scope, now = self._cases[trial].scope if trial else self._shared, record.time_ns
        rank, fed = record.subject.rank if record.subject else 0, False
        wanted = self.rule.terms if trial else self._copies
        for term, state in zip(wanted, scope.states, strict=False):
            for name, value, labels in record.samples if term.is_shared == (not trial) else ():
                if name == term.name and terms.admits(term, {"rank": rank, **labels}):
                    state.add((rank, *labels.items()), name, now, scope.step or 0, value)
                    heard.add(term)
                    fed = True
        if fed and trial:
            self._settle(self._cases[trial], now)
        elif fed:
            self.advance(now)

    def advance(self, now: int) -> None:
        shared, rule = self._shared, self.rule
        shared.now = max(shared.now, now)
        for fixed, state in zip(self._copies.values(), shared.states, strict=True):
            fixed.full, fixed.partial = state.value(shared), state.early(shared)
        counted = rule.outlives_trial or bool(rule.quantifiers)
        cases = [case for case in self._cases.values() if counted or not case.scope.ended]
        # All vote first: a verdict on half of the new votes could be one that was never true.
        for case in cases:
            case.scope.now = max(case.scope.now, now)
            self._vote(case)
            self._pause()
        for case in cases if rule.per_trial else [self._whole]:
            self._decide(case, now)
            self._pause()

    def firing(self) -> Iterator[tuple[Change, bool]]:
        """Each firing as it is now, and whether its condition is known to hold."""
        for case in (self._whole, *self._cases.values()):
            if case.trigger.firing:
                yield self._change(case, None), self.rule.judge(case.scope) == TRUE

    def set_firing(self, trial: WatchedTrial | None, firing: bool) -> bool:
        """Returns whether there is anything that could be firing."""
        case = self._cases[trial] if trial else self._whole
        if possible := not case.scope.ended or self.rule.outlives_trial:
            case.trigger.set(firing)
        return possible

    def _case(self, trial: WatchedTrial | None) -> Case:
        own: list[TermState] = [
            self._copies.get(t) or terms.make(t, trial) for t in self.rule.terms
        ]
        return Case(trial, Trigger(self.rule.alarm.for_s), AlarmScope([*own, *self._tallies]))

    def _case_after(self, before: Case | None, trial: WatchedTrial) -> Case:
        case = self._case(trial)
        for slot, state in enumerate(before.scope.states if before else ()):
            if isinstance(state, Best):
                case.scope.states[slot] = best = copy.copy(state)
                best.resumed = True
        return case

    def _correct_step(self, scope: AlarmScope, step: int) -> None:
        for term, state in zip(self.rule.terms, scope.states, strict=False):
            if term.function == "step":
                state.add(None, STEP, scope.now, step, step)

    def _judge_each(
        self, case: Case, block: BlockColumns, signs: list[int], start: int, end: int
    ) -> None:
        for first in range(start, end, FED_ROWS):
            for time in self._feed(case.scope, block, signs, first, min(first + FED_ROWS, end)):
                self._settle(case, time)

    def _feed(
        self, scope: AlarmScope, block: BlockColumns, signs: list[int], start: int, end: int
    ) -> Iterator[int]:
        """Take in one report at a time, and then give its time. Silence counts from `signs`."""
        times = block.times[start:end]
        points: list[list[tuple[TermState, str, float]]] = [[] for _ in times]
        for state in scope.states:
            if names := state.names(block):
                for row, name, value in block.points(names, start, end):
                    points[row - start].append((state, name, value))
                self._pause()
        reports = zip(times, signs[start:end], block.steps[start:end], points, strict=True)
        for time, sign, step, row_points in reports:
            for state, name, value in row_points:
                state.add(block.rank, name, time, step, value)
            scope.note_report(time, sign, step)
            yield time
            self._pause()

    def _settle(self, case: Case, now: int, reason: Reason = "recovered") -> None:
        if now > case.scope.now:
            case.scope.now = now
        if self._tallies:
            self._vote(case)
        if self.rule.per_trial:
            self._decide(case, case.scope.now, reason)
        else:
            self._decide(self._whole, case.scope.now)

    def _vote(self, case: Case) -> None:
        trial, scope = case.trial, case.scope
        assert trial
        for judge, tally in zip(self.rule.inner, self._tallies, strict=True):
            verdict, is_over = judge(scope), scope.ended
            # Only then as if it had ended: a lost trial's silence is known, and must count.
            if verdict == UNKNOWN and not is_over and trial.is_gone(scope.now):
                verdict, is_over = judge(replace(scope, ended=True)), True
            is_new_veto = verdict == tally.veto and trial not in tally.standing
            if is_new_veto and judge(self.rule.results_of(scope)) == verdict:
                tally.standing.add(trial)
            # A trial that will never report again, or only holds others, must not block a verdict.
            absent = verdict == UNKNOWN and (is_over or trial.has_trials)
            if self.rule.is_foreign(trial) and verdict != tally.veto:
                tally.vote(trial, verdict)  # It may withdraw a veto of its own.
                absent = True
            tally.vote(trial, None if absent else verdict)

    def _decide(self, case: Case, now: int, reason: Reason = "recovered") -> None:
        """`reason` is given if the condition has stopped holding."""
        scope = case.scope
        if now > scope.now:
            scope.now = now
        if case.spent or (scope.ended and not self.rule.outlives_trial):
            return
        if self.rule.is_foreign(case.trial):
            return
        verdict = self.rule.judge(scope)
        if scope.ended and verdict == UNKNOWN and not self.rule.stands_after_end:
            self._clear(case, "ended", now)
        elif case.trigger.flips(verdict, scope.now):
            self._emit(self._change(case, None if case.trigger.firing else reason))

    def _clear(self, case: Case, reason: Reason, now: int) -> None:
        case.scope.now = max(case.scope.now, now)
        if case.trigger.firing:
            self._emit(self._change(case, reason))
        case.trigger.set(False)

    def _change(self, case: Case, cleared: Reason | None) -> Change:
        met = (t for tally in self._tallies for t, vote in tally.votes.items() if vote == TRUE)
        among = tuple(itertools.islice(dict.fromkeys(met), MAX_NAMED))
        # An alarm about the experiment shows the values of the first trial that it is about.
        scope = (self._cases[among[0]] if among and not case.trial else case).scope
        values: dict[str, float | None] = {}
        for term, state in zip(self.rule.terms, scope.states, strict=False):
            if isinstance(state, Nonfinite):
                culprits = itertools.islice(state.culprits.items(), MAX_NAMED)
                values.update({name: value for (_, name), value in culprits})
            else:
                value = state.early(scope)
                values[str(term)] = None if math.isnan(value) else float(value)
        trial, now = case.trial, case.scope.now
        unheard_s = max(0, now - trial.seen) / 1e9 if trial else 0
        first = trial or next(iter(among), None)
        return Change(
            alarm=self.rule.alarm,
            experiment=self._experiment,
            trial=trial,
            step=case.scope.step,
            time_ns=now,
            values=values,
            cleared=cleared,
            among=among,
            unheard_s=unheard_s,
            attempt=first.attempt if first else None,
        )
