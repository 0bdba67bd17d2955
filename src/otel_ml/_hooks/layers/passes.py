"""What goes in and out of each layer in one forward and backward pass.

Code that runs between two layers finds the caches cold, and costs many times as much. So a call is
only noted, all are tapped together later, and in a small model the hooks are built-ins. Where
memory may be short, each tensor is instead reduced to its norm at once.

A backward pass makes its gradients in the memory of the activations that it has just used. To hold
those would cost it cache misses and page faults, so most are let go if the forward pass ended well.
"""

import functools
import math
import weakref
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from otel_ml._hooks.layers.norms import Norm, NormBatch, is_plain, is_recorded, norm_of
from otel_ml._hooks.layers.slots import GradientSlots
from otel_ml._hooks.torch_calls import hide_from_dynamo
from otel_ml._model.layers import UNREAD

MAX_CALLS = 8192
MAX_TUPLE = 16  # Of a longer one, only the first tensor is an input.
HELD_VALUES = 16 << 20  # Of inputs and outputs, and again of their gradients.
CALL_VALUES = HELD_VALUES // MAX_CALLS  # What a call's autograd graph counts as.
CACHED_VALUES = 1 << 20  # So many cost next to nothing to hold through the backward pass.
LOSS_JUMP = 2.0
HEAP_BYTES = 256 << 20  # Tensors that are further apart are taken to be in different mappings.

# The layer, its positional and named arguments, its output, and the version of that.
NotedCall = tuple[int, tuple[Any, ...], dict[str, Any], Any, int]


class TensorTap:
    """One tensor between layers. Its norms are there once the trace has been sent."""

    held: Any = None  # Its values, without their graph.
    size = 0
    place = 0  # Among the outputs of the autograd node that made it.
    has_hook = is_overwritten = False
    value: Norm | None = None  # It stays None if the tensor was let go unread.
    gradient: Norm | None = None
    order = 0  # When its gradient came, from 1.

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.version = weakref.ref(tensor), tensor._version

    @property
    def norm(self) -> float:
        return self.value.value if self.value else UNREAD


class TracedCall(NamedTuple):
    layer: int
    inputs: list[TensorTap]
    output: TensorTap


class _Survivor(NamedTuple):
    tensor: weakref.ref[Any]
    slot: int


