import os

import keras
import numpy as np

import otel_ml
from otel_ml.integrations.keras import OtelMLCallback
from support import frameworks

X = np.linspace(0, 1, 16, dtype="float32").reshape(8, 2)
Y = X.sum(axis=1)


def model(kind=keras.Sequential, optimizer=None, **options):
    made = kind([keras.Input([2]), keras.layers.Dense(1)], name="line")
    made.compile(optimizer or keras.optimizers.SGD(0.125), "mse", metrics=["mae"], **options)
    return made


class StepsTwice(keras.Sequential):
    def train_step(self, data):
        super().train_step(data)
        return super().train_step(data)


class NeverSteps(keras.Sequential):
    """Like a GAN, whose optimizers are not the one that Keras knows of."""

    def train_step(self, data):
        return self.test_step(data)


# Models whose optimizers count something other than batches.
KINDS = {
    "plain": model,
    "accumulating": lambda: model(optimizer=keras.optimizers.SGD(gradient_accumulation_steps=3)),
    "overflowing": lambda: model(
        optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**127)
    ),
    "twice": lambda: model(StepsTwice),
    "never": lambda: model(NeverSteps),
}


def fit(model, *callbacks, **options):
    options = {"batch_size": 2, "epochs": 2, "verbose": 0} | options
    return model.fit(X, Y, callbacks=list(callbacks), **options)


class AtEpoch(keras.callbacks.Callback):
    def __init__(self, epoch, action):
        self.epoch, self.action = epoch, action

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.epoch:
            self.action()


class AtBatch(keras.callbacks.Callback):
    """Acts once `count` batches are done."""

    def __init__(self, count, action):
        self.left, self.action = count, action

    def on_train_batch_begin(self, batch, logs=None):
        if self.left == 0:
            self.action()
        self.left -= 1


if __name__ == "__main__":
    if keras.backend.backend() == "torch":
        import torch

        torch.distributed.init_process_group("gloo")
    else:
        import jax

        jax.distributed.initialize(
            os.environ["COORDINATOR"],
            2,
            int(os.environ["RANK"]),
            cluster_detection_method="deactivate",
            coordinator_bind_address=os.environ["COORDINATOR"],
        )
    with otel_ml.init(alarms=[frameworks.STOP]) as ctx:
        alarm = AtEpoch(1, lambda: ctx.rank == 1 and frameworks.sound_the_alarm(ctx))
        fit(model(), OtelMLCallback(ctx), alarm, epochs=200)
