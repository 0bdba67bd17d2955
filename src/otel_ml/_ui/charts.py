"""The lines of one chart."""

import collections
import json
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from otel_ml._read import series
from otel_ml._read.view import View
from otel_ml._ui import thin
from otel_ml._ui.outlines import ChartRange, ChartSeries, Outlines, Wanted, by_series
from otel_ml._ui.panels import Panel

Line = dict[str, Any]

_MAX_BUCKETS, _FEWEST_BUCKETS = 500, 16
_DIRECTIONS = ("disk.io.direction", "network.io.direction")


class ChartRequest(NamedTuple):
    trials: frozenset[str] = frozenset()  # Empty for all.
    window: ChartRange = ChartRange()
    axis: thin.Axis = "time"
    means: bool = False  # Of each bucket, to smooth: the extremes alone would bias the result.
    ranks: bool = False  # Every rank, not only the lowest.
    points: int = 12_000  # For all lines together.

    def buckets(self, lines: int) -> int:
        return min(_MAX_BUCKETS, max(_FEWEST_BUCKETS, self.points // (2 * max(1, lines))))


def metric(view: View, outlines: Outlines, name: str, query: ChartRequest) -> list[Line]:
    """A line per attempt, and a `redone` one for the steps that a later attempt ran again."""
    trials = [trial for _, trial in view.by_trial]
    tries: dict[str, dict[int, Wanted]] = collections.defaultdict(dict)
    for one, rows in by_series("points", view.index([name])).items():
        if (attempt := int(rows["attempt"][0])) and (
            (trial := trials[rows["trial"][0]]) in query.trials or not query.trials
        ):
            tries[trial].setdefault(attempt, {})[one] = rows
    wanted: Wanted = {}
    about: dict[ChartSeries, tuple[Line, float]] = {}
    for trial, attempts in tries.items():
        resumed_at = np.inf
        for attempt in sorted(attempts, reverse=True):
            ranks = {one: int(rows["rank"][0]) for one, rows in attempts[attempt].items()}
            lowest, cut = min(ranks.values()), resumed_at
            for one, rank in ranks.items():
                if rank == lowest:
                    resumed_at = min(resumed_at, attempts[attempt][one]["lowest_step"].min())
                if rank == lowest or query.ranks:
                    wanted[one] = attempts[attempt][one]
                    who = {"trial": trial, "attempt": attempt, "rank": rank}
                    about[one] = (who | {"minor": rank != lowest}, cut)
    buckets, lines = query.buckets(len(wanted)), []
    for one, line in outlines.lines(wanted, query.window, buckets).items():
        who, cut = about[one]
        redone = line["step"] >= cut
        for flag, mask in ((False, ~redone), (True, thin.with_neighbours(redone))):
            if mask.any():
                part = thin.thin(series.take(line, mask), max(1, round(buckets * mask.mean())))
                drawn = thin.encode(part, query.axis, means=query.means)
                lines.append(who | {"redone": flag} | drawn)
    return sorted(lines, key=lambda line: (line["trial"], line["attempt"], line["rank"]))


def samples(
    view: View, outlines: Outlines, panel: Panel, query: ChartRequest, shown: Collection[str]
) -> list[Line]:
    """A line per device and writer. Those of none of the `shown` trials always appear."""
    catalogue, index = view.store.catalogue, view.store.index("samples", view.selected, panel.names)
    wanted: Wanted = {}
    about: dict[ChartSeries, Line] = {}
    for one, rows in by_series("samples", index, rate=panel.rate).items():
        stream = catalogue.streams.items[one.stream]
        label = json.loads(catalogue.labels.items[one.label])
        trial = stream.trial if stream.trial in shown and panel.section != "cluster" else None
        if panel.resource is not None and label.get("resource") != panel.resource:
            continue
        if trial is None or trial in query.trials or not query.trials:
            wanted[one] = rows
            if panel.section == "cluster":
                about[one] = {"role": catalogue.names.items[one.name].rpartition(".")[2]}
            else:
                about[one] = {"trial": trial, "where": _where(stream.host, label)}
    buckets = query.buckets(len(wanted))
    found = outlines.lines(wanted, ChartRange(*query.window[:2]), buckets)
    return [
        about[one] | thin.encode(thin.thin(found[one], buckets), "time", means=query.means)
        for one in wanted
        if len(found[one]["value"])
    ]


def _where(host: str, label: dict[str, Any]) -> str:
    gpu = [f"GPU {label['otel_ml.gpu.index']}"] if "otel_ml.gpu.index" in label else []
    return " ".join([host, *gpu, *(str(label[key]) for key in _DIRECTIONS if key in label)])
