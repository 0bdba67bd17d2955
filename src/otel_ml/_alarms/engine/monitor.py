"""One alarm over one experiment."""

import collections
import copy
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from otel_ml._alarms.engine import outlook, terms, verdicts
from otel_ml._alarms.engine.columns import STEP, BlockColumns
from otel_ml._alarms.engine.stretch import BlockStretch, BlockStretches
from otel_ml._alarms.engine.terms import AlarmScope, Best, Fixed, Nonfinite, TermState
from otel_ml._alarms.engine.trigger import Trigger
from otel_ml._alarms.engine.verdicts import FALSE, TRUE, UNKNOWN
from otel_ml._alarms.engine.watched import Turn, WatchedAttempt, WatchedTrial
from otel_ml._alarms.language import expression, rules
from otel_ml._alarms.language.expression import Term, Trials
from otel_ml._alarms.language.rules import Alarm
from otel_ml._model.attempts import Attempt
from otel_ml._model.records import Samples

MAX_NAMED = 10
MAX_VETOES = 100
# For fewer reports than this, bounds cost more than judging each one.
MIN_SKIPPED = 16
# A block in which something may happen is tried again in pieces of this many reports.
PIECE_ROWS = 64
# After this many pieces in a row that cannot be skipped, trying would only add to the cost.
MAX_MISSES = 2
# Each try goes through all of a block's tables.
MAX_TABLES = 32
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


class Rule:
    """An alarm, compiled."""

    def __init__(self, alarm: Alarm) -> None:
        self.alarm, self.condition = alarm, rules.condition(alarm)
        self.terms = expression.terms(self.condition)
        nodes = expression.walk(self.condition)
        self.quantifiers = list(dict.fromkeys(n for n in nodes if isinstance(n, Trials)))
        self.open_to_veto = expression.open_to_veto(self.condition)
        self.slots: verdicts.Slots = [*self.terms, *self.quantifiers]
        self.judge = verdicts.judge(self.condition, self.slots)
        self.inner = [verdicts.judge(node.condition, self.slots) for node in self.quantifiers]
        self.outlook = outlook.foresee(self.condition, self.slots)
        self.inner_outlooks = [outlook.foresee(n.condition, self.slots) for n in self.quantifiers]
        self.per_trial = expression.is_per_trial(self.condition)
        self.outlives_trial = expression.outlives_trial(self.condition)
        # Then unknown means a gap in the data, which must not make it act twice.
        self.stands_after_end = expression.stands_after_end(self.condition)
        self.reads_cluster = any((term.name or "").startswith("cluster.") for term in self.terms)
        metrics = [term for term in self.terms if term.name and not term.is_sample]
        self.cluster_metrics = metrics if self.reads_cluster else []
        self.since_ns = 0  # A trial that was last heard before then ran on another cluster.

    def is_foreign(self, trial: WatchedTrial | None) -> bool:
        return trial is not None and trial.seen < self.since_ns


class _Votes(Fixed):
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


@dataclass
class _Case:
    """What has a verdict: a trial, or the experiment."""

    trial: WatchedTrial | None
    trigger: Trigger
    scope: AlarmScope = field(default_factory=AlarmScope)
    spent: bool = False  # It was firing when it ended, so values that come late do not count.


