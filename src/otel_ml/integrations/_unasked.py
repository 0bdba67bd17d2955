"""Adds our callback to the loops of a script that has none, for `otel-ml run`.

It is added in the process that runs the loop, after any launcher has started the ranks, and taken
out when the call is over. So no launcher has to pickle it.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from otel_ml._hooks import target
from otel_ml._hooks.imports import leave_out, when_imported
from otel_ml._hooks.tracebacks import drop_own_frame
from otel_ml.integrations._calls import WatchedCall, model_calls, trainer_calls

if TYPE_CHECKING:
    from otel_ml._api.context import MetricsContext

ContextSource = Callable[[], "MetricsContext | None"]

_LIGHTNING = "Lightning's loop"
_TRANSFORMERS = "The loop of Transformers' Trainer"
_KERAS = "Keras's loop"


def install(context: ContextSource) -> None:
    """Call it once. `context` gives the open context to record to, if the process has one."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        hook = functools.partial(_hook_lightning, context)
        when_imported(f"{package}.trainer.call", _LIGHTNING, hook)
    hook = functools.partial(_hook_transformers, context)
    when_imported("transformers.trainer", _TRANSFORMERS, hook)
    when_imported("keras", _KERAS, functools.partial(_hook_keras, context))


def _hook_lightning(context: ContextSource, calls: Any) -> None:
    def add(trainer: Any) -> None:
        with _or_leave_out(_LIGHTNING):
            if _has_ours(trainer.callbacks):
                return
            place = _place(trainer.global_rank, trainer.world_size)
            if ctx := _context_for(context, place, trains=trainer.state.fn == "fit"):
                callback = _adapter("lightning")._UnaskedLightningCallback(ctx)
                trainer.callbacks = [*trainer.callbacks, callback]

    calls._call_setup_hook = _preceded(calls._call_setup_hook, add)


def _hook_transformers(context: ContextSource, module: Any) -> None:
    def add(call: WatchedCall) -> None:
        with _or_leave_out(_TRANSFORMERS):
            handler, args = call.owner.callback_handler, call.owner.args
            if _has_ours(handler.callbacks):
                return
            place = _place(args.process_index, args.world_size)
            if ctx := _context_for(context, place, trains=call.method == "train"):
                _lend(_adapter("huggingface")._UnaskedTransformersCallback(ctx), handler, call)

    trainer_calls(module.Trainer).on_start.append(add)


def _hook_keras(context: ContextSource, keras: Any) -> None:
    """Only once `fit` has made its list of callbacks, and has chosen how to call them."""
    if int(keras.__version__.partition(".")[0]) < 3:
        raise ImportError("it needs Keras 3")
    calls = model_calls(keras.Model)

    def add(callbacks: Any) -> None:
        with _or_leave_out(_KERAS):
            call = calls.current()
            if call is None or call.owner is not callbacks.model or _has_ours(callbacks.callbacks):
                return
            adapter = _adapter("keras")
            place = _place(*adapter._ranks()[:2])
            if ctx := _context_for(context, place, trains=call.method == "fit"):
                callback = adapter._UnaskedKerasCallback(ctx)
                callback.set_model(callbacks.model)
                callback.set_params(callbacks.params)
                _lend(callback, callbacks, call)

    kind = keras.callbacks.CallbackList
    kind.on_train_begin = _preceded(kind.on_train_begin, add)
    kind.on_test_begin = _preceded(kind.on_test_begin, add)


def _context_for(
    context: ContextSource, place: target.RankPlace | None, *, trains: bool
) -> "MetricsContext | None":
    """An evaluation makes no process a rank, and one that a training loop runs is part of that."""
    if trains:
        target.note_training(place)
    ctx = context()
    return None if ctx is None or ctx._run.has_framework_loop else ctx


def _place(rank: int, world_size: int) -> target.RankPlace | None:
    # Alone, a framework may not know of a launcher that we do.
    return target.RankPlace(rank, world_size) if world_size > 1 else None


def _has_ours(callbacks: Iterable[object]) -> bool:
    kinds = (kind for callback in callbacks for kind in type(callback).__mro__)
    return any(kind.__module__.startswith(f"{__package__}.") for kind in kinds)


def _adapter(name: str) -> ModuleType:
    """Not imported with the framework, which the adapter's own import may be bringing in."""
    return importlib.import_module(f"{__package__}.{name}")


def _lend(callback: object, owner: Any, call: WatchedCall) -> None:
    def take_back(_: BaseException | None) -> None:
        owner.callbacks[:] = [one for one in owner.callbacks if one is not callback]

    owner.callbacks.append(callback)
    call.on_end.append(take_back)


def _preceded(function: Callable[..., Any], first: Callable[[Any], None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(owner: Any, *args: Any, **kwargs: Any) -> Any:
        first(owner)
        try:
            return function(owner, *args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise

    return call


@contextlib.contextmanager
def _or_leave_out(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        leave_out(what, error)
