"""The CSV that W&B exports from a chart: `Step`, `a - loss`, `a - loss__MIN`, `b - loss`, ..."""

from collections.abc import Sequence
from typing import Any

from otel_ml._convert.importing.formats.cells import normal_name
from otel_ml._convert.importing.formats.rows import STEPS, Rows
from otel_ml._convert.importing.points import ParsedFile

_BETWEEN = " - "
_BANDS = ("__MIN", "__MAX")


def is_export(names: Sequence[str]) -> bool:
    """The bands are the proof: `train - loss` beside `val - loss` alone is one run."""
    bands = {name[:-5] for name in names if name.endswith(_BANDS) and _BETWEEN in name}
    return not bands.isdisjoint(names)


def first_cells(parsed: ParsedFile) -> list[tuple[str, float]]:
    """The first values of each run, with the names of their columns."""
    return [
        (f"{run}{_BETWEEN}{name}", value)
        for run, points in parsed.parts.items()
        for name, value in zip(points.names[:4], points.values, strict=False)
    ]


class RunColumns:
    """Gives each run its own columns, and those that belong to no run."""

    def __init__(self, parsed: ParsedFile) -> None:
        self._parsed = parsed
        self._rows: dict[str, Rows] = {}
        parsed.parts_are_runs = True

    def add(self, row: dict[str, Any], where: str) -> None:
        shared = {name: cell for name, cell in row.items() if _BETWEEN not in name}
        has_step = any(normal_name(name) in STEPS for name in shared)
        runs: dict[str, dict[str, Any]] = {}
        for name, cell in row.items():
            if name in shared or cell == "":
                continue
            run, metric = _split(name, row)
            if name.endswith(_BANDS) and name[:-5] in row:
                is_same = cell == row[name[:-5]]
                what = "repeat their metric" if is_same else "give the range around a mean"
                self._parsed.notes.add_name(f"skipped columns that {what}", where, name)
            elif metric == "_step" and has_step:
                self._parsed.notes.add_name("skipped columns with a second step", where, name)
            else:
                runs.setdefault(run, {})[metric] = cell
        for run, own in runs.items():
            if run not in self._rows:
                self._rows[run] = Rows(self._parsed, strict=True, part=run)
            self._rows[run].add(shared | own, where)


def _split(name: str, row: dict[str, Any]) -> tuple[str, str]:
    """Either part may have the separator. A run's column `_step` shows where its name ends."""
    run = last = name.rpartition(_BETWEEN)[0]
    while run and f"{run}{_BETWEEN}_step" not in row:
        run = run.rpartition(_BETWEEN)[0]
    run = run or last
    return run, name.removeprefix(run + _BETWEEN)
