"""PyTorch Lightning: `Trainer(callbacks=[OtelMLCallback(experiment="resnet")])`."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

import otel_ml
from otel_ml._hooks.imports import when_imported
from otel_ml._hooks.torch_calls import hide_from_dynamo
from otel_ml._record.steps import whole_step
from otel_ml.integrations._forgiving import forgiving
from otel_ml.integrations._loop import Loop
from otel_ml.integrations._opening import Ranks
from otel_ml.integrations._wrapping import wrap

try:
    from lightning.pytorch import Callback
    from lightning.pytorch.loggers.logger import DummyLogger
except ImportError:
    from pytorch_lightning import Callback
    from pytorch_lightning.loggers.logger import DummyLogger

__all__ = ["OtelMLCallback"]

# Lightning announces this to its profiler, and to no callback.
_FETCH = ".train_dataloader_next"
_TRAINING_STEP = ".training_step"
_MANUAL_STEP = "optimizer_step"
_BATCH = "run_training_batch"
# It announces these too, before it calls any callback's hook of that name.
_STARTS = (".on_train_start", ".on_validation_start", ".on_test_start")
# An attribute of `trainer.state`, which is all that a spawned process hands back to its parent.
_LAST_FIT = "_otel_ml_last_fit"

_is_traced = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", lambda: False)


class OtelMLCallback(Callback):  # type: ignore[misc]
    """Records a Trainer's work, beside its loggers. Takes a context, or `otel_ml.init`'s arguments.

    Give it to every rank. `docs/guides/frameworks.md` says what is recorded.
    """

    def __init__(self, ctx: "otel_ml.MetricsContext | None" = None, **options: Any) -> None:
        self._loop = Loop(ctx, options)
        self._global_step = 0  # When steps were last counted.
        self._loaded_step: int | None = None  # Of the checkpoint that this call has loaded.

    def state_dict(self) -> dict[str, Any]:
        return self._loop.choice.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._loop.ctx is None:  # A tuner loads checkpoints in the middle of a loop.
            self._loop.choice.load_state(state_dict)

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        loop, self._loaded_step = self._loop, None
        loop.end_abandoned()
        if stage == "fit":  # Already now, because a tuner's steps are not the trial's.
            loop.take_over_steps()
        last_fit = getattr(trainer.state, _LAST_FIT, None)
        if stage != "fit" and last_fit and last_fit["pid"] != os.getpid():
            loop.choice.load_state(last_fit)
            self._loaded_step = last_fit["count"]
        # Callbacks are not shown a checkpoint that was saved with `save_weights_only`.
        wrap(trainer.strategy, "load_checkpoint", functools.partial(self._load, stage), loop.undo)
        wrap(trainer.profiler, "start", functools.partial(self._begin_early, trainer), loop.undo)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._begin(trainer, module)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._loop.open_span("epoch", number=trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        # An epoch that is resumed half way has no start.
        self.on_train_epoch_start(trainer, module)
        self._global_step = trainer.global_step
        self._loop.clock("step")

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        self._enter("backward")

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        self._enter("step" if module.automatic_optimization else "forward")

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self._enter("optimizer")

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if trainer.global_step != self._global_step or not module.automatic_optimization:
            self._global_step = trainer.global_step
            self._loop.progress.advance_to(_logged_step(trainer) + 1)
            # The step goes on until the next fetch: logging is where a GPU is waited for.
            self._loop.report_clock(_logged_step(trainer), then="step")
            if self._loop.should_stop():
                trainer.should_stop = True

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._loop.clock(None)
        self._loop.close_span("epoch")

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._begin(trainer, module)
        self._loop.clock(None)
        self._loop.open_span("validation", sanity_check=trainer.sanity_checking)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._loop.close_span("validation")

    def on_test_start(self, trainer: Any, module: Any) -> None:
        self._begin(trainer, module)
        self._loop.open_span("test")

    def on_test_end(self, trainer: Any, module: Any) -> None:
        self._loop.close_span("test")

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        if self._loop.is_training:
            progress = self._loop.progress
            # The optimizer has stepped, but an error came before `on_train_batch_end` did.
            if trainer.global_step != self._global_step:
                progress.advance_to(progress.steps_done - progress.offset + 1)
            # A monitor has logged for the step that was cut off. The next `fit` does that step.
            if progress.highest_step == progress.steps_done:
                progress.highest_step -= 1
        self._loop.end(exception)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        if self._loop.is_training:
            last_fit = {"pid": os.getpid(), "count": _logged_step(trainer)}
            setattr(trainer.state, _LAST_FIT, self._loop.choice.state() | last_fit)
        self._loop.end()

    def _begin_early(self, trainer: Any, start: Callable[[str], None], action_name: str) -> None:
        """Callbacks that are listed before this one may log as they start, or insist on a logger.

        The logger cannot be there from `setup`: Lightning would then check `hparams`, and refuse
        some that it lets pass with `logger=False`.
        """
        # A tuner takes the callbacks away for its own loops.
        if action_name.endswith(_STARTS) and any(one is self for one in trainer.callbacks):
            self._begin(trainer, trainer.lightning_module)
        start(action_name)

    def _begin(self, trainer: Any, module: Any) -> None:
        """Not in `setup`: by now a checkpoint has been read, and ModelCheckpoint has a folder."""
        loop, strategy = self._loop, trainer.strategy
        if loop.ctx:
            return

        def gather(numbers: list[int]) -> Any:
            mine = torch.tensor(numbers, device=strategy.root_device)
            return strategy.all_gather(mine).reshape(-1, len(numbers)).tolist()

        fitting = trainer.state.fn == "fit"
        loop.begin(
            {**_hyperparameters(trainer.datamodule), **_hyperparameters(module)},
            model=module,
            trains=fitting,
            continues=bool(self._loaded_step) or trainer.global_step > 0,
            restored=bool(self._loaded_step),
            ranks=Ranks(trainer.global_rank, trainer.world_size, gather, strategy.broadcast),
            device=strategy.root_device,
        )
        if fitting:
            self._global_step = trainer.global_step
            loop.progress.start_training(_logged_step(trainer), first_step=0)
            loop.begin_step(_logged_step(trainer))
        elif self._loaded_step:
            loop.progress.loaded_step = self._loaded_step + loop.progress.offset
        if fitting and trainer.ckpt_path:
            loop.resumed(trainer.global_step, path=str(trainer.ckpt_path))
        self._listen_to_logging(trainer)
        wrap(trainer.profiler, "start", self._on_action_start, loop.undo)
        wrap(trainer.profiler, "stop", self._on_action_stop, loop.undo)
        wrap(trainer, "save_checkpoint", functools.partial(self._save, trainer), loop.undo)

    def _listen_to_logging(self, trainer: Any) -> None:
        loop = self._loop
        logger = _Logger(trainer.default_root_dir, loop, functools.partial(self._report, trainer))
        _attach(trainer, logger)
        loop.undo.callback(_detach, trainer, logger)

    def _enter(self, phase: str) -> None:
        # With manual optimization, a compiled `training_step` may be what calls the hooks.
        if not _is_traced():
            self._loop.clock(phase)

    def _report(self, trainer: Any, metrics: Mapping[str, Any], step: int | None = None) -> None:
        loop, count = self._loop, _logged_step(trainer)
        # Lightning adds the epoch to what it logs at its own step, and not to a batch's values.
        if loop.is_training or (step, metrics.get("epoch")) != (count, trainer.current_epoch):
            loop.report(metrics, step)
            return
        stored_step = loop.progress.evaluation_step(count)
        if stored_step != count + loop.progress.offset:  # The Trainer's epoch is not the model's.
            metrics = {name: value for name, value in metrics.items() if name != "epoch"}
        loop.report_evaluation(metrics, stored_step)

    def _load(self, stage: str, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        checkpoint = load(*args, **kwargs)
        if stage == "fit":  # One that was saved without this callback is of no known trial.
            self._loop.choice.load_state({})
        self._loaded_step = _saved_step(checkpoint)
        return checkpoint

    def _on_action_start(self, start: Callable[[str], None], action_name: str) -> None:
        if action_name.endswith(_FETCH):
            self._enter("data")
        elif action_name.endswith(_TRAINING_STEP):
            self._enter("forward")
        start(action_name)

    def _on_action_stop(self, stop: Callable[[str], None], action_name: str) -> None:
        stop(action_name)
        if action_name.endswith((_FETCH, _TRAINING_STEP, _BATCH)):
            self._enter("step")
        elif action_name == _MANUAL_STEP:
            self._enter("forward")

    def _save(self, trainer: Any, save: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        self._loop.save(trainer.global_step, filepath, lambda: save(filepath, *args, **kwargs))


@forgiving("Lightning's loop", "setup", "teardown", "_begin", "_report", "_report_as_logged")
class _UnaskedLightningCallback(OtelMLCallback):
    """It is among the Trainer's callbacks for one call, and is no logger and in no checkpoint."""

    def __init__(self, ctx: "otel_ml.MetricsContext") -> None:
        super().__init__(ctx)
        self._loop.is_unasked = True

    def state_dict(self) -> dict[str, Any]:
        return {}

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._leave(trainer)
        super().on_exception(trainer, module, exception)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._leave(trainer)
        super().teardown(trainer, module, stage)

    def _leave(self, trainer: Any) -> None:
        # A new list, as Lightning is going through the old one.
        trainer.callbacks = [one for one in trainer.callbacks if one is not self]

    def _listen_to_logging(self, trainer: Any) -> None:
        """One more logger would show in the progress bar, or be the job's only one."""
        owner = trainer.logger or trainer._logger_connector
        copy = self._copy_logged if trainer.logger else self._copy_unlogged
        wrap(owner, "log_metrics", functools.partial(copy, trainer), self._loop.undo)

    def _copy_logged(self, trainer: Any, log: Any, *args: Any, **kwargs: Any) -> Any:
        self._report(trainer, *args, **kwargs)
        return log(*args, **kwargs)

    def _copy_unlogged(self, trainer: Any, log: Any, *args: Any, **kwargs: Any) -> Any:
        self._report_as_logged(trainer, *args, **kwargs)
        return log(*args, **kwargs)

    def _report_as_logged(self, trainer: Any, metrics: Mapping[str, Any], step: Any = None) -> None:
        """As Lightning would hand them to a logger, except that no tensor is waited for."""
        if not (values := dict(metrics)):
            return
        if step is None and (step := whole_step(values.pop("step", None))) is None:
            values.setdefault("epoch", trainer.current_epoch)
            step = _logged_step(trainer)
        self._report(trainer, values, step)


