"""Puts the watchers in the way of PyTorch's backward passes and optimizer steps."""

import functools
import numbers
import operator
import sys
import threading
from collections.abc import Callable
from typing import Any

from otel_ml._base.errors import ConfigError
from otel_ml._hooks import module_calls, torch_calls
from otel_ml._hooks.imports import leave_out
from otel_ml._hooks.layers.model import WatchedModel
from otel_ml._hooks.layers.passes import hide_hooks_from_dynamo
from otel_ml._hooks.layers.watcher import ModelWatcher, watchers
from otel_ml._hooks.torch_calls import WHOLE_BACKWARD, Leave
from otel_ml._record.run import ActiveRun

_WHAT = "The layers of a watched model"
# Private names of torch that are first used in the middle of a pass.
_find_private_names = operator.attrgetter(
    "_C._AutoDispatchBelowADInplaceOrView",
    "_C._DisableAutocast",
    "_C._FunctionBase._register_hook_dict",
    "_C._are_functorch_transforms_active",
    "_C._current_graph_task_id",
    "_C._functorch.is_functorch_wrapped_tensor",
    "_C._get_tracing_state",
    "_C._has_storage",
    "_C._len_torch_dispatch_stack",
    "Tensor._backward_hooks",
    "_foreach_norm",
)


class _Scaling(threading.local):
    scaler: Any = None  # The GradScaler that has scaled a loss since the last backward pass.


def watch(run: ActiveRun, model: Any, *, every: int, activations: bool) -> None:
    """Takes over from any earlier watcher of the same layers."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise ConfigError(f"watch_layers() takes a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(every, bool) or not isinstance(every, numbers.Integral) or every < 1:
        raise ConfigError(f"every must be a whole number of steps, 1 or more, not {every!r:.40}.")
    watched = WatchedModel(torch, model)
    if not watched.names:
        raise ConfigError("watch_layers() was given a module with no parameters. Pass the model.")
    run.writer.leave_parent()
    if run.ended or run.writer.state != "open":
        return
    try:
        _find_private_names(torch)
        _install(torch)
    except Exception as error:
        leave_out(_WHAT, error)
        return
    for earlier in watchers.copy():
        if earlier.model.holds_layer_of(watched):
            _tell(earlier, earlier.finish)
    watcher = ModelWatcher(torch, run, watched, int(every))
    _tell(watcher, lambda: watcher.start(activations=activations))


def _tell(watcher: ModelWatcher, call: Callable[..., Any], *args: Any) -> Any:
    try:
        return None if watcher.is_stopped else call(*args)
    except Exception as error:
        watcher.fail(error)
        return None


@functools.cache
def _install(torch: Any) -> None:
    scaling = _Scaling()

    def on_scale(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        scaling.scaler = args[0] if watchers else None

    def on_backward(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        if not (watchers and kwargs.get(WHOLE_BACKWARD)):
            for watcher in watchers.copy():
                _tell(watcher, watcher.before_other_gradients)
            return None
        keeps_graph = len(args) < 3 or bool(args[2])
        for watcher in watchers.copy():
            _tell(watcher, watcher.before_backward, args[0], keeps_graph)
        # Reentrant checkpointing runs a backward pass within another.
        return after_backward if torch._C._current_graph_task_id() == -1 else None

    def after_backward(returned: bool, result: Any) -> None:
        scaler, scaling.scaler = scaling.scaler, None
        scale = scaler._scale if scaler and scaler.is_enabled() else None
        for watcher in watchers.copy() if returned else ():
            _tell(watcher, watcher.after_backward, scale)

    def on_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        return begin_step(args[0], has_closure=callable(closure))

    def on_scaled_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        """A script counts a step whose gradients overflowed, though the optimizer is not called."""
        return begin_step(args[1], has_closure=False)

    def begin_step(optimizer: Any, *, has_closure: bool) -> Leave | None:
        stepping = [
            one for one in watchers.copy() if _tell(one, one.before_step, optimizer, has_closure)
        ]
        return functools.partial(after_step, stepping) if stepping else None

    def after_step(stepping: list[ModelWatcher], returned: bool, result: Any) -> None:
        for watcher in stepping:
            _tell(watcher, watcher.after_step)

    hide_hooks_from_dynamo()
    torch_calls.hide_from_dynamo(after_backward)
    torch_calls.hide_from_dynamo(after_step)
    module_calls.install(torch)
    torch_calls.surround_backward(torch, on_backward, _WHAT)
    torch_calls.surround_optimizer_steps(torch, on_step, _WHAT)
    scaler = torch.amp.GradScaler
    scaler.scale = torch_calls.surround(scaler.scale, on_scale, _WHAT)
    scaler._maybe_opt_step = torch_calls.surround(scaler._maybe_opt_step, on_scaled_step, _WHAT)
