"""Records in, firings and clearings out. It reads no clock and does no I/O."""

import difflib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from otel_ml._alarms.engine import terms, verdicts
from otel_ml._alarms.engine.columns import BlockColumns
from otel_ml._alarms.engine.monitor import Change, Monitor, Rule
from otel_ml._alarms.engine.roster import WatchedTrial
from otel_ml._alarms.language import expression, rules
from otel_ml._alarms.language.expression import Compare, Number, Term
from otel_ml._alarms.language.rules import Alarm
from otel_ml._model import reblock
from otel_ml._model.life_cycle import (
    TRIAL_END,
    TRIAL_HEARTBEAT,
    TRIAL_START,
    Heartbeat,
    RunEnd,
    RunStart,
)
from otel_ml._model.records import Block, Event, Record, RunKey, Sample, Samples

# How long a trial counts after its end or its last sign of life. Last month's crash must not
# tear down today's cluster.
REMEMBER_S = 3600
MAX_ENDED = 5000
_MAX_NAMES = 5000

# The kinds of record that alarms heed.
WATCHED = (Block, Samples, RunStart, Heartbeat, RunEnd)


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


def patience_s(alarm: Alarm) -> float:
    """How long a trial that gives no sign of life must be kept, for the alarm to fire on it."""
    silences = silences_s(alarm)
    return REMEMBER_S + (max(silences) + alarm.for_s if silences else 0)


@dataclass
class _WatchedExperiment:
    monitors: list[Monitor]
    seen: int = 0
    trials: dict[str, WatchedTrial] = field(default_factory=dict)
    running: dict[WatchedTrial, None] = field(default_factory=dict)
    ended: dict[WatchedTrial, None] = field(default_factory=dict)  # Oldest first.


class Evaluator:
    """Give it each writer's records in order, and call `advance` as time passes.

    `pause` is called every few microseconds, so that the caller can let other threads run.
    """

    def __init__(self, alarms: Sequence[Alarm], pause: Callable[[], None] = lambda: None) -> None:
        self._rules, self._pause = [Rule(alarm) for alarm in alarms], pause
        self._experiments: dict[str, _WatchedExperiment] = {}
        self._changes: list[Change] = []
        self._patience = round(max(map(patience_s, alarms), default=0) * 1e9)
        self._named = {term for rule in self._rules for term in rule.terms if term.name}
        self._shared = {term.name for term in self._named if term.is_shared and term.name}
        self._heard: set[Term] = set()
        self._names: set[str] = set()

    def observe(self, record: Record) -> list[Change]:
        if isinstance(record, Block):
            for part in self._cut_at_readings(record):
                self._take_block(part)
        elif isinstance(record, Samples):
            self._take_samples(record)
        elif isinstance(record, Event) and record.subject and record.subject.run:
            self._take_event(record, record.subject)
        return self._collect()

    def advance(self, now: int) -> list[Change]:
        """Nothing older than `now` is still to come, as far as the caller can tell."""
        for name, experiment in list(self._experiments.items()):
            over = [trial for trial in experiment.running if now - trial.seen > self._patience]
            for trial in experiment.ended:
                if now - (trial.ended or 0) <= REMEMBER_S * 10**9:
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
        if event.name not in (TRIAL_START, TRIAL_HEARTBEAT, TRIAL_END):
            return
        experiment = self._experiment(event)
        trial = experiment.trials.get(subject.trial)
        if event.name == TRIAL_START:
            self._admit(experiment, event, subject, event.time_ns)
        elif trial and trial.knows(subject):
            trial.seen = max(trial.seen, event.time_ns)
            if event.name == TRIAL_END:
                trial.close(subject)
                self._end_if_over(experiment, trial, event.time_ns)

    def _admit(
        self, experiment: _WatchedExperiment, record: Record, subject: RunKey, now: int
    ) -> WatchedTrial:
        blank = WatchedTrial(subject, record.origin.host, now)
        trial = experiment.trials.setdefault(subject.trial, blank)
        if trial.is_past(subject):
            return trial
        known = trial.knows(subject)
        again = trial.admit(record, subject, record.body if isinstance(record, Event) else {})
        if not known and not trial.is_past(subject) and trial.at_work:
            trial.subject, trial.seen, trial.ended = subject, max(trial.seen, now), None
            experiment.ended.pop(trial, None)
            experiment.running[trial] = None
            for monitor in experiment.monitors:
                monitor.begin(trial, now, again=again)
                # Often only the first rank reports.
                if subject.rank == 0:
                    monitor.expect(trial, now)
        self._note_delegation(experiment, trial, now)
        return trial

    def _end_if_over(self, experiment: _WatchedExperiment, trial: WatchedTrial, now: int) -> None:
        if trial.ended is None and not trial.at_work:
            trial.ended = now
            del experiment.running[trial]
            experiment.ended[trial] = None
            for monitor in experiment.monitors:
                monitor.end(trial, now)
            self._note_delegation(experiment, trial, now)
            if len(experiment.ended) > MAX_ENDED:
                self._forget(experiment, next(iter(experiment.ended)), now)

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
        trial = experiment.trials.get(subject.trial)
        if trial is None or not trial.knows(subject):  # Its start is lost, or still on its way.
            trial = self._admit(experiment, block, subject, block.times_ns[0])
        if trial.is_past(subject):
            return
        columns = BlockColumns(block, trial.top_step)
        trial.subject, trial.host = subject, block.origin.host
        trial.seen, trial.top_step = max(trial.seen, block.time_ns), columns.top_steps[-1]
        for monitor in experiment.monitors:
            monitor.take_block(trial, columns)
            self._pause()
        if len(self._heard) < len(self._named):
            for term in self._named - self._heard:
                if columns.has(term.name or "") and terms.admits(term, {"rank": subject.rank}):
                    self._heard.add(term)
            for table in block.tables if len(self._names) < _MAX_NAMES else ():
                self._names.update(table.names[:_MAX_NAMES])
        # A script may report the cluster's figures itself.
        for row, name, value in sorted(columns.points(self._shared)) if self._shared else ():
            reading = Samples(block.origin, None, columns.times[row], [Sample(name, value)])
            self._take_samples(reading)

    def _take_samples(self, record: Samples) -> None:
        experiment, subject = self._experiment(record), record.subject
        if len(self._heard) < len(self._named) and len(self._names) < _MAX_NAMES:
            self._names.update(sample.name for sample in record.samples)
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
