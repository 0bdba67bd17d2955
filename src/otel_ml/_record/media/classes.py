"""The public classes. Pickles name them by this module, so they stay here."""

from collections.abc import Iterable
from typing import Any

from otel_ml._record.media.value import RichValue, Snapshot, snapshot_of_text


class Histogram(RichValue):
    """The distribution of an array, tensor or list of numbers, as a value for `report`.

    The bins are counted at once, without waiting for a GPU. NaN and infinity get their own count.
    Never raises: `report` skips unusable input with a warning.
    """

    __slots__ = ()

    def __init__(self, array: Any) -> None:
        super().__init__(_count, array)


class Text(RichValue):
    """A string, as a value for `report`. Never raises."""

    __slots__ = ()

    def __init__(self, string: str) -> None:
        super().__init__(snapshot_of_text, string)


class Table(RichValue):
    """Dicts, lists with `columns`, or a DataFrame, as a value for `report`.

    The rows are copied now. Never raises: `report` skips unusable input with a warning.
    """

    __slots__ = ()

    def __init__(self, rows: Any, columns: Iterable[Any] | None = None) -> None:
        super().__init__(_copy_rows, rows, columns)


class Image(RichValue):
    """An array or tensor, a PIL image or the path of an image file, as a value for `report`.

    It is copied now. Never raises: `report` skips unusable input with a warning.
    """

    __slots__ = ()

    def __init__(self, image: Any) -> None:
        super().__init__(_copy_image, image)


# NumPy and Pillow are loaded by the first value that needs them.
def _count(array: Any) -> Snapshot:
    from otel_ml._record.media import histograms

    return histograms.snapshot(array)


def _copy_rows(rows: Any, columns: Any) -> Snapshot:
    from otel_ml._record.media import tables

    return tables.snapshot(rows, columns)


def _copy_image(image: Any) -> Snapshot:
    from otel_ml._record.media import images

    return images.snapshot(image)
