"""A list to hand to a library that would go through it without letting go of the GIL."""

from collections.abc import Iterator
from typing import TypeVar

from otel_ml._base.timing import yield_gil

T = TypeVar("T")


class PacedList(list[T]):
    """Lets the training thread run while it is iterated over."""

    def __iter__(self) -> Iterator[T]:
        for item in super().__iter__():
            yield_gil()
            yield item
