"""`otel-ml why`"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.text import Text

from otel_ml._cli import common, render

if TYPE_CHECKING:
    from otel_ml._analysis import Diagnosis

_MAX_FINDINGS, _MAX_DOUBTS = 20, 8
_Namer = Callable[[str, str], str]


def command(
    archive: common.ArchiveArgument = common.DEFAULT_ARCHIVE,
    experiment: common.ExperimentOption = None,
    trial: common.TrialOption = None,
    as_json: common.JsonOption = False,
    price: Annotated[
        float | None,
        typer.Option(
            metavar="AMOUNT",
            min=0,
            help="The price of one GPU-hour, to show lost time as money too.",
        ),
    ] = None,
) -> None:
    """Explain why training was slow, hung or failed: which rank, and which line.

    Shows where the time went, then each problem that was found, with its cost and what to do about
    it.

    Example: `otel-ml why -e llama`
    """
    from otel_ml import _analysis

    opened = common.open_archive(archive)
    trials = common.select_trials(opened, experiment, trial)
    diagnosis = opened._query(experiment, trial, _analysis.diagnose)
    findings = common.rows(diagnosis.findings)
    name_of = _namer(trials)
    out = render.console(stderr=as_json)
    if as_json:
        render.print_json(findings)
    elif not trials:
        print(f"No trials in {render.safe(archive)} yet. To make some: otel-ml demo")
    else:
        _print_goodput(out, diagnosis, price)
        for number, finding in enumerate(findings[:_MAX_FINDINGS], 1):
            _print_finding(out, number, finding, name_of)
        if (more := len(findings) - _MAX_FINDINGS) > 0:
            out.print(f"And {render.count(more, 'smaller finding')}: see --json.", style="dim")
        if diagnosis.is_all_clear:
            out.print(f"Found nothing that held back {render.count(len(trials), 'trial')}.")
        elif not findings:
            out.print("No cause is named, but the data does not rule one out.")
    _print_doubts(out, diagnosis, name_of, most=None if as_json else _MAX_DOUBTS)


def _print_goodput(out: Console, diagnosis: Diagnosis, price: float | None) -> None:
    from otel_ml._analysis import goodput_lines

    gpus = max((one.gpus for one in diagnosis.times.values()), default=0)
    if lines := goodput_lines.lines(diagnosis.goodput(price).to_pylist(), gpus):
        out.print(lines[0], style="bold")
        for line in lines[1:]:
            _indented(out, Text(line), 0)
        if price is not None and not gpus:
            out.print("No GPU is recorded, so there is nothing to put a price on.")
        out.print()


def _print_finding(out: Console, number: int, finding: common.Row, name_of: _Namer) -> None:
    from otel_ml._analysis import wording

    head = render.text(wording.headline(finding, name_of(finding["experiment"], finding["trial"])))
    head.stylize("bold yellow", 0, len(finding["kind"]))
    start, end = render.moment(finding["start"]), render.moment(finding["end"])
    if number > 1:
        out.print()
    out.print(Text(f"{number}. ") + head)
    for line in wording.paragraph(finding):
        _indented(out, render.text(line, "cyan" if line == finding["advice"] else ""))
    _indented(out, Text(f"{start} to {end.removeprefix(start[:11])}", "dim"))


def _print_doubts(out: Console, diagnosis: Diagnosis, name_of: _Namer, most: int | None) -> None:
    if not diagnosis.doubts:
        return
    out.print("\nWhat the data cannot tell", style="bold")
    for doubt, trials in list(diagnosis.doubts.items())[:most]:
        named = common.listing([name_of(*trial) for trial in trials], most=3)
        _indented(out, render.text(f"{named}: {doubt.what}"))
        _indented(out, render.text(doubt.advice, "cyan"), 5)
    if most is not None and (more := len(diagnosis.doubts) - most) > 0:
        _indented(out, Text(f"And {more:,} more: ask about one trial with --trial.", "dim"))


def _namer(trials: list[common.Row]) -> _Namer:
    shown = {(row["experiment"], row["trial"]): row["shown_name"] for row in trials}
    several = len({experiment for experiment, _ in shown}) > 1

    def name_of(experiment: str, trial: str) -> str:
        name = shown.get((experiment, trial), trial)
        return f"{experiment}/{name}" if several else name

    return name_of


def _indented(out: Console, words: Text, by: int = 3) -> None:
    for line in words.wrap(out, max(20, out.width - by)):
        line.rstrip()
        out.print(Text(" " * by) + line, soft_wrap=True)
