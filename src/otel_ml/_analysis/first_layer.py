"""Which layer went wrong first, by one close look at a pass.

A fault spreads forwards through the outputs and backwards through the gradients. So a layer is
named only if what it was given was sound, and what it made of that was not.
"""

import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from otel_ml._base.text import safe
from otel_ml._model.layers import (
    LARGE_JUMP,
    UNREAD,
    WHOLE_MODEL,
    CloseLook,
    LayerCall,
    TensorState,
    excess,
)

GAIN = 8.0  # A layer is at fault if it makes a tensor this many times more unusual than it was.
BEYOND_DOUBT = 1e6  # Times the usual norm.
STANDS_OUT = 4.0  # One layer's jump must be this many times the next one's.
MAX_LISTED = 5

_UNSEEN = (
    "Their inputs and outputs were not seen, as happens under torch.compile, with "
    "activations=False, and in a new layer's first pass."
)


class Blame(NamedTuple):
    """`layer` is None if no single one can be named. Unless it `is_located`, another look may
    tell more."""

    sentence: str
    layer: str | None = None
    is_located: bool = True


def blame(look: CloseLook) -> Blame:
    found = _broken_weights(look) or _jumped_weights(look) or _outputs(look) or _gradients(look)
    return found or Blame("No layer stood out from the others.", is_located=False)


def level(look: CloseLook) -> float:
    """How many times its usual norm the most unusual layer's gradient is."""
    return max(excess(one.gradient, one.usual_gradient) for one in look.layers)


def is_undisturbed(look: CloseLook) -> bool:
    """Whether earlier trouble has yet to reach the weights and the outputs."""
    outputs = (look.tensors[call.output] for call in look.calls)
    are_calm = all(math.isnan(one.value) or _of_value(one) < GAIN for one in outputs)
    return are_calm and all(one.growth == 1 for one in look.layers)


def _broken_weights(look: CloseLook) -> Blame | None:
    broken = [at for at, one in enumerate(look.layers) if one.has_broken_weights]
    if len(broken) == 1:
        one = look.layers[broken[0]]
        said = f"its weights were {_state(one.weight, 0)}, and all others were finite"
        return _name(look, broken[0], said)
    return (
        _candidates(look, broken, "Several had weights that were not finite.") if broken else None
    )


def _jumped_weights(look: CloseLook) -> Blame | None:
    if all(one.growth == 1 for one in look.layers):
        return None
    # A learning rate that is too high moves all layers, though only one may pass for a jump.
    growth = [one.sudden_growth for one in look.layers]
    most = max(growth)
    jumped = [
        at
        for at, one in enumerate(growth)
        if STANDS_OUT * math.log(one) > math.log(most) or STANDS_OUT * _move(one) > _move(most)
    ]
    if len(jumped) > 1:
        jumped.sort(key=lambda at: -growth[at])
        said = "The weights of several jumped at once, as when the learning rate is too high."
        return _candidates(look, jumped, said)
    if most < LARGE_JUMP and not any(one.weight_drift for one in look.layers):
        # No step has shown how fast each layer moves, and a model's last often leads by far.
        moved = [at for at, one in enumerate(growth) if one > 1]
        moved.sort(key=lambda at: -growth[at])
        said = "Weights jumped in the first step, as when the learning rate is too high."
        return _candidates(look, moved, said)
    one = look.layers[jumped[0]]
    said = f"the norm of its weights had jumped from {one.earlier_weight:.3g} to {one.weight:.3g}"
    return _name(look, jumped[0], said)


def _move(growth: float) -> float:
    """The size of the step, relative to the weights, that grows them so if it is unrelated."""
    return math.sqrt(growth * growth - 1)


