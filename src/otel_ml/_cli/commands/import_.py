"""`otel-ml import`"""

from __future__ import annotations

import collections
import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import unquote, urlsplit

import typer

from otel_ml._base import settings
from otel_ml._base.errors import ConfigError, Error
from otel_ml._base.stops import deferred_stops
from otel_ml._cli import common, render
from otel_ml._collect.stacks.flight_recorder import FLIGHT_RECORDER
from otel_ml._model.names import words

if TYPE_CHECKING:
    from otel_ml._convert.importing.importer import Importer
    from otel_ml._ship.delivery import Delivery

_MAX_TRIALS, _MAX_REMARKS, _MAX_PATHS = 40, 60, 3
_MAX_REMARK_CHARS = 600
_POLL_S, _LONGEST_POLL_S = 0.5, 30.0
_PATIENCE_S = 30.0
_SQLITE = re.compile(r"sqlite(?:\+\w+)?:///([^?]+)(?:\?.*)?")


def command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="PATH", help="A log file, a folder to search for logs, or sqlite:///mlflow.db."
        ),
    ],
    directory: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            help="The folder to import into. Default: $OTEL_ML_DIRECTORY, or otel-ml-data.",
        ),
    ] = None,
    experiment: Annotated[
        str | None,
        typer.Option(
            "--experiment",
            "-e",
            metavar="NAME",
            help="The experiment to import into. Default: a W&B or MLflow run's own, or else the "
            "folder's name.",
        ),
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            "--metric",
            "-m",
            metavar="NAME",
            help="From printed logs, take only this metric, or those that match a wildcard. "
            "Repeatable. Default: all.",
        ),
    ] = None,
    pattern: Annotated[
        list[str] | None,
        typer.Option(
            metavar="REGEX",
            help="Read printed logs with this regular expression. Its groups name the metrics: "
            r"`'s:(?P<step>\d+) l:(?P<loss>\S+)'`. Repeatable. Default: detect the layout.",
        ),
    ] = None,
    trial_depth: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            help="Make one trial of all TensorBoard files under each folder that is N levels below "
            "PATH. Default: detect the runs.",
        ),
    ] = None,
    send_to: common.SendToOption = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep importing as the files grow, until stopped.")
    ] = False,
    as_json: common.JsonOption = False,
) -> None:
    """Import runs from W&B, MLflow, TensorBoard and log files.

    Also reads the logs of Ray Tune and Hugging Face's Trainer, CSV, JSON, printed training logs,
    and PyTorch's Flight Recorder (NCCL) dumps. Importing again adds only what is new.

    Example: `otel-ml import runs/ -e resnet`
    """
    from otel_ml._convert.importing.formats.patterns import compile_patterns
    from otel_ml._convert.importing.importer import Importer
    from otel_ml._convert.importing.options import ImportOptions
    from otel_ml._destinations import sync

    patterns = compile_patterns(pattern or ())
    path, archive = _local_path(source), settings.directory(directory)
    if not (os.path.isdir(path) or os.path.isfile(path)):
        if os.path.exists(path):
            raise ConfigError(f"{path} is no regular file. Save what it gives to one first.")
        if not follow:
            raise ConfigError(f"There is nothing at {path}. Give a log, or a folder of logs.")
        print(f"Waiting for {render.safe(path)} to appear.", file=sys.stderr)
    targets = settings.send_to(send_to or None)
    if not follow and any(map(_is_served, targets)):
        raise ConfigError("prometheus:// serves values for as long as it runs: add --follow.")
    wanted = [name.strip() for names in metric or () for name in names.split(",")]

    options = ImportOptions(wanted=wanted, patterns=patterns, trial_depth=trial_depth)
    importer = Importer(path, archive, experiment, options, follow=follow)
    with contextlib.closing(importer):
        if follow:
            print(render.safe(f"Following {path} into {archive}. Ctrl-C stops."), file=sys.stderr)
            _follow(importer, path, targets)
        else:
            with _progress() as show:
                importer.run(show)
    if as_json:
        render.print_json(_as_json(importer))
    else:
        _print(importer, path, directory)
    _tell(list(_hidden(importer, archive)))
    if not (importer.entries or follow):
        raise Error(f"Nothing was imported from {path}.")
    if targets and not follow:
        outcomes = [sync.once(one, targets, patience_s=_PATIENCE_S) for one in importer.folders]
        sent = collections.Counter[str]()
        for outcome in outcomes:
            sent.update({name: state["sent_bytes"] for name, state in outcome.status.items()})
        _tell([f"Sent {render.size(size)} to {name}." for name, size in sent.items()])
        if not all(outcome.complete for outcome in outcomes):
            raise Error("Imported, but not all was delivered. Mend the cause, and run this again.")


