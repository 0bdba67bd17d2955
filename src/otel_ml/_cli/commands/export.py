"""`otel-ml export`"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from otel_ml._base.errors import ConfigError, Error
from otel_ml._base.files import open_output
from otel_ml._cli import common, metric_names, render
from otel_ml._read.table_names import TABLES

if TYPE_CHECKING:
    from otel_ml._api.archive import Archive
    from otel_ml._read.query import Query

_FORMATS = ("csv", "jsonl", "parquet", "tensorboard", "media", "speedscope")
_SUFFIXES = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
_WITH_METRICS = ("metrics", "curves", "summary", "samples", "media")


def command(
    archive: common.ArchiveArgument = common.DEFAULT_ARCHIVE,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="The file to write, or a folder for tensorboard and media. Default: standard "
            "output.",
        ),
    ] = None,
    file_format: Annotated[
        str | None,
        typer.Option(
            "--format",
            "-f",
            metavar="FORMAT",
            help=f"One of {', '.join(_FORMATS)}. Default: from the ending of --output, or csv.",
        ),
    ] = None,
    table: Annotated[
        str | None,
        typer.Option(
            "--table", metavar="TABLE", help=f"One of {', '.join(TABLES)}. Default: metrics."
        ),
    ] = None,
    experiment: common.ExperimentOption = None,
    trial: common.TrialOption = None,
    metric: metric_names.MetricOption = None,
    wide: Annotated[
        bool,
        typer.Option(
            "--wide", help="Write a row for each trial and step, with a column for each metric."
        ),
    ] = False,
    param: Annotated[
        list[str] | None,
        typer.Option(
            "--param",
            "-p",
            metavar="NAME",
            help="With --wide, add a column for this param, or for all with `'*'`. Repeatable.",
        ),
    ] = None,
) -> None:
    """Write data out as CSV, JSON lines, Parquet or TensorBoard logs.

    `--format media` writes images, tables, texts and histograms as files, and `--format
    speedscope` writes stacks for a flame graph.

    Example: `otel-ml export -e resnet --wide -o sweep.csv`
    """
    output = None if output == Path("-") else output
    file_format = _format(file_format, output)
    if param and not wide:
        raise ConfigError("--param goes with --wide. For params alone, use --table trials.")
    if wide and (table not in (None, "curves") or file_format not in _SUFFIXES.values()):
        raise ConfigError("--wide writes curves as csv, jsonl or parquet, and takes no --table.")
    if file_format == "speedscope" and (metric or table not in (None, "stacks")):
        raise ConfigError("--format speedscope writes stacks, and takes no --table or --metric.")
    if file_format == "media" and (output is None or table not in (None, "media")):
        raise ConfigError("--format media needs --output FOLDER, and takes no --table.")
    if table is None:
        table = "media" if file_format == "media" else "metrics"
    if table not in TABLES:
        raise common.unknown("table", table, TABLES)
    if metric and table not in _WITH_METRICS:
        raise ConfigError(f"--metric goes with --table {', '.join(_WITH_METRICS)}; not {table}.")
    if file_format == "tensorboard" and (output is None or metric or table != "metrics"):
        raise ConfigError("--format tensorboard needs --output FOLDER, and no --table or --metric.")

    opened = common.open_archive(archive)
    if experiment is not None or trial is not None:
        common.select_trials(opened, experiment, trial)
    if file_format == "tensorboard" and output is not None:
        from otel_ml._convert import tensorboard_export

        with _writing(output):
            trials, values = opened._query(
                experiment, trial, functools.partial(tensorboard_export.export, output=output)
            )
        wrote = f"{render.count(values, 'value')} of {render.count(trials, 'trial')}"
        print(f"Wrote {wrote} to {render.safe(output)}", file=sys.stderr)
        return
    if file_format == "speedscope":
        _write_speedscope(opened.stacks(experiment=experiment, trial=trial), output)
        return

    from otel_ml._cli.table_files import WRITERS

    names = _matching_names(opened, experiment, trial, table, metric) if metric else []
    if file_format == "media" and output is not None:
        _write_media(opened, experiment, trial, names, output)
        return
    if wide:
        params = _matching_params(opened, experiment, trial, param) if param else []
        data = opened.wide(*names, params=params, experiment=experiment, trial=trial)
    else:
        data = getattr(opened, table)(*names, experiment=experiment, trial=trial)
    if output is None:
        WRITERS[file_format](data, sys.stdout.buffer)
        return
    with _writing(output), open_output(output) as file:
        WRITERS[file_format](data, file)
    print(f"Wrote {render.count(data.num_rows, 'row')} to {render.safe(output)}", file=sys.stderr)


def _matching_names(
    archive: "Archive", experiment: str | None, trial: str | None, table: str, patterns: list[str]
) -> list[str]:
    def known(query: "Query") -> set[str]:
        of_table = {"samples": query.sample_names, "media": query.media_names}
        names_among = of_table.get(table, query.metric_names)
        # Exact names spare listing all the others.
        exact = set(names_among(patterns))
        return exact if exact == set(patterns) else set(names_among())

    kind = "rich value" if table == "media" else "metric"
    return metric_names.matching(kind, archive._query(experiment, trial, known), patterns)


def _matching_params(
    archive: "Archive", experiment: str | None, trial: str | None, patterns: list[str]
) -> list[str]:
    from otel_ml._cli.listing import flat

    trials = common.select_trials(archive, experiment, trial)
    known = {name for row in trials for name in flat(row["params"])}
    if not known and patterns == ["*"]:
        return []
    return metric_names.matching("param", known, patterns)


def _write_media(
    archive: "Archive", experiment: str | None, trial: str | None, names: list[str], output: Path
) -> None:
    from otel_ml._cli import media_files

    with _writing(output):
        write = functools.partial(media_files.write, names=names, output=output)
        files, unknown = archive._query(experiment, trial, write)
    print(f"Wrote {render.count(files, 'file')} to {render.safe(output)}", file=sys.stderr)
    if unknown:
        images = render.count(unknown, "image")
        print(f"Saved as .bin, being no PNG, JPEG, GIF, WebP or BMP: {images}", file=sys.stderr)


def _write_speedscope(stacks: Any, output: Path | None) -> None:
    from otel_ml._convert import speedscope

    if not (profiles := speedscope.profiles_in(stacks)):
        raise Error(
            "There are no stack samples to export. A job records them unless `capture` leaves "
            "out `stacks`."
        )
    if output is None:
        speedscope.write(profiles, sys.stdout.buffer)
        return
    with _writing(output), open_output(output) as file:
        speedscope.write(profiles, file)
    wrote = render.count(len(profiles), "profile")
    print(f"Wrote {wrote} to {render.safe(output)}", file=sys.stderr)


def _format(given: str | None, output: Path | None) -> str:
    if given is None and output is not None:
        if output.name.lower().endswith(".speedscope.json"):
            return "speedscope"
        if output.suffix.lower() not in _SUFFIXES:
            raise ConfigError(
                f"Cannot tell the format of {str(output)!r}. Add --format {'|'.join(_FORMATS)}."
            )
        return _SUFFIXES[output.suffix.lower()]
    if given is not None and given not in _FORMATS:
        raise common.unknown("format", given, _FORMATS)
    return given or "csv"


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror or error}.") from error
