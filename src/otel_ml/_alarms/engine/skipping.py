"""Takes in many reports at once, where bounds show that none of them changes anything."""

from collections.abc import Iterator, Sequence

from otel_ml._alarms.engine.case import Case
from otel_ml._alarms.engine.rule import Rule
from otel_ml._alarms.engine.stretch import BlockStretch, BlockStretches
from otel_ml._alarms.engine.verdicts import FALSE, TRUE, UNKNOWN
from otel_ml._alarms.engine.votes import Votes

# For fewer reports than this, bounds cost more than judging each one.
MIN_SKIPPED = 16
# A block in which something may happen is tried again in pieces of this many reports.
PIECE_ROWS = 64
# After this many pieces in a row that cannot be skipped, trying would only add to the cost.
MAX_MISSES = 2
# Each try goes through all of a block's tables.
MAX_TABLES = 32


class Skipper:
    """For one monitor. `whole` is the case of its experiment."""

    def __init__(self, rule: Rule, tallies: Sequence[Votes], whole: Case) -> None:
        self._rule, self._tallies, self._whole = rule, tallies, whole

    def rows_to_judge(
        self, case: Case, stretches: BlockStretches, signs: list[int]
    ) -> Iterator[tuple[int, int]]:
        """Skips the whole block, or else piece by piece, and gives the ranges that are left.

        Each must have been judged before the next is asked for.
        """
        start, count = 0, len(signs)
        size, misses = count, 0
        is_regular = len(stretches.block.tables) <= MAX_TABLES
        while is_regular and count - start >= MIN_SKIPPED and misses < MAX_MISSES:
            if self._tallies:  # A stretch can only keep the votes that have been cast.
                yield start, start + 1
                start += 1
            end = min(start + size, count)
            if self._skip(case, stretches.get(start, end), signs):
                start, misses = end, 0
            elif end - start > PIECE_ROWS:
                size = PIECE_ROWS
            else:
                yield start, end
                start, misses = end, misses + 1
        yield start, count

    def _skip(self, case: Case, stretch: BlockStretch, signs: list[int]) -> bool:
        """Take in the stretch at once, if none of it can fire, clear or change a vote."""
        scope, decided = case.scope, case if self._rule.per_trial else self._whole
        if case.spent or scope.stale(scope.now) or self._rule.is_foreign(case.trial):
            return False
        if self._tallies and not self._keeps_votes(case, stretch):
            return False
        until = max(decided.scope.now, scope.now, stretch.last_time)
        if not decided.trigger.passes(self._rule.outlook(decided.scope, stretch), until):
            return False
        for state in scope.states:
            state.extend(stretch)
        block, time = stretch.block, stretch.last_time
        sign = time if signs is block.times else max(signs[stretch.start : stretch.end])
        scope.note_report(time, sign, block.steps[stretch.end - 1])
        scope.now, decided.scope.now = max(scope.now, time), until
        return True

    def _keeps_votes(self, case: Case, stretch: BlockStretch) -> bool:
        trial, scope = case.trial, case.scope
        assert trial
        if trial.is_gone(max(scope.now, stretch.last_time)):
            return False
        for foresee, tally in zip(self._rule.inner_outlooks, self._tallies, strict=True):
            if (verdict := foresee(scope, stretch)) not in (TRUE, FALSE, UNKNOWN):
                return False
            is_new_veto = verdict == tally.veto and trial not in tally.standing
            if is_new_veto and foresee(self._rule.results_of(scope), stretch) & verdict:
                return False
        return True
