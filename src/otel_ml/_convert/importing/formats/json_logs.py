"""JSON lines, and JSON documents that hold a history: `trainer_state.json`, Keras's, a list."""

import collections
import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

from otel_ml._base.text import decode
from otel_ml._convert.importing.formats import cells, trainer
from otel_ml._convert.importing.formats.cells import normal_name
from otel_ml._convert.importing.formats.open_log import OpenLog
from otel_ml._convert.importing.formats.protocol import LogFormat, LogReader
from otel_ml._convert.importing.formats.rows import STEPS, Rows, like_a_metric
from otel_ml._convert.importing.lines import is_blank
from otel_ml._convert.importing.notes import Notes
from otel_ml._convert.importing.points import NotALog, ParsedFile, Unreadable
from otel_ml._model.nesting import flatten

_MAX_DOCUMENT_BYTES = 256 << 20
_PEEK_BYTES, _LARGE_BYTES = 1 << 20, 8 << 20
_MAX_BAD_LINES = 1_000
_KEY = re.compile(r'"([^"\\]{1,100})"\s{0,9}:')
_SURE_STEPS = ("step", "globalstep", "iteration", "epoch")
_OPENS_JSON = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|$))')
_BETWEEN = re.compile(r"[\s,]*")
_LAST_COMMA = re.compile(r",(\s{0,200}[]}])")
_DECODER = json.JSONDecoder(strict=False)


def _parse(line: str, decoder: json.JSONDecoder = _DECODER) -> Any:
    """The object or list that `line` is, or None."""
    line, value = line.strip().removesuffix(","), None
    if not line.startswith(("{", "[")):
        return None
    try:
        value = decoder.decode(line)
    except (ValueError, RecursionError):
        with contextlib.suppress(ValueError, RecursionError):
            value = decoder.decode(_LAST_COMMA.sub(r"\1", line))
    return value


class JsonFormat(LogFormat):
    name = "JSON"
    extensions = (".json", ".jsonl", ".ndjson")

    def reader_for(self, log: OpenLog) -> LogReader | None:
        has_extension = self.claims(log.file_name)
        if has_extension and not log.named and log.size > _LARGE_BYTES:
            _refuse_unless_it_begins_like_a_log(log)
        lines = log.filled_head
        objects = sum(line[:1] == "{" and _parse(line) is not None for line in lines)
        if has_extension and not objects and _opens_document(lines[0]):
            if log.size > _MAX_DOCUMENT_BYTES:
                limit = _MAX_DOCUMENT_BYTES >> 20
                raise Unreadable(f"it is over {limit} MiB; write it as JSON lines")
            return JsonDocumentReader(log.parsed)
        if has_extension or 2 * objects > len(lines):
            return JsonLinesReader(log.parsed)
        return None


def _refuse_unless_it_begins_like_a_log(log: OpenLog) -> None:
    log.file.seek(0)
    keys = set(_KEY.findall(decode(log.file.read(_PEEK_BYTES), errors="replace")))
    if not any(normal_name(key) in STEPS or like_a_metric(key) for key in keys):
        raise NotALog("its first MiB has no step, epoch or loss; name the file itself to import it")


def _opens_document(line: str) -> bool:
    return bool(_OPENS_JSON.match(line)) and line.strip()[-1] in "{[," and _parse(line) is None


class JsonLinesReader(LogReader):
    def __init__(self, parsed: ParsedFile) -> None:
        self._parsed = parsed
        self._records = _JsonRecords(parsed)
        self._bad_lines = 0

    def read(self, log: OpenLog) -> int | None:
        for number, line in log.new_lines():
            self._line(line, number)
            # Data sets come as JSON lines too, and are large.
            if number % 1000 == 0 and not log.named:
                self._records.refuse_data_set()
                if self._bad_lines >= _MAX_BAD_LINES and not self._records.count:
                    raise Unreadable(
                        f"its first {self._bad_lines:,} lines are not JSON; name the file itself "
                        "to read the rest"
                    )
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
        if (value := _parse(line, self._records.decoder)) is not None:
            self._records.add(value, f"line {number}")
        elif not is_blank(line) and line.strip() not in "[]":
            self._bad_lines += 1
            self._parsed.notes.add("skipped lines that are not JSON", f"line {number}", line)


