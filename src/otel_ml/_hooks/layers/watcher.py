"""Follows one model through its forward passes, backward passes and optimizer steps."""

import collections
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from otel_ml._hooks import module_calls
from otel_ml._hooks.layers.attachment import NO_LAYER, DetourMaker, LayerAttachment
from otel_ml._hooks.layers.model import WatchedModel
from otel_ml._hooks.layers.norms import is_host_number, is_recorded
from otel_ml._hooks.layers.passes import MAX_CALLS, PassTrace
from otel_ml._hooks.layers.readings import PassReading
from otel_ml._hooks.layers.samples import LayerSample
from otel_ml._hooks.layers.sentry import WINDOW, Sentry
from otel_ml._hooks.layers.steps import ModelSteps
from otel_ml._hooks.torch_calls import hide_from_dynamo
from otel_ml._hooks.tracebacks import drop_own_frame
from otel_ml._model.layers import LAYERS_WATCHED
from otel_ml._record.device import has_gpu_failed
from otel_ml._record.run import ActiveRun

MAX_WAITING_PASSES = 256
LAST_WAIT_S = 1.0
PASSES_WITHOUT_STEP = 2000

_SHARDED = (
    "watch_layers() does not watch a sharded model (FSDP, DTensor or ZeRO-3), since a norm would "
    "need a collective. Nothing is recorded of its layers."
)
_UNREADABLE = (
    "watch_layers() leaves out parameters that are not plain tensors of floats on the CPU or a "
    "CUDA device."
)
_NO_STEPS = (
    "watch_layers() has seen no torch.optim.Optimizer step this model's parameters, so it records "
    "no norms or histograms. It still checks each backward pass."
)

watchers: list["ModelWatcher"] = []


