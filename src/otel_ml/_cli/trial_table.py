"""The table of `ls`: as many params and metrics as fit the terminal."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from otel_ml._cli import common, render
from otel_ml._cli.common import Row
from otel_ml._cli.listing import Listing, direction, flat

_NARROWEST_METRIC = len("last  best") + render.GAP
_WIDEST_PARAM = 20


@dataclass
class _TableColumn:
    heading: Text
    cells: list[Text]
    right: bool = False

    @property
    def width(self) -> int:
        return max(cell.cell_len for cell in (*self.heading.split(), *self.cells)) + render.GAP


def print_trials(
    out: Console, listing: Listing, trials: list[Row], metrics: Sequence[str], *, all_of: bool
) -> None:
    """With `all_of`, every one of `metrics` is shown even if the lines grow too long."""
    experiments = list(dict.fromkeys(trial["experiment"] for trial in trials))
    params = _param_columns(trials, listing.sorted_by)
    candidates = metrics if all_of else metrics[: out.width // _NARROWEST_METRIC + 1]
    listing.load(candidates)
    results = [_metric_column(trials, name, out.width // 3) for name in candidates]
    needed = len(results) if all_of else 1

    # Names are what the next command needs, so they are cut last, and never in a pipe.
    others = _fixed_columns(trials)
    labels = ("experiment", "trial") if len(experiments) > 1 else ("trial",)
    room = out.width + render.GAP - sum(column.width for column in (*others, *results[:needed]))
    longest = max(room // len(labels) - render.GAP, 16) if out.is_terminal else 10_000
    names = [_name_column(trials, label, longest) for label in labels]
    room -= sum(column.width for column in names)

    # Params and metrics take turns, so that neither crowds the other out.
    shown_params: list[_TableColumn] = []
    shown_results, results = results[:needed], results[needed:]
    waiting = list(params)
    while waiting or results:
        for queue, shown in ((waiting, shown_params),) * 2 + ((results, shown_results),):
            if queue and (column := queue.pop(0)).width <= room:
                shown.append(column)
                room -= column.width

    columns = [*names, *others, *shown_params, *shown_results]
    out.print(_title(experiments, trials), soft_wrap=True)
    table = render.grid(
        [column.heading for column in columns],
        zip(*(column.cells for column in columns), strict=True),
        right={index for index, column in enumerate(columns) if column.right},
    )
    out.print(table, soft_wrap=True)
    hidden = {
        "param": len(params) - len(shown_params),
        "metric": len(metrics) - len(shown_results),
    }
    if what := " and ".join(render.count(n, f"more {noun}") for noun, n in hidden.items() if n):
        out.print(f"{what}: widen the window, or use --metric or --json.", style="dim")
    if differing := [trial["trial"] for trial in trials if trial["changed_params"]]:
        note = (
            f"The attempts of {common.listing(differing, 3)} have different params, and the "
            "curves are those of the last. `otel-ml show` lists each attempt."
        )
        out.print(render.text(note, "yellow"), soft_wrap=True)


def _title(experiments: list[str], trials: list[Row]) -> Text:
    name = experiments[0] if len(experiments) == 1 else render.count(len(experiments), "experiment")
    statuses = collections.Counter(trial["status"] for trial in trials)
    tally = ", ".join(f"{amount:,} {status}" for status, amount in statuses.most_common())
    return Text.assemble(
        render.text(name, "bold cyan"),
        render.text(f"  {render.count(len(trials), 'trial')}: {tally}", "dim"),
    )


def _name_column(trials: list[Row], label: str, width: int) -> _TableColumn:
    whole = [render.safe(trial[label]) for trial in trials]
    short = [render.shorten(name, width) for name in whole]
    distinct = short if len(set(short)) == len(set(whole)) else whole
    return _TableColumn(Text(label), [Text(name) for name in distinct])


def _fixed_columns(trials: list[Row]) -> list[_TableColumn]:
    durations = [Text(render.duration(trial["duration_s"])) for trial in trials]
    return [
        _TableColumn(Text("status"), [render.status(trial["status"]) for trial in trials]),
        _TableColumn(Text("duration"), durations, right=True),
        _TableColumn(Text("step"), [render.measure(trial["step"]) for trial in trials], right=True),
    ]


def _param_columns(trials: list[Row], first: str | None) -> list[_TableColumn]:
    """The params that tell these trials or their attempts apart, and the one to sort by."""
    params = [flat(trial["params"]) for trial in trials]
    changed = {name for trial in trials for name in trial["changed_params"]}
    names = dict.fromkeys(name for own in params for name in own)
    columns = []
    for name in sorted(names, key=lambda name: (name != first, name not in changed)):
        values = [own.get(name) for own in params]
        if name != first and name not in changed and all(value == values[0] for value in values):
            continue
        cells = [_param_cell(trial, own, name) for trial, own in zip(trials, params, strict=True)]
        heading = Text(render.shorten(render.safe(name), _WIDEST_PARAM), "magenta")
        numeric = all(isinstance(value, int | float | None) for value in values)
        columns.append(_TableColumn(heading, cells, right=numeric))
    return columns


def _param_cell(trial: Row, params: Row, name: str) -> Text:
    if values := trial["changed_params"].get(name):
        last_two = (render.shorten(render.param(value), _WIDEST_PARAM) for value in values[-2:])
        return Text("→".join(last_two), "yellow")
    if name not in params:
        return Text(render.ABSENT, "dim")
    return Text(render.shorten(render.param(params[name]), _WIDEST_PARAM))


def _metric_column(trials: list[Row], name: str, widest: int) -> _TableColumn:
    """Last and best side by side under the metric's name, the winner in green."""
    mode = direction(trials, name)
    summaries = [trial["metrics"].get(name, {}) for trial in trials]
    bests = [summary["best"] for summary in summaries if summary.get("best") is not None]
    winner = (max if mode == "max" else min)(bests) if len(bests) > 1 else None
    pairs = [(Text("last", "not bold"), Text("best", "not bold"))]
    for summary in summaries:
        best = summary.get("best")
        style = "bold green" if best == winner else ""
        pairs.append((render.measure(summary.get("last")), render.measure(best, style)))
    width = max(len(best) for _, best in pairs) + render.GAP
    labels, *cells = [Text.assemble(last, " " * (width - len(best)), best) for last, best in pairs]
    title = render.shorten(render.safe(name), widest) + render.ARROWS.get(mode or "", "")
    return _TableColumn(Text.assemble((title, "blue"), "\n", labels), cells, right=True)
