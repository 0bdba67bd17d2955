"""What is recorded every so many steps: a table of each layer's norms, and histograms."""

import math
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from otel_ml._hooks.layers.model import Trainable, WatchedModel
from otel_ml._hooks.layers.norms import Norm, NormBatch
from otel_ml._model.layers import HISTOGRAM_PREFIXES, NORMS_TABLE
from otel_ml._model.media import MediaContent
from otel_ml._record.media import arrays
from otel_ml._record.media.classes import Histogram
from otel_ml._record.media.value import RichValue, deferred

COLUMNS = ("layer", "parameters", "weight", "gradient", "update", "update_is_exact")
HISTOGRAM_VALUES = 4096
OLD_VALUES = 64 << 20  # The most weights that are copied, to see how a step changes them.
OLD_GPU_VALUES = 4 << 20  # The optimizer's step may be when a GPU is fullest.

_ROW_BYTES = 1024


class _SentValues(NamedTuple):
    copy: arrays.HostCopy
    place: slice
    scale: Norm | None


class HistogramBatch:
    """Copies the values of many small histograms from a device at once, to count them on the host.

    To count them on a GPU would take the host dozens of launches for each.
    """

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._unsent: dict[Any, dict[str, tuple[Any, Norm | None]]] = {}  # By device and name.
        self._sent: dict[str, _SentValues] = {}

    def add(self, name: str, tensor: Any, scale: Norm | None) -> None:
        """It must not change before `send`. It is divided by `scale`, which must arrive first."""
        values = _spread(tensor, HISTOGRAM_VALUES).contiguous().view(-1)
        self._unsent.setdefault(values.device, {})[name] = values, scale

    def send(self) -> None:
        unsent, self._unsent = self._unsent, {}
        for named in unsent.values():
            with self._torch._C._DisableAutocast():  # It refuses the other kind of half precision.
                joined = self._torch.cat([values for values, _ in named.values()])
            copy, end = arrays.copy_of(joined), 0
            for name, (values, scale) in named.items():
                start, end = end, end + values.numel()
                self._sent[name] = _SentValues(copy, slice(start, end), scale)

    def has_arrived(self) -> bool:
        return all(one.copy.has_arrived() for one in self._sent.values())

    def values(self) -> dict[str, RichValue]:
        """Once it has arrived."""
        found: dict[str, RichValue] = {}
        for name, (copy, place, scale) in self._sent.items():
            values = copy.read()[place]
            with np.errstate(all="ignore"):
                found[name] = Histogram(values / scale.value if scale else values)
        return found


