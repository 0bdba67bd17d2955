"""Runs our code around PyTorch's own calls, in a way that `torch.compile` does not notice.

Where Dynamo traces through one of our wrappers, it finds only the wrapped call. Where it gives up
and runs the wrapper, as it does for `backward` and for the step of torch's optimizers, it is told
to leave our frames alone. Torch's own global hooks would not do: they are traced away with the
optimizer's step, and those of modules make `torch.compile` warn.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

from otel_ml._hooks.imports import leave_out
from otel_ml._hooks.tracebacks import drop_own_frame

# Is told whether the call returned, and what.
Leave = Callable[[bool, Any], None]
# Is given the call's positional and named arguments.
Enter = Callable[[tuple[Any, ...], dict[str, Any]], Leave | None]

WHOLE_BACKWARD = "accumulate_grad"


def hide_from_dynamo(function: Callable[..., Any], *, with_callees: bool = True) -> None:
    """Dynamo will not compile it as a frame of its own. Raises before torch 2.7."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if with_callees else default)
    frames.set_code_exec_strategy(function.__code__, strategy)


class _NotPickled:
    """Is None in a pickle: cloudpickle copies a script's own classes, wrappers and all."""

    __slots__ = ("enter", "on_error", "tidy")

    def __init__(self, enter: Enter, what: str) -> None:
        self.enter, self.tidy = enter, drop_own_frame
        self.on_error = functools.partial(leave_out, what)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def surround(function: Callable[..., Any], enter: Enter, what: str) -> Callable[..., Any]:
    """Calls `enter` before `function`, and what that gives after it. Their errors cost `what`.

    Whoever gives a `Leave` has hidden it from Dynamo.
    """
    is_traced = sys.modules["torch"].compiler.is_dynamo_compiling
    ours = _NotPickled(enter, what)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_traced() or ours is None:
            return function(*args, **kwargs)
        returned, result = False, None
        try:
            leave = ours.enter(args, kwargs)
        except Exception as error:
            leave = None
            ours.on_error(error)
        try:
            result = function(*args, **kwargs)
            returned = True
            return result
        except BaseException as error:
            ours.tidy(error)
            raise
        finally:
            try:
                if leave:
                    leave(returned, result)
            except Exception as error:
                ours.on_error(error)

    hide_from_dynamo(call, with_callees=False)
    for callee in (enter, leave_out, drop_own_frame):
        hide_from_dynamo(callee)
    return call


def surround_backward(torch: Any, enter: Enter, what: str) -> None:
    """Also `autograd.grad`, whose named argument WHOLE_BACKWARD is false."""
    wrapper = surround(torch.autograd._engine_run_backward, enter, what)
    # Torch's tracers patch both names, and restore both from the second.
    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = wrapper


def surround_optimizer_steps(torch: Any, enter: Enter, what: str) -> None:
    """Of every class, present and future. The first argument is the optimizer.

    Ours goes inside the wrapper that torch puts on `step` when a class is first used. A scheduler
    that was made earlier holds on to that wrapper, and would pass by one on the class.
    """
    optimizer = torch.optim.Optimizer
    add_hooks = optimizer.profile_hook_step
    hooks_code = add_hooks(len).__code__
    place = hooks_code.co_freevars.index("func")

    cells: dict[int, CellType] = {}
    for kind in subclasses(optimizer):
        step = vars(kind).get("step")
        while step is not None:
            if getattr(step, "__code__", None) is hooks_code:
                cells[id(step)] = step.__closure__[place]
            step = getattr(step, "__wrapped__", None)
    for cell in cells.values():
        cell.cell_contents = surround(cell.cell_contents, enter, what)

    @functools.wraps(add_hooks)
    def profile_hook_step(step: Callable[..., Any]) -> Any:
        return add_hooks(surround(step, enter, what))

    optimizer.profile_hook_step = staticmethod(profile_hook_step)


def subclasses(kind: Any) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from subclasses(child)
