"""What the watcher of a model's layers stores when it sees trouble. Every figure is an L2 norm."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

LAYERS_WATCHED = "otel_ml.layers.watched"
LAYERS_TROUBLE = "otel_ml.layers.trouble"
LAYERS_CALM = "otel_ml.layers.calm"

NORMS_TABLE = "layers/norms"
HISTOGRAM_PREFIXES = {what: f"layers/{what}/" for what in ("weight", "gradient", "update")}

WHOLE_MODEL = "(model)"  # The name of a root module that has parameters of its own.

# Weights have jumped if they grew by this factor, and by this many times their last change.
JUMP, SURPRISE = 1.2, 10.0
LARGE_JUMP = 3.0
# Weights that start at zero grow by any factor, so none count as smaller than this, each.
SMALL_WEIGHT = 0.02

UNREAD = -1.0  # In place of the norm of a tensor that was let go before trouble showed.


class LayerState(NamedTuple):
    """A usual norm is 0 if it is not known."""

    name: str
    size: int  # Its trainable values. Those that it shares with an earlier layer count there.
    tied_to: Sequence[str]
    weight: float
    earlier_weight: float  # At the look before.
    weight_drift: float  # How much it had changed between the two looks before this one.
    gradient: float
    usual_gradient: float

    @property
    def has_broken_weights(self) -> bool:
        return excess(self.weight, self.earlier_weight) == math.inf

    @property
    def growth(self) -> float:
        """The factor by which its weights have jumped, or 1."""
        return factor if (factor := self.sudden_growth) > JUMP else 1.0

    @property
    def sudden_growth(self) -> float:
        """The same, even if it is too small to be a jump."""
        earlier = max(self.earlier_weight, SMALL_WEIGHT * math.sqrt(self.size))
        is_sudden = self.weight - self.earlier_weight > SURPRISE * self.weight_drift
        return self.weight / earlier if is_sudden and 0 < earlier < self.weight < math.inf else 1.0


class TensorState(NamedTuple):
    """A layer's input or output, and the gradient that came back to it."""

    value: float  # Or UNREAD.
    usual_value: float
    is_overwritten: bool  # Later code changed it in place, so `value` is not the layer's alone.
    gradient: float
    usual_gradient: float
    order: int  # When its gradient came, from 1. It is 0 if none did.


class LayerCall(NamedTuple):
    """Places among a look's layers and tensors."""

    layer: int
    inputs: Sequence[int]
    output: int


class CloseLook(NamedTuple):
    """One forward and backward pass. `calls` are in the order that they returned."""

    step: int
    highest_total: float  # The whole model's largest usual gradient so far.
    layers: Sequence[LayerState]
    tensors: Sequence[TensorState]
    calls: Sequence[LayerCall]

    def body(self) -> dict[str, Any]:
        """Rows as plain lists, which keep a large model's record small."""
        tables = {name: list(map(list, getattr(self, name))) for name in self._fields[2:]}
        return {"step": self.step, "highest_total": self.highest_total, **tables}

    @classmethod
    def of_body(cls, body: Mapping[str, Any]) -> "CloseLook | None":
        """None if it is malformed. NaN and infinity come as strings."""
        try:
            layers = [
                LayerState(str(name), int(size), list(map(str, tied)), *map(float, norms))
                for name, size, tied, *norms in body["layers"]
            ]
            tensors = [
                TensorState(float(a), float(b), bool(c), float(d), float(e), int(f))
                for a, b, c, d, e, f in body["tensors"]
            ]
            calls = [
                LayerCall(
                    layer=range(len(layers))[layer],
                    inputs=[range(len(tensors))[one] for one in inputs],
                    output=range(len(tensors))[output],
                )
                for layer, inputs, output in body["calls"]
            ]
            look = cls(int(body["step"]), float(body["highest_total"]), layers, tensors, calls)
        except (LookupError, TypeError, ValueError):
            return None
        return look if layers and all(one.size >= 0 for one in layers) else None


def excess(norm: float, usual: float) -> float:
    """How many times its usual value it is. A mask may always hold infinity."""
    if not math.isfinite(norm):
        return 1.0 if math.isinf(norm) and math.isinf(usual) else math.inf
    return norm / usual if 0 < usual < math.inf else 1.0
