"""The table of stacks: a row for each sample, each pause, and each thread of a dump."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from otel_ml._base.health import log
from otel_ml._base.text import safe
from otel_ml._format.stack_windows import StackDictionary, StackWindow
from otel_ml._model.code_roots import CodeRoots
from otel_ml._model.stacks import Stack
from otel_ml._read import arrow, stack_records
from otel_ml._read.arrow import INT, TIME, Array, Columns
from otel_ml._read.catalogue import Numbering
from otel_ml._read.scope import Scope
from otel_ml._read.stack_records import MALFORMED, StoredDump, frame_of, own_frame
from otel_ml._read.tables import WHO, whose

_NULL = -1
# For each stack of one dictionary, its number in `_StackTexts`.
_RowStacks = dict[int | None, int]


class _RowGroup(NamedTuple):
    """What some consecutive rows have in common. Texts are numbers of labels, and -1 is null."""

    rows: int
    stream: int
    kind: int
    thread: int = _NULL
    training: bool = False
    worker: int = _NULL
    generation: int = _NULL
    pauses: int = _NULL


class _StackTexts:
    """Numbers the distinct stacks. Each has its text, and the line of the user's own code."""

    def __init__(self) -> None:
        self.texts: Numbering[str] = Numbering()
        self._codes: dict[tuple[int, str | None], int] = {}
        self._numbers: dict[tuple[CodeRoots, Stack], int] = {}

    def number(self, roots: CodeRoots, stack: Stack | None) -> int:
        if not stack:
            return _NULL
        if (number := self._numbers.get((roots, stack))) is None:
            frames = tuple(frame_of(roots, line) for line in stack)
            own = own_frame(frames)
            key = self.texts.id_of("\n".join(map(str, frames))), str(own) if own else None
            number = self._numbers[roots, stack] = self._codes.setdefault(key, len(self._codes))
        return number

    def columns(self, numbers: Array) -> dict[str, Any]:
        # The last entry serves the rows that have no stack.
        texts, codes = zip(*self._codes, (0, None), strict=True)
        positions = np.array(texts, np.int32)[numbers]
        # An hour of one rank would take half a gigabyte if each row had a copy of its text.
        stack = pa.DictionaryArray.from_arrays(
            arrow.numbers(positions, None, numbers != _NULL), _long_texts(self.texts.items)
        )
        return {"code": arrow.lookup(codes, numbers % len(codes)), "stack": stack}


