"""Records in, firings and clearings out. It reads no clock and does no I/O."""

import difflib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from otel_ml._alarms.engine import terms, verdicts
from otel_ml._alarms.engine.columns import BlockColumns
from otel_ml._alarms.engine.monitor import Change, Monitor
from otel_ml._alarms.engine.rule import Rule
from otel_ml._alarms.engine.stretch import BlockStretches
from otel_ml._alarms.engine.watched import Turn, WatchedTrial
from otel_ml._alarms.language import expression, rules
from otel_ml._alarms.language.expression import Compare, Number, Term, Trials
from otel_ml._alarms.language.rules import Alarm
from otel_ml._model import reblock
from otel_ml._model.attempts import Moment
from otel_ml._model.life_cycle import (
    Heartbeat,
    RunEnd,
    RunStart,
    TimersPlaced,
)
from otel_ml._model.records import Block, Event, Record, RunKey, Sample, Samples
from otel_ml._model.tracker import Tracker

# How long a trial counts after its end or its last sign of life. Last month's crash must not
# tear down today's cluster.
REMEMBER_S = 3600
MAX_ENDED = 5000
_MAX_NAMES = 5000
# A review takes time for each run. Past this many, only the first rank's news is reviewed at once.
_EAGER_RUNS = 32

# The kinds of record that alarms heed. The last keeps early timers in a block of their own.
WATCHED = (Block, Samples, RunStart, Heartbeat, RunEnd, TimersPlaced)


def silences_s(alarm: Alarm) -> list[float]:
    """The numbers that the alarm compares a silence with."""
    found = []
    for node in expression.walk(rules.condition(alarm)):
        if isinstance(node, Compare) and any(
            term.function == "silent_s" for term in expression.terms(node)
        ):
            for side in (node.left, node.right):
                if not expression.terms(side):
                    found.append(abs(verdicts.constant(side)))
                else:
                    found += [abs(n.value) for n in expression.walk(side) if isinstance(n, Number)]
    return [min(seconds, expression.WINDOW_RANGE_S[1]) for seconds in found if seconds > 0]


def memory_s(alarm: Alarm) -> float:
    """How long a trial must be kept after its end, for the alarm to fire on it."""
    condition = rules.condition(alarm)
    is_quantified = any(isinstance(node, Trials) for node in expression.walk(condition))
    if not (is_quantified or expression.outlives_trial(condition)):
        return REMEMBER_S
    windows = [term.window_s or 0 for term in expression.terms(condition) if term.is_shared]
    return REMEMBER_S + max(windows, default=0) + alarm.for_s


def patience_s(alarm: Alarm) -> float:
    """How long a trial that gives no sign of life must be kept, for the alarm to fire on it."""
    silences = silences_s(alarm)
    return max(memory_s(alarm), REMEMBER_S + (max(silences) + alarm.for_s if silences else 0))


@dataclass
class _WatchedExperiment:
    monitors: list[Monitor]
    seen: int = 0
    sampled: int = 0  # When it last got a reading of the cluster.
    heard: set[Term] = field(default_factory=set)  # Of the metrics in rules about the cluster.
    trials: dict[str, WatchedTrial] = field(default_factory=dict)
    running: dict[WatchedTrial, None] = field(default_factory=dict)
    ended: dict[WatchedTrial, None] = field(default_factory=dict)  # Oldest first.
    # Trials whose review waits for `advance`, with the blocks of runs that it has yet to place.
    unreviewed: dict[WatchedTrial, list[Block]] = field(default_factory=dict)


