"""`otel-ml ui`"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlencode

import typer

from otel_ml._base import extras
from otel_ml._base.errors import ArchiveError, ConfigError, Error
from otel_ml._base.files import open_output
from otel_ml._cli import common, metric_names, render

if TYPE_CHECKING:
    from otel_ml._ui.reader import PageReader

_DISCLOSED = """\
Where they were recorded, it holds console lines, uncommitted changes, commands,
environment variables, tracebacks, notes, texts, tables and images.
Look through it before you send it on."""


def command(
    archive: common.ArchiveArgument = common.DEFAULT_ARCHIVE,
    experiment: Annotated[
        str | None,
        typer.Option(
            "--experiment",
            "-e",
            metavar="NAME",
            help="Open, or export, only this experiment. Default: all.",
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            max=65535,
            help="The port to listen on. Default: 8417, or a free one if that is taken.",
        ),
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="The address to listen on. Beyond loopback, visitors need a token: "
            "$OTEL_ML_UI_TOKEN, or one that is printed on a terminal. Default: 127.0.0.1.",
        ),
    ] = None,
    export: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write the page as one self-contained HTML file, instead of serving it.",
        ),
    ] = None,
) -> None:
    """Serve a web page of curves, trials, GPU readings and findings.

    Prints the address to open in your browser. Needs the `ui` extra.

    Example: `otel-ml ui s3://bucket/runs -e llama`
    """
    if export and (host is not None or port is not None):
        raise ConfigError("--export serves nothing. Leave out --host and --port.")
    for module in ("plotly", "starlette", "uvicorn"):
        extras.require(module, extra="ui", purpose="otel-ml ui")
    from otel_ml._ui.reader import PageReader

    reader = PageReader(archive, lambda names: metric_names.choose(names, None))
    if export:
        _export(reader, experiment, export)
    else:
        _serve(reader, experiment, host or "127.0.0.1", port)


def _serve(reader: PageReader, experiment: str | None, host: str, port: int | None) -> None:
    from otel_ml._ui import access, routes, server

    given = os.environ.get(access.TOKEN_VARIABLE)
    token = access.choose_token(host, given, on_terminal=sys.stdout.isatty())
    with server.listen(host, port) as listener:
        # Browsers keep what follows `#` out of requests and referrers.
        view = {"e": experiment, "token": None if given else token}
        fragment = urlencode({key: value for key, value in view.items() if value is not None})
        link = server.address(listener) + (f"#{fragment}" if fragment else "")
        print(f"Showing {render.safe(reader.uri)} at {link}")
        if given:
            print(f"The page asks for the token in {access.TOKEN_VARIABLE}.")
        print("Press Ctrl-C to stop.", flush=True)
        server.serve(routes.application(reader, token), listener)


def _export(reader: PageReader, experiment: str | None, path: Path) -> None:
    from otel_ml._ui import export

    if path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"Cannot write {path}. Name a file in a folder that exists.")
    names = [row["name"] for row in json.loads(reader.experiments())["experiments"]]
    if experiment is not None and experiment not in names:
        raise common.unknown("experiment", experiment, names)
    if not names:
        raise ArchiveError(f"Nothing is recorded in {reader.uri}. Try: otel-ml demo")
    names = names if experiment is None else [experiment]
    data = export.report(reader, names).encode()
    try:
        with open_output(path) as file:
            file.write(data)
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}.") from None
    contents = f"{render.count(len(names), 'experiment')}, {render.size(len(data))}"
    print(f"Wrote {render.safe(path)} ({contents}).")
    print(_DISCLOSED)
