"""Puts each thread's watcher in the way of its calls into PyTorch."""

import threading
from typing import Any

from otel_ml._hooks import module_calls, torch_calls, training_signs
from otel_ml._hooks.imports import when_imported
from otel_ml._hooks.phases.shortcut import ShortcutWatcher
from otel_ml._hooks.torch_calls import WHOLE_BACKWARD, Leave

_STEPS = "The phases of PyTorch's steps"
_DATA = "The wait for a DataLoader"
_SKIPPED = "A step that GradScaler skips"


class _Watchers(threading.local):
    def __init__(self, torch: Any) -> None:
        self.own = ShortcutWatcher(torch)


def install() -> None:
    when_imported("torch", _STEPS, _install)


def _install(torch: Any) -> None:
    watchers = _Watchers(torch)

    def on_backward(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        if kwargs.get(WHOLE_BACKWARD):
            return watchers.own.enter_backward()
        # The compiler runs autograd too, on tensors without data.
        return None if torch.compiler.is_compiling() else watchers.own.enter_grad()

    def on_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        return watchers.own.enter_optimizer(args[0])

    torch_calls.surround_backward(torch, on_backward, _STEPS)
    torch_calls.surround_optimizer_steps(torch, on_step, _STEPS)
    training_signs.leave_steps_to_caller()
    when_imported(
        "torch", module_calls.FORWARD, lambda _: module_calls.tell_phases(torch, watchers)
    )
    when_imported("torch.utils.data.dataloader", _DATA, lambda data: _watch_data(data, watchers))
    when_imported("torch.amp.grad_scaler", _SKIPPED, lambda amp: _watch_scaler(amp, watchers))


def _watch_scaler(amp: Any, watchers: _Watchers) -> None:
    """A script counts a step whose gradients overflowed, though the optimizer is not called."""

    def on_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        return watchers.own.enter_optimizer(args[1])

    scaler = amp.GradScaler
    scaler._maybe_opt_step = torch_calls.surround(scaler._maybe_opt_step, on_step, _SKIPPED)


def _watch_data(data: Any, watchers: _Watchers) -> None:
    """Not `__next__`, whose warning names the line that called it."""

    def on_iter(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        return watchers.own.enter_iter()

    def on_fetch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        return watchers.own.enter_fetch(args[0])

    def watch(kind: Any) -> None:
        if fetch := vars(kind).get("_next_data"):
            kind._next_data = torch_calls.surround(fetch, on_fetch, _DATA)

    def watch_new(kind: Any, /, **options: Any) -> None:
        super(base, kind).__init_subclass__(**options)
        watch(kind)

    base = data._BaseDataLoaderIter
    data.DataLoader.__iter__ = torch_calls.surround(data.DataLoader.__iter__, on_iter, _DATA)
    for kind in set(torch_calls.subclasses(base)):
        watch(kind)
    base.__init_subclass__ = classmethod(watch_new)
