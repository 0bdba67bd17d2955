"""`otel-ml rename`"""

from typing import Annotated

import typer

from otel_ml._base.errors import ConfigError
from otel_ml._cli import common, render


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ARCHIVE] TRIAL NAME",
            help=f"NAME is the new name of TRIAL. {common.ARCHIVE_HELP}",
        ),
    ] = None,
    experiment: common.ExperimentOfTrialOption = None,
) -> None:
    """Change the name under which a trial is shown.

    The recorded name stays in the data, and a script still uses it to resume the trial.

    Example: `otel-ml rename lr-0.1 baseline`
    """
    from otel_ml._cli.edited_trial import EditedTrial
    from otel_ml._model.params import check_name

    uri, (name, new) = common.archive_then(words, 2, "rename otel-ml-data TRIAL NAME")
    chosen = EditedTrial.open(uri, experiment, name)
    if new != chosen.trial.name:
        new = check_name("trial", new.strip())
    for other in chosen.experiment_trials:
        is_taken = other is not chosen.trial and new in (other.name, other.shown_name)
        if is_taken and new != chosen.trial.name:
            which = "A hidden trial" if other.is_hidden else "Another trial"
            raise ConfigError(f"{which} of {other.experiment!r} is named {new!r}. Choose another.")
    chosen.edit(name=new)
    print(f"{chosen} is now shown as {render.safe(new)}.")
