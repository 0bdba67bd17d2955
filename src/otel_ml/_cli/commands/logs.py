"""`otel-ml logs`"""

from typing import Annotated

import typer

from otel_ml._cli import common


def command(
    archive: common.OptionalArchiveArgument = None,
    trial: common.TrialArgument = None,
    experiment: common.ExperimentOption = None,
    rank: Annotated[
        int | None, typer.Option("--rank", metavar="N", min=0, help="Only this rank.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing until the trial has ended.")
    ] = False,
) -> None:
    """Print what a trial's ranks wrote to the console."""
    from otel_ml._cli import log_printer, log_waiting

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
