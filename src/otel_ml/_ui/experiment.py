"""One experiment as the page shows it. Each answer is kept until the experiment's data changes."""

import collections
import functools
import hashlib
import json
import time
from collections.abc import Callable, Collection, Sequence

import numpy as np
import pyarrow.compute as pc

from otel_ml import _analysis
from otel_ml._base.health import log
from otel_ml._format.layout import Selection
from otel_ml._read import arrow
from otel_ml._read.cache import Unusable
from otel_ml._read.view import View
from otel_ml._ui import events, lanes, panels
from otel_ml._ui.events import Row

Order = Callable[[Collection[str]], list[str]]

LIVE = ("running", "stalled")
_MAX_FINDINGS = _MAX_PROBLEMS = 50
# Findings read much of an experiment. While it runs they take at most a tenth of the time.
_FINDINGS_EVERY_S, _FINDINGS_SHARE = 10.0, 0.1


class Findings:
    """The findings of one experiment, which follow its data at a distance."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.error: str | None = None
        self.edition = 0
        self._data = ""
        self._due = 0.0

    def update(self, view: View, data: str, *, live: bool) -> None:
        started = time.monotonic()
        if data == self._data or (live and started < self._due):
            return
        try:
            self.rows, self.error = (
                events.rows(_analysis.findings(view).slice(0, _MAX_FINDINGS)),
                None,
            )
        except Unusable:
            raise
        except Exception as error:  # The curves are still worth showing.
            log.warning("otel_ml: The findings failed: %s", error, exc_info=error)
            self.rows, self.error = [], f"{type(error).__name__}: {error}"
        now = time.monotonic()
        self._due = now + max(_FINDINGS_EVERY_S, (now - started) / _FINDINGS_SHARE)
        self._data, self.edition = data, self.edition + 1


class ExperimentPage:
    """Good until the store is next refreshed. `version` is equal wherever the answers are."""

    def __init__(self, name: str, view: View, findings: Findings, order: Order) -> None:
        self.view, self._name, self._findings, self._order = view, name, findings, order
        # Each problem begins with its file's path.
        own = filter(Selection(name).admits, view.store.feed.problems)
        self._problems = list(own)[:_MAX_PROBLEMS]
        self.trials = events.rows(view.trials())
        statuses = [row["status"] for row in self.trials]
        lives = [view.store.catalogue.lives[at] for at in np.flatnonzero(view.selected)]
        data = _digest([statuses, [life["last"] for life in lives], _sizes(view)])
        findings.update(view, data, live=any(status in LIVE for status in statuses))
        self.version = _digest([data, findings.edition, self._problems])

    @functools.cached_property
    def panels(self) -> dict[str, panels.Panel]:
        return panels.available(self.view)

    @functools.cached_property
    def metrics(self) -> list[str]:
        names = self.view.store.catalogue.names.items
        return self._order([names[at] for at in np.unique(self.view.index()["name"])])

    def overview(self) -> Row:
        view, catalogue = self.view, self.view.store.catalogue
        happened = events.rows(view.events(events.NAMES))
        spans = view.spans()
        waits = spans.filter(pc.is_in(spans["name"], arrow.column(lanes.WAITS, arrow.TEXT)))
        waited = events.rows(waits.select(["trial", "name", "start", "end"]))
        alarms = events.alarms(happened)
        lives = [catalogue.lives[at] for at in np.flatnonzero(view.selected)]
        starts = [life["first"] / 1e9 for life in lives] + [span["start"] for span in waited]
        # Imported logs have points from long before the record that carries them.
        index = view.index()
        starts += (index["first_time"] / 1e9).tolist()
        steps = _steps(view, index)
        return {
            "name": self._name,
            "version": self.version,
            "problems": self._problems,
            "start": min(starts),
            "end": max(life["last"] for life in lives) / 1e9,
            "trials": [
                row | {"params": json.loads(row["params"]), "steps": steps[row["trial"]]}
                for row in self.trials
            ],
            "metrics": self.metrics,
            "panels": [
                {"title": p.title, "section": p.section, "unit": p.unit, "main": p.main}
                for p in self.panels.values()
            ],
            # One that cleared only because its trial ended is often why the trial ended.
            "alarms": [alarm for alarm in alarms if alarm["ended"] in (None, "ended", "lost")],
            "findings": self._findings.rows,
            "findings_error": self._findings.error,
            "health": events.health(happened),
            "cluster": events.cluster(happened),
            **lanes.build(view, happened, alarms, waited),
        }

    def values(self, names: Sequence[str]) -> dict[str, dict[str, Row]]:
        """The last and best value of each name, by trial."""
        found: dict[str, dict[str, Row]] = {name: {} for name in names}
        columns = ["name", "trial", "last", "best", "best_step", "mode"]
        for row in events.rows(self.view.summary(names).select(columns)) if names else ():
            found[row.pop("name")][row.pop("trial")] = row
        return found


def listing(view: View) -> list[Row]:
    """A row per experiment, the most recently active first."""
    catalogue = view.store.catalogue
    found: dict[str, Row] = {}
    for stream, life in zip(catalogue.streams.items, catalogue.lives, strict=True):
        first, last = life["first"] / 1e9, life["last"] / 1e9
        blank = {"name": stream.experiment, "start": first, "end": last}
        row = found.setdefault(stream.experiment, blank | {"statuses": collections.Counter()})
        row["start"], row["end"] = min(row["start"], first), max(row["end"], last)
    for trial in events.rows(view.trials().select(["experiment", "status"])):
        found[trial["experiment"]]["statuses"][trial["status"]] += 1
    return sorted(found.values(), key=lambda row: -row["end"])


def _steps(view: View, index: arrow.Columns) -> dict[str, list[int]]:
    """The lowest and highest step of each trial, or nothing."""
    found = {}
    for position, (_, trial) in enumerate(view.by_trial):
        own = index["trial"] == position
        low, high = index["lowest_step"][own], index["highest_step"][own]
        found[trial] = [int(low.min()), int(high.max())] if own.any() else []
    return found


def _sizes(view: View) -> list[int]:
    store, streams = view.store, view.selected
    numeric = (store.index("points", streams), store.index("samples", streams))
    textual = (store.table("events", streams), store.table("spans", streams))
    return [int(index["count"].sum()) for index in numeric] + [len(table) for table in textual]


def _digest(value: object) -> str:
    return hashlib.blake2s(repr(value).encode(errors="replace"), digest_size=8).hexdigest()