def _outputs(look: CloseLook) -> Blame | None:
    tensors = look.tensors
    taken = {place for call in look.calls for place in call.inputs}
    calls = [call for call in look.calls if not _is_masking(look, call, taken)]
    shown = (place for call in calls for place in _showing_output(look, call))
    worst = max((_of_value(tensors[place]) for place in shown), default=1.0)
    if worst < GAIN**2:
        return None
    bar = min(math.sqrt(worst), BEYOND_DOUBT)

    def is_bad(place: int) -> bool:
        return _of_value(tensors[place]) >= bar

    def given(call: LayerCall) -> float:
        return max([1.0, *(_of_value(tensors[one]) for one in call.inputs)])

    touched = [call for call in calls if any(map(is_bad, [*call.inputs, call.output]))]
    sources = [call for call in touched if given(call) < bar]
    first = touched[0]
    if first in sources and tensors[first.output].is_overwritten:
        # In `out += skip`, a later layer's fault lands in an earlier one's output.
        later = (one for one in sources if not _is_within(look, first.layer, one.layer))
        first = next((one for one in later if not tensors[one.output].is_overwritten), first)
    output = tensors[first.output]
    if unread := _unread_origins(look, first, is_source=first in sources):
        bad = tensors[next(filter(is_bad, [*first.inputs, first.output]))]
        side = "output" if first in sources else "input"
        said = f"The {side} of {_label(look, first.layer)} was {_value_state(bad)}, but the loss "
        said += "did not show it, so not every tensor before it was kept. "
        said += "Code between the layers may have done it."
        return _candidates(look, unread, said)._replace(is_located=False)
    if first not in sources:
        bad = tensors[next(filter(is_bad, first.inputs))]
        said = f"The input of {_label(look, first.layer)} was already {_value_state(bad)}"
        if position := look.calls.index(first):
            # That layer ran last, and may have no part in this one's input.
            before = _label(look, look.calls[position - 1].layer)
            said += f", and every output up to that of {before} was sound: look at the code that"
            said += " makes that input, and at the batch."
        else:
            said += ", and it is the first layer that was seen to run: look at the batch, and at"
            said += " what runs before it without gradients."
        return _nobody(look, said)
    if _of_value(output) < GAIN * given(first):
        return None
    if len(unseen := _unseen_within(look, first.layer)) > 1:
        return _candidates(look, [first.layer, *unseen], _UNSEEN)
    said = f"its output was {_value_state(output)}, and its input was sound"
    if output.is_overwritten:
        said += " (code that then changed the output in place may have done it)"
    return _name(look, first.layer, said)


def _showing_output(look: CloseLook, call: LayerCall) -> Sequence[int]:
    """Its output, or for want of that its inputs."""
    return call.inputs if look.tensors[call.output].value == UNREAD else [call.output]


def _unread_origins(look: CloseLook, first: LayerCall, *, is_source: bool) -> list[int]:
    """The layers that may have made the first bad tensor, if one before it was not read."""
    earlier = look.calls[: look.calls.index(first)]
    unread = [call.layer for call in earlier if look.tensors[call.output].value == UNREAD]
    if is_source and all(look.tensors[one].value != UNREAD for one in first.inputs):
        # Its input was sound, which leaves the layers inside it.
        unread = [layer for layer in unread if _is_within(look, layer, first.layer)]
        if not unread:
            return []
    return list(dict.fromkeys([first.layer] * is_source + unread[::-1]))


def _is_masking(look: CloseLook, call: LayerCall, taken: Container[int]) -> bool:
    """Whether it takes or gives infinity that does no harm. Only some batches may have a mask."""
    output, inputs = look.tensors[call.output], [look.tensors[one] for one in call.inputs]
    if any(math.isinf(one.value) for one in inputs) and _is_known_sound(output):
        return True
    is_harmless = output.order > 0 and _of_gradient(output) < GAIN and call.output not in taken
    return math.isinf(output.value) and is_harmless and all(map(_is_known_sound, inputs))


def _is_known_sound(tensor: TensorState) -> bool:
    return tensor.value != UNREAD and _of_value(tensor) < GAIN


def _gradients(look: CloseLook) -> Blame | None:
    of_layers = [excess(one.gradient, one.usual_gradient) for one in look.layers]
    arrived = [at for at, one in enumerate(look.tensors) if one.order]
    arrived.sort(key=lambda at: look.tensors[at].order)
    worst = max([*of_layers, *(_of_gradient(look.tensors[at]) for at in arrived)])
    if worst < GAIN:
        return None
    bar = min(max(math.sqrt(worst), GAIN), BEYOND_DOUBT)
    bad = [at for at, one in enumerate(of_layers) if one >= bar]
    first = next((at for at in arrived if _of_gradient(look.tensors[at]) >= bar), None)
    if first is None:
        return _own_gradient(look, bad, of_layers)

    tensor = look.tensors[first]
    state = _state(tensor.gradient, tensor.usual_gradient)
    takers = [call for call in look.calls if first in call.inputs and call.output in arrived]
    if not takers:
        maker = next((call.layer for call in look.calls if call.output == first), None)
        said = f"The gradient was already {state} when it reached "
        said += "the layers" if maker is None else _label(look, maker)
        if first == arrived[0]:
            return _nobody(look, f"{said}, straight from the loss: look at that, and the targets.")
        sound = arrived[arrived.index(first) - 1]
        if _of_gradient(tensor) < GAIN * _of_gradient(look.tensors[sound]):
            return None
        after = next(call.layer for call in look.calls if sound in (*call.inputs, call.output))
        said += f", and every one before it was sound, the last at {_label(look, after)}: look at"
        said += " the code that uses that tensor, the loss included."
        return _nobody(look, said)
    if _of_gradient(tensor) < GAIN * max(_given(look, call.layer) for call in takers):
        return None
    suspects = list(dict.fromkeys(call.layer for call in takers))
    suspects = [at for at in suspects if at in bad] or suspects
    suspects = [a for a in suspects if not any(_is_within(look, b, a) for b in suspects)]
    if len(suspects) > 1:
        return _candidates(look, suspects, f"They share an input, whose gradient was {state}.")
    if len(unseen := _unseen_within(look, suspects[0])) > 1:
        return _candidates(look, [*suspects, *unseen], _UNSEEN)
    said = f"the gradient that reached it was sound, and that of its input was {state}"
    return _name(look, suspects[0], said)


