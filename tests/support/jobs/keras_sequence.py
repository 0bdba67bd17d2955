import random
import time

import keras

from otel_ml.integrations.keras import OtelMLCallback
from support.jobs.keras_job import X, Y
from support.jobs.sequences import Fuse, Outcome, Sequence

OPTIMIZERS = {
    "plain": lambda: keras.optimizers.SGD(0.125),
    "accumulating": lambda: keras.optimizers.SGD(0.125, gradient_accumulation_steps=3),
    "averaging": lambda: keras.optimizers.Adam(use_ema=True),
    # Its first steps overflow, and are skipped.
    "scaling": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.125), 2.0**127),
}


class Batches(keras.callbacks.Callback):
    """Keeps what Keras shows for each batch, and holds some of Keras's threads up."""

    async_safe = True

    def __init__(self):
        self.epochs = {}

    def on_epoch_begin(self, epoch, logs=None):
        self.current = self.epochs[epoch] = {}

    def on_train_batch_end(self, batch, logs=None):
        self.current[batch] = dict(logs)
        time.sleep(random.choice([0, 0, 0.02]))


class Hooks(keras.callbacks.Callback):
    def __init__(self, at):
        self.at = at

    def on_train_batch_begin(self, batch, logs=None):
        self.at("batch")

    def on_test_batch_begin(self, batch, logs=None):
        self.at("test")

    def on_epoch_end(self, epoch, logs=None):
        self.at("epoch")


class KerasSequence(Sequence):
    callback_class = OtelMLCallback

    def new_model(self):
        self.model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
        self.epoch, self.loaded_at = 0, None
        self._compile()
        self.count_is_steps = self.optimizer != "scaling"

    def _compile(self):
        self.optimizer = self.choose("optimizer", OPTIMIZERS)
        self.model.compile(OPTIMIZERS[self.optimizer](), "mse", metrics=["mae"])
        self.checkpoints, self.count_is_steps = [], False

    def fit(self, error):
        self.vary_callback()
        if self.chance("compile", 0.2):
            self._compile()
        return self._fit(error, self.choose("initial_epoch", [0, self.epoch]))

    def resume(self, checkpoint, error):
        path, self.done, epoch = checkpoint
        # A file has only the optimizer's count. Any more is known to the callback that saved it.
        if self.naming == "trial" and self.count_is_steps and self.chance("new process"):
            self.model = keras.saving.load_model(path)
            self.new_callback()
            del self.checkpoints[:-1]
        elif self.chance("new model"):
            self.model = keras.saving.load_model(path)
        else:
            self.vary_callback()
            self.model.load_weights(path)
        return self._fit(error, epoch)

    def evaluate(self, error):
        self.vary_callback()
        done, scores = self.done, {}
        loads = self.checkpoints and self.chance("an older checkpoint", 0.3)
        if loads:
            self.model.save_weights("now.weights.h5")
            path, done, _ = self.random.choice(self.checkpoints)
            self.model.load_weights(path)
        callbacks = [self.callback, Hooks(Fuse(self, error, {"test": 1}).at)]
        options = {"callbacks": callbacks, "verbose": 0, "return_dict": True}
        status = self.attempt(lambda: scores.update(self.model.evaluate(X, Y, **options)))
        if loads:
            self.model.load_weights("now.weights.h5")
        rows = [(max(0, done - 1), f"test_{name}", value) for name, value in scores.items()]
        return Outcome(rows, trains=False, status=status)

    def _fit(self, error, first_epoch):
        batches, history, start = Batches(), keras.callbacks.History(), self.done

        def save(hook):
            if hook == "epoch" and self._count():
                path = f"{self.loops}-{len(batches.epochs)}.keras"
                self.model.save(path)
                done = start + sum(map(len, batches.epochs.values()))
                self.checkpoints.append((path, done, max(batches.epochs) + 1))

        scheduler = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9)
        ours = [self.callback, scheduler][:: self.choose("order", [1, -1])]
        callbacks = [batches, *ours, history]
        fuse = Hooks(Fuse(self, error, {"batch": 4, "test": 2, "epoch": 2}).at)
        for other in (fuse, Hooks(save)):
            callbacks.insert(self.choose("at", [0, len(callbacks)]), other)
        if self.chance("synchronous", 0.3):
            callbacks.append(keras.callbacks.TerminateOnNaN())
        options = {
            "batch_size": 2 if self.naming == "trial" else self.choose("batch_size", [2, 3, 8]),
            "initial_epoch": first_epoch,
            "epochs": first_epoch + self.choose("epochs", [1, 2]),
            "validation_data": (self.choose("validate", [True, False]) and (X, Y)) or None,
        }
        status = self.attempt(
            lambda: self.model.fit(X, Y, callbacks=callbacks, verbose=0, **options)
        )

        rows = []
        for position, (epoch, own) in enumerate(batches.epochs.items()):
            for batch in sorted(own):
                rows += [(self.done, name, value) for name, value in own[batch].items()]
                self.done += 1
            if epoch in history.epoch:
                kept = {name: values[position] for name, values in history.history.items()}
                last = own[max(own)]
                rows += [(self.done - 1, n, v) for n, v in kept.items() if v != last.get(n)]
                rows.append((self.done - 1, "epoch", epoch))
                self.epoch = epoch + 1
        return Outcome(rows, trains=True, status=status)

    def _count(self):
        """Weights from before the optimizer's first step cannot be told from new ones."""
        return int(keras.ops.convert_to_numpy(self.model.optimizer.iterations))
