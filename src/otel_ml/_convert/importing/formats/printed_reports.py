"""Where a printed log's values go, and what is said of those that are left out."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from otel_ml._convert.importing.formats import cells
from otel_ml._convert.importing.formats.cells import normal_name
from otel_ml._convert.importing.formats.printed_lines import Line, Stray, form_of, strays
from otel_ml._convert.importing.formats.rows import STEPS, Rows
from otel_ml._convert.importing.notes import excerpt
from otel_ml._convert.importing.options import ImportOptions
from otel_ml._convert.importing.points import ParsedFile

_MAX_LINE_CHARS = 100_000
_DECIMAL_POINT = re.compile(r"(?<![\w.])\d+\.\d+(?![\d.])")


class PrintedReports:
    def __init__(self, parsed: ParsedFile, options: ImportOptions) -> None:
        self._parsed, self._notes, self._options = parsed, parsed.notes, options
        self._rows: dict[int, Rows] = {}
        self.heading: dict[str, Any] = {}  # As from "Epoch 3/10" on a line of its own.
        self._matched: set[str] = set()  # Of the names given with --metric.
        self._forms: set[str] = set()

    def lines(self, numbered: Iterable[tuple[int, str]]) -> Iterable[Line]:
        for number, text in numbered:
            if len(text) > _MAX_LINE_CHARS:
                what = f"skipped lines of over {_MAX_LINE_CHARS:,} characters"
                self._notes.add(what, f"line {number}", text)
            elif text:
                yield Line.of(text, number)

    @contextlib.contextmanager
    def under(self, heading: dict[str, Any]) -> Iterator[None]:
        """For a line that was held back, with the heading that it stood under."""
        now, self.heading = self.heading, heading
        yield
        self.heading = now

    def is_wanted(self, *spellings: str) -> bool:
        self._matched.update(wanted := self._options.asking_for(*spellings))
        return bool(wanted)

    def note_unmatched(self) -> None:
        for wanted in self._options.wanted:
            if wanted not in self._matched:
                self._notes.add(f"--metric {wanted!r} matches no name")

    def put(self, row: dict[str, Any], name: str, text: str, line: Line) -> bool:
        """Put a printed number into `row`, or say why not."""
        marks = cells.decimal_marks(text) if "," in text else "."
        # A decimal point elsewhere on the line shows that `12,345` has a thousands mark.
        if len(marks) == 2 and _DECIMAL_POINT.search(line.body):
            marks = "."
        if len(marks) != 1 or (value := cells.number(text, marks)) is None:
            what = f"skipped values of {name!r:.60} that could be read in two ways or none"
            self._notes.add(what, f"{text!r:.40} in {line.where}")
        elif name in row:
            self._notes.add(f"skipped a second {name!r:.60} on one line", line.where, line.text)
        else:
            row[name] = value
            return True
        return False

    def add(
        self, line: Line, counters: dict[str, Any], row: dict[str, Any], unwanted: Sequence[str]
    ) -> None:
        """`counters` has normal names. Without a `row`, they hold for the lines below."""
        counters = dict(counters)
        # A batch number alone says nothing of how far the run is.
        if "batch" in counters and ("epoch" in counters or "epoch" in self.heading):
            batch = counters.pop("batch")
            if row:
                self.leave_numbers(line, [Stray("batch", f"batch {batch}")])
        if "epoch" in counters or not self.heading.keys() - counters.keys():
            self.heading = dict(counters) or self.heading
        else:
            self.heading |= counters
        if not unwanted and all(normal_name(name) in STEPS for name in row):
            return
        carried = self.heading if "epoch" not in row else {}
        if counters:
            carried = {"epoch": carried["epoch"]} if "epoch" in carried else {}
        # Ranks print out of step with each other, which would look like restarts.
        if (rows := self._rows.get(line.rank)) is None:
            part = f"rank={line.rank}" if line.rank else ""
            rows = self._rows[line.rank] = Rows(self._parsed, part=part, is_printed=True)
        row = {**carried, **counters, **row, **dict.fromkeys(unwanted, 0.0)}
        rows.add(row, line.where, line.time_ns, unwanted=unwanted)

    def leave_name(self, line: Line, name: str) -> None:
        what = "left out names that do not look like curves; --metric NAME or --pattern takes one"
        if self._options.wanted:
            what = "left out names that --metric does not ask for"
        self._notes.add_name(what, line.where, name, line.text)

    def leave_numbers(self, line: Line, numbers: Iterable[Stray]) -> None:
        what = "left out numbers beside a step or a metric; --pattern takes any"
        for stray in numbers:
            shown = repr(" ".join(stray.text.split()))
            self._notes.add_name(what, line.where, stray.name, line.text, shown=shown)

    def leave_line(self, line: Line, rest: str) -> None:
        """`rest` is the part of the line that nothing else accounts for."""
        if next(strays(rest), None):
            form = form_of(line.body)
            # Only the first of a form is shown, and quoting every line would be slow.
            shown = "" if form in self._forms else f"{excerpt(line.text)} in {line.where}"
            if len(self._forms) < 10_000:
                self._forms.add(form)
            what = "left out lines with numbers, of these forms; --pattern takes any"
            self._notes.add_name(what, line.where, form, shown=shown)
