"""Reads the stacks of other threads.

Before Python 3.12, a garbage collection that starts inside `sys._current_frames()` can deadlock
(CPython issue 106883), so collection is off meanwhile. No other thread may run in that time: it
could see the setting, change it or fork. It could also return from a frame that we hold, which
would give a stack that never was, and free that frame's tensors on our thread.

Threads take turns only in Python code. So the work is laid out as lazy iterators of built-ins, and
one built-in call then runs them all.
"""

import collections
import functools
import gc
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from itertools import chain, compress, starmap, takewhile
from types import CodeType, FrameType
from typing import Any

from otel_ml._model.params import encodable
from otel_ml._model.stacks import CodeLine, Stack

OUTER_FRAMES, INNER_FRAMES = 64, 191
LEFT_OUT = CodeLine("<left out>", 0, "...")

_CALLER, _CODE, _OFFSET = map(operator.attrgetter, ("f_back", "f_code", "f_lasti"))


class StackReader:
    """Keeps no frame, and no code object either: `torch.compile` frees memory when one dies."""

    def __init__(self) -> None:
        self._known: dict[int, _LinesOfCode] = {}

    def stack_of(self, thread_id: int) -> Stack:
        """Empty if there is no such thread."""
        frames: list[FrameType] = []
        codes: list[CodeType] = []
        offsets: list[int] = []
        innermost = map(operator.methodcaller("get", thread_id), _later(sys._current_frames))
        # `frames` grows as it is walked.
        outwards = takewhile(bool, chain(innermost, map(_CALLER, frames)))
        _run_at_once(
            _later(frames.extend, outwards),
            _later(codes.extend, map(_CODE, frames)),
            _later(offsets.extend, map(_OFFSET, frames)),
            _later(frames.clear),
        )
        known = self._known
        lines = [
            (known.get(id(code)) or self._learn(code))[offset]
            for code, offset in zip(codes, offsets, strict=True)
        ]
        if len(lines) > OUTER_FRAMES + INNER_FRAMES + 1:
            lines[INNER_FRAMES:-OUTER_FRAMES] = [LEFT_OUT]
        lines.reverse()
        return tuple(lines)

    def _learn(self, code: CodeType) -> "_LinesOfCode":
        # Other code may get the same id. A built-in forgets it, as that runs on the user's thread.
        forget = functools.partial(self._known.pop, id(code))
        lines = self._known[id(code)] = _LinesOfCode(weakref.ref(code, forget))
        return lines


class _LinesOfCode(dict[int, CodeLine]):
    """By an instruction's offset. `f_lineno` would search the code's table for each sample."""

    __slots__ = ("_code",)

    def __init__(self, code: "weakref.ref[CodeType]") -> None:
        self._code = code

    def __missing__(self, offset: int) -> CodeLine:
        code = self._code()
        assert code is not None  # The caller holds it.
        found = (line for start, end, line in code.co_lines() if start <= offset < end)
        number = next(found, None) or code.co_firstlineno
        line = self[offset] = CodeLine(encodable(code.co_filename), number, encodable(code.co_name))
        return line


def thread_ids() -> list[int]:
    """Of all that run Python code, also those that `threading` does not know."""
    found: list[int] = []
    _run_at_once(map(found.extend, _later(sys._current_frames)))
    return found


def _later(function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """Makes the call when it is iterated."""
    return starmap(function, [arguments])


def _run_at_once(*calls: Iterator[Any]) -> None:
    if sys.version_info >= (3, 12):  # Here a collection, too, starts only in Python code.
        collections.deque(chain(*calls), maxlen=0)
        return
    was_enabled: list[bool] = []
    pause = chain(map(was_enabled.append, _later(gc.isenabled)), _later(gc.disable))
    resume = starmap(gc.enable, compress([()], was_enabled))
    try:
        collections.deque(chain(pause, *calls, resume), maxlen=0)
    finally:
        next(resume, None)  # In case a call raised, as an audit hook can make it.
