"""`otel-ml logs`"""

from typing import Annotated

import typer

from otel_ml._base.errors import ConfigError
from otel_ml._cli import common


def command(
    archive: common.OptionalArchiveArgument = None,
    trial: common.TrialArgument = None,
    experiment: common.ExperimentOfTrialOption = None,
    rank: Annotated[
        int | None,
        typer.Option(
            "--rank", metavar="N", min=0, help="Only this rank's lines. Default: all ranks."
        ),
    ] = None,
    follow: Annotated[
        bool,
        typer.Option("--follow", "-f", help="Keep printing new lines until the trial has ended."),
    ] = False,
    node: Annotated[
        str | None,
        typer.Option(
            metavar="ID",
            help="Print a Ray node's set-up log instead, by its id or IP. `watch --ray` records "
            "these.",
        ),
    ] = None,
) -> None:
    """Print a trial's console output, from all ranks.

    Output is recorded under `otel-ml run`, or with `init(capture="default,console")`.

    Example: `otel-ml logs baseline --rank 0 --follow`
    """
    from otel_ml._cli import log_of_node, log_printer, log_waiting

    if node is not None:
        if trial is not None or rank is not None or follow:
            raise ConfigError("--node prints a node's lines. Leave out TRIAL, --rank and --follow.")
        opened = common.open_archive(archive or common.default_archive())
        log_of_node.print_lines(opened, experiment, node)
        return
    uri, trial = common.archive_and(archive, trial)
    if follow:
        printer = log_waiting.wait_for_trial(uri, experiment, trial, rank)
        while not log_waiting.follow(printer):
            log_printer.note("The trial has been given another name. Its lines begin again.")
            printer = log_waiting.wait_for_trial(uri, experiment, trial, rank)
    else:
        printer = log_printer.find(common.open_archive(uri), experiment, trial, rank)
        printer.print_new()
    printer.explain_silence()
