"""`otel-ml why`"""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from otel_ml._cli import common, render

if TYPE_CHECKING:
    from otel_ml._analysis import Diagnosis

_MAX_FINDINGS, _MAX_DOUBTS = 20, 8


def command(
    archive: common.ArchiveArgument = common.DEFAULT_ARCHIVE,
    experiment: common.ExperimentOption = None,
    trial: common.TrialOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Say what held an experiment back, with the most time lost first."""
    from otel_ml import _analysis

    opened = common.open_archive(archive)
    trials = common.select_trials(opened, experiment, trial)
    diagnosis = opened._query(experiment, trial, _analysis.diagnose)
    findings = common.rows(diagnosis.findings)
    several = len({row["experiment"] for row in trials}) > 1
    out = render.console(stderr=as_json)
    if as_json:
        render.print_json(findings)
    elif not trials:
        print(f"No trials in {render.safe(archive)} yet. To make some: otel-ml demo")
    elif not findings:
        out.print(f"Found nothing that held back {render.count(len(trials), 'trial')}.")
    else:
        for number, finding in enumerate(findings[:_MAX_FINDINGS], 1):
            _print_finding(out, number, finding, several)
        if (more := len(findings) - _MAX_FINDINGS) > 0:
            out.print(f"And {render.count(more, 'smaller finding')}: see --json.", style="dim")
    _print_doubts(out, diagnosis, several, most=None if as_json else _MAX_DOUBTS)


def _print_finding(out: Console, number: int, finding: common.Row, several: bool) -> None:
    place = [_name(finding["experiment"], finding["trial"], several)]
    place += [] if finding["rank"] is None else [f"rank {finding['rank']}"]
    place += [finding["host"]] if finding["host"] else []
    start, end = render.moment(finding["start"]), render.moment(finding["end"])
    if number > 1:
        out.print()
    out.print(
        Text.assemble(
            f"{number}. ",
            (finding["kind"], "bold yellow"),
            (f" cost {render.duration(finding['lost_s'])}", "bold"),
            render.text(f" in {', '.join(place)}"),
        )
    )
    _indented(out, render.text(finding["evidence"]))
    _indented(out, Text(f"{start} to {end.removeprefix(start[:11])}", "dim"))


def _print_doubts(out: Console, diagnosis: Diagnosis, several: bool, most: int | None) -> None:
    if not diagnosis.doubts:
        return
    out.print("\nWhat the data cannot tell", style="bold")
    for doubt, trials in list(diagnosis.doubts.items())[:most]:
        named = common.listing([_name(*trial, several) for trial in trials], most=3)
        _indented(out, render.text(f"{named}: {doubt.what}"))
        _indented(out, render.text(doubt.advice, "cyan"), 5)
    if most is not None and (more := len(diagnosis.doubts) - most) > 0:
        _indented(out, Text(f"And {more:,} more: ask about one trial with --trial.", "dim"))


def _name(experiment: str, trial: str, several: bool) -> str:
    return f"{experiment}/{trial}" if several else trial


def _indented(out: Console, words: Text, by: int = 3) -> None:
    for line in words.wrap(out, max(20, out.width - by)):
        line.rstrip()
        out.print(Text(" " * by) + line, soft_wrap=True)
