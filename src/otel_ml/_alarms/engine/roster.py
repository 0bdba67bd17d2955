"""Which trials an experiment has, and whether each is at work."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from otel_ml._model.records import Record, RunKey


@dataclass
class _WatchedRun:
    place: tuple[int, bool]  # Its rank, and whether it is a guest in another process's attempt.
    launch: object
    start: int
    open: bool = True


@dataclass(eq=False)
class WatchedTrial:
    subject: RunKey  # Of the run that was last heard from.
    host: str
    seen: int  # Its last sign of life.
    ended: int | None = None
    top_step: int | None = None
    has_trials: bool = False
    attributes: dict[str, Any] = field(default_factory=dict)
    writers: set[str] = field(default_factory=set)
    _runs: dict[str, _WatchedRun] = field(default_factory=dict)
    _replaced: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return self.subject.trial

    def is_past(self, subject: RunKey) -> bool:
        """Whether a run belongs to an earlier attempt: journals arrive in any order."""
        return subject.run in self._replaced

    def knows(self, subject: RunKey) -> bool:
        return subject.run in self._runs

    def admit(self, record: Record, subject: RunKey, facts: Mapping[str, Any]) -> bool:
        """Note a run and its facts. Returns whether it begins a new attempt."""
        place, launch = (subject.rank, bool(facts.get("guest"))), facts.get("launch")
        others = {key: run for key, run in self._runs.items() if key != subject.run}
        again = False
        if run := self._runs.get(subject.run):
            run.place, run.launch = place, launch
        else:
            rivals = {key: run for key, run in others.items() if _displaces(place, launch, run)}
            if any(rival.start > record.time_ns for rival in rivals.values()):
                self._replaced.add(subject.run)
                return False
            # A worker's run ends with its driver's, and only replaces another worker's.
            again = bool(rivals) and not (place[1] and any(not r.place[1] for r in others.values()))
            for key, run in others.items() if again else rivals.items():
                if key in rivals or not (run.place[1] and run.open and run.start > record.time_ns):
                    self._replaced.add(key)
                    del self._runs[key]
            self._runs[subject.run] = _WatchedRun(place, launch, record.time_ns)
        if again:
            self.top_step, self.writers = None, set()
        self.writers.add(record.origin.writer)
        self.has_trials = self.has_trials or bool(facts.get("has_trials"))
        if isinstance(attributes := facts.get("attributes"), Mapping):
            self.attributes.update(attributes)
        return again

    def close(self, subject: RunKey) -> None:
        if run := self._runs.get(subject.run):
            run.open = False

    @property
    def at_work(self) -> bool:
        owners = [run for run in self._runs.values() if not run.place[1]]
        return any(run.open for run in owners or self._runs.values())


def _displaces(place: tuple[int, bool], launch: object, run: _WatchedRun) -> bool:
    relaunched = bool(launch and run.launch and launch != run.launch)
    return run.place == place or (relaunched and not place[1] and not run.place[1])
