"""A small summary of all that a run has reported."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from otel_ml._model.names import is_timer
from otel_ml._model.records import Block

# Enough to tell training from evaluation. They bound the summary of a run of any width.
MAX_NAMES = 32
MAX_SHAPES = 64


class Extent(NamedTuple):
    """How often a name was reported, and over which steps."""

    rows: int
    lowest: int
    highest: int

    @property
    def stride(self) -> float:
        return (self.highest - self.lowest) / max(1, self.rows - 1)


@dataclass(slots=True)
class Reports:
    """Takes blocks in any order."""

    first_ns: int
    last_ns: int
    last_step: int
    last_writer: str
    last_seq: int
    rows: int = 0
    # For each set of names that is reported together: the fields of an Extent.
    shapes: dict[tuple[str, ...], list[int]] = field(default_factory=dict)

    @classmethod
    def starting_with(cls, block: Block) -> "Reports":
        return cls(
            block.times_ns[0], block.time_ns, block.steps[-1], block.origin.writer, block.seq
        )

    @property
    def lowest_step(self) -> int:
        return min((lowest for _, lowest, _ in self.shapes.values()), default=self.last_step)

    def add(self, block: Block) -> bool:
        """Returns whether the block shows new names, or that a name has more than one step."""
        steps, times, writer = block.steps, block.times_ns, block.origin.writer
        if times[0] < self.first_ns:
            self.first_ns = times[0]
        self._note_last(times[-1], steps[-1], writer, block.seq)
        self.rows += len(steps)
        is_news = False
        for names, rows, _ in block.tables:
            first, last = steps[rows[0]], steps[rows[-1]]
            if (known := self.shapes.get(names[:MAX_NAMES])) is not None:
                is_news |= known[1] == known[2]
                known[:] = known[0] + len(rows), min(known[1], first), max(known[2], last)
            elif len(self.shapes) < MAX_SHAPES:
                self.shapes[names[:MAX_NAMES]] = [len(rows), min(first, last), max(first, last)]
                is_news = True
        return is_news

    def absorb(self, other: "Reports") -> None:
        """As if the blocks behind `other` were added."""
        self.first_ns, self.rows = min(self.first_ns, other.first_ns), self.rows + other.rows
        self._note_last(other.last_ns, other.last_step, other.last_writer, other.last_seq)
        for names, (rows, lowest, highest) in other.shapes.items():
            if (known := self.shapes.get(names)) is not None:
                known[:] = known[0] + rows, min(known[1], lowest), max(known[2], highest)
            elif len(self.shapes) < MAX_SHAPES:
                self.shapes[names] = [rows, lowest, highest]

    def _note_last(self, time_ns: int, step: int, writer: str, seq: int) -> None:
        # Sequence numbers hold when a clock is set back, but a forked child has its own.
        if seq >= self.last_seq if writer == self.last_writer else time_ns >= self.last_ns:
            self.last_ns, self.last_step = time_ns, step
            self.last_writer, self.last_seq = writer, seq

    def state(self) -> list[Any]:
        last = [self.last_ns, self.last_step, self.last_writer, self.last_seq]
        return [self.first_ns, *last, self.rows, list(self.shapes.items())]

    @classmethod
    def from_state(cls, state: list[Any]) -> "Reports":
        reports = cls(*state[:-1])
        reports.shapes = {tuple(names): list(known) for names, known in state[-1]}
        return reports


def has_only_early_timers(block: Block) -> bool:
    """Such a block says nothing of the run's step: see `TimersPlaced`."""
    if block.steps[-1] or any(block.steps):
        return False
    return all(is_timer(name) for table in block.tables for name in table.names)


def extents(of_ranks: Iterable[Reports]) -> dict[str, Extent]:
    """By name. Ranks report the same steps, so the rows are those of the rank that has most."""
    merged: dict[tuple[str, ...], list[int]] = {}
    for reports in of_ranks:
        for names, (rows, lowest, highest) in reports.shapes.items():
            known = merged.setdefault(names, [rows, lowest, highest])
            known[:] = max(known[0], rows), min(known[1], lowest), max(known[2], highest)
    found: dict[str, Extent] = {}
    for names, (rows, lowest, highest) in merged.items():
        for name in names:
            other = found.get(name, Extent(0, lowest, highest))
            found[name] = Extent(
                other.rows + rows, min(other.lowest, lowest), max(other.highest, highest)
            )
    return found
