"""The page of `show`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from otel_ml._analysis import attempt_facts
from otel_ml._cli import media_page, metric_names, plot, provenance_page, render
from otel_ml._cli.common import Row
from otel_ml._cli.listing import flat
from otel_ml._model.process_exit import ExitStatus

if TYPE_CHECKING:
    from rich.containers import Lines

    from otel_ml._api.archive import Archive
    from otel_ml._read.query import Query

_MAX_CURVES = 6
_MAX_ROWS = 30
_NARROWEST_CURVE = 38


def print_page(out: Console, archive: Archive, facts: Row, *, all_metrics: bool) -> None:
    """Print what `trial_facts.gather` found, leaving out the sections with nothing to say."""
    out.print(_headline(facts), soft_wrap=True)
    for part in _failure(facts):
        out.print(part, soft_wrap=True)
    sections = (
        _tags_and_notes(facts),
        _params(facts["params"], out.width),
        _curves(archive, facts, out.width, all_metrics),
        _metrics(facts["metrics"], all_metrics),
        media_page.section(facts["media"]),
        *_previews(archive, facts, out.width),
        _attempts(facts["attempts"], facts["failures"]),
        _exits(facts["exits"]),
        _xids(facts["xids"]),
        _gpus(facts["gpus"]),
        _checkpoints(facts["checkpoints"]),
        provenance_page.section(facts["provenance"], out.width),
        _health(facts["health"]),
    )
    for section in sections:
        if parts := list(section):
            out.print()
            out.print(Text("\n").join(parts), soft_wrap=True)


def _headline(facts: Row) -> Text:
    details = [f"started {render.moment(facts['start'])}", render.duration(facts["duration_s"])]
    if facts["step"] is not None:
        details.append(f"step {facts['step']:,}")
    if facts["ranks"] > 1:
        details.append(render.count(facts["ranks"], "rank"))
    hosts = {row["host"] for row in facts["attempts"] if row["host"]}
    if hosts:
        details.append(f"on {min(hosts) if len(hosts) == 1 else render.count(len(hosts), 'host')}")
    if facts["shown_name"] != facts["trial"]:
        details.append(f"recorded as {facts['trial']}")
    return Text.assemble(
        render.text(f"{facts['experiment']} / ", "cyan"),
        render.text(facts["shown_name"], "bold cyan"),
        "  ",
        render.status(facts["status"]),
        "\n",
        render.text(" · ".join(details), "dim"),
    )


def _tags_and_notes(facts: Row) -> Iterator[Text]:
    if facts["tags"]:
        yield Text.assemble(("tags  ", "dim"), render.text(", ".join(facts["tags"]), "cyan"))
    if facts["notes"]:
        lines = render.safe(facts["notes"].replace("\r\n", "\n"), lines=True).rstrip().split("\n")
        yield Text.assemble(("notes ", "dim"), "\n      ".join(lines[:_MAX_ROWS]))
        yield from _more(len(lines), _MAX_ROWS, "more line")


def _failure(facts: Row) -> Iterator[Text]:
    """What ended the trial, and the traceback of the first rank to go."""
    if not facts["error"]:
        return
    first = facts["failures"][0]
    who = f"Rank {first['rank']} on {first['host']}: " if facts["ranks"] > 1 else ""
    error = f"{who}{facts['error']}" if first["error"] else facts["error"]
    yield Text(render.safe(error, lines=True).rstrip(), "red")
    if first["traceback"]:
        lines = render.safe(first["traceback"], lines=True).rstrip().splitlines()
        yield from _more(len(lines), _MAX_ROWS, "earlier line")
        yield Text("\n".join(lines[-_MAX_ROWS:]), "dim")


def _more(total: int, shown: int, noun: str, how: str = "--json") -> Iterator[Text]:
    if total > shown:
        yield Text(f"{render.count(total - shown, noun)}: use {how}.", "dim")


def _params(params: Row | None, width: int) -> Iterator[Text]:
    """`name=value` pairs, wrapped between pairs."""
    pairs, line = list(flat(params).items()), Text()
    for name, value in pairs[: _MAX_ROWS * 4]:
        shown = render.shorten(render.param(value), 200)
        pair = Text.assemble(render.text(name, "magenta"), ("=", "dim"), shown)
        if line and line.cell_len + render.GAP + pair.cell_len > width:
            yield line
            line = Text()
        line.append(" " * render.GAP if line else "").append_text(pair)
    if line:
        yield line
    yield from _more(len(pairs), _MAX_ROWS * 4, "more param")


def _curves(archive: Archive, facts: Row, width: int, all_metrics: bool) -> Iterator[Text]:
    names = [name for name, row in facts["metrics"].items() if row["count"] > 1]
    names = names if all_metrics else names[:_MAX_CURVES]
    if not names:
        return
    across = max(1, min(width // (_NARROWEST_CURVE + render.GAP), 3, len(names)))
    across = 2 if (across, len(names)) == (3, 4) else across
    each = (width + render.GAP) // across - render.GAP

    def draw(query: Query) -> list[Lines]:
        """Only one curve's points are in memory at a time."""
        return [plot.curve(name, *query.curve_by_step(name), each).split() for name in names]

    drawings = archive._query(facts["experiment"], facts["trial"], draw)
    for first in range(0, len(names), across):
        if first:
            yield Text()
        heading, *body = zip(*drawings[first : first + across], strict=True)
        yield render.grid(heading, body)


