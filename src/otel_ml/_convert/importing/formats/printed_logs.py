"""What a job printed: `name=value` and `name: value` among other text."""

import re
from typing import Any

from otel_ml._convert.importing.formats import cells, printed_settings
from otel_ml._convert.importing.formats.cells import normal_name
from otel_ml._convert.importing.formats.open_log import OpenLog
from otel_ml._convert.importing.formats.patterns import PatternReader
from otel_ml._convert.importing.formats.printed_lines import (
    Fields,
    LineSplitter,
    Pair,
    Stray,
    strays,
)
from otel_ml._convert.importing.formats.printed_reports import PrintedReports
from otel_ml._convert.importing.formats.protocol import LogFormat, LogReader
from otel_ml._convert.importing.formats.rows import STEPS, like_a_metric
from otel_ml._convert.importing.options import ImportOptions
from otel_ml._convert.importing.points import NotALog, ParsedFile

_CLOCKS = ("timestamp", "time", "ts", "walltime")
_OTHER_FILE_NAMES = re.compile(r"(?i)(\.(err|log\.[\d_.-]+|[oe]\d+)|^(stdout|stderr|log))(\.gz)?$")


class PrintedFormat(LogFormat):
    name = "text"
    extensions = (".log", ".txt", ".out")

    def claims(self, file_name: str) -> bool:
        return super().claims(file_name) or bool(_OTHER_FILE_NAMES.search(file_name))

    def reader_for(self, log: OpenLog) -> LogReader:
        reader = PatternReader if log.options.patterns else PrintedReader
        return reader(log.parsed, log.options)


class PrintedReader(LogReader):
    """Once training has begun, each line is judged by what came before it alone."""

    def __init__(self, parsed: ParsedFile, options: ImportOptions) -> None:
        self._parsed, self._wanted = parsed, options.wanted
        self._splitter = LineSplitter(options)
        self._reports = PrintedReports(parsed, options)
        self._settings = printed_settings.SettingsFilter(parsed, self._reports, self._report)
        self._taken: set[str] = set()
        self._looks_like_training = bool(options.wanted)

    def read(self, log: OpenLog) -> int | None:
        for line in self._reports.lines(log.new_lines()):
            fields = self._splitter.split(line)
            if self._is_asked_for(fields):
                self._settings.begin()
                self._report(fields)
            else:
                self._settings.add(fields)
        self._settings.pause(final=log.final)
        if log.final and self._taken:
            self._reports.note_unmatched()
        return log.lines_offset()

    def check(self, log: OpenLog) -> None:
        notes = self._parsed.notes
        if self._wanted and not self._taken:
            raise NotALog(notes.after("no name given with --metric has a value"))
        if not (self._taken and (self._looks_like_training or log.named)):
            why = "no line looks like a metric"
            if self._taken or not notes.lines():
                why += "; --metric NAME or --pattern takes one"
            raise NotALog(notes.after(why))

    def _is_asked_for(self, fields: Fields) -> bool:
        if not self._wanted or "Namespace(" in fields.line.body:
            return False
        return any(self._reports.is_wanted(pair.name, pair.given) for pair in fields.numbers)

    def _report(self, fields: Fields) -> None:
        line, has_step = fields.line, bool(fields.counters)
        numbers = [pair for pair in fields.pairs if pair.number and not self._is_address(pair)]
        names_a_metric = any(like_a_metric(pair.given) for pair in numbers)
        takes_all = has_step or names_a_metric
        is_measured = not takes_all and printed_settings.is_measurement(fields, numbers)
        if not self._looks_like_training:
            has_fraction = has_step and any(not pair.number.isdigit() for pair in numbers)
            is_plain = printed_settings.has_only_pairs(fields, numbers)
            self._looks_like_training = names_a_metric or has_fraction or is_plain
        row: dict[str, Any] = {}
        left, unwanted, has_values = [], [], False
        for pair in fields.pairs:
            given = pair.given
            known = pair.name in self._taken or self._reports.is_wanted(pair.name, given)
            is_curve = takes_all or (pair.has_equals and is_measured)
            if not pair.number:
                if known or (like_a_metric(given) and not self._wanted):
                    what = f"skipped values of {pair.name!r:.60} that are no numbers"
                    self._parsed.notes.add(what, f"{pair.other!r} in {line.where}")
            elif normal_name(given) in STEPS or (given in _CLOCKS and cells.time_ns(pair.number)):
                row[given.lower()] = pair.number
            elif self._is_address(pair):
                left.append(Stray(given, f"{given}:{pair.number}"))
            elif known or (is_curve and not self._wanted):
                if self._reports.put(row, pair.name, pair.number, line):
                    self._taken.add(pair.name)
                    has_values = True
            else:
                self._reports.leave_name(line, pair.name)
                if is_curve:
                    unwanted.append(pair.name)
        self._reports.add(line, fields.counters, row if has_values or unwanted else {}, unwanted)
        if has_values or has_step:
            self._reports.leave_numbers(line, [*left, *strays(fields.rest)])
        else:
            self._reports.leave_line(line, line.body if left or row else fields.rest)

    def _is_address(self, pair: Pair) -> bool:
        """As in `cuda:0` and `train.py:12`."""
        if not (pair.is_tight and pair.number.isdigit()) or normal_name(pair.given) in STEPS:
            return False
        name = pair.given
        is_ours = like_a_metric(name) or name in self._taken or self._reports.is_wanted(name)
        return name.endswith(".py") or not is_ours
