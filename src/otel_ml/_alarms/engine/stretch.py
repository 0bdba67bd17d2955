"""Consecutive reports of a block, name by name, for work on all of them at once.

It is done with built-ins. NumPy's calls cost more while caches are cold, and each gives up the GIL
and has to wait for it again.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence

from otel_ml._alarms.engine.columns import STEP, BlockColumns, cut


class Column:
    """One name's values in a stretch, in order. There is at least one."""

    __slots__ = ("_extremes", "has_nan", "rows", "times", "values")

    def __init__(self, rows: Sequence[int], times: list[int], values: Sequence[float]) -> None:
        self.rows, self.times, self.values = rows, times, values
        self.has_nan = math.isnan(sum(values)) and any(map(math.isnan, values))
        self._extremes: tuple[float, float] | None = None

    def extremes(self) -> tuple[float, float]:
        """The lowest and the highest value. It must have no NaN."""
        if self._extremes is None:
            self._extremes = min(self.values), max(self.values)
        return self._extremes

    def without_nan(self) -> "Column | None":
        """None if it has nothing else."""
        if not self.has_nan:
            return self
        keep = list(map(operator.eq, self.values, self.values))
        if not any(keep):
            return None
        return Column(
            rows=list(itertools.compress(self.rows, keep)),
            times=list(itertools.compress(self.times, keep)),
            values=list(itertools.compress(self.values, keep)),
        )


class BlockStretch:
    """The rows from `start` up to `end`. Each column is cut out once, for all alarms."""

    def __init__(
        self, block: BlockColumns, start: int, end: int, pause: Callable[[], None]
    ) -> None:
        self.block, self.start, self.end, self.pause = block, start, end, pause
        self.last_time = block.times[end - 1]
        self._columns: dict[str, Column | None] = {}

    def column(self, name: str) -> Column | None:
        if name not in self._columns:
            self._columns[name] = None if name in self.block.left_out else self._cut(name)
            self.pause()
        return self._columns[name]

    def _cut(self, name: str) -> Column | None:
        block, start, end = self.block, self.start, self.end
        if name == STEP:
            return Column(range(start, end), block.times[start:end], block.top_steps[start:end])
        parts = [cut(table, index, start, end) for table, index in block.places(name)]
        if not (parts := [part for part in parts if part[0]]):
            return None
        rows, values = parts[0]
        if len(parts) > 1:
            rows = [row for part_rows, _ in parts for row in part_rows]
            values = [value for _, part_values in parts for value in part_values]
            order = sorted(range(len(rows)), key=rows.__getitem__)
            rows, values = [rows[at] for at in order], [values[at] for at in order]
        elif len(rows) == end - start:
            return Column(rows, block.times[start:end], values)
        return Column(rows, [block.times[row] for row in rows], values)


class BlockStretches:
    """Those of one block, shared by all alarms."""

    def __init__(self, block: BlockColumns, pause: Callable[[], None]) -> None:
        self.block, self._pause = block, pause
        self._made: dict[tuple[int, int], BlockStretch] = {}

    def get(self, start: int, end: int) -> BlockStretch:
        if (start, end) not in self._made:
            self._made[start, end] = BlockStretch(self.block, start, end, self._pause)
        return self._made[start, end]