def _metrics(metrics: dict[str, Row], all_metrics: bool) -> Iterator[Text]:
    if not metrics:
        yield Text("No metrics were reported.", "dim")
        return
    shown = list(metrics.items())[: None if all_metrics else _MAX_ROWS]
    broken = any(row["nonfinite"] for _, row in shown)
    header = ["metric", "last", "best", "at step", "points", "× NaN or inf" if broken else ""]
    body = [
        [
            Text.assemble(render.text(name, "blue"), (render.ARROWS.get(row["mode"], ""), "dim")),
            *(render.measure(row[column]) for column in ("last", "best", "best_step", "count")),
            Text(f"{row['nonfinite']:,}" if row["nonfinite"] else "", "red"),
        ]
        for name, row in shown
    ]
    yield render.grid(header, body, right=range(1, 6))
    yield from _more(len(metrics), len(shown), "more metric", "--metric or --json")
    unranked = [name for name, row in shown if not row["mode"]]
    for line in metric_names.without_best(unranked, has_option=False):
        yield render.text(line, "dim")


def _previews(archive: Archive, facts: Row, width: int) -> list[list[Text]]:
    def read(query: Query) -> list[list[Text]]:
        return media_page.previews(query, facts["media"], width)

    return archive._query(facts["experiment"], facts["trial"], read) if facts["media"] else []


def _attempts(ranks: Sequence[Row], failures: Sequence[Row]) -> Iterator[Text]:
    """The headline says all about a lone attempt whose ranks agree."""
    if len(groups := attempt_facts.grouped(ranks, failures)) < 2:
        return
    body: list[list[str | Text]] = []
    for group in groups:
        notes = [f"{name}={render.param(value)}" for name, value in group["changed"].items()]
        notes += (group["error"] or "").strip().splitlines()[:1]
        body.append(
            [
                str(group["attempt"]),
                group["ranks"],
                render.status(group["status"]),
                render.moment(group["start"]),
                render.duration((group["end"] - group["start"]).total_seconds()),
                render.shorten(render.safe("  ".join(notes)), 100),
            ]
        )
    header = ["attempt", "ranks", "status", "started", "duration", ""]
    yield render.grid(header, body[-_MAX_ROWS:], right={4})
    yield from _more(len(body), _MAX_ROWS, "earlier row")


