"""A block seen name by name."""

import bisect
import functools
import itertools
import math
import sys
from collections.abc import Iterator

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
        self.times, self.steps = rising(block.times_ns.tolist()), block.steps.tolist()
        self.rank, self._tables, self.left_out = block.subject.rank, block.tables, left_out
        # Validation is often reported by epoch, between training steps.
        before = self.steps[0] if top_step is None else top_step
        self.top_steps = rising([before, *self.steps])[1:]
        self._indices: list[dict[str, int]] = []  # Of each table's names.

    @functools.cached_property
    def suspects(self) -> set[str]:
        """The names that have a NaN or an infinity here, or a number that is nearly as large."""
        names: set[str] = set()
        for table in self._tables:
            flags = table.values.tobytes()[_TOP_BYTE::8].translate(_IS_SUSPECT)
            if 1 in flags:
                names.update(itertools.compress(itertools.cycle(table.names), flags))
        return names

    @functools.cached_property
    def starts(self) -> list[int]:
        """When each report's work began: for one that has only timers, when the last began."""
        starts = list(self.times)
        for table in self._tables:
            if all(map(is_timer, table.names)):
                columns = (table.column(index) for index in range(len(table.names)))
                for row, *seconds in zip(table.rows, *columns, strict=True):
                    if math.isfinite(shortest_ns := min(seconds) * 1e9):
                        starts[row] -= max(0, round(shortest_ns))
        return starts

    def has(self, name: str) -> bool:
        return any(name in table.names for table in self._tables)

    def places(self, name: str) -> list[tuple[BlockTable, int]]:
        """The tables that have the name, and its index in each."""
        if not self._indices:
            self._indices = [dict(zip(table.names, itertools.count())) for table in self._tables]
        indexed = zip(self._tables, self._indices, strict=True)
        return [(table, indices[name]) for table, indices in indexed if name in indices]

    def points(self, names: set[str], start: int, end: int) -> Iterator[tuple[int, str, float]]:
        """Row, name and value, in the rows from `start` up to `end`."""
        names = names - self.left_out
        if STEP in names:
            yield from zip(range(start, end), itertools.repeat(STEP), self.top_steps[start:end])
        for all_names, rows, values in self._tables:
            first, last = bisect.bisect_left(rows, start), bisect.bisect_left(rows, end)
            width, is_wanted = len(all_names), map(names.__contains__, all_names)
            for index, name in itertools.compress(enumerate(all_names), is_wanted):
                column = values[first * width + index : last * width : width]
                yield from zip(rows[first:last], itertools.repeat(name), column)