class LayerSample:
    """One step's. A layer's histograms are of its largest parameter."""

    def __init__(self, torch: Any, model: WatchedModel, place: int) -> None:
        self.place, self.time_ns = place, time.time_ns()
        self.step: int | None = None  # Set once an optimizer has stepped.
        self.is_numbered = False
        self.is_whole = False  # Whether each optimizer's step that it began to take has ended.
        self._torch, self._model, self._names = torch, model, model.names
        self._batch = NormBatch(torch)
        self._sizes: dict[str, tuple[int, int]] = {}  # A parameter's layer and count of values.
        # By column and parameter, each with the factor that makes it the whole tensor's.
        self._norms: dict[str, dict[str, tuple[Norm, float]]] = {name: {} for name in COLUMNS[2:5]}
        self._scales: dict[str, Norm] = {}
        self._histograms = HistogramBatch(torch)
        self._old: list[tuple[Trainable, int, Any]] = []
        self._gradients: dict[str, tuple[Norm, Norm | None, Any]] = {}
        self._largest = _largest_of_each_layer(model.trainable)

    def take_gradients(self, owners: Sequence[Trainable], found: Sequence[Any], scale: Any) -> None:
        """After each backward pass, since it is not known which is the step's last."""
        taken = self._batch.add(found)
        scale_norm = None if scale is None else self._batch.add([scale])[0]
        for one, gradient, norm in zip(owners, found, taken, strict=True):
            values = None
            if one.name in self._largest:
                values = _spread(gradient, HISTOGRAM_VALUES).to(self._torch.float32, copy=True)
            self._gradients[one.name] = norm, scale_norm, values

    def take_weights(self, owned: Collection[int]) -> None:
        """Before the step of an optimizer that has the parameters with these ids."""
        self.is_whole = False
        own = [one for one in self._model.trainable if id(one.tensor) in owned]
        sizes = [one.tensor.numel() for one in own]
        limit = OLD_VALUES if self._model.is_on_host else OLD_GPU_VALUES
        most = limit if sum(sizes) <= limit else limit // len(own)
        self._old = [(one, most, _spread(one.tensor, most).clone()) for one in own]
        norms = self._batch.add([one.tensor for one in own])
        for one, size, norm in zip(own, sizes, norms, strict=True):
            self._sizes[one.name] = one.layer, size
            self._norms["weight"][one.name] = norm, 1.0
            self._add_histogram("weight", one, one.tensor)
        self._histograms.send()

    def take_updates(self) -> None:
        """After that step."""
        old, self._old = self._old, []
        # In place, so that the copy is all the memory that it takes.
        updates = [copy.neg_().add_(_spread(one.tensor, most)) for one, most, copy in old]
        norms = self._batch.add(updates)
        for (one, _, _), update, norm in zip(old, updates, norms, strict=True):
            share = max(1, one.tensor.numel()) / max(1, update.numel())
            self._norms["update"][one.name] = norm, math.sqrt(share)
            self._add_histogram("update", one, update)
            if gradient := self._gradients.pop(one.name, None):
                norm, scale, values = gradient
                self._norms["gradient"][one.name] = norm, 1.0
                if scale:
                    self._scales[one.name] = scale
                self._add_histogram("gradient", one, values, scale)
        self._histograms.send()
        self.is_whole = True

    def has_arrived(self) -> bool:
        return self._batch.has_arrived() and self._histograms.has_arrived()

    def values(self) -> dict[str, RichValue]:
        """Once it has arrived."""
        rows = self._rows()
        table = deferred(lambda: MediaContent.of_table(COLUMNS, rows), _ROW_BYTES * len(rows))
        return {NORMS_TABLE: table, **self._histograms.values()}

    def _add_histogram(
        self, what: str, parameter: Trainable, tensor: Any, scale: Norm | None = None
    ) -> None:
        if parameter.name in self._largest and tensor is not None:
            self._histograms.add(HISTOGRAM_PREFIXES[what] + parameter.name, tensor, scale)

    def _rows(self) -> list[list[Any]]:
        by_layer: dict[int, list[str]] = {}
        for name, (layer, _) in self._sizes.items():
            by_layer.setdefault(layer, []).append(name)
        return [
            [
                self._names[layer],
                sum(self._sizes[name][1] for name in own),
                *(self._joined(column, own) for column in COLUMNS[2:5]),
                all(self._norms["update"].get(name, (None, 1))[1] == 1 for name in own),
            ]
            for layer, own in sorted(by_layer.items())
        ]

    def _joined(self, column: str, parameters: Sequence[str]) -> float | None:
        parts = []
        for name in parameters:
            if found := self._norms[column].get(name):
                norm, factor = found
                if column == "gradient" and (scale := self._scales.get(name)):
                    factor = 1 / scale.value if scale.value else math.nan
                parts.append(norm.value * factor)
        return math.sqrt(sum(one * one for one in parts)) if parts else None


def _largest_of_each_layer(trainable: Sequence[Trainable]) -> set[str]:
    # Of equals, the first comes last.
    rising = sorted(trainable, key=lambda one: one.tensor.numel(), reverse=True)[::-1]
    return set({one.layer: one.name for one in rising}.values())


def _spread(tensor: Any, most: int) -> Any:
    """At most so many of its values, evenly spaced."""
    values, size = tensor.detach(), tensor.numel()
    if size <= most:
        return values
    stride = -(-size // most)
    while math.gcd(stride, size) > 1:  # Or the same few columns would be picked from every row.
        stride += 1
    return values.reshape(-1)[::stride]
