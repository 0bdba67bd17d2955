"""Hugging Face Transformers: `Trainer(..., callbacks=[OtelMLCallback(experiment="bert")])`."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate.utils import gather
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import CallbackHandler

import otel_ml
from otel_ml._api.current import context_of_script
from otel_ml._base import limits
from otel_ml.integrations._calls import trainer_calls
from otel_ml.integrations._forgiving import forgiving
from otel_ml.integrations._loop import Loop, run_of
from otel_ml.integrations._opening import Ranks, experiment_of_project
from otel_ml.integrations._wrapping import wrap

__all__ = ["OtelMLCallback"]

# Not the class's name, or `restore_callback_states_from_checkpoint` would rebuild the callback.
_STATE = "otel_ml"
_DEFAULT_PROJECT = "huggingface"

_calls = trainer_calls(Trainer)


class OtelMLCallback(TrainerCallback):  # type: ignore[misc]
    """Records a Trainer's work. Takes a context, or `otel_ml.init`'s arguments.

    Give it to every rank. `docs/guides/frameworks.md` says what is recorded.
    """

    def __init__(self, ctx: "otel_ml.MetricsContext | None" = None, **options: Any) -> None:
        self._loop = Loop(ctx, options)
        self._has_results = False  # Whether this try at training has done a step or an evaluation.

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        loop, count = self._loop, state.global_step
        # `auto_find_batch_size` starts again within one call, when memory has run out.
        is_retry = loop.is_training and loop.call is not None and loop.call is _calls.current()
        if is_retry and not self._has_results:
            loop.drop_step()
            loop.set_params(_params(args, state, parts))
        elif is_retry and loop.has_own_context:
            # The Trainer has thrown its history away. A new attempt does the same to the curves.
            self._begin(args, state, parts, trains=True, restored=True)
            loop.progress.advance_to(count)
        else:
            loop.end_abandoned()
            saved = state.stateful_callbacks.get(_STATE, {})
            # A checkpoint that does not say what its run was called is taken for this run's.
            loop.choice.load_state({"run_name": _run_name(args, state)} | saved)
            self._begin(args, state, parts, trains=True, restored=count > 0)
            loop.progress.start_training(count, first_step=0 if args.eval_on_start else 1)
            if count:
                loop.resumed(count)
        self._has_results = bool(args.eval_on_start)
        if not loop.is_unasked:
            state.stateful_callbacks[_STATE] = loop.choice.state()
        loop.begin_step(count + 1)
        loop.undo.callback(self._count_steps, state, count)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._close_pauses()
        self._loop.open_span("epoch", number=int(state.epoch or 0))
        self._loop.restart_clock("data")

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._close_pauses()
        self._loop.clock("forward")

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.clock("forward")

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.clock("optimizer")

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.clock("step")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._has_results = True
        self._loop.report_clock(state.global_step, then="data")
        if self._loop.should_stop():
            control.should_training_stop = True
        self._open_pause(state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._close_pauses()
        self._loop.close_span("epoch")
        self._open_pause(state, control)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **parts: Any) -> None:
        alone = self._loop.ctx is None  # `trainer.log` was called outside any loop.
        if state.is_world_process_zero:  # The others are given the same values.
            if alone:
                self._begin(args, state, parts, trains=False)
            values = dict(logs or {})
            if "train_runtime" in values:  # The Trainer's printer removes this, if it comes first.
                values.setdefault("total_flos", state.total_flos)
            self._report(values, state)
        if alone:
            self._loop.end()
        self._open_pause(state, control)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._loop.ctx is None:
            self._begin(args, state, parts, trains=False)
        self._loop.open_span("validation")

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        self._end_evaluation()
        # With several data sets the names differ, and it is not known which is the last.
        if "eval_runtime" in metrics:
            self._open_pause(state, control)

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self._report(metrics or {}, state)
        self._end_evaluation()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._close_pauses()
        step = state.global_step
        self._loop.saved(step, os.path.join(args.output_dir, f"checkpoint-{step}"))
        self._loop.restart_clock("data")

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.finish()

    def _begin(
        self,
        args: Any,
        state: Any,
        parts: Mapping[str, Any],
        *,
        trains: bool,
        restored: bool = False,
    ) -> None:
        def gather_numbers(numbers: list[int]) -> Any:
            return gather(torch.tensor([numbers], device=args.device)).tolist()

        self._loop.begin(
            _params(args, state, parts),
            # Each try of a search is a trial, even if `model_init` always gives the same object.
            model=None if state.is_hyper_param_search else parts.get("model"),
            trains=trains,
            continues=restored or state.global_step > 0,
            restored=restored,
            run_name=_run_name(args, state),
            call=_calls.current(),
            ranks=Ranks(args.process_index, args.world_size, gather_numbers),
            device=args.device,
        )
        if trains and (call := _calls.current()):
            # No hook tells of the backward pass.
            wrap(call.owner.accelerator, "backward", self._backward, self._loop.undo)

    def _backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._loop.clock("backward")
        result = backward(*args, **kwargs)
        self._loop.clock("step")
        return result

    def _count_steps(self, state: Any, first_count: int) -> None:
        """At the end, because another callback may raise before this one is told of a step."""
        if state.global_step > first_count:
            self._loop.progress.advance_to(state.global_step)

    def _report(self, values: Mapping[str, Any], state: Any) -> None:
        loop = self._loop
        if loop.is_training:
            loop.report(values, state.global_step)
            return
        step = loop.progress.evaluation_step(state.global_step)
        if step and not state.global_step:  # A new Trainer's epoch is not the model's.
            values = {name: value for name, value in values.items() if name != "epoch"}
        loop.report_evaluation(values, step)

    def _open_pause(self, state: Any, control: Any) -> None:
        """No hook starts an evaluation or a save, but they follow logging, in that order."""
        if not self._loop.is_training:
            return
        self._loop.restart_clock("data")
        if control.should_log or self._loop.is_open("validation"):
            return
        if control.should_evaluate:
            self._loop.open_span("validation")
        elif control.should_save:
            self._loop.open_span(
                "checkpoint.save", step=state.global_step + self._loop.progress.offset
            )

    def _close_pauses(self) -> None:
        self._loop.close_span("checkpoint.save")
        self._loop.close_span("validation")

    def _end_evaluation(self) -> None:
        self._loop.close_span("validation")
        if self._loop.is_training:
            self._loop.restart_clock("data")
        else:
            self._loop.finish()


@forgiving("The loop of Transformers' Trainer")
class _UnaskedTransformersCallback(OtelMLCallback):
    def __init__(self, ctx: "otel_ml.MetricsContext") -> None:
        super().__init__(ctx)
        self._loop.is_unasked = True


class _NamedTransformersCallback(OtelMLCallback):
    """For `report_to="otel_ml"`. Each loop joins the script's context, if one is open by then."""

    def _begin(self, args: Any, state: Any, parts: Mapping[str, Any], **how: bool) -> None:
        self._loop.end_abandoned()
        ctx = context_of_script()
        if ctx and not run_of(ctx).has_framework_loop:
            self._loop.record_to(ctx, {})
        else:
            project = getattr(args, "project", None)
            options = {} if project == _DEFAULT_PROJECT else experiment_of_project(project)
            self._loop.record_to(None, options)
        super()._begin(args, state, parts, **how)


