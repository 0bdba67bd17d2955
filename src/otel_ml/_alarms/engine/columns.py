"""A block seen column by column."""

import dataclasses
import functools
import itertools
import math
from array import array
from collections.abc import Iterator, Sequence

from otel_ml._model.reblock import part, rising
from otel_ml._model.records import Block

STEP = "\0step"  # The column that holds the attempt's highest step so far.


class Column:
    """One metric's values in a block, in the order reported."""

    def __init__(self, block: "Columns", rows: Sequence[int], values: Sequence[float]) -> None:
        self.rows, self.values = rows, values
        # Not the block itself: a cycle would make work for the garbage collector.
        self._times, self._steps = block.times, block.steps
        self.finite = math.isfinite(sum(values))

    @functools.cached_property
    def low(self) -> float:
        return min(self.values)

    @functools.cached_property
    def high(self) -> float:
        return max(self.values)

    @functools.cached_property
    def times(self) -> Sequence[int]:
        return self._pick(self._times)

    @functools.cached_property
    def steps(self) -> Sequence[int]:
        return self._pick(self._steps)

    def _pick(self, whole: list[int]) -> Sequence[int]:
        return whole if len(self.rows) == len(whole) else [whole[row] for row in self.rows]


class Columns:
    """Does each piece of work on a block once, for all alarms. Its times never go back."""

    def __init__(self, block: Block, top_step: int | None) -> None:
        self.times, self.steps = rising(block.times_ns.tolist()), block.steps.tolist()
        self.rank = block.subject.rank
        self._block, self._tables, self._top_step = block, block.tables, top_step
        self._found: dict[str, Column | None] = {}

    def get(self, name: str) -> Column | None:
        if name not in self._found:
            self._found[name] = self._highest_steps() if name == STEP else self._gather(name)
        return self._found[name]

    @functools.cached_property
    def nonfinite(self) -> set[str]:
        """The names that have a NaN or an infinity here."""
        names: set[str] = set()
        for table in self._tables:
            if not math.isfinite(sum(table.values)):
                flags = (not math.isfinite(value) for value in table.values)
                names.update(itertools.compress(itertools.cycle(table.names), flags))
        return names

    @functools.cached_property
    def halves(self) -> tuple["Columns", "Columns"]:
        block = dataclasses.replace(self._block, times_ns=array("q", self.times))
        first = Columns(part(block, 0, middle := len(self.times) // 2), self._top_step)
        return first, Columns(part(block, middle, len(self.times)), first.top_step)

    @property
    def top_step(self) -> int:
        """The attempt's highest step, once this block is in."""
        highest = max(self.steps)
        return highest if self._top_step is None else max(self._top_step, highest)

    def points(self, names: set[str]) -> Iterator[tuple[int, str, float]]:
        """Row, name and value, for any number of names."""
        if STEP in names and (steps := self.get(STEP)):
            yield from zip(steps.rows, itertools.repeat(STEP), steps.values)
        for table in self._tables:
            for index, name in enumerate(table.names):
                if name in names:
                    yield from zip(table.rows, itertools.repeat(name), table.column(index))

    def has_any(self, names: set[str]) -> bool:
        return any(not names.isdisjoint(table.names) for table in self._tables)

    def _gather(self, name: str) -> Column | None:
        parts = [(t.rows, t.column(t.names.index(name))) for t in self._tables if name in t.names]
        if len(parts) < 2:
            return Column(self, parts[0][0], parts[0][1].tolist()) if parts else None
        pairs = sorted(pair for found in parts for pair in zip(*found, strict=True))
        return Column(self, [row for row, _ in pairs], [value for _, value in pairs])

    def _highest_steps(self) -> Column:
        # Validation is often reported by epoch, between training steps.
        before = self.steps[0] if self._top_step is None else self._top_step
        return Column(self, range(len(self.steps)), rising([before, *self.steps])[1:])
