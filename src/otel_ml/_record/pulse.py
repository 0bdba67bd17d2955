"""A session's signs of life: heartbeats, and reports of its own health."""

import time
from collections.abc import Callable
from typing import Any

from otel_ml._model.life_cycle import HEARTBEAT_S, HealthReport, HealthSamples, Heartbeat
from otel_ml._model.params import clean
from otel_ml._model.records import HEALTH, Sample
from otel_ml._record.writer import Writer

DestinationStates = dict[str, dict[str, Any]]

NEWS_INTERVAL_S = 0.5
KEEPING_UP_BYTES = 1 << 20


class Pulse:
    """`generation` rises when earlier records may have been deleted."""

    def __init__(
        self,
        writer: Writer,
        destinations: Callable[[], DestinationStates],
        generation: Callable[[], int],
    ) -> None:
        self._writer, self._destinations, self._generation = writer, destinations, generation
        self._next_beat, self._next_news = time.monotonic() + HEARTBEAT_S, 0.0
        self._published: tuple[object, ...] = ({}, [], {}, None)
        self._outline: object = None
        self._is_final = False

    def beat_if_due(self) -> None:
        """Counts are recorded with each beat. New trouble, or its end, does not wait for one."""
        now, writer = time.monotonic(), self._writer
        if is_due := now >= self._next_beat:
            self._next_beat = now + HEARTBEAT_S
            for run in writer.runs:
                writer.submit(Heartbeat.of(writer.origin, run.subject, time.time_ns()))
        if self._is_final:
            return
        if is_due or (now >= self._next_news and self._outline_now() != self._outline):
            self._next_news = now + NEWS_INTERVAL_S
            self.publish_health()

    def publish_health(self, *, final: bool = False) -> bool:
        """Record our own drops, failures and backlogs. Returns whether they had changed.

        After a `final` report, only further calls make another.
        """
        self._is_final |= final
        writer, now_ns = self._writer, time.time_ns()
        self._outline = self._outline_now()
        dropped, errors = writer.health.dropped, writer.health.errors
        states = self._states()
        told = {name: _worth_telling(state) for name, state in states.items()}
        news = (dropped, errors, told, self._generation() if dropped or errors else None)
        changed, self._published = news != self._published, news
        if changed:
            writer.submit(self._report(dropped, errors, states))
        # Samples expire unless they are repeated.
        if (dropped or errors) and (changed or writer.runs):
            samples = [Sample("otel_ml.dropped", n, {"reason": why}) for why, n in dropped.items()]
            samples.append(Sample("otel_ml.errors", writer.health.error_count))
            writer.submit(HealthSamples(writer.origin, None, now_ns, samples))
        return changed

    def late_report(self) -> HealthReport | None:
        """For drops that came after the final report, because `close` could not wait for them."""
        health = self._writer.health
        if (dropped := health.dropped) == self._published[0]:
            return None
        return self._report(dropped, health.errors, self._states())

    def _report(
        self, dropped: dict[str, int], errors: list[str], states: DestinationStates
    ) -> HealthReport:
        body = clean({"dropped": dropped, "errors": errors, "destinations": states})
        return HealthReport(self._writer.origin, None, time.time_ns(), HEALTH, body)

    def _states(self) -> DestinationStates:
        return {name: self._as_recorded(state) for name, state in self._destinations().items()}

    def _outline_now(self) -> object:
        """What is wrong, with each count to within a factor of two. None if nothing ever was."""
        health = self._writer.health
        if not (health.error_count or health.dropped):
            return None
        counts = health.dropped | {name: s["rejected"] for name, s in self._destinations().items()}
        sizes = {name: count.bit_length() for name, count in counts.items()}
        return sizes, health.failures, self._generation()

    def _as_recorded(self, state: dict[str, Any]) -> dict[str, Any]:
        if state["error"] or not state["waiting_bytes"]:
            return state
        if self._is_final:
            return state | {"error": "it had not caught up when the job ended"}
        # These bytes will be sent in a moment, and the record would go on saying that they wait.
        return state | {"waiting_bytes": 0} if state["waiting_bytes"] < KEEPING_UP_BYTES else state


def _worth_telling(state: dict[str, Any]) -> object:
    """The backlog of a destination with no error is recorded each time that it doubles."""
    waiting = state["waiting_bytes"]
    return state["error"], state["rejected"], waiting if state["error"] else waiting.bit_length()
