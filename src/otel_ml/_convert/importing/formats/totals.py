"""The rows of totals and averages that people add to a table in a spreadsheet."""

import collections
import re
from collections.abc import Iterator
from typing import Any

from otel_ml._convert.importing.formats import cells
from otel_ml._convert.importing.points import ParsedFile

_SUMMARY = re.compile(
    r"(?i)(?:(?:grand |sub-?)?total(?:s|e)?|sum|summe|gesamt|合计|合計|overall|summary"
    r"|average|avg|mean|median|min|max|std|stdev|best|count)\.?:?(?: \(.{0,40}\))?"
)


def left_out(rows: Iterator[tuple[int, Any]], parsed: ParsedFile) -> Iterator[tuple[int, Any]]:
    """`rows` without them. A label that several rows have is a metric's or a run's, and stays."""
    held: list[tuple[int, Any]] = []
    labels: collections.Counter[str] = collections.Counter()
    above: dict[str, str] = {}

    def skip(line: int, row: dict[str, str]) -> None:
        what = "skipped rows of totals or averages"
        parsed.notes.add(what, f"line {line}", " ".join(row.values()))

    for line, row in rows:
        column, label = next(((name, cell) for name, cell in row.items() if cell), ("", ""))
        if above and _has_total_beside_it(row, above):
            skip(line, row)
        elif not (above and _SUMMARY.fullmatch(label)):
            yield from held
            held, above = [], dict(row)
            yield line, row
        elif "total" in label.lower() and not _is_label(above.get(column, "")):
            skip(line, row)
        else:
            held.append((line, row))
        if _SUMMARY.fullmatch(label):
            labels[label] += 1
    for line, row in held:
        if labels[next(filter(None, row.values()))] == 1:
            skip(line, row)
        else:
            yield line, row


def _has_total_beside_it(row: dict[str, str], above: dict[str, str]) -> bool:
    """In a column of remarks. `best` or `mean` there may well describe a real row."""
    remarks = (cell for name, cell in row.items() if not above.get(name))
    return any("total" in cell.lower() and _SUMMARY.fullmatch(cell) for cell in remarks)


def _is_label(cell: str) -> bool:
    return bool(cell) and not cells.is_number(cell) and cells.time_ns(cell) is None