class _Logger(DummyLogger):  # type: ignore[misc]
    """What `self.log` writes to. As `self.logger`, it ignores calls meant for other loggers."""

    __deepcopy__ = None  # Or the base class makes up a method that returns None.

    def __init__(
        self, root: str, loop: Loop | None = None, report: Callable[..., None] | None = None
    ) -> None:
        super().__init__()
        self._root, self._loop, self._report = root, loop, report

    def __reduce__(self) -> tuple[Any, ...]:
        return _Logger, (self._root,)  # In a copy of the Trainer it is idle, like the callback.

    @property
    def save_dir(self) -> str:
        return self._root  # So that `trainer.log_dir` is what it would be with no logger.

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self._report:
            self._report(metrics, step)

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        if self._loop:
            self._loop.set_params(params)


def _attach(trainer: Any, logger: _Logger) -> None:
    trainer.loggers = [*trainer.loggers, logger]


def _detach(trainer: Any, logger: _Logger) -> None:
    trainer.loggers = [other for other in trainer.loggers if other is not logger]


def _let_start_without_logger(callbacks: Any) -> None:
    """`DeviceStatsMonitor` asks for a logger in `setup`, and no hook of ours comes before that."""
    monitor = callbacks.DeviceStatsMonitor
    setup = monitor.setup

    @functools.wraps(setup)
    def setup_with_logger(self: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        stand_in = _Logger(trainer.default_root_dir)
        ours = [one for one in trainer.callbacks if isinstance(one, OtelMLCallback)]
        if any(not one._loop.is_unasked for one in ours):
            _attach(trainer, stand_in)
        try:
            setup(self, trainer, *args, **kwargs)
        finally:
            _detach(trainer, stand_in)

    monitor.setup = setup_with_logger


def _hyperparameters(owner: Any) -> Mapping[str, Any]:
    # The flag is how `save_hyperparameters(logger=False)` keeps them from loggers.
    found = getattr(owner, "hparams", {}) if getattr(owner, "_log_hyperparams", True) else {}
    return found if isinstance(found, Mapping) else {}


def _logged_step(trainer: Any) -> int:
    """The step that loggers are given. `global_step` counts twice with two optimizers."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def _saved_step(checkpoint: Mapping[str, Any]) -> int:
    """Like `_logged_step`. Within an epoch, Lightning saves before it counts the last batch."""
    global_step = checkpoint.get("global_step", 0)
    saved = checkpoint.get("loops", {}).get("fit_loop", {})
    counted = saved.get("epoch_loop.state_dict", {}).get("_batches_that_stepped", global_step)
    epochs = saved.get("epoch_progress", {}).get("current", {})
    is_within_epoch = epochs.get("started") != epochs.get("processed")
    return int(min(global_step, counted + is_within_epoch))


with contextlib.suppress(AttributeError):  # Before torch 2.7.
    hide_from_dynamo(OtelMLCallback._enter)

for _package in ("lightning.pytorch.callbacks", "pytorch_lightning.callbacks"):
    when_imported(_package, "DeviceStatsMonitor without a logger", _let_start_without_logger)
