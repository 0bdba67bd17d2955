"""One `otel-ml import`: passes over a tree, each adding what the archive lacks."""

import collections
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from otel_ml._base import limits
from otel_ml._convert.importing import discovery, sidecars
from otel_ml._convert.importing.discovery import TUNE_PROGRESS, TUNE_RESULTS, LogGroup
from otel_ml._convert.importing.files import EMPTY, LogFile
from otel_ml._convert.importing.ledger import PART, ImportedTrial, Ledger
from otel_ml._convert.importing.merging import Log, Merger
from otel_ml._convert.importing.output import Output
from otel_ml._convert.importing.points import NotALog, Unreadable
from otel_ml._model.life_cycle import HEARTBEAT_S
from otel_ml._model.params import check_name, encodable

# When following begins, a log that has not changed for this long is taken to have ended.
IDLE_S = 3600

_Version = tuple[int, int, int]  # A file's size, time and inode.


@dataclass
class TrialResult:
    """What was read for one trial."""

    merger: Merger
    files: list[str] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    metrics: int = 0
    values: int = 0


class Importer:
    """Raises Error. `skipped` has the files that gave nothing, and `notes` remarks on the rest."""

    def __init__(
        self,
        path: Path,
        directory: Path,
        experiment: str | None,
        wanted: Sequence[str] = (),
        *,
        follow: bool = False,
    ) -> None:
        self.entries: dict[str, TrialResult] = {}  # By home.
        self.notes: dict[str, dict[str, str]] = collections.defaultdict(dict)
        self.skipped: dict[str, str] = {}
        self.faulty: set[str] = set()  # Those of `skipped` that look like logs.
        self._path, self._directory, self._wanted, self._follow = path, directory, wanted, follow
        default = discovery.default_experiment(path)
        self._experiment = check_name("experiment", default if experiment is None else experiment)
        # A copy's folder may have any name, so without a name every experiment is searched.
        self._ledger = Ledger(directory, None if experiment is None else self._experiment)
        self._output = Output(directory, path, self._ledger)
        self._versions: dict[str, dict[str, _Version]] = {}
        self._files: dict[str, LogFile] = {}
        self._beat_at = 0.0

    @property
    def folder(self) -> Path:
        """The part of the archive that holds these trials, and as little else as may be."""
        used = {entry.merger.trial.journal.parent for entry in self.entries.values()}
        if self._follow or not used:
            used.add(self._output.journal_for(self._experiment).parent)
        return Path(os.path.commonpath(used))

    def run(self, progress: Callable[[int, int], None] = lambda done, total: None) -> None:
        """One pass. Files that have not changed since the last one are not opened."""
        groups = discovery.discover(self._path, self._directory, self.skipped.__setitem__)
        # Files that are where they were have first call on their trials, then files that moved,
        # and last those that took another's place.
        homes = {home.split(PART)[0] for home in self._ledger.by_home}
        groups.sort(key=lambda group: encodable(group.home) not in homes)
        later: list[LogGroup] = []
        for done, group in enumerate(groups):
            progress(done - len(later), len(groups))
            if not self._take(group, patient=True):
                later.append(group)
            self.beat()
        for group in later:
            self._take(group, patient=False)
        progress(len(groups), len(groups))
        self._output.flush()

    def beat(self) -> None:
        if self._follow and time.monotonic() >= self._beat_at:
            self._beat_at = time.monotonic() + HEARTBEAT_S
            for entry in self.entries.values():
                entry.merger.beat()
            self._output.flush()

    def finish(self) -> None:
        """End the trials that are being followed."""
        for entry in self.entries.values():
            if entry.merger.live:
                entry.merger.settle(live=False)
        self._output.flush()

    def close(self) -> None:
        self._output.close()

    def _take(self, group: LogGroup, *, patient: bool) -> bool:
        """False if the group must wait until the others have had their turn."""
        versions = _versions([*group.files, *group.sidecars])
        if versions == self._versions.get(group.home):
            return True
        newest_ns = max((version[1] for version in versions.values()), default=0)
        recent = group.home in self._versions or newest_ns > time.time_ns() - IDLE_S * 10**9
        live = self._follow and recent
        parts, kinds = self._read(group, versions, live)
        params = sidecars.params(group.sidecars, self._note) if parts else {}
        for part, logs in parts.items():
            home = encodable(f"{group.home}{PART}{part}" if part else group.home)
            name = f"{group.name}/{part}" if part and len(parts) > 1 else group.name
            if home not in self.entries:
                if (trial := self._trial(home, encodable(name), logs, patient)) is None:
                    return False
                self._ledger.claim(trial)
                self.entries[home] = TrialResult(Merger(trial, self._output))
            entry = self.entries[home]
            entry.merger.merge(logs, params, sidecars.failure(group.sidecars), live=live)
            entry.files, entry.kinds = [log.path for log in logs], kinds
            counts = [len(log.points) for log in logs]
            entry.values = max(counts) if kinds == ["Trainer"] else sum(counts)
            entry.metrics = len({name for log in logs for name in log.points.metrics()})
            for log in logs:
                self.notes[log.path] |= log.points.notes.lines()
            if not self._follow:
                for source in entry.merger.trial.sources:
                    source.blocks.clear()
        self._versions[group.home] = versions
        return True

    def _read(
        self, group: LogGroup, versions: dict[str, _Version], live: bool
    ) -> tuple[dict[str, list[Log]], list[str]]:
        parts: dict[str, list[Log]] = collections.defaultdict(list)
        kinds: dict[str, None] = {}
        paths = [path for path in group.files if path in versions]
        # Checkpoints of several runs may share a folder, and the last one written is the latest.
        if group.home.endswith(discovery.TRAINER_STATE):
            paths.sort(key=lambda path: versions[path][1])
        for path in paths:
            if os.path.basename(path).lower() == TUNE_PROGRESS and self._prefers_json(group, kinds):
                self.skipped[path] = "result.json has the same results, and more"
                continue
            named = path == os.path.abspath(self._path)
            file = self._files.get(path) or LogFile(path, self._wanted, named=named)
            if live:
                self._files[path] = file
            try:
                reading = file.read(final=not live)
            except Unreadable as error:
                self.skipped[path] = str(error)
                if named or not isinstance(error, NotALog):
                    self.faulty.add(path)
                continue
            self.skipped.pop(path, None)
            self.faulty.discard(path)
            kinds[reading.kind] = None
            for part, points in reading.parts.items():
                parts[part].append(Log(path, points, max(1, versions[path][1])))
        filled = {part: logs for part, logs in parts.items() if any(log.points for log in logs)}
        if not filled:
            for log in (log for logs in parts.values() for log in logs):
                found = "; ".join(log.points.notes.lines().values())
                self.skipped[log.path] = found or "it holds parameters and no metrics"
        return filled, list(kinds)

    def _prefers_json(self, group: LogGroup, kinds: dict[str, None]) -> bool:
        # While Tune runs, either file may get a result first.
        first = group.files[0]
        is_live = first in self._files and os.path.basename(first).lower() == TUNE_RESULTS
        is_due = first in self.skipped and (
            self.skipped[first] == EMPTY or first not in self.faulty
        )
        return "Tune" in kinds or (is_live and is_due)

    def _trial(self, home: str, name: str, logs: list[Log], patient: bool) -> ImportedTrial | None:
        filled = [log.points for log in logs if log.points]
        known = self._ledger.by_home.get(home)
        if known and not self._ledger.is_claimed(known):
            if not patient or PART in home:
                return known
            same = (s.lacking(points) is not None for s in known.sources for points in filled)
            return known if any(same) else None
        for points in filled:
            if original := self._ledger.original_of(points, name):
                place = original.home.split(PART)[0]
                self._note(logs[0].path, "it was imported before from another place", place)
                return original
        experiment = self._experiment
        name = free = name[-(limits.NAME_CHARS - 8) :]
        number = 1
        while (experiment, free) in self._ledger.by_name:
            number += 1
            free = f"{name}-{number}"
        trial = ImportedTrial(experiment, free, home, self._output.journal_for(experiment))
        self._ledger.add(trial)
        return trial

    def _note(self, path: str, what: str, where: str = "") -> None:
        self.notes[path][what] = f"{what} ({where})" if where else what


def _versions(paths: list[str]) -> dict[str, _Version]:
    versions = {}
    for path in paths:
        try:
            stat = os.stat(path)
        except OSError:
            continue
        versions[path] = stat.st_size, stat.st_mtime_ns, stat.st_ino
    return versions