class Evaluator:
    """Give it each writer's records in order, and call `advance` as time passes.

    `pause` is called every few microseconds, so that the caller can let other threads run.
    With `in_job`, the runs are this process's own or in its care, so none of them is lost.
    """

    def __init__(
        self,
        alarms: Sequence[Alarm],
        pause: Callable[[], None] = lambda: None,
        *,
        in_job: bool = False,
    ) -> None:
        self._rules, self._pause = [Rule(alarm) for alarm in alarms], pause
        self._tracker = Tracker()
        self._experiments: dict[str, _WatchedExperiment] = {}
        self._changes: list[Change] = []
        self._patience = round(max(map(patience_s, alarms), default=0) * 1e9)
        self._memory = round(max(map(memory_s, alarms), default=0) * 1e9)
        self._cluster_metrics = {term for rule in self._rules for term in rule.cluster_metrics}
        self._named = {term for rule in self._rules for term in rule.terms if term.name}
        self._shared = {term.name for term in self._named if term.is_shared and term.name}
        self._reads_status = any(term.is_status for rule in self._rules for term in rule.terms)
        self._is_alive = True if in_job else None
        self._heard: set[Term] = set()
        self._names: set[str] = set()

    def observe(self, record: Record) -> list[Change]:
        if isinstance(record, Block):
            for part in self._cut_at_readings(record):
                self._take_block(part)
        elif isinstance(record, Samples):
            self._take_samples(record)
        elif isinstance(record, RunStart | Heartbeat | RunEnd) and record.subject:
            self._take_event(record, record.subject)
        return self._collect()

    def advance(self, now: int) -> list[Change]:
        """Nothing older than `now` is still to come, as far as the caller can tell."""
        for name, experiment in list(self._experiments.items()):
            while experiment.unreviewed:
                trial = next(iter(experiment.unreviewed))
                self._review(experiment, trial, trial.seen)
            self._look_for_ends(experiment, now)
            over = [trial for trial in experiment.running if now - trial.seen > self._patience]
            for trial in experiment.ended:
                if now - (trial.ended or 0) <= self._memory:
                    break
                over.append(trial)
            for trial in over:
                self._forget(experiment, trial, now)
            done = not experiment.trials and now - experiment.seen > self._patience
            for monitor in experiment.monitors:
                monitor.forget(None, now) if done else monitor.advance(now)
            if done:
                del self._experiments[name]
        return self._collect()

    def firing(self) -> Iterator[tuple[Change, bool]]:
        for experiment in self._experiments.values():
            for monitor in experiment.monitors:
                yield from monitor.firing()

    def set_firing(self, key: tuple[str, str, str, str | None], firing: bool) -> bool:
        """Overrule an alarm's state, without a change. False if what it is about is over."""
        name, when, experiment_name, trial = key
        experiment = self._experiments.get(experiment_name)
        if experiment is None or (trial is not None and trial not in experiment.trials):
            return False
        return any(
            monitor.set_firing(None if trial is None else experiment.trials[trial], firing)
            for monitor in experiment.monitors
            if (monitor.rule.alarm.name, monitor.rule.alarm.when) == (name, when)
        )

    def set_cluster_start(self, time_ns: int) -> None:
        """Trials that were last heard before then cannot fire an alarm that reads the cluster."""
        for rule in self._rules:
            rule.since_ns = time_ns if rule.reads_cluster else 0

    def disarmed(self, now: int) -> Iterator[str]:
        """A warning where the cluster's readings go to an experiment that lacks a rule's metric."""
        for name, experiment in self._experiments.items():
            missing = self._cluster_metrics - experiment.heard
            is_current = now - experiment.sampled < terms.SAMPLES_FRESH_S * 10**9
            if not (missing and is_current and experiment.trials):
                continue
            if all(trial.is_gone(now) for trial in experiment.running):
                for rule in self._rules:
                    for term in filter(missing.__contains__, rule.cluster_metrics):
                        yield (
                            f"Alarm {rule.alarm.name!r} may never fire: the cluster is now judged "
                            f"by the experiment {name!r}, which has no value of {term.name!r}. "
                            "To judge it by another, give -e NAME."
                        )

    def unseen(self) -> list[str]:
        """A warning for each name that an alarm reads and no record has had."""
        warnings = {}
        for rule in self._rules:
            for term in rule.terms:
                if term.name and term not in self._heard:
                    what = "".join(f" with {key}={value!r}" for key, value in term.where)
                    close = difflib.get_close_matches(term.name, self._others(term.name), n=1)
                    hint = f" Did you mean {close[0]!r}?" if close else ""
                    line = f"Alarm {rule.alarm.name!r} has seen no value of {term.name!r}{what}."
                    warnings[line] = line + hint
        return list(warnings.values())

    def _look_for_ends(self, experiment: _WatchedExperiment, now: int) -> None:
        """Find the ends that leave no record."""
        for trial in list(experiment.running):
            if self._reads_status:
                trial.update_status(self._moment(now))
                self._pause()
            if trial.has_been_cut_down(now) != trial.is_cut_down:
                trial.is_cut_down = not trial.is_cut_down
                for monitor in experiment.monitors:
                    monitor.follow_cut_down(trial, now)

    def _moment(self, now: int) -> Moment:
        return Moment(now, lambda process: self._is_alive)

    def _others(self, name: str) -> Iterator[str]:
        for other in self._names - {name}:
            self._pause()
            yield other

    def _collect(self) -> list[Change]:
        changes = self._changes.copy()
        self._changes.clear()
        return changes

    def _experiment(self, record: Record) -> _WatchedExperiment:
        if (experiment := self._experiments.get(name := record.origin.experiment)) is None:
            monitors = [Monitor(r, name, self._changes.append, self._pause) for r in self._rules]
            experiment = self._experiments[name] = _WatchedExperiment(monitors)
        experiment.seen = max(experiment.seen, record.time_ns)
        return experiment

    def _take_event(self, event: Event, subject: RunKey) -> None:
        experiment = self._experiment(event)
        if subject.trial in experiment.trials or not isinstance(event, RunEnd):
            self._track(experiment, event, event.time_ns)

    def _track(
        self, experiment: _WatchedExperiment, record: Record, now: int
    ) -> WatchedTrial | None:
        """Give a record to the tracker, and follow what that changes. None if it is of no run."""
        if (sighting := self._tracker.observe(record)) is None:
            return None
        subject = sighting.run.key
        if (trial := experiment.trials.get(subject.trial)) is None:
            host, in_job = record.origin.host, bool(self._is_alive)
            trial = WatchedTrial(sighting.trial, subject, host, now, in_job=in_job)
            experiment.trials[trial.name], experiment.running[trial] = trial, None
        # Reports cannot change a lone attempt.
        is_routine = trial.has_one_start and trial.knows(subject)
        if sighting.may_change_attempts and not (is_routine and isinstance(record, Block)):
            # A restart may follow a failure at once, and would hide it from a later review.
            has_failed = isinstance(record, RunEnd) and record.status == "failed"
            can_wait = subject.rank and not (has_failed and trial.status != "failed")
            if can_wait and len(trial.story.runs) > _EAGER_RUNS:
                experiment.unreviewed.setdefault(trial, [])
            else:
                self._review(experiment, trial, now)
        if not trial.is_past(subject):
            trial.seen = max(trial.seen, record.time_ns)
        return trial

    def _review(self, experiment: _WatchedExperiment, trial: WatchedTrial, now: int) -> None:
        was_at_work, known_first_ranks = trial.at_work, trial.first_rank_runs
        turn = trial.review()
        for monitor in experiment.monitors:
            monitor.follow(trial, turn, now)
        has_new_status = trial.update_status(self._moment(now))
        is_reopened = trial.at_work and not was_at_work and not turn
        # Often only the first rank reports.
        awaited = trial.first_rank_runs - (set() if is_reopened else known_first_ranks)
        if trial.at_work:
            trial.ended, experiment.running[trial] = None, None
            experiment.ended.pop(trial, None)
            for monitor in experiment.monitors:
                if is_reopened:
                    monitor.reopen(trial)
                if turn or not was_at_work:
                    monitor.begin(trial, now)
                if awaited and turn is not Turn.BACK:
                    monitor.expect(trial, now)
                if has_new_status and self._reads_status:
                    monitor.settle(trial, now)
        elif turn or trial.ended is None or has_new_status:
            self._end(experiment, trial, now)
        self._note_delegation(experiment, trial, now)
        for block in experiment.unreviewed.pop(trial, ()):
            self._judge(experiment, trial, block)
        if len(experiment.ended) > MAX_ENDED:
            self._forget(experiment, next(iter(experiment.ended)), now)

    def _end(self, experiment: _WatchedExperiment, trial: WatchedTrial, now: int) -> None:
        if trial.ended is None:
            trial.ended = now
            del experiment.running[trial]
            experiment.ended[trial] = None
        for monitor in experiment.monitors:
            monitor.end(trial, now)

    def _note_delegation(
        self, experiment: _WatchedExperiment, changed: WatchedTrial, now: int
    ) -> None:
        for parent in experiment.running:
            if parent.has_trials and parent.writers & changed.writers:
                busy = bool(_children(experiment, parent))
                for monitor in experiment.monitors:
                    monitor.expect(parent, now, delegating=busy)

    def _forget(self, experiment: _WatchedExperiment, trial: WatchedTrial, now: int) -> None:
        for monitor in experiment.monitors:
            monitor.forget(trial, now)
        del experiment.trials[trial.name]
        self._tracker.forget(trial.story)
        experiment.unreviewed.pop(trial, None)
        experiment.running.pop(trial, None)
        experiment.ended.pop(trial, None)

    def _cut_at_readings(self, block: Block) -> Iterator[Block]:
        """A cluster figure that the script reports must be in before the steps that follow it."""
        tables = (table for table in block.tables if not self._shared.isdisjoint(table.names))
        ends = {row + 1 for table in tables for row in table.rows} if self._shared else ()
        for start, end in itertools.pairwise(sorted({0, *ends, len(block.steps)})):
            yield block if end - start == len(block.steps) else reblock.part(block, start, end)

    def _take_block(self, block: Block) -> None:
        experiment, subject = self._experiment(block), block.subject
        if (trial := self._track(experiment, block, block.times_ns[0])) is None:
            return
        if trial in experiment.unreviewed and not trial.knows(subject):
            experiment.unreviewed[trial].append(block)
        else:
            self._judge(experiment, trial, block)

    def _judge(self, experiment: _WatchedExperiment, trial: WatchedTrial, block: Block) -> None:
        for attempt, columns in trial.takers(block):
            is_judged = attempt is trial.judged
            if is_judged:
                trial.subject, trial.host = block.subject, block.origin.host
            stretches = BlockStretches(columns, self._pause)
            for monitor in experiment.monitors:
                monitor.take_block(trial, attempt, stretches)
                self._pause()
            for term in self._cluster_metrics - experiment.heard:
                if columns.has(term.name or ""):
                    experiment.heard.add(term)
            if is_judged:
                self._take_names_and_readings(block, columns)

    def _take_names_and_readings(self, block: Block, columns: BlockColumns) -> None:
        subject = block.subject
        if len(self._heard) < len(self._named):
            for term in self._named - self._heard:
                if columns.has(term.name or "") and terms.admits(term, {"rank": subject.rank}):
                    self._heard.add(term)
            for table in block.tables if len(self._names) < _MAX_NAMES else ():
                self._names.update(table.names[:_MAX_NAMES])
        # A script may report the cluster's figures itself.
        readings = sorted(columns.points(self._shared, 0, len(block.steps))) if self._shared else ()
        for row, name, value in readings:
            reading = Samples(block.origin, None, columns.times[row], [Sample(name, value)])
            self._take_samples(reading)

    def _take_samples(self, record: Samples) -> None:
        experiment, subject = self._experiment(record), record.subject
        if len(self._heard) < len(self._named) and len(self._names) < _MAX_NAMES:
            self._names.update(sample.name for sample in record.samples)
        if self._cluster_metrics and any(one.name in self._shared for one in record.samples):
            experiment.sampled = max(experiment.sampled, record.time_ns)
        owners: list[WatchedTrial | None] = [None]
        trial = experiment.trials.get(subject.trial) if subject else None
        if subject and trial and trial.ended is None and not trial.is_past(subject):
            if subject.run:
                trial.seen = max(trial.seen, record.time_ns)
            # A process's GPUs work for whichever of its trials are open.
            owners += (_children(experiment, trial) if trial.has_trials else []) or [trial]
        for monitor in experiment.monitors:
            for owner in owners:
                monitor.take_samples(owner, record, self._heard)
            self._pause()


def _children(experiment: _WatchedExperiment, parent: WatchedTrial) -> list[WatchedTrial]:
    return [t for t in experiment.running if t is not parent and t.writers & parent.writers]