class JsonDocumentReader(LogReader):
    """One value or several, each on any number of lines. It reads the whole file each time."""

    def __init__(self, parsed: ParsedFile) -> None:
        self._parsed = parsed
        self._records = _JsonRecords(parsed)

    def read(self, log: OpenLog) -> None:
        lines = [line for _, line in log.new_lines()]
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
                value, end = self._records.decoder.raw_decode(text, gap.end())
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
        self.decoder = json.JSONDecoder(strict=False, object_pairs_hook=self._object)
        self._parsed = parsed
        self._repeated: list[str] = []  # Keys of the value that was last decoded.

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            counts = collections.Counter(key for key, _ in pairs)
            self._repeated += [key for key, count in counts.items() if count > 1]
        return found

    def add(self, value: Any, where: str) -> None:
        while self._repeated:
            what = "kept only the last value of keys that an object has twice"
            self._parsed.notes.add_name(what, where, self._repeated.pop())
        if isinstance(value, dict):
            if (history := trainer.history_in(value, self._parsed)) is not None:
                value = history
            else:
                value = _history(value, self._parsed.notes, where) or value
        many = isinstance(value, list)
        for number, record in enumerate(value if many else [value], 1):
            place = f"entry {number}" if many else where
            if isinstance(record, dict):
                self.count += 1
                config = record.pop("config") if isinstance(record.get("config"), dict) else None
                self.rows.add(flatten(record), place, config=config)
            else:
                self._parsed.notes.add(
                    "skipped JSON values that are not objects", place, str(record)
                )

    def refuse_lone_object(self) -> None:
        if self.count == 1 and self._parsed.kind == JsonFormat.name:
            raise NotALog("it is one JSON object, and no history")

    def refuse_data_set(self) -> None:
        if self.rows.has_steps or not self.count:
            return
        names = {name for points in self._parsed.parts.values() for name in points.metrics()}
        if not any(map(like_a_metric, names)):
            raise NotALog("it has no step, epoch or loss; name the file itself to import it")


def _history(value: dict[str, Any], notes: Notes, where: str) -> list[Any] | None:
    """The rows of `{"history": [{...}]}`, or of `{"loss": [...], "val_loss": [...]}`."""
    rows, beside = None, {}
    if len(value) == 1 or "history" in value:
        key = "history" if "history" in value else next(iter(value))
        inner, others = value[key], {k: v for k, v in value.items() if k != key}
        if isinstance(inner, list) and inner and isinstance(inner[0], dict):
            rows, beside = inner, others
        elif isinstance(inner, dict) and key == "history":
            value, beside = inner, others
    if rows is None:
        columns = {name: column for name, column in value.items() if isinstance(column, list)}
        if not columns or (len(columns) < len(value) and not _is_history(value, columns)):
            return None
        if len({len(column) for column in columns.values() if column}) > 1:
            notes.add("the lists differ in length, so the shorter ones may be at the wrong steps")
        rows, beside = _by_row(columns), beside | {k: value[k] for k in value if k not in columns}
    for name, cell in flatten(beside).items():
        if cell is not None and (not isinstance(cell, str) or cells.number(cell) is not None):
            notes.add_name("skipped keys beside the history", where, name)
    return rows


def _is_history(value: dict[str, Any], columns: dict[str, list[Any]]) -> bool:
    """Whether lists beside single values are the curves, and not one row's per-class results."""
    singles = {normal_name(name) for name in value if name not in columns}
    is_row = not singles.isdisjoint(set(STEPS) - {"steps", "epochs"}) or "loss" in singles
    return not is_row and any("loss" in name.lower() for name in columns)


def _by_row(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{} for _ in range(max(map(len, columns.values())))]
    for name, column in columns.items():
        for row, cell in zip(rows, column, strict=False):
            row[name] = cell
    return rows
