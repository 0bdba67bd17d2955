"""`otel-ml doctor`: what a job started here would record, and where it would get to."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from otel_ml._base.errors import ConfigError
from otel_ml._cli import common, render

_MARKS = {True: ("ok", "green"), False: ("FAIL", "bold red"), None: ("-", "dim")}


class Check(NamedTuple):
    check: str
    ok: bool | None  # None: nothing is wrong, and nothing is there.
    detail: str


def command(
    directory: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder to check for writing. Default: $OTEL_ML_DIRECTORY, or otel-ml-data.",
        ),
    ] = None,
    send_to: common.SendToOption = None,
    timeout_s: Annotated[
        float,
        typer.Option(metavar="SECONDS", min=0.1, help="How long to wait for each destination."),
    ] = 5,
    as_json: common.JsonOption = False,
) -> None:
    """Check the setup: the folder, the GPUs, and whether each destination answers.

    Sends no training data. Exits with 1 if a check fails.

    Example: `otel-ml doctor --send-to s3://bucket/runs`
    """
    from otel_ml._base import settings

    checks = [*_recording(settings.directory(directory)), *_gpus()]
    checks += [_destination(to, timeout_s) for to in settings.send_to(send_to or None)] or [
        Check("destinations", None, "none; data stays in the directory")
    ]
    if as_json:
        render.print_json([check._asdict() for check in checks])
    else:
        from rich.table import Table

        table = Table.grid(padding=(0, 2))
        for overflow in ("crop", "fold", "fold"):
            table.add_column(overflow=overflow)
        for name, ok, detail in checks:
            table.add_row(render.text(*_MARKS[ok]), render.text(name), render.text(detail))
        render.console().print(table)
    if any(check.ok is False for check in checks):
        raise typer.Exit(1)


def _recording(directory: Path) -> Iterator[Check]:
    import platform
    import shutil
    import tempfile

    from otel_ml import __version__
    from otel_ml._collect import launch
    from otel_ml._record.session import is_disabled

    yield Check("otel_ml", True, f"{__version__} on Python {platform.python_version()}")
    if is_disabled():
        yield Check("recording", False, "OTEL_SDK_DISABLED is set, so nothing is recorded")
    try:
        existing = next(path for path in (directory, *directory.parents) if path.exists())
        tempfile.TemporaryFile(dir=existing).close()
        free = render.size(shutil.disk_usage(existing).free)
        yield Check("directory", True, f"{directory} ({free} free)")
    except OSError as error:
        yield Check("directory", False, f"{directory}: {error.strerror}. Set OTEL_ML_DIRECTORY")
    job = launch.detect()
    of_job = f" of {job.job}" if job.job else ""
    yield Check("job", True, f"rank {job.rank} of {job.world_size}{of_job}")
    yield Check("host", True, "CPU, memory, disk and network of the host and the process")


def _gpus() -> Iterator[Check]:
    from otel_ml._collect.gpu import probe

    report = probe()
    if report.problem:
        yield Check("GPUs", None, report.problem)
    for gpu in report.gpus:
        absent = "".join(f"; no {name} ({why})" for name, why in gpu["absent"].items())
        detail = f"{gpu['name']} {gpu['uuid']}: {len(gpu['readings'])} readings{absent}"
        yield Check(f"GPU {gpu['index']}", True, detail)


def _destination(target: Any, timeout_s: float) -> Check:
    from otel_ml._base.secrets import scrub
    from otel_ml._destinations import registry
    from otel_ml._destinations.latest import LatestValues
    from otel_ml._ship.destination import Rejected, Retry

    try:
        destination = registry.open_one(target, LatestValues())
    except ConfigError as error:
        return Check("destination", False, str(error))
    try:
        destination.check(timeout_s)
        return Check(destination.name, True, "answers" if destination.signals else "can be served")
    except (Retry, Rejected) as error:
        return Check(destination.name, False, scrub(str(error)))
    finally:
        destination.close()
