"""The part of a store that a query is about, and whose each of its streams is."""

import collections
import functools
from collections.abc import Iterable, Sequence

import numpy as np

from otel_ml._model.attempts import Attempt
from otel_ml._model.runs import Run
from otel_ml._model.trials import Trial
from otel_ml._read import workers
from otel_ml._read.arrow import Array, Columns
from otel_ml._read.store import Store
from otel_ml._read.visibility import View, Visibility


class Scope:
    """Good until the store is next refreshed. Arrays have an entry for each stream of the store."""

    def __init__(self, store: Store, experiment: str | None, trial: str | None, view: View) -> None:
        self.store, self.catalogue = store, store.catalogue
        self.streams = self.catalogue.streams.items

        def is_wanted(of_experiment: str, of_trial: str | None) -> bool:
            return experiment in (None, of_experiment) and trial in (None, of_trial)

        self.selected = np.array([is_wanted(s.experiment, s.trial) for s in self.streams], bool)
        self.visibility = Visibility(store, view)
        self.selected[[self.catalogue.streams.ids[one] for one in self.visibility.left_out]] = False
        known = self.visibility.trials
        self.trials: list[Trial] = [one for key, one in known.items() if is_wanted(*key)]
        self.trials.sort(key=_start_order)

        self._streams_of_run = collections.defaultdict(list)
        for number in np.flatnonzero(self.selected).tolist():
            stream = self.streams[number]
            self._streams_of_run[stream.experiment, stream.trial, stream.run].append(number)
        for one in self.trials:
            moved = (run for run in one.runs.values() if run.info.role == "moved")
            self.selected[self.streams_of(one, moved)] = False
        self.trials = [one for one in self.trials if not one.has_moved]

        # Positions in `trials` and `starts`, and attempt numbers. A stream of no run has attempt 0.
        self.trial, self.start, self.attempt, self.rank = np.zeros((4, len(self.streams)), np.int64)
        self.starts: list[Attempt] = []
        self.counts_own_steps = np.zeros(len(self.streams), bool)
        for position, one in enumerate(self.trials):
            for start in one.starts:
                for run in start.everyone:
                    for number in self.streams_of(one, [run]):
                        self.trial[number], self.start[number] = position, len(self.starts)
                        self.attempt[number], self.rank[number] = start.number, run.rank
                        self.counts_own_steps[number] = run.counts_own_steps
                self.starts.append(start)

    def streams_of(self, trial: Trial, runs: Iterable[Run]) -> list[int]:
        keys = ((trial.experiment, trial.name, run.key.run) for run in runs)
        return [number for key in keys for number in self._streams_of_run.get(key, ())]

    def index(self, names: Sequence[str] = ()) -> Columns:
        """The series of metrics, each with its `trial`, `start`, `attempt` and `rank`."""
        index = workers.index(self.store, self.selected, names, self.counts_own_steps, self.trial)
        whose = {name: getattr(self, name) for name in ("trial", "start", "attempt", "rank")}
        return index | {name: values[index["stream"]] for name, values in whose.items()}

    @property
    def stream_places(self) -> Array:
        """Decides between rows of the same time."""
        return self.catalogue.stream_places()

    @functools.cached_property
    def clock_lag_ns(self) -> Array:
        """How far, at least, a stream's clock is behind that of its trial's earlier training."""
        lags = []
        for trial in self.trials:
            reached_ns, lag_of_host = 0, dict[str, int]()
            for start in trial.starts:
                host = start.runs[0].host
                reports = [run.reports for run in start.everyone if run.reports]
                if start.trains and reports:
                    # Points have their times in whole microseconds.
                    first_ns = min(r.first_ns for r in reports) // 1000 * 1000
                    last_ns = max(r.last_ns for r in reports) // 1000 * 1000
                    lag_of_host[host] = max(0, reached_ns + 1 - first_ns)
                    reached_ns = last_ns + lag_of_host[host]
                lags.append(lag_of_host.get(host, 0))
        return np.where(self.attempt > 0, np.array(lags or [0], np.int64)[self.start], 0)


def _start_order(trial: Trial) -> tuple[int, str, int]:
    return min((run.start_ns, run.writer, run.first_seq) for run in trial.runs.values())