class Monitor:
    """Each trial has its own clock, which its reports and `advance` move forward."""

    def __init__(
        self, rule: Rule, experiment: str, emit: Callable[[Change], None], pause: Callable[[], None]
    ) -> None:
        self.rule, self._experiment, self._emit, self._pause = rule, experiment, emit, pause
        self._cases: dict[WatchedTrial, _Case] = {}  # Of the judged attempts.
        self._all_cases: dict[WatchedTrial, dict[WatchedAttempt, _Case]] = {}
        self._tallies = [
            _Votes(node, keeps_vetoes=node in rule.open_to_veto) for node in rule.quantifiers
        ]
        self._copies = {term: Fixed() for term in rule.terms if term.is_shared}
        self._shared = AlarmScope([terms.make(term) for term in self._copies])
        self._whole = self._case(None)

    def follow(self, trial: WatchedTrial, turn: Turn | None, now: int) -> None:
        """Catch up with a review of the trial. After a turn, `begin` or `end` follows."""
        known, cases = self._all_cases.get(trial, {}), dict[WatchedAttempt, _Case]()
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
        if len(signs) < MIN_SKIPPED:
            for time in self._feed(scope, block, signs, 0, len(signs)):
                self._settle(case, time)
        else:
            self._take_rows(case, stretches, signs)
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

    def _case(self, trial: WatchedTrial | None) -> _Case:
        own: list[TermState] = [
            self._copies.get(t) or terms.make(t, trial) for t in self.rule.terms
        ]
        return _Case(trial, Trigger(self.rule.alarm.for_s), AlarmScope([*own, *self._tallies]))

    def _case_after(self, before: _Case | None, trial: WatchedTrial) -> _Case:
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

    def _take_rows(self, case: _Case, stretches: BlockStretches, signs: list[int]) -> None:
        """Skip the whole block, or else piece by piece, and judge each report of what is left."""
        block, start, count = stretches.block, 0, len(signs)
        size, misses = count, 0
        is_regular = len(block.tables) <= MAX_TABLES
        while is_regular and count - start >= MIN_SKIPPED and misses < MAX_MISSES:
            if self._tallies:  # A stretch can only keep the votes that have been cast.
                self._judge_each(case, block, signs, start, start + 1)
                start += 1
            end = min(start + size, count)
            if self._skip(case, stretches.get(start, end), signs):
                start, misses = end, 0
            elif end - start > PIECE_ROWS:
                size = PIECE_ROWS
            else:
                self._judge_each(case, block, signs, start, end)
                start, misses = end, misses + 1
        self._judge_each(case, block, signs, start, count)

    def _judge_each(
        self, case: _Case, block: BlockColumns, signs: list[int], start: int, end: int
    ) -> None:
        for first in range(start, end, FED_ROWS):
            for time in self._feed(case.scope, block, signs, first, min(first + FED_ROWS, end)):
                self._settle(case, time)

    def _skip(self, case: _Case, stretch: BlockStretch, signs: list[int]) -> bool:
        """Take in the stretch at once, if none of it can fire, clear or change a vote."""
        scope, decided = case.scope, case if self.rule.per_trial else self._whole
        if case.spent or scope.stale(scope.now) or self.rule.is_foreign(case.trial):
            return False
        if self._tallies and not self._keeps_votes(case, stretch):
            return False
        until = max(decided.scope.now, scope.now, stretch.last_time)
        if not decided.trigger.passes(self.rule.outlook(decided.scope, stretch), until):
            return False
        for state in scope.states:
            state.extend(stretch)
        block, time = stretch.block, stretch.last_time
        sign = time if signs is block.times else max(signs[stretch.start : stretch.end])
        _reported(scope, time, sign, block.steps[stretch.end - 1])
        scope.now, decided.scope.now = max(scope.now, time), until
        return True

    def _keeps_votes(self, case: _Case, stretch: BlockStretch) -> bool:
        trial, scope = case.trial, case.scope
        assert trial
        if trial.is_gone(max(scope.now, stretch.last_time)):
            return False
        for foresee, tally in zip(self.rule.inner_outlooks, self._tallies, strict=True):
            if (verdict := foresee(scope, stretch)) not in (TRUE, FALSE, UNKNOWN):
                return False
            is_new_veto = verdict == tally.veto and trial not in tally.standing
            if is_new_veto and foresee(self._results_of(scope), stretch) & verdict:
                return False
        return True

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
            _reported(scope, time, sign, step)
            yield time
            self._pause()

    def _settle(self, case: _Case, now: int, reason: Reason = "recovered") -> None:
        if now > case.scope.now:
            case.scope.now = now
        if self._tallies:
            self._vote(case)
        if self.rule.per_trial:
            self._decide(case, case.scope.now, reason)
        else:
            self._decide(self._whole, case.scope.now)

    def _vote(self, case: _Case) -> None:
        trial, scope = case.trial, case.scope
        assert trial
        for judge, tally in zip(self.rule.inner, self._tallies, strict=True):
            verdict, is_over = judge(scope), scope.ended
            # Only then as if it had ended: a lost trial's silence is known, and must count.
            if verdict == UNKNOWN and not is_over and trial.is_gone(scope.now):
                verdict, is_over = judge(replace(scope, ended=True)), True
            is_new_veto = verdict == tally.veto and trial not in tally.standing
            if is_new_veto and judge(self._results_of(scope)) == verdict:
                tally.standing.add(trial)
            # A trial that will never report again, or only holds others, must not block a verdict.
            absent = verdict == UNKNOWN and (is_over or trial.has_trials)
            if self.rule.is_foreign(trial) and verdict != tally.veto:
                tally.vote(trial, verdict)  # It may withdraw a veto of its own.
                absent = True
            tally.vote(trial, None if absent else verdict)

    def _results_of(self, scope: AlarmScope) -> AlarmScope:
        """With all else unknown. That a trial was not silent must not be a veto for ever."""
        own = zip(self.rule.terms, scope.states, strict=False)
        return replace(scope, states=[state if term.is_result else Fixed() for term, state in own])

    def _decide(self, case: _Case, now: int, reason: Reason = "recovered") -> None:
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

    def _clear(self, case: _Case, reason: Reason, now: int) -> None:
        case.scope.now = max(case.scope.now, now)
        if case.trigger.firing:
            self._emit(self._change(case, reason))
        case.trigger.set(False)

    def _change(self, case: _Case, cleared: Reason | None) -> Change:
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


def _reported(scope: AlarmScope, time: int, sign: int, step: int) -> None:
    scope.step = step
    if scope.reported is None or time > scope.reported:
        scope.reported = time
    if scope.expected is None or sign > scope.expected:
        scope.expected = sign