def _callback_by_name() -> OtelMLCallback:
    _give_way_to_later_callbacks()
    return _NamedTransformersCallback()


@functools.cache
def _give_way_to_later_callbacks() -> None:
    """A Trainer adds those of `report_to` first. Another of ours would record everything again."""
    own = CallbackHandler.add_callback

    @functools.wraps(own)
    def add_callback(handler: Any, callback: Any) -> None:
        own(handler, callback)
        ours = [one for one in handler.callbacks if isinstance(one, OtelMLCallback)]
        for earlier in ours[:-1]:
            if isinstance(earlier, _NamedTransformersCallback):
                handler.callbacks.remove(earlier)

    CallbackHandler.add_callback = add_callback


def _run_name(args: Any, state: Any) -> str | None:
    # The tries of a search share one. Older versions fill in the folder if none is given.
    if state.is_hyper_param_search or args.run_name in (None, "", args.output_dir):
        return None
    return str(args.run_name)[: limits.NAME_CHARS]


def _params(args: Any, state: Any, parts: Mapping[str, Any]) -> dict[str, Any]:
    params: dict[str, Any] = args.to_dict()
    if args.auto_find_batch_size:
        # The arguments keep the size that was asked for, and a resumed state the checkpoint's.
        call = _calls.current()
        size = getattr(call and call.owner, "_train_batch_size", state.train_batch_size)
        if size:
            params["per_device_train_batch_size"] = size // max(1, args.n_gpu)
    config = getattr(parts.get("model"), "config", None)
    if config is not None and hasattr(config, "to_dict"):
        # Last, because a classifier's labels may use up the room that parameters have.
        params["model"] = config.to_dict()
    return params
