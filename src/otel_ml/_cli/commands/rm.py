"""`otel-ml rm`"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from otel_ml._base.errors import ArchiveError, ConfigError, Error
from otel_ml._cli import common, render
from otel_ml._model.attempts import LIVE
from otel_ml._model.records import CHECKPOINT_COMMITTED

if TYPE_CHECKING:
    from otel_ml._cli.edited_trial import EditedTrial
    from otel_ml._read.housekeeping import Housekeeper, Purge


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ARCHIVE] TRIAL",
            help=f"TRIAL is a name that `otel-ml ls` lists. {common.ARCHIVE_HELP}",
        ),
    ] = None,
    experiment: common.ExperimentOfTrialOption = None,
    undo: Annotated[bool, typer.Option("--undo", help="Show a hidden trial again.")] = False,
    purge: Annotated[
        bool,
        typer.Option(
            "--purge", help="Delete the trial's data, after asking. This cannot be undone."
        ),
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="With --purge, do not ask.")] = False,
) -> None:
    """Hide a trial, or delete it with `--purge`.

    A hidden trial keeps its data. `ls --hidden` lists such trials, and `--undo` brings one back.

    Example: `otel-ml rm baseline`
    """
    from otel_ml._cli.edited_trial import EditedTrial

    uri, (name,) = common.archive_then(words, 1, "rm otel-ml-data TRIAL")
    if undo and purge:
        raise ConfigError("Give either --undo or --purge. A purge cannot be undone.")
    if purge:
        _purge(uri, experiment, name, asks=not yes)
    elif undo:
        _undo(EditedTrial.open(uri, experiment, name))
    else:
        _hide(uri, EditedTrial.open(uri, experiment, name))


def _hide(uri: str, chosen: EditedTrial) -> None:
    trial = chosen.trial
    _refuse_if_live(chosen)
    if not trial.is_hidden:
        chosen.edit(hidden_runs=trial.report_counts())
    print(common.how_to_unhide(uri, trial))


def _undo(chosen: EditedTrial) -> None:
    was_hidden = chosen.trial.is_hidden
    if chosen.trial.edits.hidden_runs:
        chosen.edit(hidden_runs={})
    print(f"{chosen} is shown again." if was_hidden else f"{chosen} is not hidden.")


def _purge(uri: str, experiment: str | None, name: str, *, asks: bool) -> None:
    from otel_ml._cli.edited_trial import EditedTrial
    from otel_ml._read.housekeeping import Housekeeper

    if asks and not (sys.stdin and sys.stdin.isatty()):
        raise ConfigError("There is no terminal to ask in. To purge without asking, add --yes.")
    keeper = Housekeeper(uri, common.progress_bar())
    # The user has agreed to these before. If the name is among them, it may since have been
    # trained again, and that new trial was not meant.
    is_done = False
    for unfinished in keeper.unfinished_purges(experiment):
        _run([unfinished])
        is_named = name in (unfinished.trial, unfinished.shown_name)
        is_done |= is_named and experiment in (None, unfinished.experiment)
    if is_done:
        return
    chosen = EditedTrial(keeper, experiment, name)
    _refuse_if_live(chosen)
    remarks, purges = _remarks(keeper, chosen), keeper.purges(chosen.trial)
    for remark in remarks:
        print(render.safe(remark), file=sys.stderr)
    if asks and not _agrees(f"Delete all records of {chosen} from {render.safe(uri)} for good?"):
        raise Error("Nothing was deleted.")
    keeper.keep_lives(chosen.trial)
    _run(purges)


def _run(purges: list[Purge]) -> None:
    from otel_ml._ship.cursor_moves import hold_cursors

    freed, last = render.size(sum(purge.run(hold_cursors) for purge in purges)), purges[-1]
    print(render.safe(f"Purged {last.experiment}/{last.shown_name}, which freed {freed}."))


def _refuse_if_live(chosen: EditedTrial) -> None:
    if (status := chosen.trial.status(chosen.now)) in LIVE:
        raise ArchiveError(f"{chosen} is {status}. It can be removed once it has ended or is lost.")


def _remarks(keeper: Housekeeper, chosen: EditedTrial) -> list[str]:
    """On what stays, and on what goes although other trials had a use for it."""
    trial, remarks = chosen.trial, []
    events = keeper.ask(trial.experiment, trial.name, lambda q: q.events([CHECKPOINT_COMMITTED]))
    paths = (str(body.get("path", "")) for body in common.values(events["body"], decode=True))
    if folders := sorted({path.rstrip("/").rpartition("/")[0] for path in paths} - {""}):
        remarks.append(
            f"Its checkpoints are not deleted, and a new trial named {trial.name!r} would resume "
            f"from them. They are in {common.listing(folders)}."
        )
    if trial.has_trials:
        remarks.append("The trials that it started stay. Its GPU and host samples go with it.")
    return remarks


def _agrees(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
