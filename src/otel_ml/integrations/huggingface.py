"""Hugging Face Transformers: `Trainer(..., callbacks=[OtelMLCallback(experiment="bert")])`."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import gather
from transformers import Trainer, TrainerCallback

import otel_ml
from otel_ml.integrations._calls import CallWatcher
from otel_ml.integrations._loop import Loop

__all__ = ["OtelMLCallback"]

# Not the class's name, or `restore_callback_states_from_checkpoint` would rebuild the callback.
_STATE = "otel_ml"

_calls = CallWatcher(Trainer, "train", "evaluate", "predict")


class OtelMLCallback(TrainerCallback):  # type: ignore[misc]
    """Records a Trainer's work. Takes a context, or `otel_ml.init`'s arguments.

    Give it to every rank. `docs/frameworks.md` says what is recorded.
    """

    def __init__(self, ctx: "otel_ml.MetricsContext | None" = None, **options: Any) -> None:
        self._loop = Loop(ctx, options)

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        loop, resumed = self._loop, state.global_step > 0
        loop.load_state(state.stateful_callbacks.get(_STATE, {}))
        self._begin(args, state, parts, trains=True)
        loop.progress.start_training(state.global_step, first_step=0 if args.eval_on_start else 1)
        state.stateful_callbacks[_STATE] = loop.state()
        if resumed:
            loop.resumed(state.global_step)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._close_pauses()
        self._loop.open_span("epoch", number=int(state.epoch or 0))
        self._loop.restart_clock("data")

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._close_pauses()
        self._loop.clock("step")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.progress.advance_to(state.global_step)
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
            self._report(logs or {}, state)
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

    def _begin(self, args: Any, state: Any, parts: Mapping[str, Any], *, trains: bool) -> None:
        def gather_numbers(numbers: list[int]) -> Any:
            return gather(torch.tensor([numbers], device=args.device)).tolist()

        params, config = args.to_dict(), getattr(parts.get("model"), "config", None)
        if config is not None and hasattr(config, "to_dict"):
            # Last, because a classifier's labels may use up the room that parameters have.
            params["model"] = config.to_dict()
        resumed = trains and state.global_step > 0
        self._loop.begin(
            params,
            # Each try of a search is a trial, even if `model_init` always gives the same object.
            model=None if state.is_hyper_param_search else parts.get("model"),
            trains=trains,
            continues=resumed or not trains,
            restored=resumed,
            calls=_calls,
            rank=args.process_index,
            world_size=args.world_size,
            gather=gather_numbers,
        )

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
