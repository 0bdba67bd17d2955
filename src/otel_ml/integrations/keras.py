"""Keras 3: `model.fit(..., callbacks=[OtelMLCallback(experiment="mnist")])`."""

import time
from typing import Any

import keras

import otel_ml
from otel_ml.integrations._calls import CallWatcher
from otel_ml.integrations._loop import Loop

__all__ = ["OtelMLCallback"]

# How long a `fit` that raised waits for the results of its last batches.
_LAST_RESULTS_S = 1.0

_calls = CallWatcher(keras.Model, "fit", "evaluate")


class OtelMLCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Records `fit` and `evaluate`. Takes a context, or `otel_ml.init`'s arguments.

    Give it to every rank. `docs/frameworks.md` says what is recorded.
    """

    # Lets Keras read each batch's results, and call `on_train_batch_end`, on another thread.
    # Without it, having that method would make every step wait for the device.
    async_safe = True

    def __init__(self, ctx: "otel_ml.MetricsContext | None" = None, **options: Any) -> None:
        super().__init__()
        self._loop = Loop(ctx, options)
        self._first: int | None = None  # The step of this epoch's batch 0.
        self._step = self._batches = 0
        self._reported: set[str] = set()
        self._unread: list[int] = []  # An item for each batch whose results have not come yet.
        self._iterations_at_call = 0

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._iterations_at_call = self._iterations()

    def on_train_begin(self, logs: Any = None) -> None:
        self._begin(trains=True)
        self._first, self._unread = None, []
        self._loop.undo.callback(self._wait_for_results)
        for method in ("save", "save_weights"):
            self._loop.wrap(self.model, method, self._save)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._first is None:
            # Only now has BackupAndRestore loaded the optimizer.
            self._first = self._iterations()
            self._place_first_step(self._first, epoch)
        self._first += self._batches
        self._batches, self._reported = 0, set()
        self._loop.open_span("epoch", number=epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._loop.report_clock(self._step, then="step")
        self._step = (self._first or 0) + batch
        self._unread.append(batch)
        if self._loop.should_stop():
            self.model.stop_training = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._loop.is_training:  # From a `fit` that raised, and gave up waiting for it.
            return
        self._loop.report(logs, (self._first or 0) + batch)
        self._batches = max(self._batches, batch + 1)
        self._reported.update(logs or ())
        del self._unread[-1:]

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._unread.clear()
        self._loop.report_clock(self._step, then=None)
        # A training metric of the last batch is already the mean of the epoch.
        news = {name: value for name, value in (logs or {}).items() if name not in self._reported}
        self._step = max(self._step, (self._first or 0) + self._batches - 1)
        self._loop.report({**news, "epoch": epoch}, self._step)
        self._loop.close_span("epoch")

    def on_test_begin(self, logs: Any = None) -> None:
        if self._loop.ctx is None:
            self._begin(trains=False)
        self._loop.report_clock(self._step, then=None)
        self._loop.open_span("validation" if self._loop.is_training else "test")

    def on_test_end(self, logs: Any = None) -> None:
        self._loop.close_span("validation")
        self._loop.close_span("test")
        if not self._loop.is_training:
            scores = {f"test_{name}": value for name, value in (logs or {}).items()}
            self._loop.report_evaluation(scores, self._last_step())
            self._loop.finish()

    def on_train_end(self, logs: Any = None) -> None:
        self._loop.finish()

    def _begin(self, *, trains: bool) -> None:
        optimizer = getattr(self.model, "optimizer", None)
        params = {name: self.params.get(name) for name in ("epochs", "steps")}
        params["model"] = self.model.name
        if optimizer is not None:
            try:
                params["optimizer"] = optimizer.get_config()
            except NotImplementedError:  # A learning rate schedule of the user's own.
                params["optimizer"] = {"name": optimizer.name}
        self._batches = 0
        continues = not trains or self._iterations() > 0
        self._loop.begin(
            params, model=self.model, trains=trains, continues=continues, calls=_calls, **_ranks()
        )

    def _place_first_step(self, iterations: int, epoch: int) -> None:
        progress = self._loop.progress
        next_step = progress.highest_step + 1
        # A file of weights may have no optimizer, and then only the epoch tells.
        first = max(iterations + progress.offset, epoch * (self.params.get("steps") or 0))
        # Only a backup that was just restored takes the model back to steps that it has done.
        if iterations >= self._iterations_at_call:
            first = max(first, next_step)
        progress.offset, progress.highest_step = first - iterations, first - 1
        if first != next_step:
            self._loop.resumed(iterations)

    def _last_step(self) -> int:
        """The step that made the model's weights. Saved weights bring their optimizer's count."""
        progress, iterations = self._loop.progress, self._iterations()
        return iterations + progress.offset - 1 if iterations else max(0, progress.highest_step)

    def _wait_for_results(self) -> None:
        """When `fit` raises, Keras's other threads may still be reading its last batches."""
        until = time.monotonic() + _LAST_RESULTS_S
        while self._unread and time.monotonic() < until:
            time.sleep(0.01)

    def _iterations(self) -> int:
        optimizer = getattr(self.model, "optimizer", None)
        return 0 if optimizer is None else int(keras.ops.convert_to_numpy(optimizer.iterations))

    def _save(self, save: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        return self._loop.save(self._step, filepath, lambda: save(filepath, *args, **kwargs))


def _ranks() -> dict[str, Any]:
    backend = keras.backend.backend()
    if backend == "jax":
        import jax
        from jax.experimental.multihost_utils import process_allgather

        return {
            "rank": jax.process_index(),
            "world_size": jax.process_count(),
            "gather": lambda numbers: process_allgather(jax.numpy.array(numbers)).tolist(),
        }
    if backend == "torch":
        from torch import distributed

        def gather(numbers: list[int]) -> list[Any]:
            everyone = [None] * distributed.get_world_size()
            distributed.all_gather_object(everyone, numbers)
            return everyone

        if distributed.is_available() and distributed.is_initialized():
            size = distributed.get_world_size()
            return {"rank": distributed.get_rank(), "world_size": size, "gather": gather}
    return {}