def _own_gradient(look: CloseLook, bad: Sequence[int], of_layers: Sequence[float]) -> Blame | None:
    """No gradient between layers was bad, so only those of their parameters can tell."""
    seen = {call.layer for call in look.calls}
    if len(bad) > 1:
        # A layer such as attention uses the parameters of one inside it, without calling that.
        outer = [a for a in bad if set(bad) <= {a, *_unseen_within(look, a)[:1]}]
        if not outer:
            said = "Their gradients went wrong in one pass. "
            is_seen = 2 * len(seen.intersection(bad)) > len(bad)
            said += "On this rank, nothing that passed between them did." if is_seen else _UNSEEN
            return _candidates(look, bad[::-1], said)._replace(is_located=False)
        bad = outer
    layer, one = bad[0], look.layers[bad[0]]
    others = (of_layers[at] for at in range(len(of_layers)) if not _is_within(look, at, layer))
    next_worst = sorted([1.0, 1.0, *others])[-2]
    if of_layers[layer] < GAIN * max(_given(look, layer), next_worst):
        return None
    state = _state(one.gradient, one.usual_gradient)
    return _name(look, layer, f"its gradient was {state}, and those of the others were sound")


def _given(look: CloseLook, layer: int) -> float:
    """How unusual the gradient was that reached a layer."""
    own = (look.tensors[call.output] for call in look.calls if call.layer == layer)
    return max([1.0, *map(_of_gradient, own)])


def _of_value(tensor: TensorState) -> float:
    return excess(tensor.value, tensor.usual_value)


def _of_gradient(tensor: TensorState) -> float:
    return excess(tensor.gradient, tensor.usual_gradient)


def _is_within(look: CloseLook, inner: int, outer: int) -> bool:
    name = look.layers[outer].name
    return inner != outer and (
        name == WHOLE_MODEL or look.layers[inner].name.startswith(f"{name}.")
    )


def _unseen_within(look: CloseLook, layer: int) -> list[int]:
    seen = {call.layer for call in look.calls}
    inside = (at for at in range(len(look.layers)) if _is_within(look, at, layer))
    return [at for at in inside if at not in seen and _owner(look, at, seen) == layer]


def _owner(look: CloseLook, layer: int, seen: Iterable[int]) -> int:
    """The innermost of the seen layers around it."""
    around = [at for at in seen if _is_within(look, layer, at)]
    return max(around)  # Layers are listed from the outside in.


def _value_state(tensor: TensorState) -> str:
    return _state(tensor.value, tensor.usual_value)


def _state(norm: float, usual: float) -> str:
    if math.isfinite(norm):
        times = excess(norm, usual)
        return f"{times:{',.0f' if times < 1e6 else '.1e'}} times its usual size"
    return "NaN" if math.isnan(norm) else "infinite or too large to measure"


def _label(look: CloseLook, layer: int) -> str:
    return safe(look.layers[layer].name)


def _name(look: CloseLook, layer: int, because: str) -> Blame:
    said = (
        f"The first layer to go wrong was {_label(look, layer)}: at step {look.step:,} {because}."
    )
    if tied := look.layers[layer].tied_to:
        said += f" It shares weights with {', '.join(map(safe, dict.fromkeys(tied)))}."
    return Blame(said, look.layers[layer].name)


def _nobody(look: CloseLook, because: str) -> Blame:
    return Blame(f"At step {look.step:,} the trouble began outside the layers. {because}")


def _candidates(look: CloseLook, layers: Sequence[int], because: str) -> Blame:
    listed = ", ".join(_label(look, at) for at in layers[:MAX_LISTED])
    if len(layers) > MAX_LISTED:
        listed += f" and {len(layers) - MAX_LISTED:,} more"
    said = f"The data cannot tell which layer went wrong first, at step {look.step:,}. {because}"
    return Blame(f"{said} The candidates are {listed}.")
