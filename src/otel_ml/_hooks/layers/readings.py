"""The norms that one pass leaves: its gradients at once, and the rest only if they are wanted."""

import functools
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from otel_ml._hooks.layers.model import Trainable, WatchedModel
from otel_ml._hooks.layers.norms import Norm, NormBatch, host_squares
from otel_ml._hooks.layers.passes import PassTrace

Vector = npt.NDArray[np.float64]


class PassReading:
    """Made when the backward pass ends, before anything clips the gradients.

    On the CPU it is judged at once, and most passes need only their gradients. A GPU cannot be
    asked whether more is needed without a wait, so there every norm is taken.
    """

    def __init__(
        self,
        torch: Any,
        model: WatchedModel,
        trace: PassTrace,
        *,
        step: int,
        gradients: tuple[list[Trainable], list[Any]],
        scale: Any,
    ) -> None:
        self.step, self.time_ns, self.calls = step, time.time_ns(), trace.calls
        self.trainable, self.tied_to = model.trainable, model.tied_to
        self._count, self._trace, self._batch = len(model.names), trace, NormBatch(torch)
        self._with_gradients, tensors = gradients
        self._gradients: list[Norm] = []
        self._squares: list[float] | None = None
        # It may have been moved since its parameters were last looked at.
        is_on_host = model.is_on_host and all(one.tensor.is_cpu for one in model.trainable[:1])
        if tensors and is_on_host and model.has_one_dtype:
            self._squares = host_squares(torch, tensors)
        else:
            self._gradients = self._batch.add(tensors)
        self._scale = None if scale is None else self._batch.add([scale])[0]
        self._weights: list[Norm] | None = None
        if not is_on_host:
            self._weights = self._take_weights()
            trace.send()

    @property
    def scale(self) -> float | None:
        """The factor of a GradScaler."""
        return self._scale.value if self._scale else None

    def has_arrived(self) -> bool:
        return self._batch.has_arrived() and self._trace.norms.has_arrived()

    def unscaled(self, gradient: float) -> float:
        if (scale := self.scale) is None:
            return gradient
        return gradient / scale if scale else math.nan

    def gradient_squares(self) -> list[float]:
        """By layer. A list, since each NumPy call would find its code out of the cache."""
        sums = self._by_layer(self._with_gradients, self._squares or _squares_of(self._gradients))
        return sums if self._scale is None else [self.unscaled(self.unscaled(one)) for one in sums]

    @functools.cached_property
    def sizes(self) -> Vector:
        """How many trainable values each layer has."""
        counts = [one.tensor.numel() for one in self.trainable]
        return np.array(self._by_layer(self.trainable, counts))

    def weights(self) -> Vector:
        if self._weights is None:
            self._weights = self._take_weights()
            self._batch.has_arrived()
        return np.sqrt(self._by_layer(self.trainable, _squares_of(self._weights)))

    def read_calls(self) -> None:
        """Fill in the norms of `calls`."""
        self._trace.send()
        self._trace.norms.has_arrived()

    def _take_weights(self) -> list[Norm]:
        return self._batch.add([one.tensor for one in self.trainable])

    def _by_layer(self, parameters: Sequence[Trainable], squares: Sequence[float]) -> list[float]:
        sums = [0.0] * self._count
        for one, square in zip(parameters, squares, strict=True):
            sums[one.layer] += square
        return sums


def _squares_of(norms: Sequence[Norm]) -> list[float]:
    return [one.value * one.value for one in norms]
