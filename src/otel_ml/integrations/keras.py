"""Keras 3: `model.fit(..., callbacks=[OtelMLCallback(experiment="mnist")])`."""

from typing import Any

import keras

import otel_ml
from otel_ml.integrations import _keras_steps as steps
from otel_ml.integrations._calls import model_calls
from otel_ml.integrations._forgiving import forgiving
from otel_ml.integrations._keras_fit import Fit
from otel_ml.integrations._loop import Loop
from otel_ml.integrations._opening import Ranks
from otel_ml.integrations._wrapping import wrap

__all__ = ["OtelMLCallback"]

_calls = model_calls(keras.Model)


class OtelMLCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Records `fit` and `evaluate`. Takes a context, or `otel_ml.init`'s arguments.

    Give it to every rank. `docs/guides/frameworks.md` says what is recorded.
    """

    # Lets Keras read each batch's results, and call `on_train_batch_end`, on a pool of threads and
    # in any order. Without it, having that method would make every step wait for the device.
    async_safe = True
    _fit: Fit | None = None  # On the class, because the first release's pickles lack it.

    def __init__(self, ctx: "otel_ml.MetricsContext | None" = None, **options: Any) -> None:
        super().__init__()
        self._loop = Loop(ctx, options)

    def __getstate__(self) -> dict[str, Any]:
        # Keras gives a callback its model anew for each call.
        return vars(self) | {"_fit": None, "_model": None}

    def on_train_begin(self, logs: Any = None) -> None:
        loop = self._loop
        self._begin(trains=True)
        self._fit = Fit(loop, self.model, (self.params or {}).get("steps"))
        loop.undo.callback(self._end_fit)
        for method in ("save", "save_weights"):
            wrap(self.model, method, self._fit.save, loop.undo)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._fit:
            self._fit.begin_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._fit:
            self._fit.begin_batch(batch)
        if self._loop.should_stop():
            self.model.stop_training = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if fit := self._fit:  # None after a `fit` that raised, and gave up waiting for this.
            fit.end_batch(batch, logs or {})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._fit:
            self._fit.end_epoch(epoch, {} if logs is None else logs)

    def on_test_begin(self, logs: Any = None) -> None:
        if self._loop.ctx is None:
            self._begin(trains=False)
        self._loop.clock(None)
        self._loop.open_span("validation" if self._loop.is_training else "test")

    def on_test_end(self, logs: Any = None) -> None:
        loop = self._loop
        loop.close_span("validation")
        loop.close_span("test")
        if not loop.is_training:
            scores = {f"test_{name}": value for name, value in (logs or {}).items()}
            step = steps.last_step(loop.progress, steps.count_of(self.model))
            loop.report_evaluation(scores, step)
            loop.finish()

    def on_train_end(self, logs: Any = None) -> None:
        if self._fit:
            self._fit.report_added_values()
        self._loop.finish()

    def _begin(self, *, trains: bool) -> None:
        optimizer = getattr(self.model, "optimizer", None)
        params = {name: (self.params or {}).get(name) for name in ("epochs", "steps")}
        params["model"] = self.model.name
        if optimizer is not None:
            try:
                params["optimizer"] = optimizer.get_config()
            except NotImplementedError:  # A learning rate schedule of the user's own.
                params["optimizer"] = {"name": optimizer.name}
        self._loop.begin(
            params,
            model=self.model,
            trains=trains,
            continues=steps.count_of(self.model) > 0,
            call=_calls.current(),
            ranks=_ranks(),
        )

    def _end_fit(self) -> None:
        if self._fit:
            self._fit.end()
        self._fit = None


@forgiving("Keras's loop")
class _UnaskedKerasCallback(OtelMLCallback):
    def __init__(self, ctx: "otel_ml.MetricsContext") -> None:
        super().__init__(ctx)
        self._loop.is_unasked = True


def _ranks() -> Ranks:
    backend = keras.backend.backend()
    if backend == "jax":
        import jax
        from jax.experimental.multihost_utils import process_allgather

        return Ranks(
            jax.process_index(),
            jax.process_count(),
            gather=lambda numbers: process_allgather(jax.numpy.array(numbers)).tolist(),
        )
    if backend == "torch":
        from torch import distributed

        def gather(numbers: list[int]) -> list[Any]:
            everyone = [None] * distributed.get_world_size()
            distributed.all_gather_object(everyone, numbers)
            return everyone

        if distributed.is_available() and distributed.is_initialized():
            return Ranks(distributed.get_rank(), distributed.get_world_size(), gather)
    return Ranks()
