"""JSON lines, and JSON documents that hold a history: `trainer_state.json`, Keras's, a list."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from otel_ml._convert.importing.points import Notes, ParsedFile, Unreadable
from otel_ml._convert.importing.rows import Rows
from otel_ml._model.nesting import flatten

_TRAINER_PARAMS = ("max_steps", "num_train_epochs", "train_batch_size")
_BETWEEN = re.compile(r"[\s,]*")
_COMMENT = re.compile(r"\s*(//|#|```|$)")
_LAST_COMMA = re.compile(r",(\s{0,200}[]}])")
_DECODER = json.JSONDecoder(strict=False)


def parse(line: str) -> Any:
    """The object or list that `line` is, or None."""
    line, value = line.strip().removesuffix(","), None
    try:
        value = _DECODER.decode(line)
    except (ValueError, RecursionError):
        with contextlib.suppress(ValueError, RecursionError):
            value = _DECODER.decode(_LAST_COMMA.sub(r"\1", line))
    return value if isinstance(value, dict | list) else None


def is_blank(line: str) -> bool:
    return bool(_COMMENT.match(line))


class JsonReader:
    def __init__(self, reading: ParsedFile) -> None:
        reading.kind = "JSON"
        self.records = 0
        self.rows = Rows(reading)
        self._reading = reading

    def line(self, line: str, number: int) -> None:
        if (value := parse(line)) is not None:
            self._value(value, f"line {number}")
        elif not is_blank(line) and line.strip() not in "[]":
            self._reading.notes.add("skipped lines that are not JSON", f"line {number}")

    def document(self, lines: Sequence[str]) -> None:
        """One value or several, each on any number of lines."""
        text, at, line = "\n".join("" if is_blank(line) else line for line in lines), 0, 1
        text = _LAST_COMMA.sub(r"\1", text)
        while (gap := _BETWEEN.match(text, at)) and gap.end() < len(text):
            try:
                value, end = _DECODER.raw_decode(text, gap.end())
            except (ValueError, RecursionError) as error:
                if not self.records:
                    raise Unreadable(f"it is not valid JSON: {error}") from None
                self._reading.notes.add("skipped the rest, which is not valid JSON", str(error))
                return
            self._value(value, f"line {line + gap[0].count(chr(10))}")
            line, at = line + text.count("\n", at, end), end

    def _value(self, value: Any, where: str) -> None:
        if isinstance(value, dict) and isinstance(value.get("log_history"), list):
            self._reading.kind = "Trainer"
            params = {name: value[name] for name in _TRAINER_PARAMS if value.get(name) is not None}
            tuned = value.get("trial_params")
            self._reading.part().params = params | (tuned if isinstance(tuned, dict) else {})
            value = value["log_history"]
        elif isinstance(value, dict):
            value = _history(value, self._reading.notes) or value
        many = isinstance(value, list)
        for number, record in enumerate(value if many else [value], 1):
            place = f"entry {number}" if many else where
            if isinstance(record, dict):
                self.records += 1
                config = record.pop("config") if isinstance(record.get("config"), dict) else None
                self.rows.add(flatten(record), place, config=config)
            else:
                self._reading.notes.add("skipped JSON values that are not objects", place)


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
        return list(_by_row(value))
    return None


def _by_row(columns: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{} for _ in range(max(map(len, columns.values())))]
    for name, column in columns.items():
        for row, cell in zip(rows, column, strict=False):
            row[name] = cell
    return iter(rows)
