"""`otel-ml show`"""

from typing import Annotated

import typer

from otel_ml._base.errors import ArchiveError, ConfigError
from otel_ml._cli import common, metric_names, render


def command(
    archive: common.OptionalArchiveArgument = None,
    trial: Annotated[
        str | None,
        typer.Argument(metavar="TRIAL", help="Left out: the trial that started last."),
    ] = None,
    experiment: common.ExperimentOption = None,
    metric: metric_names.MetricOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Show one trial: its params, curves, attempts, GPUs and checkpoints."""
    from otel_ml._cli import trial_facts, trial_page

    uri, trial = common.archive_and(archive, trial)
    opened = common.open_archive(uri)
    if trial is not None and "…" in trial:
        trial = _in_full(trial, {row["trial"] for row in common.select_trials(opened, experiment)})
    found = common.select_trials(opened, experiment, trial)
    if not found:
        raise ArchiveError(f"No trials in {uri} yet. To make some: otel-ml demo")
    if trial is not None and len(found) > 1:
        experiments = common.listing([row["experiment"] for row in found])
        raise ConfigError(f"{trial!r} is a trial of {experiments}. Choose with --experiment.")
    facts = trial_facts.gather(opened, max(found, key=lambda row: row["start"]), metric)
    if as_json:
        render.print_json(facts)
    else:
        trial_page.print_page(render.console(), opened, facts, all_metrics=bool(metric))


def _in_full(name: str, known: set[str]) -> str:
    """`ls` cuts the middle out of long names, and people paste what they see."""
    start, _, end = name.partition("…")
    matches = [full for full in known if full.startswith(start) and full.endswith(end)]
    return matches[0] if len(matches) == 1 else name
