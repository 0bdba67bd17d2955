"""A block seen name by name."""

import bisect
import functools
import itertools
import math
import sys
from collections.abc import Iterator, Sequence

from otel_ml._model.names import is_timer
from otel_ml._model.reblock import rising
from otel_ml._model.records import Block, BlockTable

STEP = "\0step"  # The name under which the attempt's highest step so far is given.

# A double's top byte has its sign and most of its exponent, which is all ones unless it is finite.
_TOP_BYTE = 7 if sys.byteorder == "little" else 0
_IS_SUSPECT = bytes(byte in (0x7F, 0xFF) for byte in range(256))


class BlockColumns:
    """Does each piece of work on a block once, for all alarms. Its times never go back.

    `top_step` is the attempt's highest step before this block. Names in `left_out` give no points.
    """

    def __init__(self, block: Block, top_step: int | None, left_out: set[str]) -> None:
        self.times, self.steps = rising(block.times_ns.tolist()), block.steps
        self.rank, self.tables, self.left_out = block.subject.rank, block.tables, left_out
        # Validation is often reported by epoch, between training steps.
        self._top_step_before = self.steps[0] if top_step is None else top_step
        self.top_step = max(self._top_step_before, max(self.steps))
        self._indices: list[dict[str, int]] = []  # Of each table's names.

    @functools.cached_property
    def top_steps(self) -> list[int]:
        return rising([self._top_step_before, *self.steps])[1:]

    @functools.cached_property
    def suspects(self) -> set[str]:
        """The names that have a NaN or an infinity here, or a number that is nearly as large."""
        names: set[str] = set()
        for table in self.tables:
            flags = table.values.tobytes()[_TOP_BYTE::8].translate(_IS_SUSPECT)
            if 1 in flags:
                names.update(itertools.compress(itertools.cycle(table.names), flags))
        return names

    @functools.cached_property
    def starts(self) -> list[int]:
        """When each report's work began: for one that has only timers, when the last began."""
        starts = list(self.times)
        for table in self.tables:
            if all(map(is_timer, table.names)):
                columns = (table.column(index) for index in range(len(table.names)))
                for row, *seconds in zip(table.rows, *columns, strict=True):
                    if math.isfinite(shortest_ns := min(seconds) * 1e9):
                        starts[row] -= max(0, round(shortest_ns))
        return starts

    def has(self, name: str) -> bool:
        return any(name in table.names for table in self.tables)

    def places(self, name: str) -> list[tuple[BlockTable, int]]:
        """The tables that have the name, and its index in each."""
        if not self._indices:
            self._indices = [dict(zip(table.names, itertools.count())) for table in self.tables]
        indexed = zip(self.tables, self._indices, strict=True)
        return [(table, indices[name]) for table, indices in indexed if name in indices]

    def points(self, names: set[str], start: int, end: int) -> Iterator[tuple[int, str, float]]:
        """Row, name and value, in the rows from `start` up to `end`."""
        names = names - self.left_out
        if STEP in names:
            yield from zip(range(start, end), itertools.repeat(STEP), self.top_steps[start:end])
        for table in self.tables:
            is_wanted = map(names.__contains__, table.names)
            for index, name in itertools.compress(enumerate(table.names), is_wanted):
                rows, values = cut(table, index, start, end)
                yield from zip(rows, itertools.repeat(name), values)


def cut(table: BlockTable, index: int, start: int, end: int) -> tuple[Sequence[int], list[float]]:
    """The rows and values of one of a table's names, from the block's row `start` up to `end`."""
    names, rows, values = table
    width = len(names)
    if start <= rows[0] and rows[-1] < end:
        return rows, values[index::width].tolist()
    first, last = bisect.bisect_left(rows, start), bisect.bisect_left(rows, end)
    return rows[first:last], values[first * width + index : last * width : width].tolist()