class PassTrace:
    """Holds a small pass's tensors on the CPU, since most passes never need their norms."""

    def __init__(self, torch: Any, *, after: "PassTrace | None" = None) -> None:
        """A pass is probably as large as the one that it comes `after`, which has been closed."""
        self._torch, self.norms = torch, NormBatch(torch)
        self.calls: list[TracedCall] = []  # In the order that they returned.
        self.noted: list[NotedCall] = []
        self.foreseen = 0  # So many more calls may be put straight into `noted`.
        self.holds_tensors: bool = after is None or after.room >= 0
        self.room: int = HELD_VALUES
        self.may_run_again = False  # Whether its graph may outlive the backward pass.
        self.error: Exception | None = None  # A hook must not raise into the backward pass.
        self._first_size = self._held_values = self._gradient_count = 0
        self._earlier: tuple[int, int] = (after._first_size, len(after.calls)) if after else (0, 0)
        self._loss: float = after._loss if after else 0.0
        self._taps: list[TensorTap] = []  # A tap's place here is its slot.
        self._by_id: dict[int, TensorTap] = {}
        # The last pass's hooked tensors that are still alive, by id. This pass may use one again.
        self._survivors: dict[int, _Survivor] = after._living() if after else {}
        self._unread: list[TensorTap] = []  # Those that were held.
        self._values: list[tuple[TensorTap, Any]] = []  # Norms, still on their devices.
        self._slots: GradientSlots = after._slots if after else GradientSlots(torch)
        self._gradients = self._slots.arrived
        self._handles: list[Any] = []
        # The heap shrinks if the gradients at its top are all freed, and each pass would then pay
        # the page faults of growing it again.
        self._top_of_heap: Any = after._highest_gradient() if after else None

    @property
    def is_bypassed(self) -> bool:
        """Whether it awaits gradients, and has had none: the backward pass was another model's."""
        has_gradients = self._gradients or self._gradient_count
        return not has_gradients and any(call.output.has_hook for call in self.calls)

    @property
    def is_worth_thinning(self) -> bool:
        return self.holds_tensors and self._held_values > CACHED_VALUES

    def note(self, layer: int, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        self.noted.append((layer, args, kwargs, output, output._version))
        size = CALL_VALUES + output.numel()
        for given in (*args, *kwargs.values()) if kwargs else args:
            if type(given) is self._torch.Tensor:
                size += given.numel()
        # A GPU's memory is never ours to hold.
        self.room = self.room - size if output.is_cpu else -1
        if not self._first_size:
            self._first_size, (earlier_size, earlier_calls) = size, self._earlier
            if size <= earlier_size and self.holds_tensors and self.room >= 0:
                self.foreseen = max(0, earlier_calls - 1)

    def drop_noted(self) -> list[NotedCall]:
        noted, self.noted, self.foreseen = self.noted, [], 0
        return noted

    def tap_noted(self) -> None:
        """Ask for the gradients of what was noted, and let go of its autograd graph."""
        noted = self.drop_noted()
        if self.room < 0:
            self.holds_tensors = False
        if not noted or is_recorded(self._torch):
            return
        if not self.holds_tensors:
            self.reduce_held()
        tensor = self._torch.Tensor
        is_transformed = self._torch._C._functorch.is_functorch_wrapped_tensor
        for layer, args, kwargs, output, version in noted:
            if is_transformed(output) or (tap := self._tap(output, is_output=True)) is None:
                continue
            tap.is_overwritten = tap.version != version
            inputs = []
            for given in (*args, *kwargs.values()) if kwargs else args:
                for part in (given,) if type(given) is tensor else self._inputs_in(given):
                    if (own := self._tap(part)) is not None:
                        inputs.append(own)
            self.calls.append(TracedCall(layer, inputs, tap))
        self.room = min(self.room, HELD_VALUES - self._held_values)  # Foreseen calls count too.

    def thin_out(self, loss: float, custom_layers: Container[int]) -> None:
        """If the forward pass ended well, hold only the smaller side of each call, and the batch.

        A bad input makes a bad output, so either side shows that a layer was given a sound one.
        That is not known of `custom_layers`, which may mask what they are given.
        """
        earlier, self._loss = self._loss, abs(loss)
        last = self.calls[-1].output.held
        if not abs(loss) <= LOSS_JUMP * earlier or last is None or math.isnan(last.sum().item()):
            return
        kept = set()
        for layer, inputs, output in self.calls:
            if layer in custom_layers:
                kept.update(inputs)
            if len(inputs) != 1 or (inputs[0] not in kept and output.size <= inputs[0].size):
                kept.add(output)
            else:
                kept.add(inputs[0])
        for tap in self._unread:
            if tap.has_hook and tap not in kept:
                tap.held = None

    def reduce_held(self) -> None:
        unread, self._unread = self._unread, []
        for tap in unread:
            held, tap.held = tap.held, None
            if held is not None:
                self._values.append((tap, norm_of(self._torch, held)))
                tap.is_overwritten |= held._version != tap.version

    def send(self) -> None:
        self.reduce_held()
        values, self._values = self._values, []
        taps, norms = [tap for tap, _ in values], [norm for _, norm in values]
        for tap, norm in zip(taps, self.norms.add(norms), strict=True):
            tap.value = norm
        self._send_gradients()

    def close(self) -> None:
        """Through a hook, a gradient that has a graph would keep that graph alive for ever."""
        for handle in self._handles:
            handle.remove()
        self._handles = []
        for tensor, slot in self._survivors.values():
            if tensor() is not None:  # Its node may run in every pass, with that slot's hook.
                self._slots.retire(slot)
        self._gradients = self._slots.end_pass(may_run_again=self.may_run_again)

    def first_tensor(self, value: Any) -> Any:
        """Of a tuple, a list or a dict, the first of floats."""
        tensor = self._torch.Tensor
        if isinstance(value, tensor):
            return value
        if value is None or not isinstance(value, tuple | list | Mapping):
            return None
        parts = value.values() if isinstance(value, Mapping) else value
        return next((one for one in parts if is_plain(self._torch, one)), None)

    def _inputs_in(self, given: Any) -> Sequence[Any]:
        """A list or a dict is read after the call, and may have been given its output by then."""
        if isinstance(given, tuple) and len(given) <= MAX_TUPLE:
            return [one for one in given if isinstance(one, self._torch.Tensor)]
        return [self.first_tensor(given)]

    def _highest_gradient(self) -> Any:
        """By its address, of this pass and the earlier ones."""
        tensor, has_storage = self._torch.Tensor, self._torch._C._has_storage
        held = self._gradients.values() if self.is_worth_thinning else ()
        dense = [one for one in held if type(one) is tensor and has_storage(one)]
        if not dense:
            return None
        highest, earlier = max(dense, key=tensor.data_ptr), self._top_of_heap
        if earlier is not None and 0 < earlier.data_ptr() - highest.data_ptr() < HEAP_BYTES:
            return earlier
        return highest.detach()

    def _living(self) -> dict[int, _Survivor]:
        """No parameters: torch refuses to swap a tensor that has a weak reference."""
        return {
            id(tensor): _Survivor(tap.tensor, slot)
            for slot, tap in enumerate(self._taps)
            if (tensor := tap.tensor()) is not None and tap.has_hook
        }

    def _tap(self, tensor: Any, *, is_output: bool = False) -> TensorTap | None:
        known = self._by_id.get(key := id(tensor))
        if known and id(known.tensor()) == key and known.version == tensor._version:
            return known
        if not is_plain(self._torch, tensor):
            return None
        slot, tap = len(self._taps), TensorTap(tensor)
        self._by_id[key] = tap
        self._taps.append(tap)
        if self.holds_tensors:
            # A foreseen call has not been measured, and may be larger than ever or on a GPU.
            tap.size = tensor.numel()
            self._held_values += tap.size if tensor.is_cpu else HELD_VALUES + 1
            if self._held_values > HELD_VALUES:
                self.holds_tensors = False
                self.reduce_held()
        if self.holds_tensors:
            tap.held = tensor.detach()
            self._unread.append(tap)
        else:
            self._values.append((tap, norm_of(self._torch, tensor)))
        if (node := tensor.grad_fn) is None:
            return tap
        tap.has_hook, tap.place = True, tensor.output_nr
        if is_output and tensor._backward_hooks:
            self._hook_first(slot, tensor._backward_hooks)
        elif not self.holds_tensors:
            node.register_prehook(self._reducing_hook(slot))
        elif tap.place or (key in self._survivors and self._survivors[key].tensor() is tensor):
            self._handles.append(node.register_prehook(self._slots.hook(slot)))
        else:
            self._slots.attach(node, slot)
        return tap

    def _hook_first(self, slot: int, hooks: dict[int, Any]) -> None:
        """What hooks on a layer's output do to the gradient is that layer's doing."""
        own, hook = dict(hooks), self._reducing_hook(slot)
        hook.__torch_unserializable__ = True  # Or saving the tensor would warn.
        hooks.clear()
        hooks.update({id(hook): hook, **own})

    def _reducing_hook(self, slot: int) -> Any:
        return functools.partial(_take_gradient, weakref.ref(self), slot)

    def _take_gradient(self, slot: int, given: Any) -> None:
        gradient = _own_part(self._taps[slot], given)
        is_readable = self._is_readable(gradient) and not is_recorded(self._torch)
        self._gradients[slot] = norm_of(self._torch, gradient) if is_readable else None

    def _is_readable(self, gradient: Any) -> bool:
        """One of `is_grads_batched`, as in a vectorized Jacobian, has no values of its own."""
        return is_plain(self._torch, gradient) and self._torch._C._has_storage(gradient)

    def _send_gradients(self) -> None:
        # One by one, since each GPU's part of a backward pass has a thread of its own.
        came = [(at, self._gradients.pop(at, None)) for at in [*self._gradients]]
        taps = self._taps  # A survivor's node may fill a slot that this pass does not have.
        held = [(taps[at], _own_part(taps[at], given)) for at, given in came if at < len(taps)]
        held = [(tap, gradient) for tap, gradient in held if self._is_readable(gradient)]
        norms = self.norms.add([gradient for _, gradient in held])
        for (tap, _), norm in zip(held, norms, strict=True):
            self._gradient_count += 1
            tap.gradient, tap.order = norm, self._gradient_count


def _own_part(tap: TensorTap, given: Any) -> Any:
    return given[tap.place] if type(given) is tuple else given


def _take_gradient(of: "weakref.ref[PassTrace]", slot: int, given: Any) -> None:
    if (trace := of()) is not None:
        try:
            trace._take_gradient(slot, given)
        except Exception as error:
            trace.error = error


def hide_hooks_from_dynamo() -> None:
    hide_from_dynamo(_take_gradient)
