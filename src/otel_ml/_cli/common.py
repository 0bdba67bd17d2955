"""What the commands share on the way in: arguments, the archive, its rows."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Collection, Sequence
from datetime import datetime, timedelta, timezone
from typing import TYPE_CHECKING, Annotated, Any

import typer

from otel_ml._base import settings
from otel_ml._base.errors import ConfigError
from otel_ml._base.text import listing as listing
from otel_ml._base.text import no_such
from otel_ml._cli.render import console, safe

if TYPE_CHECKING:
    import pyarrow as pa

    from otel_ml._api.archive import Archive
    from otel_ml._model.trials import Trial

Row = dict[str, Any]

DEFAULT_ARCHIVE = settings.DEFAULT_DIRECTORY
# Help is Markdown: put anything with `*` or `<` between backticks.
ARCHIVE_HELP = (
    "ARCHIVE is a folder or s3://bucket/prefix, by default $OTEL_ML_DIRECTORY or otel-ml-data."
)

# Use as `archive: ArchiveArgument = DEFAULT_ARCHIVE`.
ArchiveArgument = Annotated[
    str,
    typer.Argument(
        metavar="ARCHIVE",
        envvar="OTEL_ML_DIRECTORY",
        help="The recorded data: a folder, or s3://bucket/prefix.",
    ),
]
# For commands with a second argument; see `archive_and`.
OptionalArchiveArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="ARCHIVE",
        help="The recorded data: a folder, or s3://bucket/prefix. Default: $OTEL_ML_DIRECTORY, "
        "or otel-ml-data.",
    ),
]
TrialArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="TRIAL",
        help="A name that `otel-ml ls` lists. Default: the trial that started last.",
    ),
]
ExperimentOption = Annotated[
    str | None,
    typer.Option("--experiment", "-e", metavar="NAME", help="Only this experiment. Default: all."),
]
ExperimentOfTrialOption = Annotated[
    str | None,
    typer.Option(
        "--experiment",
        "-e",
        metavar="NAME",
        help="The experiment that has the trial. Default: any.",
    ),
]
TrialOption = Annotated[
    str | None, typer.Option("--trial", "-t", metavar="NAME", help="Only this trial. Default: all.")
]
SendToOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="URI",
        help="A destination, such as s3://bucket/prefix or http://localhost:4318. Repeatable. "
        "Default: $OTEL_ML_SEND_TO, or else $OTEL_EXPORTER_OTLP_ENDPOINT.",
    ),
]
JsonOption = Annotated[
    bool, typer.Option("--json", help="Print JSON instead, with nothing shortened.")
]

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_QUIET_FOR_S = 0.5


def default_archive() -> str:
    return str(settings.setting("directory", None) or DEFAULT_ARCHIVE)


def archive_and(first: str | None, second: str | None) -> tuple[str, str | None]:
    """Sort out `[ARCHIVE] [THING]`: a lone argument is the thing, unless it is a folder or URI."""
    if first and (second is not None or re.match(r"\w+://", first) or os.path.isdir(first)):
        return first, second
    return default_archive(), first or second


def archive_then(words: Sequence[str] | None, count: int, example: str) -> tuple[str, list[str]]:
    """Sort out `[ARCHIVE]` and then `count` more arguments."""
    if not words or len(words) not in (count, count + 1):
        raise ConfigError(f"Write it as in: otel-ml {example}")
    if len(words) > count:
        return words[0], list(words[1:])
    is_archive = "://" in words[0] or glob.glob(f"{glob.escape(words[0])}/experiment=*")
    if is_archive:
        raise ConfigError(f"Something is missing after the archive, as in: otel-ml {example}")
    return default_archive(), list(words)


def open_archive(uri: str, *, hidden: bool = False) -> Archive:
    """`otel_ml.read`, with a progress bar on a terminal's stderr whenever a load is slow.

    With `hidden`, it has the hidden trials instead.
    """
    from otel_ml import read

    archive = read(uri, progress=progress_bar())
    archive._reader.view = "hidden" if hidden else "shown"
    return archive


def progress_bar() -> Callable[[int, int], None] | None:
    """None unless standard error is a terminal."""
    return _progress_bar() if sys.stderr.isatty() else None


def _progress_bar() -> Callable[[int, int], None]:
    from rich.live import Live
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    bar = Progress("Reading files", BarColumn(), MofNCompleteColumn())
    task = bar.add_task("")
    screen = console(stderr=True)
    # The cursor stays visible: after an error in mid-load nobody would bring it back.
    screen.show_cursor = lambda show=True: False  # type: ignore[method-assign]
    live = Live(bar, console=screen, auto_refresh=False, transient=True, redirect_stdout=False)
    draw_at: float | None = None

    def update(done: int, total: int) -> None:
        nonlocal draw_at
        now = time.monotonic()
        if done >= total:
            draw_at = None
            live.stop()
        elif draw_at is None:
            draw_at = now + _QUIET_FOR_S
        elif now >= draw_at:
            draw_at = now + 0.1
            bar.update(task, completed=done, total=total)
            live.start()
            live.refresh()

    return update


def rows(table: pa.Table | pa.RecordBatch, *, decode: Collection[str] = ()) -> list[Row]:
    """Plain rows, without pandas: times in UTC to the microsecond, `decode` columns as JSON."""
    names = table.schema.names
    columns = [values(table.column(at), decode=name in decode) for at, name in enumerate(names)]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def values(column: pa.Array | pa.ChunkedArray, *, decode: bool = False) -> list[Any]:
    """One column of `rows`."""
    import pyarrow as pa

    if pa.types.is_timestamp(column.type):
        # As integers, because Arrow's own conversion needs a time zone database.
        micros = column.cast(pa.timestamp("us", column.type.tz), safe=False).cast(pa.int64())
        return [None if at is None else _moment(at) for at in micros.to_pylist()]
    plain: list[Any] = column.cast(_in_microseconds(column.type), safe=False).to_pylist()
    if decode:
        return [None if text is None else json.loads(text) for text in plain]
    return plain


def _moment(micros: int) -> datetime | None:
    with contextlib.suppress(OverflowError):  # SQL has the timestamp 'infinity'.
        return _EPOCH + timedelta(microseconds=micros)
    return None


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    import pyarrow as pa

    if pa.types.is_timestamp(kind):
        return pa.timestamp("us")
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(_in_microseconds(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_in_microseconds(field.type)) for field in kind])
    return kind


def where(table: pa.Table, column: str, among: Collection[str]) -> pa.Table:
    """The rows whose text in `column` is one of `among`."""
    import pyarrow.compute as pc

    from otel_ml._read import arrow

    return table.filter(pc.is_in(table[column], arrow.column(list(among), arrow.TEXT)))


def unknown(kind: str, name: str, known: Collection[str]) -> ConfigError:
    """The error for a name that is not there, with the likeliest ones that are."""
    return ConfigError(no_such(kind, name, known))


def select_trials(archive: Archive, experiment: str | None, trial: str | None = None) -> list[Row]:
    """The rows of `trials()` that match. A name that matches nothing is a ConfigError."""
    found = rows(archive.trials(experiment=experiment, trial=trial), decode=["params", "tags"])
    if found or (experiment is None and trial is None):
        return found
    if hidden := archive._query(experiment, trial, lambda query: query.hidden_trials):
        raise ConfigError(how_to_unhide(archive.uri, hidden[0]))
    if trial is None:
        raise unknown("experiment", str(experiment), set(values(archive.trials()["experiment"])))
    raise unknown("trial", trial, {row["shown_name"] for row in select_trials(archive, experiment)})


def how_to_unhide(uri: str, trial: Trial) -> str:
    name = ["--", trial.name] if trial.name.startswith("-") else [trial.name]
    undo = command_line("rm", "--undo", "-e", trial.experiment, uri, *name)
    return safe(f"{trial.experiment}/{trial.shown_name} is hidden. To bring it back: {undo}")


def command_line(*words: str) -> str:
    """An `otel-ml` command that can be pasted into a shell."""
    return safe(shlex.join(["otel-ml", *words]))