class _StackRows:
    def __init__(self) -> None:
        self._labels: Numbering[str] = Numbering()
        self._texts = _StackTexts()
        self._groups: list[_RowGroup] = []
        self._pieces: dict[str, list[Any]] = collections.defaultdict(list)

    def add_run(self, records: Sequence[tuple[int, int, StackWindow | StoredDump]]) -> None:
        """Takes all the records of one run, each after its stream and time."""
        roots = CodeRoots()
        dictionaries = collections.defaultdict[tuple[int, int], StackDictionary](StackDictionary)
        for stream, _, record in records:
            if isinstance(record, StackWindow):
                dictionaries[stream, record.dictionary].add(record)
                roots = record.roots or roots
        numbers = collections.defaultdict[tuple[int, int], _RowStacks](lambda: {None: _NULL})
        for stream, time_ns, record in records:
            if isinstance(record, StoredDump):
                self._add_dump(stream, time_ns, record, roots)
                continue
            key = stream, record.dictionary
            known = numbers[key]
            for stack in (*record.stacks, *record.paused_at):
                if stack is not None and stack not in known:
                    known[stack] = self._texts.number(roots, dictionaries[key].stack(stack))
            self._add_window(stream, time_ns, record, known)

    def _add_window(
        self, stream: int, time_ns: int, window: StackWindow, known: _RowStacks
    ) -> None:
        if stacks := [known[one] for one in window.stacks]:
            weights_ns = np.array(window.milliseconds, np.int64) * 1_000_000
            times = time_ns - weights_ns.sum() + weights_ns.cumsum()
            kind, thread = self._label("sample"), self._label(window.thread)
            group = _RowGroup(len(stacks), stream, kind, thread, training=True)
            self._add(group, times, window.steps, weights_ns, stacks)
        for pause, stack in zip(window.pauses, window.paused_at, strict=True):
            group = _RowGroup(
                1, stream, self._label("gc"), generation=pause.generation, pauses=pause.collections
            )
            self._add(group, [pause.end_ns], [pause.step], [pause.duration_ns], [known[stack]])

    def _add_dump(self, stream: int, time_ns: int, dump: StoredDump, roots: CodeRoots) -> None:
        for thread in dump.threads:
            group = _RowGroup(
                rows=1,
                stream=stream,
                kind=self._label(dump.reason),
                thread=self._label(thread.name),
                training=thread.is_training,
                worker=self._label(dump.worker),
            )
            stack = self._texts.number(roots, tuple(thread.frames))
            self._add(group, [time_ns], [dump.step], [_NULL], [stack])

    def _add(
        self, group: _RowGroup, times: Any, steps: Sequence[int | None], ns: Any, stacks: Any
    ) -> None:
        self._groups.append(group)
        columns = {"time": times, "ns": ns, "stack": stacks}
        columns["step"] = [step or 0 for step in steps]
        columns["has_step"] = [step is not None for step in steps]
        for name, values in columns.items():
            self._pieces[name].append(np.asarray(values, np.int64))

    def _label(self, text: str | None) -> int:
        return _NULL if text is None else self._labels.id_of(safe(text))

    def _columns(self, stream_places: Array) -> Columns:
        groups = np.array(self._groups, np.int64).reshape(-1, len(_RowGroup._fields)).T
        data = dict(zip(_RowGroup._fields, np.repeat(groups, groups[0], axis=1), strict=True))
        for name in ("time", "ns", "stack", "step", "has_step"):
            data[name] = np.concatenate([np.empty(0, np.int64), *self._pieces[name]])
        return arrow.take(data, np.lexsort((stream_places[data["stream"]], data["time"])))

    def table(self, scope: Scope) -> Any:
        data, labels = self._columns(scope.stream_places), [*self._labels.items, None]

        def text(name: str) -> Any:
            return arrow.lookup(labels, data[name] % len(labels))

        def number(name: str) -> Any:
            return arrow.numbers(data[name], INT, data[name] != _NULL)

        training = np.packbits(data["training"] == 1, bitorder="little")
        columns = {
            **whose(scope, data["stream"], (*WHO, "host")),
            "time": arrow.numbers(data["time"], TIME),
            "step": arrow.numbers(data["step"], INT, data["has_step"] > 0),
            "kind": text("kind"),
            "thread": text("thread"),
            "training": pa.Array.from_buffers(
                pa.bool_(), len(data["time"]), [None, pa.py_buffer(training)]
            ),
            "worker": text("worker"),
            "seconds": arrow.numbers(data["ns"] / 1e9, None, data["ns"] != _NULL),
            "generation": number("generation"),
            "pauses": number("pauses"),
        }
        return arrow.from_arrays(columns | self._texts.columns(data["stack"]))


def table(scope: Scope) -> Any:
    stored = scope.store.table("stacks", scope.selected)
    streams, times = (arrow.to_numpy(stored[name]).tolist() for name in ("stream", "time"))
    names, bodies = stored["name"].to_pylist(), stored["body"].to_pylist()
    # By run and not by writer: a dump from another process needs the roots that the rank wrote.
    rows_of_run = collections.defaultdict(list)
    for row in sorted(range(len(times)), key=times.__getitem__):
        stream = scope.streams[streams[row]]
        rows_of_run[stream.experiment, stream.trial, stream.run].append(row)

    found, malformed = _StackRows(), []
    for rows in rows_of_run.values():
        records = []
        for row in rows:
            try:
                record = stack_records.parse(names[row], bodies[row], times[row])
                records.append((streams[row], times[row], record))
            except MALFORMED as error:
                malformed.append(f"{type(error).__name__}: {error}")
        found.add_run(records)
    if malformed:
        log.warning(
            "otel_ml: %d of the records of stacks cannot be read, and are left out (%.200s).",
            *(len(malformed), malformed[0]),
        )
    return found.table(scope)


def _long_texts(texts: Sequence[str]) -> Any:
    """Unlike `arrow.column`, it may hold more than 2 GiB."""
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(texts), buffers)
