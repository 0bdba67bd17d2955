"""A printed log, read with the user's own regular expressions."""

import re
from collections.abc import Sequence
from typing import Any

from otel_ml._base.errors import ConfigError
from otel_ml._convert.importing.formats import cells
from otel_ml._convert.importing.formats.cells import normal_name
from otel_ml._convert.importing.formats.open_log import OpenLog
from otel_ml._convert.importing.formats.printed_lines import Line, strays
from otel_ml._convert.importing.formats.printed_reports import PrintedReports
from otel_ml._convert.importing.formats.protocol import LogReader
from otel_ml._convert.importing.formats.rows import LABELS, STEPS, TIMES
from otel_ml._convert.importing.options import ImportOptions
from otel_ml._convert.importing.points import NotALog, ParsedFile

_EXAMPLE = r"'step (?P<step>\d+) loss (?P<loss>\S+)'"


def compile_patterns(texts: Sequence[str]) -> list[re.Pattern[str]]:
    """Raises ConfigError."""
    patterns = [_compile(text) for text in dict.fromkeys(texts)]
    groups = {normal_name(group) for pattern in patterns for group in pattern.groupindex}
    if patterns and groups <= {*STEPS, *LABELS}:
        raise ConfigError(
            f"No --pattern has a group for a value. Name one after its metric, as in {_EXAMPLE}."
        )
    return patterns


def _compile(text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        fix = "Name a group with (?P<loss>...), and put \\ before a bracket that is text"
        if "group name" in str(error):
            fix = (
                "A group's name has letters, digits and _, and is used once. For other names, "
                "write (?P<name>val/loss) (?P<value>\\S+), or repeat --pattern"
            )
        raise ConfigError(f"--pattern '{text}' is no regular expression: {error}. {fix}.") from None
    if not pattern.groupindex:
        raise ConfigError(f"--pattern '{text}' has no named group. Name them as in {_EXAMPLE}.")
    if "name" in pattern.groupindex and "value" not in pattern.groupindex:
        raise ConfigError(f"--pattern '{text}' has a group 'name', so it needs a group 'value'.")
    return pattern


class PatternReader(LogReader):
    """Every match of every pattern on a line goes into one row, until a group comes again."""

    def __init__(self, parsed: ParsedFile, options: ImportOptions) -> None:
        self._parsed, self._options = parsed, options
        self._reports = PrintedReports(parsed, options)
        self._unmatched = dict.fromkeys(options.patterns)

    def read(self, log: OpenLog) -> int | None:
        for line in self._reports.lines(log.new_lines()):
            self._line(line)
        if log.final and not self._parsed.is_empty():
            for pattern in self._unmatched:
                self._parsed.notes.add(f"--pattern '{pattern.pattern}' matches no line")
            self._reports.note_unmatched()
        return log.lines_offset()

    def check(self, log: OpenLog) -> None:
        if len(self._unmatched) == len(self._options.patterns):
            raise NotALog(self._parsed.notes.after("no line matches --pattern"))

    def _line(self, line: Line) -> None:
        matches = [m for pattern in self._options.patterns for m in pattern.finditer(line.text)]
        matches = sorted((m for m in matches if any(m.groupdict().values())), key=re.Match.start)
        if not matches:
            self._reports.leave_line(line, line.body)
            return
        texts: dict[str, str] = {}
        taken: set[tuple[int, int]] = set()
        for match in matches:
            self._unmatched.pop(match.re, None)
            # Two patterns may find the same text, such as the step.
            found = {name: span for name, span in _groups(match).items() if span not in taken}
            taken.update(found.values())
            if found.keys() & texts.keys():
                self._row(line, texts)
                texts = {}
            texts |= {name: line.text[start:end].strip() for name, (start, end) in found.items()}
        self._row(line, texts)
        rest = line.text
        for start, end in (match.span(name) for match in matches for name in match.re.groupindex):
            rest = rest[:start] + "#" * (end - start) + rest[end:] if start >= 0 else rest
        self._reports.leave_numbers(line, strays(Line.of(rest, line.number).body))

    def _row(self, line: Line, texts: dict[str, str]) -> None:
        counters, row, unwanted = {}, dict[str, Any](), []
        for name, text in texts.items():
            role = normal_name(name)
            if role in STEPS:
                counters[role] = text
            elif role in LABELS or (role in TIMES and (cells.time_ns(text) or role != "time")):
                row[name] = text
            elif self._options.wanted and not self._reports.is_wanted(name):
                self._reports.leave_name(line, name)
                unwanted.append(name)
            elif not cells.is_number(text):
                what = f"skipped values of {name!r:.60} that are no numbers"
                self._parsed.notes.add(what, f"{text!r:.40} in {line.where}", line.text)
            else:
                self._reports.put(row, name, text, line)
        self._reports.add(line, counters, row, unwanted)


def _groups(match: re.Match[str]) -> dict[str, tuple[int, int]]:
    """Where each value is, by its name. A group `name` names the group `value`."""
    spans = {name: match.span(name) for name, text in match.groupdict().items() if text is not None}
    if "name" in spans:
        del spans["name"]
        if "value" in spans:
            spans[match["name"].strip()] = spans.pop("value")
    return spans
