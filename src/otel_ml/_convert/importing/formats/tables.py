"""CSV and its relatives, as loggers write them and as spreadsheets save them again."""

import collections
import csv
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from otel_ml._convert.importing.formats import cells, chart_exports, totals
from otel_ml._convert.importing.formats.cells import is_number, normal_name
from otel_ml._convert.importing.formats.open_log import OpenLog
from otel_ml._convert.importing.formats.protocol import LogFormat, LogReader, TrialPlace
from otel_ml._convert.importing.formats.rows import STEPS, Rows, like_a_metric
from otel_ml._convert.importing.lines import MAX_LINE_CHARS
from otel_ml._convert.importing.options import ImportOptions
from otel_ml._convert.importing.points import NotALog, ParsedFile, Unreadable

_SEPARATORS = ",;\t|"
_ALIGNED = " "
_PAIR = re.compile(r"=|[^\d]: ?-?\d*\.\d")
_INDEX = re.compile(r"|Unnamed: 0|index")

_Row = tuple[int, list[str]]  # A line number and its cells.


class Header(NamedTuple):
    line: int  # From 0.
    separator: str


class TableFormat(LogFormat):
    name = "table"
    extensions = (".csv", ".tsv")

    def reader_for(self, log: OpenLog) -> LogReader | None:
        has_extension = self.claims(log.file_name)
        header = _find_header(log.head, has_extension=has_extension, named=log.named)
        if header and (has_extension or not any("=" in line for line in log.head[header.line :])):
            return TableReader(header)
        if has_extension and any(log.head):
            raise _why_no_table(log.filled_head)
        return None

    def place(self, path: str, *, folder_is_trial: bool) -> TrialPlace:
        folder, file_name = os.path.split(path)
        # Lightning gives every run's table this name.
        if file_name.lower() == "metrics.csv" and not folder_is_trial:
            return TrialPlace(home=path, named_after=folder)
        return super().place(path, folder_is_trial=folder_is_trial)


class TableReader(LogReader):
    """Reads the whole file each time, since a later row can show what a decimal mark means."""

    def __init__(self, header: Header) -> None:
        self._header = header

    def read(self, log: OpenLog) -> None:
        _read([line for _, line in log.new_lines()], self._header, log.parsed, log.options)


def _why_no_table(lines: list[str]) -> Unreadable:
    first_row = re.split(r"[,;\t]", lines[0])
    if any(re.fullmatch(r"\s*-?\d[\d.e-]{0,40}\s*", cell) for cell in first_row):
        return Unreadable("it has no header, so its columns have no names. Add the header line")
    if len(lines) == 1:
        return Unreadable("it has a header and no rows")
    return NotALog("no header has a step, epoch or loss above numbers")


def _find_header(head: Sequence[str], *, has_extension: bool, named: bool) -> Header | None:
    """The line that names the columns: one with a step, or failing that one above numbers.

    A header without a step must name something like a loss, unless the user named a `.csv`.
    """
    lenient = has_extension and named
    ranks: dict[Header, tuple[bool, bool, int, int, str]] = {}
    for separator in _SEPARATORS + _ALIGNED:
        rows = [(at, _split(line, separator)) for at, line in enumerate(head)]
        rows = [(at, row) for at, row in rows if row]
        for place, (at, row) in enumerate(rows):
            names = [cell for cell in row if cell]
            stepped = any(normal_name(name) in STEPS for name in names)
            # Columns may be named after runs, and runs after their settings: `lr=0.1 - loss`.
            may_have_pairs = has_extension and (stepped or chart_exports.is_export(names))
            is_printed = not may_have_pairs and any(map(_PAIR.search, names))
            if is_printed or 2 * sum(map(is_number, names)) >= len(names):
                continue
            below = [cells for _, cells in rows[place + 1 : place + 4]]
            if separator == _ALIGNED or len(row) == 1:
                fits = any(len(r) == len(row) and all(map(is_number, r)) for r in below[:2])
            else:
                fits = any(len(r) > 1 and any(map(is_number, r)) for r in below)
            if fits and (stepped or lenient or any(map(like_a_metric, names))):
                is_delimited = separator != _ALIGNED
                ranks[Header(at, separator)] = stepped, is_delimited, len(names), at, separator
                if stepped:
                    break
    return max(ranks, key=ranks.__getitem__, default=None)


def _read(text: Sequence[str], header: Header, parsed: ParsedFile, options: ImportOptions) -> None:
    if above := next(filter(_has_numbers, text[: header.line]), None):
        parsed.notes.add("skipped what is above the header", f"line {header.line + 1}", above)
    body, separator = text[header.line :], header.separator
    marks: dict[str, str] = {}
    # Unquoted fields between commas cannot hold a decimal comma.
    if separator != "," or any('"' in line for line in body):
        marks = _decimal_marks(_named(body, header, ParsedFile()), separator, parsed)
    rows = Rows(parsed, strict=True)
    runs = None
    if chart_exports.is_export(_split(body[0], separator)):
        if options.splits_runs:
            runs = chart_exports.RunColumns(parsed)
        else:
            parsed.notes.add(
                "an earlier version imported its runs as one trial, which stays; give another "
                "--experiment for a trial per run"
            )
    for line, row in totals.left_out(_named(body, header, parsed), parsed):
        for name, mark in marks.items():
            given = row.get(name, "")
            if ("," in given or "." in given) and (value := cells.number(given, mark)) is not None:
                row[name] = value
        (runs or rows).add(row, f"line {line}")
    rows.tune.end_table()


