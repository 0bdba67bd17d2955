"""The gradient that reached a bare `Linear` layer, worked out from the two that it passed on.

Both that of its input and that of its weight are products of it. So it needs no hook, and these
are the dearest ones: a transformer's widest tensors are the outputs of such layers.
"""

import math
from collections.abc import Sequence
from typing import Any

from otel_ml._hooks.layers.passes import TensorTap
from otel_ml._model.layers import CloseLook, LayerState, TensorState, excess


def is_bare(torch: Any, linear: Any) -> bool:
    """Whether it has a weight to train, and no code of the user's runs as part of its call."""
    weight = linear._parameters.get("weight")
    if weight is None or not weight.requires_grad:
        return False
    return not (
        linear._forward_hooks
        or linear._forward_pre_hooks
        or linear._backward_hooks
        or linear._backward_pre_hooks
        or "forward" in linear.__dict__
        or torch.nn.modules.module._has_any_global_hook()
    )


def with_inferred_gradients(look: CloseLook, taps: Sequence[TensorTap]) -> CloseLook:
    """`taps` are those of the look's tensors."""
    if not (calls := [call for call in look.calls if taps[call.output].is_inferred]):
        return look
    tensors = list(look.tensors)
    arrived = sorted(
        (at for at, one in enumerate(tensors) if one.order), key=lambda at: tensors[at].order
    )
    for call in calls:
        given, layer = tensors[call.inputs[0]], look.layers[call.layer]
        if given.order and layer.gradient:  # Or the loss does not depend on this layer.
            witness = _witness(given, layer)
            tensors[call.output] = tensors[call.output]._replace(
                gradient=witness.gradient, usual_gradient=witness.usual_gradient
            )
            arrived.append(call.output)
    # Autograd runs the newest of its nodes first.
    arrived.sort(key=lambda at: -taps[at].sequence)
    for order, at in enumerate(arrived, 1):
        tensors[at] = tensors[at]._replace(order=order)
    return look._replace(tensors=tensors)


def _witness(given: TensorState, layer: LayerState) -> TensorState | LayerState:
    """The one whose gradient is as unusual as that which reached the layer.

    Either can go wrong by itself: the input's through its other uses, and the weight's through a
    penalty or another rank. But earlier batches and other ranks also dilute the weight's, so it
    only has to be halfway as unusual to bear the input's out.
    """
    of_input = excess(given.gradient, given.usual_gradient)
    of_weight = excess(layer.gradient, layer.usual_gradient)
    return layer if layer.usual_gradient and of_weight < math.sqrt(of_input) else given
