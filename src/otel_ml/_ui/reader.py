"""The archive behind the page: listed as rarely as can be, whatever the number of browsers."""

import json
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from otel_ml._base.errors import ArchiveError
from otel_ml._format.layout import Selection
from otel_ml._read import arrow
from otel_ml._read.cache import Unusable
from otel_ml._read.source import Folder, open_source
from otel_ml._read.store import Store
from otel_ml._read.view import View
from otel_ml._ui import charts, experiment
from otel_ml._ui.experiment import LIVE, ExperimentPage, Findings, Order
from otel_ml._ui.memo import Memo
from otel_ml._ui.outlines import Outlines

_Result = TypeVar("_Result")

# Seconds between listings: while a trial runs, and while none does. S3 charges for each.
FOLDER_EVERY_S, S3_EVERY_S = (1.0, 1.0), (15.0, 120.0)
_LISTING_SHARE = 0.2  # Of the time, at most, for an archive that is slow to list.
_KEPT_BYTES = 64 << 20
_KEPT_EXPERIMENTS = 16


class UnknownExperiment(ArchiveError):
    """There is no such experiment."""


class PageReader:
    """Safe to call from several threads. Answers are JSON. Raises ArchiveError.

    Only `experiments` and `overview` look for new files; charts show what those have found.
    """

    def __init__(self, uri: str, order: Order) -> None:
        source = open_source(uri)
        self.uri, self._order = source.uri, order
        self.progress = (0, 0)  # Files read, and files to read.
        self._every_s = FOLDER_EVERY_S if isinstance(source, Folder) else S3_EVERY_S
        self._store, self._lock = Store(source, self._note_progress), threading.RLock()
        self._due: dict[str | None, float] = {}
        self._forget()

    def experiments(self) -> str:
        def answer() -> str:
            self._refresh(None)
            rows = experiment.listing(View(self._store, None, None))
            return to_json({"archive": self.uri, "experiments": rows})

        return self._locked(answer)

    def overview(self, name: str, known: str | None = None) -> str:
        """`null` if the version is still the `known` one."""

        def answer() -> str:
            self._refresh(name)
            if self._experiment(name).version == known:
                return "null"
            return self._kept(name, "overview", lambda e: to_json(e.overview()))

        return self._locked(answer)

    def values(self, name: str, metrics: Sequence[str]) -> str:
        key = ("values", *metrics)
        return self._locked(lambda: self._kept(name, key, lambda e: to_json(e.values(metrics))))

    def chart(self, name: str, kind: str, title: str, query: charts.ChartRequest) -> str:
        def draw(found: ExperimentPage) -> str:
            lines = []
            if kind == "metric":
                lines = charts.metric(found.view, self._outlines, title, query)
            elif panel := found.panels.get(title):
                shown = {row["trial"] for row in found.trials}
                lines = charts.samples(found.view, self._outlines, panel, query, shown)
            return json.dumps(lines, separators=(",", ":"))

        return self._locked(lambda: self._kept(name, (kind, title, query), draw))

    def _locked(self, answer: Callable[[], _Result]) -> _Result:
        with self._lock:
            try:
                return answer()
            except Unusable:
                self._store.reset()
                self._forget()
                self._due.clear()
            try:
                return answer()
            except Unusable as error:
                raise ArchiveError(
                    f"The cache cannot be read ({error}). Set OTEL_ML_CACHE_DIR elsewhere."
                ) from None

    def _kept(self, name: str, key: Hashable, make: Callable[[ExperimentPage], str]) -> str:
        found = self._experiment(name)
        key = (name, found.version, key)
        return self._answers.get(key) or self._answers.put(key, make(found))

    def _experiment(self, name: str) -> ExperimentPage:
        if name not in self._due and None not in self._due:
            self._refresh(name)
        if (found := self._experiments.get(name)) is None:
            if not (view := View(self._store, name, None)).selected.any():
                raise UnknownExperiment(f"No experiment is named {name!r} in {self.uri}.")
            findings = self._findings.setdefault(name, Findings())
            found = self._experiments.put(name, ExperimentPage(name, view, findings, self._order))
        return found

    def _refresh(self, name: str | None) -> None:
        started = time.monotonic()
        if started < self._due.get(name, 0):
            return
        catalogue = self._store.catalogue
        self._experiments.clear()
        try:
            self._store.refresh(Selection(name))
        finally:
            self.progress = (0, 0)
            if self._store.catalogue is not catalogue:  # Files were replaced: all ids are new.
                self._forget()
                self._due.clear()
        now = time.monotonic()
        busy_s, idle_s = self._every_s
        wait_s = busy_s if busy_s == idle_s or self._is_live(name) else idle_s
        if name in self._due:  # The first reading says nothing about the later ones.
            wait_s = max(wait_s, min(60, (now - started) / _LISTING_SHARE))
        self._due[name] = now + wait_s

    def _is_live(self, name: str | None) -> bool:
        statuses = View(self._store, name, None).trials()["status"].to_pylist()
        return not statuses or any(status in LIVE for status in statuses)

    def _forget(self) -> None:
        self._outlines = Outlines(self._store)
        self._answers: Memo[str] = Memo(_KEPT_BYTES, len)
        self._experiments: Memo[ExperimentPage] = Memo(_KEPT_EXPERIMENTS, lambda _: 1)
        self._findings: dict[str, Findings] = {}

    def _note_progress(self, done: int, total: int) -> None:
        self.progress = (done, total)


def to_json(value: Any) -> str:
    return json.dumps(arrow.strict(value), separators=(",", ":"))
