"""An alarm, compiled."""

from dataclasses import replace

from otel_ml._alarms.engine import outlook, verdicts
from otel_ml._alarms.engine.terms import AlarmScope, Fixed
from otel_ml._alarms.engine.watched import WatchedTrial
from otel_ml._alarms.language import expression, rules
from otel_ml._alarms.language.expression import Trials
from otel_ml._alarms.language.rules import Alarm


class Rule:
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

    def results_of(self, scope: AlarmScope) -> AlarmScope:
        """With all else unknown. That a trial was not silent must not be a veto for ever."""
        own = zip(self.terms, scope.states, strict=False)
        return replace(scope, states=[state if term.is_result else Fixed() for term, state in own])
