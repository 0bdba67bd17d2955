"""`otel-ml ls`"""

import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from otel_ml._base.errors import ConfigError
from otel_ml._base.text import no_such
from otel_ml._cli import common, metric_names, render
from otel_ml._cli.listing import Listing, flat
from otel_ml._cli.trial_table import print_trials
from otel_ml._model.params import encodable

if TYPE_CHECKING:
    from otel_ml._read.query import Query

_STATUSES = ("running", "stalled", "finished", "stopped", "failed", "lost")


def command(
    archive: common.ArchiveArgument = common.DEFAULT_ARCHIVE,
    experiment: common.ExperimentOption = None,
    status: Annotated[
        list[str] | None,
        typer.Option(
            "--status",
            metavar="STATUS",
            help=f"Only trials with this status: {', '.join(_STATUSES)}. Repeatable.",
        ),
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            "--metric",
            "-m",
            metavar="NAME",
            help="Show this metric, or those that match, as in `'val/*'`. Repeatable. Default: as "
            "many as fit.",
        ),
    ] = None,
    sort: Annotated[
        str | None,
        typer.Option(
            "--sort",
            "-s",
            metavar="KEY",
            help="Sort by a metric (best first), METRIC:last, a param, or one of experiment, "
            "trial, status, start, duration, step and attempts. Default: start.",
        ),
    ] = None,
    reverse: Annotated[bool, typer.Option("--reverse", "-r", help="Reverse the order.")] = False,
    mode: Annotated[
        list[str] | None,
        typer.Option(
            "--mode",
            metavar="NAME=MODE",
            help="Say whether a metric is best at its min or max, as in score=max. Repeatable. "
            "Default: as recorded, or known from names such as loss and acc.",
        ),
    ] = None,
    as_json: common.JsonOption = False,
    param: Annotated[
        list[str] | None,
        typer.Option(
            "--param",
            "-p",
            metavar="NAME",
            help="Show this param, or those that match a wildcard. Repeatable. Default: those that "
            "differ between trials.",
        ),
    ] = None,
    tag: Annotated[
        list[str] | None,
        typer.Option(
            "--tag",
            metavar="NAME",
            help="Only trials with this tag. If repeated, a trial needs all of them.",
        ),
    ] = None,
    hidden: Annotated[
        bool, typer.Option("--hidden", help="List only the trials that `otel-ml rm` has hidden.")
    ] = False,
) -> None:
    """List trials, with their status, params, and last and best values.

    Example: `otel-ml ls -e resnet --sort val/acc`
    """
    for name in status or ():
        if name not in _STATUSES:
            raise common.unknown("status", name, _STATUSES)
    opened = common.open_archive(archive, hidden=hidden)
    everything = common.rows(opened.trials(experiment=experiment), decode=["params", "tags"])
    summary, changes, count_hidden = opened._query(
        experiment, None, lambda q: (q.summary(), _changed_params(q), len(q.hidden_trials))
    )
    if experiment is not None and not (everything or count_hidden):
        opened._reader.view = "shown"  # An experiment with no hidden trial is no unknown one.
        common.select_trials(opened, experiment)
    everything.sort(key=lambda trial: trial["start"])
    for trial in everything:
        trial["changed_params"] = changes.get((trial["experiment"], trial["trial"]), {})
    known = set(summary["name"].unique().to_pylist())
    trials = [trial for trial in everything if not status or trial["status"] in status]
    tags = {encodable(name.strip()): None for name in tag or ()}
    trials = [trial for trial in trials if all(name in trial["tags"] for name in tags)]
    listing = Listing(trials, summary, _modes(mode or (), known))
    metrics = metric_names.choose(known, metric)
    params = {name for trial in everything for name in flat(trial["params"])} if param else set()
    chosen = metric_names.matching("param", params, param or ())
    if trials:
        listing.sort(sort or "start", known, reverse=reverse)
    if not listing.is_ranking:
        order = "highest" if reverse else "lowest"
        hint = metric_names.without_best([str(listing.sorted_by)], has_option=True)
        note = " ".join([f"Sorted by last value, {order} first.", *hint])
        print(render.safe(note), file=sys.stderr)
    if listing.sorted_by is not None and listing.sorted_by in known:
        metrics = list(dict.fromkeys([listing.sorted_by, *metrics]))

    if as_json:
        listing.load(metrics)
        render.print_json(
            [
                {
                    **trial,
                    "metrics": {n: trial["metrics"][n] for n in metrics if n in trial["metrics"]},
                }
                for trial in listing.trials
            ]
        )
    elif trials:
        _print(listing, metrics, chosen, together=sort is not None, all_of=bool(metric))
    elif everything:
        print(render.safe(_why_none(everything, status or (), tags)))
    elif hidden:
        print("No trial is hidden.")
    elif not count_hidden:
        print(f"No trials in {render.safe(archive)} yet. To make some: otel-ml demo")
    if count_hidden and not (hidden or as_json):
        render.console().print(f"{count_hidden:,} hidden: use --hidden.", style="dim")


def _why_none(trials: list[common.Row], statuses: Sequence[str], tags: Collection[str]) -> str:
    known = {name for trial in trials for name in trial["tags"]}
    if missing := [name for name in tags if name not in known]:
        return no_such("tag", missing[0], known)
    wanted = [f"is {' or '.join(statuses)}"] if statuses else []
    wanted += [f"is tagged {' and '.join(map(repr, tags))}"] if tags else []
    return f"None of {render.count(len(trials), 'trial')} {' and '.join(wanted)}."


def _changed_params(query: "Query") -> dict[tuple[str, str], dict[str, list[Any]]]:
    return {(one.experiment, one.name): one.changed_params() for one in query.listed_trials}


def _modes(settings: Sequence[str], known: Collection[str]) -> dict[str, str]:
    modes = {}
    for setting in settings:
        pattern, _, mode = setting.rpartition("=")
        if not pattern or mode not in ("min", "max"):
            raise ConfigError(f"Cannot use --mode {setting!r}. Write NAME=min or NAME=max.")
        modes.update(dict.fromkeys(metric_names.choose(known, [pattern]), mode))
    return modes


def _print(
    listing: Listing, metrics: list[str], params: list[str], *, together: bool, all_of: bool
) -> None:
    """A table per experiment, each with its own columns; a ranking is one table."""
    out = render.console()
    groups: dict[str, list[common.Row]] = {}
    for trial in listing.trials:
        groups.setdefault("" if together else trial["experiment"], []).append(trial)
    for position, trials in enumerate(groups.values()):
        if position:
            out.print()
        present = listing.metric_names({trial["experiment"] for trial in trials})
        shown = [name for name in metrics if name in present]
        print_trials(out, listing, trials, shown, params, all_of=all_of)
