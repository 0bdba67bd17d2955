"""A trial as the alarms see it: which of its attempts they judge."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from otel_ml._alarms.engine.columns import STEP, BlockColumns
from otel_ml._model.attempts import LIVE, LOST_S, Attempt, Moment
from otel_ml._model.life_cycle import HEARTBEAT_S
from otel_ml._model.records import Block, RunKey
from otel_ml._model.reports import has_only_early_timers
from otel_ml._model.trials import Trial

# Training that was heard this shortly before an evaluation or a note is going on beside it.
_BESIDE_NS = 3 * HEARTBEAT_S * 1e9
# How many of a trial's last starts are remembered. That bounds one that restarts for ever.
_MAX_STARTS = 8


class Turn(enum.Enum):
    """How the judged attempt has changed."""

    NEW = enum.auto()
    BACK = enum.auto()  # To one that was judged before.


@dataclass(eq=False)
class WatchedAttempt:
    """Follows its lowest rank's run, wherever the tracker comes to place that."""

    runs: list[str] = field(default_factory=list)
    top_step: int | None = None
    was_judged: bool = False
    lost_a_run: bool = False  # In the last review.

    def update(self, attempt: Attempt) -> None:
        runs = [run.key.run for run in attempt.everyone]
        # A wrong clock can put a rank into another attempt until more is known.
        self.lost_a_run = not set(runs).issuperset(self.runs)
        if self.lost_a_run:
            self.top_step = max((one.highest for one in attempt.extents.values()), default=None)
        self.runs = runs


class WatchedTrial:
    """A new start is judged at once, before it shows whether it trains.

    The others are shelved, not forgotten: one is judged again if the new start was only an
    evaluation or a note, or if it was the later one and a wrong clock hid that.
    """

    # Set by the first review.
    judged: WatchedAttempt
    attempt: Attempt  # What the tracker says of the judged one.
    _training: WatchedAttempt

    def __init__(
        self, story: Trial, subject: RunKey, host: str, seen: int, *, in_job: bool
    ) -> None:
        self.story, self._in_job = story, in_job
        self.is_cut_down = False  # When ends were last looked for.
        self.subject, self.host = subject, host  # Of the run that was last heard from.
        self.seen = seen  # Its last sign of life.
        self.ended: int | None = None
        self.status: str | None = None  # None for what `otel-ml ls` does not show as a trial.
        # The rest is as of the last review.
        # In order, each with the training before it, from which it takes its best values.
        self.attempts: dict[WatchedAttempt, WatchedAttempt | None] = {}
        self.at_work = self.has_trials = self.has_one_start = False
        self.first_rank_runs: set[str] = set()
        self.writers: set[str] = set()
        self.attributes: dict[str, Any] = {}
        self._of_run: dict[str, WatchedAttempt] = {}
        self._past: set[str] = set()
        self._has_moved = self._is_shell = False

    @property
    def name(self) -> str:
        return self.story.name

    def is_past(self, subject: RunKey) -> bool:
        """Whether a run belongs to an earlier attempt: journals arrive in any order."""
        return subject.run in self._past

    def knows(self, subject: RunKey) -> bool:
        return subject.run in self._of_run

    def update_status(self, now: Moment) -> bool:
        """Returns whether it has changed."""
        before, status = self.status, self.attempt.status(now)
        is_hidden = self._has_moved or (self._is_shell and status in ("finished", "stopped"))
        self.status = None if is_hidden else "running" if status in LIVE else status
        return self.status != before

    def has_been_cut_down(self, now: int) -> bool:
        """Whether a rank has failed, and the others are gone: a launcher kills them unrecorded."""
        return now - self.seen > _BESIDE_NS and self.attempt.ending == "failed"

    def is_gone(self, now: int) -> bool:
        """Whether it seems to be over, though no record says so."""
        is_lost = not self._in_job and now - self.seen > LOST_S * 10**9
        return is_lost or self.is_cut_down

    def review(self) -> Turn | None:
        """Catch up with the tracker."""
        story = self.story
        training, leading = story.training, story.leading
        goes_on = training.is_open and training.seen_ns + _BESIDE_NS >= leading.seen_ns
        # A launcher kills a failed rank's peers unrecorded, and a retry may seem to evaluate.
        was_cut_down = training.ending == "failed" and training.seen_ns < leading.start_ns
        chosen = training if goes_on and not was_cut_down else leading
        before = self.judged if self.attempts else None
        watched = self._match({training, chosen, *story.starts[-_MAX_STARTS:]})
        self.judged, self._training = watched[chosen], watched[training]
        turn = None
        if before and before is not self.judged:
            turn = Turn.BACK if self.judged.was_judged else Turn.NEW
        self.judged.was_judged = True
        earlier = [start for start in story.starts[: training.position + 1] if start is not chosen]
        self._past = {run.key.run for start in earlier for run in start.everyone}

        self.attempt, self._has_moved, self._is_shell = chosen, story.has_moved, story.is_shell
        self.at_work = chosen.is_open or leading.is_open
        self.has_trials, self.has_one_start = story.has_trials, len(story.starts) == 1
        self.first_rank_runs = {run.key.run for run in chosen.everyone if run.rank == 0}
        self.writers = {run.writer for run in chosen.everyone}
        for run in chosen.everyone:
            self.attributes.update(run.info.attributes)
        if turn:
            self.subject, self.host = chosen.runs[0].key, chosen.runs[0].writer_host
        return turn

    def takers(self, block: Block) -> Iterator[tuple[WatchedAttempt, BlockColumns]]:
        """The attempts that a block counts for, each with what it takes of the block."""
        own, training = self._of_run.get(block.subject.run), self._training
        if own:
            left_out = {STEP} if has_only_early_timers(block) else set()
            yield own, (columns := BlockColumns(block, own.top_step, left_out))
            if not left_out:
                own.top_step = columns.top_step
        if own is not training and not self.is_past(block.subject):
            # An evaluation adds to training, except for names that training has at a later step.
            step, extents = max(block.steps), self.story.training.extents
            outdated = {name for name, extent in extents.items() if extent.highest > step}
            yield training, BlockColumns(block, training.top_step, outdated | {STEP})

    def _match(self, starts: set[Attempt]) -> dict[Attempt, WatchedAttempt]:
        """The tracker makes new attempts after each record, and these are the same ones."""
        by_first_run = {watched.runs[0]: watched for watched in self.attempts}
        found: dict[Attempt, WatchedAttempt] = {}
        self.attempts, self._of_run, training = {}, {}, None
        for start in sorted(starts, key=lambda start: start.position):
            known = (by_first_run.get(run.key.run) for run in start.everyone)
            watched = found[start] = next(filter(None, known), None) or WatchedAttempt()
            watched.update(start)
            self.attempts[watched] = training
            self._of_run.update(dict.fromkeys(watched.runs, watched))
            training = watched if start.trains else training
        return found
