"""`otel-ml tag`"""

import sys
from typing import Annotated

import typer

from otel_ml._base.errors import ConfigError
from otel_ml._cli import common, render


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ARCHIVE] TRIAL",
            help=f"TRIAL is a name that `otel-ml ls` lists. {common.ARCHIVE_HELP}",
        ),
    ] = None,
    add: Annotated[
        list[str] | None, typer.Option("--add", metavar="NAME", help="A tag to add. Repeatable.")
    ] = None,
    remove: Annotated[
        list[str] | None,
        typer.Option("--remove", metavar="NAME", help="A tag to remove. Repeatable."),
    ] = None,
    experiment: common.ExperimentOfTrialOption = None,
) -> None:
    """Add or remove a trial's tags, and print the ones that it has.

    Example: `otel-ml tag baseline --add best`
    """
    from otel_ml._cli.edited_trial import EditedTrial
    from otel_ml._model.labels import check_tags
    from otel_ml._model.params import encodable

    uri, (name,) = common.archive_then(words, 1, "tag otel-ml-data TRIAL --add NAME")
    added, removed = check_tags(add), [encodable(tag.strip()) for tag in remove or ()]
    if both := [tag for tag in added if tag in removed]:
        raise ConfigError(f"{both[0]!r} is given to both --add and --remove.")
    chosen = EditedTrial.open(uri, experiment, name)
    had = chosen.trial.tags
    tags = [tag for tag in dict.fromkeys([*had, *added]) if tag not in removed]
    if len(tags) > len(had):
        check_tags(tags)
    for tag in removed:
        if tag not in had:
            print(render.safe(f"{chosen} has no tag {tag!r}."), file=sys.stderr)
    # Even a tag that it lacks here: another copy of the archive may have it.
    if added or removed:
        chosen.edit(add_tags=added, remove_tags=removed)
    for tag in tags:
        print(render.safe(tag))