def _exits(exits: Sequence[Row]) -> Iterator[Text]:
    groups: dict[tuple[int | None, ExitStatus], list[Row]] = {}
    for row in exits:
        groups.setdefault((row["attempt"], ExitStatus.from_body(row)), []).append(row)
    body: list[list[str | Text]] = []
    for (attempt, status), rows in groups.items():
        ranks = attempt_facts.ranges([row["rank"] for row in rows if row["rank"] is not None])
        hosts = {row["host"] for row in rows}
        body.append(
            [
                render.number(attempt),
                render.shorten(ranks, 40) or "no rank",
                render.text(status, "" if status == ExitStatus(code=0) else "red"),
                render.moment(rows[0]["time"]),
                rows[0]["host"] if len(hosts) == 1 else render.count(len(hosts), "host"),
            ]
        )
    if body:
        yield render.grid(
            ["attempt", "ranks", "how they ended", "first at", "on"], body[-_MAX_ROWS:]
        )
        yield from _more(len(body), _MAX_ROWS, "earlier row")


def _xids(xids: Sequence[Row]) -> Iterator[Text]:
    groups: dict[tuple[str, str, str], list[Row]] = {}
    for row in xids:
        groups.setdefault((row["host"], str(row["index"]), str(row["code"])), []).append(row)
    body: list[list[str | Text]] = [
        [
            render.text(f"Xid {code}", "red"),
            index,
            host,
            render.moment(rows[0]["time"]),
            (rows[0]["meaning"] or "") + (" (repeated)" if len(rows) > 1 else ""),
        ]
        for (host, index, code), rows in groups.items()
    ]
    if body:
        yield render.grid(["GPU error", "GPU", "host", "first at", ""], body[:_MAX_ROWS])
        yield from _more(len(body), _MAX_ROWS, "later error")


def _gpus(gpus: Sequence[Row]) -> Iterator[Text]:
    def reading(value: float | None, pattern: str) -> str:
        return render.ABSENT if value is None else pattern.format(value)

    body = [
        [
            gpu["gpu"][:12],
            gpu["host"] or render.ABSENT,
            reading(gpu["mean_utilization"], "{:.0%}"),
            f"{render.size(gpu['peak_memory_bytes'])} / {render.size(gpu['memory_limit_bytes'])}",
            reading(gpu["mean_power_w"], "{:.0f} W"),
            reading(gpu["peak_temperature_c"], "{:.0f} °C"),
        ]
        for gpu in gpus[:_MAX_ROWS]
    ]
    if body:
        header = ["GPU", "host", "mean use", "peak memory", "mean power", "hottest"]
        yield render.grid(header, body, right=range(2, 6))
        yield from _more(len(gpus), len(body), "more GPU")


def _checkpoints(checkpoints: Sequence[Row]) -> Iterator[Text]:
    kept = [checkpoint for checkpoint in checkpoints if not checkpoint["deleted"]]
    body = [
        [
            render.number(checkpoint["step"]),
            render.size(checkpoint["bytes"]),
            "  ".join(
                f"{name}={render.param(value)}"
                for name, value in list((checkpoint["metrics"] or {}).items())[:3]
            ),
            str(checkpoint["path"]),
        ]
        for checkpoint in kept[-_MAX_ROWS:]
    ]
    if body:
        yield render.grid(["checkpoint at step", "size", "metrics", "path"], body, right={0, 1})
    yield from _more(len(kept), len(body), "earlier checkpoint")
    if deleted := len(checkpoints) - len(kept):
        yield Text(f"{render.count(deleted, 'checkpoint')} deleted.", "dim")


def _health(health: Row) -> Iterator[Text]:
    notes = [f"dropped {amount:,}: {reason}" for reason, amount in health["dropped"].items()]
    notes += health["errors"]
    for name, state in health["destinations"].items():
        troubles = [
            state["waiting_bytes"] and f"{render.size(state['waiting_bytes'])} unsent",
            state["rejected"] and f"{state['rejected']:,} rejected",
            state["error"],
        ]
        # Health is recorded when it changes, so a sound destination's backlog is out of date.
        if state["error"] or state["rejected"]:
            notes.append(f"{name}, at the last report: {', '.join(filter(None, troubles))}")
    if notes:
        yield Text("telemetry trouble", "bold")
        yield from (render.text(note, "yellow") for note in notes)
