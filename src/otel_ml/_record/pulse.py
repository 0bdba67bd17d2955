"""A session's signs of life: heartbeats, and reports of its own health."""

import time
from collections.abc import Callable
from typing import Any

from otel_ml._model.life_cycle import HEARTBEAT_S, HealthReport, HealthSamples, Heartbeat
from otel_ml._model.params import clean
from otel_ml._model.records import HEALTH, Sample
from otel_ml._record.writer import Writer

DestinationStates = dict[str, dict[str, Any]]


class Pulse:
    def __init__(self, writer: Writer, destinations: Callable[[], DestinationStates]) -> None:
        self._writer, self._destinations = writer, destinations
        self._next_beat = time.monotonic() + HEARTBEAT_S
        self._published: object = ({}, [], {})

    def beat_if_due(self) -> None:
        if time.monotonic() < self._next_beat:
            return
        self._next_beat, writer = time.monotonic() + HEARTBEAT_S, self._writer
        for run in writer.runs:
            writer.submit(Heartbeat.of(writer.origin, run.subject, time.time_ns()))
        self.publish_health()

    def publish_health(self) -> bool:
        """Record our own drops, failures and backlogs. Returns whether they had changed."""
        writer, now_ns = self._writer, time.time_ns()
        dropped, errors, states = writer.health.dropped, writer.health.errors, self._destinations()
        news = (dropped, errors, {name: _worth_telling(state) for name, state in states.items()})
        changed, self._published = news != self._published, news
        if changed:
            body = clean({"dropped": dropped, "errors": errors, "destinations": states})
            writer.submit(HealthReport(writer.origin, None, now_ns, HEALTH, body))
        # Samples expire unless they are repeated.
        if (dropped or errors) and (changed or writer.runs):
            samples = [Sample("otel_ml.dropped", n, {"reason": why}) for why, n in dropped.items()]
            samples.append(Sample("otel_ml.errors", writer.health.error_count))
            writer.submit(HealthSamples(writer.origin, None, now_ns, samples))
        return changed


def _worth_telling(state: dict[str, Any]) -> object:
    """For a healthy destination, record its backlog once, and each time it doubles beyond 1 MiB."""
    if state["error"] or state["rejected"]:
        return state
    return (state["waiting_bytes"] >> 20).bit_length()