def _named(body: Sequence[str], header: Header, parsed: ParsedFile) -> Iterator[tuple[int, Any]]:
    """Each row that fits the header above it, by column name."""
    names: list[str] = []
    for line, row in _rows(body, header, parsed):
        where = f"line {line}"
        # A logger that appends writes its header again, perhaps with other columns.
        if not names or _is_header_again(row, names):
            names = _column_names(row, parsed)
        elif len(row) < len(names) or any(row[len(names) :]):
            if any(map(is_number, row)):
                what = f"skipped rows that do not have the header's {len(names)} fields"
                parsed.notes.add(what, f"{len(row)} in {where}", header.separator.join(row))
            else:
                parsed.notes.add("skipped lines of text among the rows", where, " ".join(row))
        else:
            named = dict(zip(names, row, strict=False))
            if "" in named and any(c for n, c in zip(names, row, strict=False) if not n):
                parsed.notes.add("skipped a column that has no name", where)
            named.pop("", None)
            yield line, named


def _rows(body: Sequence[str], header: Header, parsed: ParsedFile) -> Iterator[_Row]:
    if header.separator == _ALIGNED:
        numbered = enumerate(map(str.split, body), header.line + 1)
        yield from ((line, row) for line, row in numbered if row)
        return
    csv.field_size_limit(MAX_LINE_CHARS)
    start = failures = 0
    while start < len(body):
        rest = (body[at] + "\n" for at in range(start, len(body)))
        reader, done = csv.reader(rest, strict=True, **_dialect(header.separator)), 0
        try:
            for row in reader:
                if any(row := [cell.strip() for cell in row]):
                    yield header.line + start + done + 1, row
                done = reader.line_num
            return
        except csv.Error:
            # A quote that is never closed must not take the later lines with it.
            start += done + 1
            where = f"line {header.line + start}"
            if body[start - 1].count('"') % 2 == 0:
                yield header.line + start, _split(body[start - 1], header.separator, trim=False)
            elif (failures := failures + 1) > 100:
                raise Unreadable(f"over 100 lines have unpaired quotes ({where})") from None
            else:
                parsed.notes.add("skipped rows with an unpaired quote", where, body[start - 1])


def _dialect(separator: str) -> dict[str, Any]:
    return {"delimiter": separator, "skipinitialspace": True}


def _split(line: str, separator: str, *, trim: bool = True) -> list[str]:
    if separator == _ALIGNED:
        return line.split() if len(line) < 1000 and not re.search("[,;|]", line) else []
    csv.field_size_limit(MAX_LINE_CHARS)
    row = [cell.strip() for cell in next(csv.reader([line], **_dialect(separator)), [])]
    while trim and row and not row[-1]:
        row.pop()
    return row


def _has_numbers(line: str) -> bool:
    return any(map(is_number, re.split(r"[,;\t|]", line)))


def _is_header_again(row: list[str], names: list[str]) -> bool:
    counter = next((name for name in names if normal_name(name) in STEPS), names[-1])
    return counter in row and not any(map(is_number, row))


def _column_names(row: list[str], parsed: ParsedFile) -> list[str]:
    names = [row[0].lstrip("# "), *row[1:]]
    while len(names) > 1 and not names[-1]:
        names.pop()
    if len(names) > 1 and _INDEX.fullmatch(names[0]):
        # The index that pandas writes: the only step that a Keras history has.
        has_step = any(normal_name(name) in STEPS for name in names)
        names[0] = "" if has_step else "step"
    seen: collections.Counter[str] = collections.Counter()
    for at, name in enumerate(names):
        seen[name] += 1
        if name and seen[name] > 1:
            names[at] = f"{name} ({seen[name]})"
            parsed.notes.add("numbered columns that share a name", repr(names[at]))
    return names


def _decimal_marks(
    rows: Iterator[tuple[int, Any]], separator: str, parsed: ParsedFile
) -> dict[str, str]:
    """Each column's decimal mark, from its own cells or else from the other columns'."""
    sure: dict[str, dict[str, str]] = collections.defaultdict(dict)
    unsure: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for line, row in rows:
        for name, cell in row.items():
            if len(marks := cells.decimal_marks(cell)) == 1:
                sure[name].setdefault(marks, f"{cell!r} in line {line}")
            elif marks:
                unsure[name].setdefault("," if "," in cell else ".", f"{cell!r} in line {line}")
    anywhere = {mark: place for column in sure.values() for mark, place in column.items()}
    if len(anywhere) == 2:
        where = " and ".join(anywhere.values())
        if any(len(column) == 2 for column in sure.values()):
            raise Unreadable(f"a column mixes decimal points and commas ({where}). Use one kind")
        parsed.notes.add("some columns have decimal points and some decimal commas", where)
    chosen = {name: next(iter(column)) for name, column in sure.items()}
    for name, column in unsure.items():
        if name in chosen:
            continue
        if len(anywhere) == 1:
            chosen[name] = next(iter(anywhere))
        elif "," not in column and "," not in anywhere and separator != ";":
            chosen[name] = "."
        else:
            raise Unreadable(
                f"{next(iter(column.values()))} may have three decimals or a thousands mark. "
                "Save it with commas between fields, decimal points and no thousands marks"
            )
    return chosen