class ModelWatcher:
    """Whoever calls it passes its errors to `fail`."""

    def __init__(self, torch: Any, run: ActiveRun, model: WatchedModel, every: int) -> None:
        self.model, self._torch, self._run, self._every = model, torch, run, every
        self.is_stopped = False
        self._id = os.urandom(4).hex()
        self._steps, self._sentry = ModelSteps(run), Sentry(run, model.names, self._id)
        self._trace = PassTrace(torch)
        self._waiting: collections.deque[PassReading] = collections.deque()
        self._sample: LayerSample | None = None
        self._unnumbered: LayerSample | None = None
        self._arriving: collections.deque[tuple[int, LayerSample]] = collections.deque()
        self._place: int | None = None  # Of the round that `_sample` was decided for.
        self._passes = self._backward_calls = 0
        self._followed_at = -1  # `_backward_calls` at the last search for layers.
        self._thread: int | None = None
        self._owned: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stepping: Any = None
        self._awaits_closure = False
        self._attachment = LayerAttachment(model, self._let_go)
        self._make_detour: DetourMaker | None = None

    def start(self, *, activations: bool) -> None:
        if not self._can_watch():
            return
        self._make_detour = self._detour if activations else None
        self._attachment.attach(self._make_detour)
        watchers.append(self)
        self._run.before_end.append(self.finish)
        body = {"watcher": self._id, "every": self._every, "activations": activations}
        self._run.writer.event(LAYERS_WATCHED, body, self._run.subject)

    def finish(self) -> None:
        """Look once more: a loop that raises at a NaN loss never reaches its backward pass."""
        if self.is_stopped:
            return
        try:
            self._report_samples(is_last=True)
            if not self._has_gpu_failed():  # Or what has arrived was judged, and no more will.
                self._judge_last_pass()
            self._run.writer.health.drop("other_records", len(self._waiting) + len(self._arriving))
        finally:
            self._stop()

    def fail(self, error: Exception) -> None:
        health = self._run.writer.health
        if self._has_gpu_failed():  # The error is the job's, which is about to raise it.
            with health.guard("Watching the layers"):
                self.finish()
            return
        self._stop()
        health.note_bug("Watching the layers", error)

    def before_backward(self, roots: Sequence[Any], keeps_graph: bool) -> None:
        trace = self._trace
        trace.may_run_again |= keeps_graph
        if self._thread not in (None, threading.get_ident()):
            return
        if trace.noted:
            trace.tap_noted()
        if not trace.is_worth_thinning or is_recorded(self._torch):
            return
        if self._sentry.wants_values:
            trace.reduce_held()
        elif len(roots) == 1 and is_host_number(self._torch, roots[0]):
            trace.thin_out(roots[0].item(), self.model.custom_layers)

    def before_other_gradients(self) -> None:
        """Those of `autograd.grad`, which may run any part of the graph and keep it."""
        self._trace.may_run_again = True

    def after_backward(self, scale: Any) -> None:
        if self._trace.error:
            raise self._trace.error
        if self._thread not in (None, threading.get_ident()) or is_recorded(self._torch):
            return
        is_due = self._backward_calls % WINDOW == 0 or self._attachment.lost or not self._passes
        self._backward_calls += 1
        if (is_due and not self._follow_layers()) or self._trace.is_bypassed:
            return
        if not (gradients := self.model.gradients())[0]:
            return
        self._begin_work(is_forward=False)
        self._steps.read_reports()
        self._passes += 1
        if self._passes == PASSES_WITHOUT_STEP and self._thread is None:
            self._run.writer.health.warn("layers:steps", _NO_STEPS)
        if len(self._waiting) < MAX_WAITING_PASSES:
            self._waiting.append(self._read(gradients, scale))
        else:
            self._next_trace()
            self._run.writer.health.drop("other_records")
        self._take_arrived()
        if self._sample:
            self._sample.take_gradients(*gradients, scale)
            if self._awaits_closure:
                self._awaits_closure = False
                self._sample.take_weights(self._owned_by(self._stepping))

    def before_step(self, optimizer: Any, has_closure: bool) -> bool:
        """Returns whether `after_step` is to be called. An optimizer may wrap another."""
        if self._stepping is not None or is_recorded(self._torch):
            return False
        is_new = optimizer not in self._optimizers
        if is_new:
            self._optimizers.add(optimizer)
        may_have_changed = is_new and self._followed_at != self._backward_calls
        is_own_thread = self._thread in (None, threading.get_ident())
        if is_own_thread and (may_have_changed or self._attachment.lost):
            self._follow_layers()
        if self.is_stopped or not self._owned_by(optimizer):
            return False
        self._stepping, self._thread = optimizer, threading.get_ident()
        self._steps.begin_step(id(optimizer))
        self._choose_sample()
        if self._sample and self._sample.step is None:
            self._sample.step = self._steps.number
            self._sample.is_numbered = self._steps.is_numbered
        # The copy must not be in memory beside the activations.
        self._awaits_closure = has_closure and self._sample is not None
        if self._sample and not has_closure:
            self._sample.take_weights(self._owned_by(optimizer))
        return True

    def after_step(self) -> None:
        optimizer, self._stepping, self._awaits_closure = self._stepping, None, False
        self._steps.end_step(id(optimizer))
        if self._sample:
            self._sample.take_updates()

    def _has_gpu_failed(self) -> bool:
        return any(has_gpu_failed(self._torch.cuda, gpu) for gpu in self.model.gpus())

    def _judge_last_pass(self) -> None:
        self._trace.tap_noted()
        last = self._read(([], []), None) if self._passes or self._trace.calls else None
        give_up_at = time.monotonic() + LAST_WAIT_S
        awaited: list[PassReading | LayerSample] = [
            *self._waiting,
            *filter(None, [last]),
            *(sample for _, sample in self._arriving),
        ]
        while not all(one.has_arrived() for one in awaited) and time.monotonic() < give_up_at:
            time.sleep(0.002)
        self._take_arrived()
        if last and last.has_arrived():
            self._sentry.judge(last, is_last=True)

    def _follow_layers(self) -> bool:
        """Returns whether there are any that can be watched."""
        model, names, self._followed_at = self.model, self.model.names, self._backward_calls
        if (places := model.find_layers()) is None:
            return self._can_watch(is_first=not self._passes)
        if not places:
            self._stop()
            return False
        if not self._can_watch():
            return False
        self._report_samples(is_last=True)
        self._run.writer.health.drop("other_records", len(self._waiting))
        self._waiting.clear()
        self._sentry.follow(model.names, places)
        self._attachment.attach(self._make_detour)
        has_new_layer_run = any(places[one.layer] is None for one in model.gradients()[0])
        if has_new_layer_run or model.names != names:
            self._drop_trace()  # It lacks a call, or has the wrong layer for one.
        return True

    def _detour(self, layer: int, *, is_root: bool) -> Callable[..., Any]:
        tensor, is_transformed = self._torch.Tensor, self._torch._C._are_functorch_transforms_active

        def note(args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            try:
                trace = self._trace
                if not trace.noted:
                    trace = self._begin_noting()
                if type(output) is not tensor:
                    output = trace.first_tensor(output)
                is_real = type(output) is tensor and not (output.is_inference() or is_transformed())
                if is_real and layer != NO_LAYER:
                    trace.note(layer, args, kwargs, output)
                if is_root or trace.room < 0 or not trace.holds_tensors:
                    trace.tap_noted()
            except Exception as error:
                self.fail(error)

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                own = module.__dict__.get(module_calls.COMPILED) or module._call_impl
                output = own(*args, **kwargs)
            except BaseException as error:
                self._trace.drop_noted()  # If memory ran out, the script may try again with less.
                drop_own_frame(error)
                raise
            trace = self._trace
            # Every further call here would find its code out of the cache.
            if trace.foreseen and not is_root and type(output) is tensor:
                try:
                    trace.noted.append((layer, args, kwargs, output, output._version))
                except RuntimeError:  # It was made in inference mode.
                    return output
                trace.foreseen -= 1
            else:
                note(args, kwargs, output)
            return output

        hide_from_dynamo(call, with_callees=False)
        hide_from_dynamo(note)
        return call

    def _begin_noting(self) -> PassTrace:
        if not self._trace.calls:
            self._begin_work(is_forward=True)
        elif len(self._trace.calls) >= MAX_CALLS:  # An evaluation with gradients on.
            self._next_trace()
        if self._torch._C._current_graph_task_id() != -1:
            self._trace.room = -1  # The job recomputes activations, to save their memory.
        return self._trace

    def _next_trace(self) -> PassTrace:
        """Returns the one that ends."""
        ended = self._trace
        ended.close()
        self._trace = PassTrace(self._torch, after=ended)
        return ended

    def _can_watch(self, *, is_first: bool = True) -> bool:
        health = self._run.writer.health
        self.model.find_parameters()
        self._owned.clear()
        # A model may be sharded after it was given to us.
        if (is_first or self.model.has_unreadable) and self.model.is_sharded():
            health.warn("layers:sharded", _SHARDED)
            self._stop()
            return False
        if self.model.has_unreadable and self._passes:
            health.warn("layers:unreadable", _UNREADABLE)
        return True

    def _owned_by(self, optimizer: Any) -> set[int]:
        if (owned := self._owned.get(optimizer)) is None:
            owned = {id(one) for group in optimizer.param_groups for one in group["params"]}
            owned &= {id(one.tensor) for one in self.model.trainable}
            self._owned[optimizer] = owned
        return owned

    def _begin_work(self, *, is_forward: bool) -> None:
        self._steps.begin_work(is_forward=is_forward)
        if not is_forward:
            self._choose_sample()

    def _choose_sample(self) -> None:
        steps = self._steps
        if self._place == steps.place:
            return
        self._place = steps.place
        is_due = steps.place == 0 or steps.count % self._every == 0
        self._report_samples(is_last=is_due)
        if is_due and self._run.subject.rank == 0 and self._can_watch(is_first=False):
            self._sample = LayerSample(self._torch, self.model, steps.place)

    def _report_samples(self, *, is_last: bool) -> None:
        """A resumed job's first sample waits for a report, which shows where the job is."""
        samples, self._sample, self._unnumbered = (self._unnumbered, self._sample), None, None
        if is_last:
            self._steps.read_reports()
        for sample in samples:
            if sample is None or (step := sample.step) is None:
                continue
            if not sample.is_whole:  # The GPU failed during the optimizer's step.
                self._run.writer.health.drop("other_records")
                continue
            if not sample.is_numbered:
                if not (is_last or self._steps.is_numbered):
                    self._unnumbered = sample
                    continue
                if (number := self._steps.number_of(sample.place)) is not None:
                    step = number
            self._arriving.append((step, sample))
        self._take_arrived()

    def _read(self, gradients: Any, scale: Any) -> PassReading:
        trace, step = self._next_trace(), self._steps.number
        return PassReading(
            self._torch, self.model, trace, step=step, gradients=gradients, scale=scale
        )

    def _take_arrived(self) -> None:
        while self._arriving and self._arriving[0][1].has_arrived():
            step, sample = self._arriving.popleft()
            self._run.report_media(sample.values(), step, sample.time_ns)
        while self._waiting and self._waiting[0].has_arrived():
            self._sentry.judge(self._waiting.popleft())

    def _let_go(self, is_last_layer: bool = True) -> None:
        """The script has dropped the model. The collector may call this on any thread."""
        self._drop_trace()
        if not is_last_layer:  # The script may go on to train the rest.
            return
        if self in watchers:
            watchers.remove(self)
        self._attachment.detach()
        self.model.trainable, self._passes = [], 0

    def _drop_trace(self) -> None:
        self._trace.close()
        self._trace = PassTrace(self._torch)

    def _stop(self) -> None:
        self.is_stopped = True
        self._let_go()
        self._waiting.clear()
        self._arriving.clear()
        self._sample = self._unnumbered = None
