"""One `otel-ml import`: passes over a tree, each adding what the archive lacks."""

import collections
import itertools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from otel_ml._base import limits
from otel_ml._convert.importing import discovery, sidecars
from otel_ml._convert.importing.discovery import LogGroup
from otel_ml._convert.importing.files import LogFile
from otel_ml._convert.importing.formats.registry import format_of
from otel_ml._convert.importing.ledger import PART, ImportedTrial, Ledger
from otel_ml._convert.importing.merging import Log, Merger
from otel_ml._convert.importing.output import Output
from otel_ml._convert.importing.points import EMPTY, NotALog, Unreadable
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
        # Trials are matched first with files that have not moved, then with files that have, and
        # last with files that took another's place.
        homes = {home.split(PART)[0] for home in self._ledger.by_home}
        groups.sort(key=lambda group: encodable(group.home) not in homes)
        later: list[LogGroup] = []
        for done, group in enumerate(groups):
            progress(done - len(later), len(groups))
            if not self._take(group, may_wait=True):
                later.append(group)
            self.beat()
        for group in later:
            self._take(group, may_wait=False)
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

    def _take(self, group: LogGroup, *, may_wait: bool) -> bool:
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
                if (trial := self._trial(home, encodable(name), logs, may_wait)) is None:
                    return False
                self._ledger.claim(trial)
                self.entries[home] = TrialResult(Merger(trial, self._output))
            entry = self.entries[home]
            entry.merger.merge(logs, params, sidecars.failure(group.sidecars), live=live)
            entry.files, entry.kinds = [log.path for log in logs], kinds
            counts = [len(log.points) for log in logs]
            entry.values = max(counts) if group.repeats_history else sum(counts)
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
        if group.repeats_history:
            paths.sort(key=lambda path: versions[path][1])
        for path in paths:
            if why := self._why_redundant(path, group, kinds):
                self.skipped[path] = why
                continue
            named = path == os.path.abspath(self._path)
            file = self._files.get(path) or LogFile(path, self._wanted, named=named)
            if live:
                self._files[path] = file
            try:
                parsed = file.read(final=not live)
            except Unreadable as error:
                self.skipped[path] = str(error)
                if named or not isinstance(error, NotALog):
                    self.faulty.add(path)
                continue
            self.skipped.pop(path, None)
            self.faulty.discard(path)
            kinds[parsed.kind] = None
            for part, points in parsed.parts.items():
                parts[part].append(Log(path, points, max(1, versions[path][1])))
        filled = {part: logs for part, logs in parts.items() if any(log.points for log in logs)}
        if not filled:
            for log in itertools.chain.from_iterable(parts.values()):
                found = "; ".join(log.points.notes.lines().values())
                self.skipped[log.path] = found or "it holds parameters and no metrics"
        return filled, list(kinds)

    def _why_redundant(self, path: str, group: LogGroup, kinds: dict[str, None]) -> str | None:
        """Why `path` need not be read, given the kinds of log that its group has given so far."""
        log_format = format_of(os.path.basename(path))
        first = group.files[0]
        is_main = os.path.basename(first).lower() == log_format.main_file
        # While the job runs, either file may get a result first.
        has_nothing_yet = first in self.skipped and (
            self.skipped[first] == EMPTY or first not in self.faulty
        )
        is_awaited = is_main and first in self._files and has_nothing_yet
        if log_format.name in kinds or is_awaited:
            return log_format.why_redundant(os.path.basename(path))
        return None

    def _trial(self, home: str, name: str, logs: list[Log], may_wait: bool) -> ImportedTrial | None:
        filled = [log.points for log in logs if log.points]
        known = self._ledger.by_home.get(home)
        if known and not self._ledger.is_claimed(known):
            if not may_wait or PART in home:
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