def _local_path(source: str) -> Path:
    """MLflow's addresses of its local stores are taken too."""
    if not os.path.exists(source):
        if match := _SQLITE.fullmatch(source):
            source = match[1]
        elif source.startswith("file:") and (url := urlsplit(source)).netloc in ("", "localhost"):
            source = unquote(url.path)
        elif ":/" in source:
            raise ConfigError("Only local logs can be imported. Copy them to a folder first.")
    return Path(os.path.expanduser(source))


def _follow(importer: Importer, path: Path, targets: list[Any]) -> None:
    said: set[Any] = set()
    sending: set[Path] = set()
    with deferred_stops() as stops, contextlib.ExitStack() as stack:
        with _progress() as show:
            importer.run(show)
        try:
            _send_new_folders(importer, targets, sending, stack)
            pause_s, is_last = _POLL_S, False
            while not is_last:
                _tell(list(_news(importer, path, said)))
                until = time.monotonic() + pause_s
                while not stops and time.monotonic() < until:
                    time.sleep(0.1)
                    importer.beat()
                is_last, began = bool(stops), time.monotonic()
                importer.run()
                _send_new_folders(importer, targets, sending, stack)
                # A large tree must not take a core from the job that writes to it.
                pause_s = min(max(_POLL_S, 3 * (time.monotonic() - began)), _LONGEST_POLL_S)
        except ConfigError:
            importer.finish()
            raise
        importer.finish()


def _send_new_folders(
    importer: Importer, targets: list[Any], sending: set[Path], stack: contextlib.ExitStack
) -> None:
    """Each project of a tracker is an experiment. The archive's other experiments are not sent."""
    from otel_ml._base.timing import Deadline
    from otel_ml._destinations import sync

    def close(delivery: Delivery) -> None:
        delivery.close(Deadline(sync.LAST_SEND_S))
        _tell(delivery.unsent())

    for folder in (folder for folder in importer.folders if folder not in sending):
        own = [target for target in targets if not (sending and _is_served(target))]
        if len(own) < len(targets):
            _tell([f"prometheus:// serves one experiment, and not {folder}. Give --experiment."])
        sending.add(folder)
        if own:
            stack.callback(close, sync.start(folder, own))


def _is_served(target: Any) -> bool:
    return str(target).startswith("prometheus://")


def _news(importer: Importer, root: Path, said: set[Any]) -> Iterator[str]:
    news: dict[Any, str] = {
        home: f"Reading trial {entry.merger.trial.name!r}."
        for home, entry in importer.entries.items()
        if entry.merger.live
    }
    for path in importer.faulty:
        news[path, None] = f"{_short(path, root)}: {_cut(importer.skipped[path])}."
    for path, notes in importer.notes.items():
        news |= {
            (path, what): f"{_short(path, root)}: {_cut(line)}." for what, line in notes.items()
        }
    yield from (line for key, line in news.items() if key not in said)
    said.update(news)


def _hidden(importer: Importer, archive: Path) -> Iterator[str]:
    """A hidden trial comes back only if something was added to it."""
    from otel_ml._format.layout import EDITS

    trials = [entry.merger.trial for entry in importer.entries.values()]
    keys = {(one.experiment, one.name) for one in trials if (one.journal.parent / EDITS).is_dir()}
    for experiment in sorted({experiment for experiment, _ in keys}):
        opened = common.open_archive(str(archive))
        for trial in opened._query(experiment, None, lambda query: query.hidden_trials):
            if (experiment, trial.name) in keys:
                yield common.how_to_unhide(str(archive), trial)


