"""What has a verdict: a trial, or the experiment."""

from dataclasses import dataclass, field

from otel_ml._alarms.engine.terms import AlarmScope
from otel_ml._alarms.engine.trigger import Trigger
from otel_ml._alarms.engine.watched import WatchedTrial


@dataclass
class Case:
    trial: WatchedTrial | None
    trigger: Trigger
    scope: AlarmScope = field(default_factory=AlarmScope)
    spent: bool = False  # It was firing when it ended, so values that come late do not count.
