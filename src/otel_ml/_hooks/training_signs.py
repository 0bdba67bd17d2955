"""What shows that a process trains with PyTorch, and so is a rank and no launcher or worker."""

import functools
import sys
from typing import Any

from otel_ml._hooks import target, torch_calls
from otel_ml._hooks.imports import leave_out, when_imported
from otel_ml._hooks.torch_calls import WHOLE_BACKWARD
from otel_ml._hooks.tracebacks import drop_own_frame

_WHAT = "The start of training"

_is_awaited = True


@functools.cache
def install() -> None:
    when_imported("torch.distributed.distributed_c10d", _WHAT, _watch_process_groups)
    when_imported("torch", _WHAT, _watch_steps)


def leave_steps_to_caller() -> None:
    """For the hooks that time phases. They give notice between two, as opening a run takes time."""
    global _is_awaited
    _is_awaited = False


def _watch_steps(torch: Any) -> None:
    if _is_awaited:
        torch_calls.surround_backward(torch, _on_backward, _WHAT)
        torch_calls.surround_optimizer_steps(torch, _on_step, _WHAT)


def _on_backward(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if _is_awaited and kwargs.get(WHOLE_BACKWARD):
        _on_step(args, kwargs)


def _on_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # The wrappers stay: taking one out of a compiled step would have it compiled again.
    global _is_awaited
    if _is_awaited:
        _is_awaited = False
        target.note_training()


def _watch_process_groups(c10d: Any) -> None:
    """This runs in the middle of `import torch`, before other modules take the function's name."""
    own = c10d.init_process_group

    @functools.wraps(own)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        try:
            result = own(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise
        try:
            target.note_training(target.RankPlace(c10d.get_rank(), c10d.get_world_size()))
        except Exception as error:
            leave_out(_WHAT, error)
        return result

    for name in (c10d.__name__, "torch.distributed", "torch.distributed.device_mesh"):
        if getattr(module := sys.modules.get(name), "init_process_group", None) is own:
            vars(module)["init_process_group"] = init_process_group
