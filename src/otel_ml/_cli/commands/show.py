"""`otel-ml show`"""

import sys
from typing import Annotated

import typer

from otel_ml._base.errors import ArchiveError, ConfigError
from otel_ml._cli import common, render


def command(
    archive: common.OptionalArchiveArgument = None,
    trial: common.TrialArgument = None,
    experiment: common.ExperimentOfTrialOption = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            "--metric",
            "-m",
            metavar="NAME",
            help="Draw this metric, or those that match, as in `'val/*'`. Repeatable. Default: up "
            "to six.",
        ),
    ] = None,
    diff: Annotated[
        bool,
        typer.Option(
            "--diff", help="Print only the uncommitted changes that it ran with, for `git apply`."
        ),
    ] = False,
    as_json: common.JsonOption = False,
) -> None:
    """Show one trial: its params, curves, restarts, GPUs, checkpoints and code version.

    Example: `otel-ml show baseline --metric 'val/*'`
    """
    from otel_ml._cli import trial_choice, trial_facts, trial_page

    if diff and as_json:
        raise ConfigError("Use either --diff or --json, which has the patch in provenance.diff.")
    uri, trial = common.archive_and(archive, trial)
    opened = common.open_archive(uri)
    if (chosen := trial_choice.choose(opened, experiment, trial)) is None:
        raise ArchiveError(f"No trials in {uri} yet. To make some: otel-ml demo")
    if diff:
        _print_diff(trial_facts.provenance(opened, chosen) or {})
        return
    facts = trial_facts.gather(opened, chosen, metric)
    if as_json:
        render.print_json(facts)
    else:
        trial_page.print_page(render.console(), opened, facts, all_metrics=bool(metric))


def _print_diff(provenance: common.Row) -> None:
    git, diff = provenance.get("git"), provenance.get("diff")
    if not git:
        raise ArchiveError("This trial recorded no git repository, and so no diff.")
    if git.get("dirty") is False:
        print("otel-ml: no tracked file differed from the commit.", file=sys.stderr)
        return
    if not diff:
        reason = git.get("problem") or (
            'record it with capture="default,diff", or under otel-ml run'
            if git.get("commit")
            else "its repository had no commit"
        )
        raise ArchiveError(f"This trial has no diff: {reason}.")
    if sys.stdout.isatty():
        sys.stdout.write(render.safe(diff["patch"], lines=True))
    else:
        sys.stdout.buffer.write(diff["patch"].encode())  # Whatever the locale and its line ends.
    sys.stdout.flush()
    if diff.get("left_out_count") or diff.get("redacted"):
        print("otel-ml: the patch is not complete. Its first lines say why.", file=sys.stderr)
