"""`otel-ml note`"""

from typing import Annotated

import typer

from otel_ml._cli import common


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ARCHIVE] TRIAL TEXT",
            help=f"TEXT is the new notes, or empty to clear them. {common.ARCHIVE_HELP}",
        ),
    ] = None,
    experiment: common.ExperimentOfTrialOption = None,
) -> None:
    """Replace the notes on a trial.

    Example: `otel-ml note baseline "Used in the paper"`
    """
    from otel_ml._cli.edited_trial import EditedTrial
    from otel_ml._model.labels import check_notes

    uri, (name, text) = common.archive_then(words, 2, 'note otel-ml-data TRIAL "TEXT"')
    notes = check_notes(text)
    chosen = EditedTrial.open(uri, experiment, name)
    chosen.edit(notes=notes)
    print(f"{'Set' if notes else 'Cleared'} the notes on {chosen}.")
