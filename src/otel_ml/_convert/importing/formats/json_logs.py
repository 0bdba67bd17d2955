"""JSON lines, and JSON documents that hold a history: `trainer_state.json`, Keras's, a list."""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

from otel_ml._convert.importing.formats import trainer
from otel_ml._convert.importing.formats.open_log import OpenLog
from otel_ml._convert.importing.formats.protocol import LogFormat, LogReader
from otel_ml._convert.importing.formats.rows import Rows, like_a_metric
from otel_ml._convert.importing.lines import is_blank
from otel_ml._convert.importing.points import NotALog, Notes, ParsedFile, Unreadable
from otel_ml._model.nesting import flatten

_MAX_DOCUMENT_CHARS = 256 << 20
_SURE_STEPS = ("step", "globalstep", "iteration", "epoch")
_OPENS_JSON = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|$))')
_BETWEEN = re.compile(r"[\s,]*")
_LAST_COMMA = re.compile(r",(\s{0,200}[]}])")
_DECODER = json.JSONDecoder(strict=False)


def _parse(line: str) -> Any:
    """The object or list that `line` is, or None."""
    line, value = line.strip().removesuffix(","), None
    try:
        value = _DECODER.decode(line)
    except (ValueError, RecursionError):
        with contextlib.suppress(ValueError, RecursionError):
            value = _DECODER.decode(_LAST_COMMA.sub(r"\1", line))
    return value if isinstance(value, dict | list) else None


class JsonFormat(LogFormat):
    name = "JSON"
    extensions = (".json", ".jsonl", ".ndjson")

    def reader_for(self, log: OpenLog) -> LogReader | None:
        lines, has_extension = log.filled_head, self.claims(log.file_name)
        objects = sum(line[:1] == "{" and _parse(line) is not None for line in lines)
        if has_extension and not objects and _opens_document(lines[0]):
            return JsonDocumentReader(log.parsed)
        if has_extension or 2 * objects > len(lines):
            return JsonLinesReader(log.parsed)
        return None


def _opens_document(line: str) -> bool:
    return bool(_OPENS_JSON.match(line)) and line.strip()[-1] in "{[," and _parse(line) is None


class JsonLinesReader(LogReader):
    def __init__(self, parsed: ParsedFile) -> None:
        self._parsed = parsed
        self._records = _JsonRecords(parsed)

    def read(self, log: OpenLog) -> int | None:
        for number, line in log.new_lines():
            self._line(line, number)
            # Data sets come as JSON lines too, and are large.
            if number % 1000 == 0 and not log.named:
                self._records.refuse_data_set()
        # A whole value needs no line end to be complete. Its line end is counted when it comes.
        if _parse(log.lines.rest) is not None:
            self._line(log.lines.take_rest(), log.lines.number)
            log.lines.number -= 1
        return log.lines_offset()

    def check(self, log: OpenLog) -> None:
        if log.named:
            return
        self._records.refuse_data_set()
        if log.path.lower().endswith(".json") and self._records.rows.axis not in _SURE_STEPS:
            self._records.refuse_lone_object()

    def _line(self, line: str, number: int) -> None:
        if (value := _parse(line)) is not None:
            self._records.add(value, f"line {number}")
        elif not is_blank(line) and line.strip() not in "[]":
            self._parsed.notes.add("skipped lines that are not JSON", f"line {number}")


class JsonDocumentReader(LogReader):
    """One value or several, each on any number of lines. It reads the whole file each time."""

    def __init__(self, parsed: ParsedFile) -> None:
        self._parsed = parsed
        self._records = _JsonRecords(parsed)

    def read(self, log: OpenLog) -> None:
        lines, chars = [], 0
        for _, line in log.new_lines():
            lines.append(line)
            if (chars := chars + len(line)) > _MAX_DOCUMENT_CHARS:
                limit = _MAX_DOCUMENT_CHARS >> 20
                raise Unreadable(f"it is over {limit} MiB; write it as JSON lines")
        self._document([*lines, log.lines.take_rest()])

    def check(self, log: OpenLog) -> None:
        if not log.named:
            self._records.refuse_lone_object()
            self._records.refuse_data_set()

    def _document(self, lines: Sequence[str]) -> None:
        text, at, line = "\n".join("" if is_blank(line) else line for line in lines), 0, 1
        text = _LAST_COMMA.sub(r"\1", text)
        while (gap := _BETWEEN.match(text, at)) and gap.end() < len(text):
            try:
                value, end = _DECODER.raw_decode(text, gap.end())
            except (ValueError, RecursionError) as error:
                if not self._records.count:
                    raise Unreadable(f"it is not valid JSON: {error}") from None
                self._parsed.notes.add("skipped the rest, which is not valid JSON", str(error))
                return
            self._records.add(value, f"line {line + gap[0].count(chr(10))}")
            line, at = line + text.count("\n", at, end), end


class _JsonRecords:
    """Makes rows of the JSON values of one file."""

    def __init__(self, parsed: ParsedFile) -> None:
        self.count = 0
        self.rows = Rows(parsed)
        self._parsed = parsed

    def add(self, value: Any, where: str) -> None:
        if isinstance(value, dict):
            if (history := trainer.history_in(value, self._parsed)) is not None:
                value = history
            else:
                value = _history(value, self._parsed.notes) or value
        many = isinstance(value, list)
        for number, record in enumerate(value if many else [value], 1):
            place = f"entry {number}" if many else where
            if isinstance(record, dict):
                self.count += 1
                config = record.pop("config") if isinstance(record.get("config"), dict) else None
                self.rows.add(flatten(record), place, config=config)
            else:
                self._parsed.notes.add("skipped JSON values that are not objects", place)

    def refuse_lone_object(self) -> None:
        if self.count == 1 and self._parsed.kind == JsonFormat.name:
            raise NotALog("it is one JSON object, and no history")

    def refuse_data_set(self) -> None:
        if self.rows.has_steps or not self.count:
            return
        names = {name for points in self._parsed.parts.values() for name in points.metrics()}
        if not any(map(like_a_metric, names)):
            raise NotALog("it has no step, epoch or loss; name the file itself to import it")


def _history(value: dict[str, Any], notes: Notes) -> list[Any] | None:
    """The rows of `{"history": [{...}]}`, or of `{"loss": [...], "val_loss": [...]}`."""
    if len(value) == 1 or "history" in value:
        inner = value.get("history", next(iter(value.values())))
        if isinstance(inner, list) and inner and isinstance(inner[0], dict):
            return inner
        if isinstance(inner, dict) and "history" in value:
            value = inner
    if value and all(isinstance(column, list) for column in value.values()):
        if len({len(column) for column in value.values() if column}) > 1:
            notes.add("the lists differ in length, so the shorter ones may be at the wrong steps")
        return _by_row(value)
    return None


def _by_row(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{} for _ in range(max(map(len, columns.values())))]
    for name, column in columns.items():
        for row, cell in zip(rows, column, strict=False):
            row[name] = cell
    return rows
