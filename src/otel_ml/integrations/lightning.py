"""PyTorch Lightning: `Trainer(callbacks=[OtelMLCallback(experiment="resnet")])`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

import otel_ml
from otel_ml.integrations._loop import Loop

try:
    from lightning.pytorch import Callback
    from lightning.pytorch.loggers.logger import DummyLogger
except ImportError:
    from pytorch_lightning import Callback
    from pytorch_lightning.loggers.logger import DummyLogger

__all__ = ["OtelMLCallback"]

# Lightning announces this to its profiler, and to no callback.
_FETCH = ".train_dataloader_next"


class OtelMLCallback(Callback):  # type: ignore[misc]
    """Records a Trainer's work, beside its loggers. Takes a context, or `otel_ml.init`'s arguments.

    Give it to every rank. `docs/frameworks.md` says what is recorded.
    """

    def __init__(self, ctx: "otel_ml.MetricsContext | None" = None, **options: Any) -> None:
        self._loop = Loop(ctx, options)
        self._global_step = 0
        self._loaded_step: int | None = None  # Of the checkpoint that this call has loaded.

    def state_dict(self) -> dict[str, Any]:
        return self._loop.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._loop.ctx is None:  # A tuner loads checkpoints in the middle of a loop.
            self._loop.load_state(state_dict)

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self._loaded_step = None
        # Callbacks are not shown a checkpoint that was saved with `save_weights_only`.
        self._loop.wrap(trainer.strategy, "load_checkpoint", self._load)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._begin(trainer, module)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._loop.open_span("epoch", number=trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        # An epoch that is resumed half way has no start.
        self.on_train_epoch_start(trainer, module)
        self._global_step = trainer.global_step
        self._loop.clock("step")

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if trainer.global_step != self._global_step or not module.automatic_optimization:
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
        self._loop.end(exception)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._loop.end()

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
            continues=not fitting or trainer.global_step > 0,
            restored=bool(self._loaded_step),
            rank=trainer.global_rank,
            world_size=trainer.world_size,
            gather=gather,
            broadcast=strategy.broadcast,
        )
        if fitting:
            loop.progress.start_training(_logged_step(trainer), first_step=0)
        if fitting and trainer.ckpt_path:
            loop.resumed(trainer.global_step, path=str(trainer.ckpt_path))
        logger = _Logger(loop, trainer.default_root_dir, functools.partial(self._report, trainer))
        trainer.loggers = [*trainer.loggers, logger]
        loop.undo.callback(_detach, trainer, logger)
        loop.wrap(trainer.profiler, "start", self._on_action_start)
        loop.wrap(trainer.profiler, "stop", self._on_action_stop)
        loop.wrap(trainer, "save_checkpoint", lambda *a, **k: self._save(trainer, *a, **k))

    def _report(self, trainer: Any, metrics: Mapping[str, Any], step: int | None) -> None:
        loop, count = self._loop, _logged_step(trainer)
        # Lightning adds the epoch to what it logs at its own step, and not to a batch's values.
        if loop.is_training or (step, metrics.get("epoch")) != (count, trainer.current_epoch):
            loop.report(metrics, step)
            return
        stored_step = loop.progress.evaluation_step(self._loaded_step or count)
        if stored_step != count + loop.progress.offset:  # The Trainer's epoch is not the model's.
            metrics = {name: value for name, value in metrics.items() if name != "epoch"}
        loop.report_evaluation(metrics, stored_step)

    def _load(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        checkpoint = load(*args, **kwargs)
        self._loaded_step = _saved_step(checkpoint)
        return checkpoint

    def _on_action_start(self, start: Callable[[str], None], action_name: str) -> None:
        if action_name.endswith(_FETCH):
            self._loop.clock("data")
        start(action_name)

    def _on_action_stop(self, stop: Callable[[str], None], action_name: str) -> None:
        stop(action_name)
        if action_name.endswith(_FETCH):
            self._loop.clock("step")

    def _save(self, trainer: Any, save: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        self._loop.save(trainer.global_step, filepath, lambda: save(filepath, *args, **kwargs))


class _Logger(DummyLogger):  # type: ignore[misc]
    """What `self.log` writes to. As `self.logger`, it ignores calls meant for other loggers."""

    def __init__(self, loop: Loop, root: str, report: Callable[..., None]) -> None:
        super().__init__()
        self._loop, self._root, self._report = loop, root, report

    @property
    def save_dir(self) -> str:
        return self._root  # So that `trainer.log_dir` is what it would be with no logger.

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._report(metrics, step)

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        if self._loop.ctx:
            self._loop.ctx.set_params(params)


def _detach(trainer: Any, logger: _Logger) -> None:
    trainer.loggers = [other for other in trainer.loggers if other is not logger]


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
