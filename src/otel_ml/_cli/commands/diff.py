"""`otel-ml diff`"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from otel_ml._base.errors import ArchiveError, ConfigError
from otel_ml._cli import common, render

if TYPE_CHECKING:
    from otel_ml._api.archive import Archive


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ARCHIVE] A B",
            help=f"A and B are each TRIAL or EXPERIMENT/TRIAL. {common.ARCHIVE_HELP}",
        ),
    ] = None,
    experiment: Annotated[
        str | None,
        typer.Option(
            "--experiment",
            "-e",
            metavar="NAME",
            help="The experiment in which to look for A and B first.",
        ),
    ] = None,
    fail_if_slower: Annotated[
        str | None,
        typer.Option(
            metavar="PERCENT",
            help="Exit with 1 if B's steps are slower than A's by more than this, and with 2 if "
            "they cannot be compared.",
        ),
    ] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Compare two trials: params, code, results, and why one is slower.

    Example: `otel-ml diff before after --fail-if-slower 5`
    """
    if not words or len(words) not in (2, 3):
        raise ConfigError("Name two trials, as in: otel-ml diff otel-ml-data before after")
    limit = None if fail_if_slower is None else _percent(fail_if_slower)
    uri = words[0] if len(words) == 3 else common.default_archive()
    try:
        compared = _compare(common.open_archive(uri), experiment, words[-2:])
    except ArchiveError as error:
        if limit is None:
            raise
        raise ConfigError(str(error)) from None  # Exit code 1 would say that B is slower.
    if as_json:
        render.print_json(compared)
    else:
        from otel_ml._cli import diff_page

        out = render.console()
        for line in diff_page.lines(compared):
            out.print(line, soft_wrap=True)
    if limit is not None:
        _judge(compared, limit)


def _percent(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (percent := float(text.removesuffix("%"))) < math.inf:
            return percent
    raise ConfigError(f"--fail-if-slower takes a percentage from 0 up, such as 5, not {text!r}.")


def _compare(archive: Archive, experiment: str | None, names: list[str]) -> common.Row:
    from otel_ml._analysis import comparison, provenance_facts

    sides = []
    for row in [_choose(archive, experiment, name) for name in names]:
        ask = functools.partial(archive._query, row["experiment"], row["trial"])
        provenance = ask(provenance_facts.gather)
        sides.append(ask(functools.partial(comparison.measure, provenance=provenance)))
    return comparison.compare(*sides)


def _choose(archive: Archive, experiment: str | None, name: str) -> common.Row:
    """Either name may have a slash in it, so every way to read it is tried."""
    from otel_ml._cli import trial_choice

    splits = [(name[:at], name[at + 1 :]) for at, sign in enumerate(name) if sign == "/"]
    readings = [one for one in splits if all(one) and archive.trials(experiment=one[0]).num_rows]
    plain = [(experiment, name)]
    errors = []
    for group in (readings, plain) if experiment is None else (plain, readings):
        found = []
        for reading in group:
            try:
                found.append(trial_choice.choose(archive, *reading))
            except trial_choice.NoSuchTrial as error:
                errors.append(error)
            except ConfigError as error:
                raise ConfigError(f"{error} Or write EXPERIMENT/TRIAL.") from None
        if len(found) > 1:
            experiments = common.listing([row["experiment"] for row in found if row])
            raise ConfigError(
                f"{name!r} could be a trial of {experiments}. Give that experiment with "
                "--experiment, and only the trial's name."
            )
        if found and found[0]:
            return found[0]
    raise errors[0]


def _judge(compared: common.Row, limit: float) -> None:
    if (step := compared["step"]) is None:
        raise ConfigError(f"Cannot tell whether B is slower. {compared['step_problem']}")
    if (b := compared["b"])["attempts"] > b["attempt"]:
        raise ConfigError(
            f"Cannot tell whether B is slower. Its last attempt has not trained, and these steps "
            f"are of attempt {b['attempt']}. Give each run a trial name of its own."
        )
    if step["change_percent"] > limit:
        doubt = " That is within noise: longer runs would tell." if step["is_within_noise"] else ""
        slower = f"{step['change_percent']:.1f}% slower"
        print(
            f"otel-ml: B's step is {slower}, and the limit is {limit:g}%.{doubt}", file=sys.stderr
        )
        raise typer.Exit(1)
