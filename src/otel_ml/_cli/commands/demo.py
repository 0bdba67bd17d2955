"""`otel-ml demo`"""

from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from otel_ml._base.errors import ArchiveError
from otel_ml._cli import common, render
from otel_ml._cli.commands import ls, show, why

_METRIC = "val/acc"
_QUERY = "select trial, name, best from summary"
_STORY = """\
Training six small networks on a toy problem. Three meet with a mishap:
  reckless  has far too high a learning rate, and an alarm to stop it
  unlucky   is killed, and resumes from its checkpoint
  parallel  runs in four processes, one of which gets its data late for a while"""
_OWN_LOOP = """\
  import otel_ml

  with otel_ml.init(experiment="mine", params={"lr": 3e-4}) as ctx:
      for step in range(100):
          ctx.report({"loss": 1 / (step + 1)}, step=step)"""


def command(
    directory: Annotated[
        str,
        typer.Option(
            "--directory",
            metavar="DIR",
            envvar="OTEL_ML_DIRECTORY",
            help="The folder to record into.",
        ),
    ] = common.DEFAULT_ARCHIVE,
) -> None:
    """Try it out: train a few small models with planted faults, and show the results.

    Needs no GPU and no framework. The other commands then have data to show.

    Example: `otel-ml demo`
    """
    from otel_ml._cli.demo import run

    out = render.console()
    out.print(_STORY)
    with out.status(render.text(f"Recording in {directory}")):
        experiment = run(directory)
    archive = common.open_archive(directory)
    if not len(archive.summary(_METRIC, experiment=experiment)):
        raise ArchiveError(f"Nothing was recorded in {directory}. To see why: otel-ml doctor")

    # The commands shown are the shortest that give the output beneath them.
    where = [] if directory == common.default_archive() else [directory]
    alone = len(archive.trials()["experiment"].unique()) == 1
    only = [] if alone else ["-e", experiment]
    _prompt(out, "ls", *where, *only, "--sort", _METRIC)
    ls.command(directory, experiment, sort=_METRIC)
    _prompt(out, "show", *where, "wide", *only, "--metric", _METRIC)
    show.command(directory, "wide", experiment, [_METRIC])
    _prompt(out, "why", *where, *only)
    why.command(directory, experiment)

    out.print("\nTry next", style="bold")
    for purpose, words in (
        ("See it all on one page (needs the ui extra)", ["ui", *where]),
        ("Get the findings as data", ["why", *where, *only, "--json"]),
        ("See the alarm that stopped a trial", ["show", *where, "reckless", *only]),
        ("Ask in SQL", ["sql", *where, _QUERY]),
    ):
        out.print(f"  # {purpose}", style="dim")
        out.print(f"  {common.command_line(*words)}", style="cyan", soft_wrap=True)
    out.print("\nThen record a loop of your own", style="bold")
    out.print(_OWN_LOOP, soft_wrap=True)


def _prompt(out: Console, *words: str) -> None:
    line = Text.assemble(("\n$ ", "dim"), (common.command_line(*words), "bold"))
    out.print(line, soft_wrap=True)
