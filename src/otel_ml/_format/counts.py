"""How much a loss amounts to."""

from collections.abc import Iterable

from otel_ml._base.timing import yield_gil
from otel_ml._format.kinds import kind_of
from otel_ml._model.records import Record


def values_and_others(records: Iterable[Record]) -> tuple[int, int]:
    """The number of reported values, and of records that hold none."""
    values = others = 0
    for record in records:
        size = kind_of(record).values(record)
        values, others = values + size, others + (not size)
        yield_gil()
    return values, others
