"""The histograms, texts, tables and images among what `wandb.log` is given."""

import math
import sys
from typing import Any

from otel_ml._hooks.trackers.media import GivenMedia, logged_text
from otel_ml._model.media import Bins
from otel_ml._record.media.classes import Histogram, Image, Table
from otel_ml._record.media.value import RichValue, from_bins, snapshot_of
from otel_ml._record.scalars import is_instance

# By name: loading NumPy before the script does would fix the number of its threads.
_ARRAYS = (("numpy", "ndarray"), ("torch", "Tensor"), ("jax", "Array"))
_LONGEST_LIST = 32  # W&B keeps an array of more values as a histogram.


def media_of(value: Any) -> GivenMedia | None:
    """Call it before W&B has the value. It changes nothing, and reads no data."""
    wandb = sys.modules["wandb"]
    if isinstance(value, str):
        return logged_text(value)
    if isinstance(value, wandb.Html):
        return logged_text(str(value.html))
    if isinstance(value, wandb.Histogram):
        return GivenMedia("histogram", lambda: _histogram(value))
    if _is_long_array(value):
        return GivenMedia("histogram", lambda: Histogram(value))
    if isinstance(value, wandb.Table):
        # Of an incremental table, W&B too stores only the rows that are new.
        last = getattr(value, "_last_logged_idx", None)
        return GivenMedia("table", lambda: _table(value, 0 if last is None else last + 1))
    if isinstance(value, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        return GivenMedia("table", lambda: Table(value))
    if _is_image(value):
        return GivenMedia("image", lambda: Image(value._path))
    if isinstance(value, list | tuple) and value and all(map(_is_image, value)):
        return GivenMedia("image", lambda: [Image(one._path) for one in value])
    return None


def _is_long_array(value: Any) -> bool:
    is_array = any(is_instance(value, module, name) for module, name in _ARRAYS)
    return is_array and math.prod(value.shape) > _LONGEST_LIST


def _is_image(value: Any) -> bool:
    """W&B has written its file by now, unless it is only an address, which nobody fetches."""
    image_type = sys.modules["wandb"].Image
    return isinstance(value, image_type) and not value.path_is_reference(value._path)


def _histogram(histogram: Any) -> RichValue:
    """Bins that are not sound raise, and are counted as any bad value is."""
    return RichValue(
        lambda: snapshot_of(from_bins(Bins.of_counts(histogram.bins, histogram.histogram)))
    )


def _table(table: Any, first_row: int) -> RichValue:
    media_type = sys.modules["wandb.sdk.data_types.base_types.wb_value"].WBValue
    rows = (
        [f"[{type(cell).__name__}]" if isinstance(cell, media_type) else cell for cell in row]
        for row in table.data[first_row:]
    )
    return Table(rows, table.columns)