def _tell(lines: list[str]) -> None:
    for line in lines:
        print(render.safe(line), file=sys.stderr)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and elsewhere a line every ten seconds."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = "Importing", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=render.console(stderr=True), transient=True)
    task, due = bar.add_task("", total=None), time.monotonic() + 10

    def line(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + 10
            print(f"Read {done:,} of {render.count(total, 'log')}.", file=sys.stderr)

    if sys.stderr.isatty():
        with bar:
            yield lambda done, total: bar.update(task, completed=done, total=total)
    else:
        yield line


def _trials(importer: Importer) -> list[dict[str, Any]]:
    return [
        {"experiment": entry.merger.trial.experiment, "trial": entry.merger.trial.name}
        | {"format": ", ".join(entry.kinds), "attempts": len(entry.merger.trial.story.attempts)}
        | {"metrics": entry.metrics, "values": entry.values, "new": entry.merger.added}
        | {"files": entry.files}
        for entry in importer.entries.values()
    ]


def _as_json(importer: Importer) -> dict[str, Any]:
    notes = ((path, line) for path, notes in importer.notes.items() for line in notes.values())
    return {
        "trials": _trials(importer),
        "notes": [{"file": path, "note": line} for path, line in notes],
        "skipped": [{"file": path, "reason": why} for path, why in importer.skipped.items()],
    }


def _print(importer: Importer, root: Path, directory: str | None) -> None:
    if trials := _trials(importer):
        header = list(trials[0])[:-1]
        body = [
            [f"{row[name]:,}" if isinstance(row[name], int) else row[name] for name in header]
            for row in trials[:_MAX_TRIALS]
        ]
        render.console().print(render.grid(header, body, right=range(3, 7)), soft_wrap=True)
        if len(trials) > _MAX_TRIALS:
            print(f"and {len(trials) - _MAX_TRIALS:,} more; --json lists them all")
    notes = [(path, *note) for path, notes in importer.notes.items() for note in notes.items()]
    _print_remarks("Notes", notes, root)
    skipped = sorted(importer.skipped.items(), key=lambda item: item[0] not in importer.faulty)
    _print_remarks("Skipped", [(path, why, why) for path, why in skipped], root)
    logs = [row for row in trials if row["format"] != FLIGHT_RECORDER]
    dumps = [row for row in trials if row["format"] == FLIGHT_RECORDER]
    for rows, noun, purpose, name in (
        (logs, "value", "To see them", "ls"),
        (dumps, "dump", "To see which ranks hung", "why"),
    ):
        if rows:
            values, new = (sum(row[column] for row in rows) for column in ("values", "new"))
            read = f"{render.count(values, noun)} of {render.count(len(rows), 'trial')}"
            line = common.command_line(name, *([directory] if directory else []))
            print(f"\nRead {read}; {new:,} new. {purpose}: {line}")


def _print_remarks(title: str, remarks: list[tuple[str, str, str]], root: Path) -> None:
    """Each is a path, a kind of remark and its full text. Files that say the same are counted."""
    by_kind = collections.defaultdict(list)
    for path, kind, text in remarks:
        by_kind[kind].append((path, _cut(text)))
    lines = []
    for same in by_kind.values():
        said: set[str] = set()
        alike = 0
        for number, (path, text) in enumerate(same):
            if number < _MAX_PATHS or not said.issuperset(words(text)):
                lines.append(f"{_short(path, root)}: {text}")
                said.update(words(text))
            else:
                alike += 1
        if alike:
            lines.append(f"  and likewise {render.count(alike, 'other file')}")
    if len(lines) > _MAX_REMARKS:
        lines[_MAX_REMARKS:] = ["and more; --json lists them all"]
    if lines:
        print(f"\n{title}:", *(render.safe(line) for line in lines), sep="\n  ")


def _cut(text: str) -> str:
    """A remark ends with its list of names, the most frequent first."""
    if len(text) <= _MAX_REMARK_CHARS:
        return text
    kept = text[:_MAX_REMARK_CHARS].rpartition(", ")[0] or text[:_MAX_REMARK_CHARS]
    return f"{kept}, and more; --json lists them all"


def _short(path: str, root: Path) -> str:
    folder = os.path.abspath(root if os.path.isdir(root) else root.parent)
    return os.path.relpath(path, folder)
