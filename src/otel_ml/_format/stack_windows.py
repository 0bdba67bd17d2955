"""The body of a StackSamples record: one window of samples and pauses.

    dictionary  the number of the dictionary that the window adds to and refers to
    thread      the name of the sampled thread
    roots       [project, package, [library, ...]], in a dictionary's first window and on a change
    files       [first, [path, ...]]
    frames      [first, [[file, line, function], ...]], with a 1 after a generator's function
    stacks      [first, [[back, frame], ...]]: `frame`, called from the stack `back` places before
                this one, or from none if that is 0
    samples     [[stack, ...], [milliseconds, ...], [step less the last step before it, ...]]
    pauses      [[microseconds from its end to the record's time, microseconds, generation, step,
                collections], ...]
    paused_at   [stack or null, ...], one for each pause, if any has a stack

The last sample is at the record's time, and each has the milliseconds since the one before. `first`
is the number of the first entry that the window adds, so a reader that lacks a window knows which
entries it lacks. All but the first two fields are JSON text, which is many times quicker to encode
than OTLP's arrays, and are left out when empty.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from otel_ml._base import limits
from otel_ml._model.code_roots import CodeRoots
from otel_ml._model.stacks import CodeLine, GcPause, PauseWithStack, Stack

# Far more than is ever written. It bounds the work that a damaged record can cause.
_MAX_DEPTH = 1000
_MAX_US = 10**15

_Value = TypeVar("_Value")
_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class StackSample(NamedTuple):
    stack: Stack
    milliseconds: int
    step: int | None


class _Entries:
    """One list of a dictionary, as it is written."""

    def __init__(self) -> None:
        self.numbers: dict[Any, int] = {}
        self.unwritten: list[Any] = []

    def add(self, key: Any, entry: Any) -> int:
        number = self.numbers[key] = len(self.numbers)
        self.unwritten.append(entry)
        return number

    def take(self) -> list[Any]:
        entries, self.unwritten = self.unwritten, []
        return [len(self.numbers) - len(entries), entries]


class WindowEncoder:
    """Writes the windows of one dictionary."""

    def __init__(self, dictionary: int) -> None:
        self._dictionary = dictionary
        self._files, self._frames, self._stacks = _Entries(), _Entries(), _Entries()
        self._whole_stacks: dict[Stack, int] = {}
        self._roots: CodeRoots | None = None

    def body(
        self,
        time_ns: int,
        *,
        thread: str,
        roots: CodeRoots,
        samples: Sequence[StackSample],
        pauses: Sequence[PauseWithStack],
    ) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if samples:
            stacks, milliseconds, steps = zip(*samples, strict=True)
            fields["samples"] = [list(map(self._stack, stacks)), milliseconds, _differences(steps)]
        if any(stack for _, stack in pauses):
            fields["paused_at"] = [self._stack(stack) if stack else None for _, stack in pauses]
        if fields and roots != self._roots:
            fields["roots"] = self._roots = roots
        lists = {"files": self._files, "frames": self._frames, "stacks": self._stacks}
        fields |= {name: entries.take() for name, entries in lists.items() if entries.unwritten}
        if pauses:
            fields["pauses"] = [
                [(time_ns - end_ns) // 1000, duration_ns // 1000, *rest]
                for (end_ns, duration_ns, *rest), _ in pauses
            ]
        texts = {name: _json(value) for name, value in fields.items()}
        return {"dictionary": self._dictionary, "thread": thread, **texts}

    def _stack(self, stack: Stack) -> int:
        if (number := self._whole_stacks.get(stack)) is not None:
            return number
        known, caller = self._stacks.numbers, -1
        for line in stack:
            if (number := known.get((caller, line))) is None:
                back = 0 if caller < 0 else len(known) - caller
                number = self._stacks.add((caller, line), (back, self._frame(line)))
            caller = number
        self._whole_stacks[stack] = caller
        return caller

    def _frame(self, line: CodeLine) -> int:
        if (number := self._frames.numbers.get(line)) is not None:
            return number
        if (file := self._files.numbers.get(line.file)) is None:
            file = self._files.add(line.file, line.file)
        entry = (file, line.line, line.function)
        return self._frames.add(line, (*entry, 1) if line.is_generator else entry)


class StackWindow(NamedTuple):
    """A window as it is read. Its `stacks` and `paused_at` are numbers in its dictionary."""

    dictionary: int
    thread: str
    roots: CodeRoots | None
    new_files: dict[int, str]
    new_frames: dict[int, tuple[int, int, str, bool]]
    new_stacks: dict[int, tuple[int, int]]
    stacks: list[int]
    milliseconds: list[int]
    steps: list[int | None]
    pauses: list[GcPause]
    paused_at: list[int | None]

    @classmethod
    def parse(cls, body: Mapping[str, Any], time_ns: int) -> "StackWindow":
        """Raises ValueError, TypeError, LookupError or RecursionError for a bad body."""

        def field(name: str, default: Any) -> Any:
            return json.loads(body[name]) if name in body else default

        def entries(name: str) -> Iterable[tuple[int, Any]]:
            first, added = field(name, (0, ()))
            return enumerate(added, first)

        stacks, milliseconds, differences = field("samples", ([], [], []))
        if not len(stacks) == len(milliseconds) == len(differences):
            raise ValueError("its samples have columns of different lengths")
        if {*map(type, stacks), *map(type, milliseconds)} - {int}:
            raise TypeError("a sample is not of whole numbers")
        if min(milliseconds, default=0) < 0 or sum(milliseconds) * 1000 > _MAX_US:
            raise ValueError("a sample's time is out of range")
        pauses = [_parse_pause(time_ns, *pause) for pause in field("pauses", ())]
        if len(paused_at := field("paused_at", [None] * len(pauses))) != len(pauses):
            raise ValueError("its pauses and their stacks differ in number")
        return cls(
            dictionary=checked(body["dictionary"], int),
            thread=checked(body["thread"], str),
            roots=_parse_roots(*field("roots", ())) if "roots" in body else None,
            new_files={at: checked(path, str) for at, path in entries("files")},
            new_frames={
                at: (checked(file, int), checked(line, int), checked(function, str), more == [1])
                for at, (file, line, function, *more) in entries("frames")
            },
            new_stacks={
                at: (checked(back, int), checked(frame, int))
                for at, (back, frame) in entries("stacks")
            },
            stacks=list(stacks),
            milliseconds=list(milliseconds),
            steps=_running_sums(differences),
            pauses=pauses,
            paused_at=[None if one is None else checked(one, int) for one in paused_at],
        )


class StackDictionary:
    """Takes the windows of one dictionary in any order, and any of them may be missing."""

    def __init__(self) -> None:
        self._files: dict[int, str] = {}
        self._frames: dict[int, tuple[int, int, str, bool]] = {}
        self._stacks: dict[int, tuple[int, int]] = {}
        self._found: dict[int, Stack] = {}

    def add(self, window: StackWindow) -> None:
        self._files |= window.new_files
        self._frames |= window.new_frames
        self._stacks |= window.new_stacks

    def stack(self, number: int) -> Stack | None:
        """None if any part of it was in a window that is missing."""
        unknown: list[tuple[int, CodeLine]] = []
        at: int | None = number
        try:
            while at is not None and at not in self._found and len(unknown) <= _MAX_DEPTH:
                back, frame = self._stacks[at]
                file, line, function, is_generator = self._frames[frame]
                unknown.append((at, CodeLine(self._files[file], line, function, is_generator)))
                at = at - back if back else None
        except KeyError:
            return None
        stack = () if at is None else self._found.get(at, ())
        if len(stack) + len(unknown) > _MAX_DEPTH:
            return None
        for at, innermost in reversed(unknown):
            stack = self._found[at] = (*stack, innermost)
        return stack


def checked(value: Any, kind: type[_Value]) -> _Value:
    if type(value) is not kind:
        raise TypeError(f"a {type(value).__name__} is where a {kind.__name__} should be")
    return value


def checked_step(step: Any) -> int | None:
    return None if step is None else _within(step, limits.STEP_RANGE)


def _within(value: Any, allowed: range) -> int:
    if (number := checked(value, int)) not in allowed:
        raise ValueError("a number is out of range")
    return number


def _parse_roots(project: Any, package: Any, libraries: Any) -> CodeRoots:
    folders = tuple(checked(folder, str) for folder in libraries)
    return CodeRoots(checked(project, str), checked(package, str), folders)


def _parse_pause(
    time_ns: int, before_us: Any, duration_us: Any, generation: Any, step: Any, collections: Any
) -> GcPause:
    return GcPause(
        end_ns=_within(time_ns - 1000 * checked(before_us, int), range(2**63)),
        duration_ns=1000 * _within(duration_us, range(_MAX_US)),
        generation=_within(generation, range(100)),
        step=checked_step(step),
        collections=_within(collections, range(2**63)),
    )


def _differences(steps: Iterable[int | None]) -> list[int | None]:
    last = 0
    differences: list[int | None] = []
    for step in steps:
        differences.append(None if step is None else step - last)
        last = last if step is None else step
    return differences


def _running_sums(differences: Iterable[Any]) -> list[int | None]:
    last = 0
    steps: list[int | None] = []
    for difference in differences:
        last += 0 if difference is None else difference
        steps.append(None if difference is None else last)
    # A sum that was ever a float is one still.
    checked(last, int)
    known = [step for step in steps if step is not None]
    for extreme in (min(known, default=0), max(known, default=0)):
        checked_step(extreme)
    return steps
