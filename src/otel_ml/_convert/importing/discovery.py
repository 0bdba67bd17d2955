"""The logs in a tree, grouped into trials."""

import collections
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from otel_ml._base.text import natural
from otel_ml._convert.importing import sidecars
from otel_ml._convert.importing.files import is_event_file
from otel_ml._format import layout

TUNE_RESULTS, TUNE_PROGRESS, TRAINER_STATE = "result.json", "progress.csv", "trainer_state.json"

_LOG = re.compile(
    r"(?i)(\.([ct]sv|jsonl?|ndjson|log|txt|out|err|log\.[\d_.-]+|[oe]\d+)|^(stdout|stderr|log))"
    r"(\.gz)?$"
)
_SUFFIX = re.compile(r"(?i)(?<=.)\.([ct]sv|jsonl?|ndjson|log|txt|out)(\.gz)?$")
_CHECKPOINT = re.compile(r"checkpoint-\d+")
_NOT_LOGS = {"node_modules", "site-packages", "__pycache__"}
_TUNE_STATE = re.compile(r"(experiment_state|basic-variant-state|search_gen_state)-.*\.json")

Skip = Callable[[str, str], None]


@dataclass
class LogGroup:
    """The files of one trial. `home` is their folder, or the one file, with links resolved."""

    name: str
    home: str
    files: list[str] = field(default_factory=list)
    sidecars: list[str] = field(default_factory=list)


def default_experiment(path: Path) -> str:
    path = Path(os.path.abspath(path))
    is_file = os.path.isfile(path) or (not os.path.exists(path) and _LOG.search(path.name))
    return (path.parent if is_file else path).name or "imported"


def discover(path: Path, archive: Path, skip: Skip) -> list[LogGroup]:
    """`skip` is told of each file or folder that is left out, and why."""
    root = os.path.abspath(path)
    if os.path.isdir(root):
        folders = list(_walk(root, os.path.realpath(archive), skip))
    elif os.path.isfile(root):
        root, only = os.path.split(root)
        beside = [name for name in sidecars.NAMES if os.path.isfile(os.path.join(root, name))]
        return _groups(root, [(root, [only], beside)], skip)
    else:
        return []
    sorted_out = []
    for folder, names in folders:
        logs = [name for name in names if _is_log(os.path.join(folder, name), name, skip)]
        sorted_out.append((folder, logs, [name for name in names if name in sidecars.NAMES]))
    return _groups(root, sorted_out, skip)


def _is_log(path: str, name: str, skip: Skip) -> bool:
    if name in sidecars.NAMES:
        return False
    if is_event_file(name) or (_LOG.search(name) and not _is_foreign(path, name, skip)):
        return True
    if not _LOG.search(name):
        sheet = name.lower().endswith((".xlsx", ".xls", ".ods"))
        skip(path, "save a workbook as CSV" if sheet else "not named like a log")
    return False


def _is_foreign(path: str, name: str, skip: Skip) -> bool:
    if _TUNE_STATE.fullmatch(name):
        skip(path, "Tune's own state, with no history")
        return True
    if layout.OTLP_FILE.search(name):
        try:
            with open(path, "rb") as file:
                head = file.read(200)
        except OSError:
            return False
        if re.search(rb'"resource(Logs|Spans|Metrics)"', head):
            skip(path, "OTLP needs no import: `otel-ml sql` and otel_ml.read open it where it is")
            return True
    return False


def _groups(
    root: str, folders: list[tuple[str, list[str], list[str]]], skip: Skip
) -> list[LogGroup]:
    groups: dict[str, LogGroup] = {}

    def add(home: str, name: str, file: str, beside: list[str]) -> None:
        if home not in groups:
            groups[home] = LogGroup(name, os.path.realpath(home))
        groups[home].files.append(file)
        groups[home].sidecars = beside or groups[home].sidecars

    def name_of(path: str) -> str:
        inside = path.startswith(os.path.join(root, ""))
        name = os.path.relpath(path, root) if inside else os.path.basename(path)
        return name.replace(os.sep, "/") or "trial"

    for folder, names, others in folders:
        beside = [os.path.join(folder, name) for name in others]
        shared = {
            n for n in names if is_event_file(n) or n.lower() in (TUNE_RESULTS, TUNE_PROGRESS)
        }
        # Tune's results come first: they know best where an attempt begins.
        for name in sorted(names, key=lambda n: (n.lower() != TUNE_RESULTS, natural(n))):
            file = os.path.join(folder, name)
            if name in shared:
                add(folder, name_of(folder), file, beside)
            elif name.lower() == TRAINER_STATE:
                within = _CHECKPOINT.fullmatch(os.path.basename(folder))
                output = os.path.dirname(folder) if within else folder
                add(os.path.join(output, TRAINER_STATE), name_of(output), file, [])
            elif name.lower() == "metrics.csv" and not shared:
                add(file, name_of(folder), file, beside)
            else:
                add(file, _SUFFIX.sub("", name_of(file)), file, beside)
    for home, group in groups.items():
        if home.endswith(TRAINER_STATE):
            group.files.sort(key=lambda file: (file == home, natural(file)))
    return list(groups.values())


def _walk(root: str, archive: str, skip: Skip) -> Iterator[tuple[str, list[str]]]:
    """Each folder once, with its files. Links come last, so that `latest` names no trial."""
    waiting, seen = collections.deque([root]), set()
    while waiting:
        folder = waiting.popleft()
        if (real := os.path.realpath(folder)) in seen or (real == archive and folder != root):
            continue
        seen.add(real)
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: natural(entry.name))
        except OSError as error:
            skip(folder, f"it cannot be listed ({error.strerror})")
            continue
        names: list[str] = []
        inner: list[str] = []
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _NOT_LOGS:
                skip(entry.path, "hidden, or installed software")
            elif os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir():
                if real != archive or not entry.name.startswith("experiment="):
                    (waiting if entry.is_symlink() else inner).append(entry.path)
            elif not os.path.isfile(entry.path):
                skip(entry.path, "not a regular file")
            elif entry.is_symlink() and _is_within(entry.path, root):
                skip(entry.path, "a link to another file of this tree")
            else:
                names.append(entry.name)
        waiting.extendleft(reversed(inner))
        yield folder, names


def _is_within(link: str, root: str) -> bool:
    return os.path.realpath(link).startswith(os.path.join(os.path.realpath(root), ""))
