"""The phases of a step under Lightning's and Transformers' callbacks."""

# ruff: noqa: F401, F811

import lightning
import pytest
import torch
import transformers

import otel_ml
from otel_ml.integrations import huggingface
from otel_ml.integrations.lightning import OtelMLCallback
from support.frameworks import only_trial, values
from support.jobs import huggingface_job, lightning_job
from support.phases import (
    BACKWARD,
    FORWARD,
    OPTIMIZER,
    OTHER,
    Batches,
    Descent,
    Net,
    cuda,
    doubled,
    every,
    loader,
    recorded,
    spend,
    times,
    virtual_time,
)

pytestmark = pytest.mark.usefixtures("virtual_time")


class Automatic(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch, index):
        return self.net(batch).sum()

    def validation_step(self, batch, index):
        self.net(batch)

    def on_train_batch_start(self, batch, index):
        spend(OTHER)

    def configure_optimizers(self):
        return Descent(self)


class Manual(Automatic):
    automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            self.manual_backward(self.net(batch).sum())
            optimizer.step()

    def configure_optimizers(self):
        return Descent(self), Descent(self)


def fit(ctx, model, *callbacks, count=4, **options):
    job = lightning_job.trainer(OtelMLCallback(ctx), *callbacks, **options)
    job.fit(model, loader(count), loader())


@pytest.mark.parametrize("capture", ["none", "phases"])
def test_lightning_has_each_phase_once_whatever_is_captured(cuda, capture):
    seen = []

    def note(*_):
        seen.append((ctx._run.steps.current, ctx._run.has_framework_loop))

    with otel_ml.init(capture=capture) as ctx:
        observer = lightning.pytorch.callbacks.LambdaCallback(on_before_optimizer_step=note)
        fit(ctx, Automatic(), observer, accumulate_grad_batches=2)
        assert (ctx._run.steps.timed, ctx._run.has_framework_loop) == (None, False)

    step = times(data=2, forward=2, backward=2)
    assert recorded() == every(4, step) and recorded("gpu_time") == every(4, doubled(step))
    assert values("time/step") == [2 * (OTHER + FORWARD + BACKWARD) + OPTIMIZER] * 4
    assert seen == [(step, True) for step in range(4)] and only_trial()["step"] == 3


def test_lightning_with_manual_optimization():
    with otel_ml.init(capture="phases") as ctx:
        fit(ctx, Manual())

    assert recorded() == every(8, times(forward=2, backward=2, optimizer=2))


def test_a_plain_loop_after_a_fit_goes_on_from_its_steps():
    with otel_ml.init(capture="phases") as ctx:
        fit(ctx, model := Automatic())
        optimizer = Descent(model)
        for batch in loader():
            model.net(batch).sum().backward()
            optimizer.step()

    assert recorded() == every(11, times())


def test_a_users_timer_in_a_training_step_wins():
    class Timed(Automatic):
        def training_step(self, batch, index):
            with ctx.timer("forward"):
                return super().training_step(batch, index)

    with otel_ml.init() as ctx:
        fit(ctx, Timed())

    assert list(recorded()) == list(range(8)) and max(values("time/forward")) < FORWARD


@pytest.mark.parametrize("capture", ["none", "phases"])
def test_transformers_has_each_phase_once_whatever_is_captured(cuda, capture):
    class Model(Net):
        def forward(self, x, labels=None):
            return {"loss": super().forward(x).sum()}

    class Rows(Batches):
        def __getitem__(self, index):
            return {"x": super().__getitem__(index), "labels": 0}

    seen = []
    with otel_ml.init(capture=capture) as ctx:
        job = huggingface_job.trainer(
            huggingface.OtelMLCallback(ctx),
            huggingface_job.AtStep(2, lambda: seen.append(ctx._run.steps.current)),
            model=(model := Model()),
            evaluate_on=Rows(2),
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            eval_strategy="steps",
            eval_steps=2,
        )
        job.train_dataset, job.optimizer = Rows(8), Descent(model)
        job.train()

    # Its loader is one batch ahead.
    expected = dict(enumerate([times(data=n, forward=2, backward=2) for n in (3, 2, 2, 1)], 1))
    assert recorded() == expected and seen == [3]
    assert recorded("gpu_time") == {step: doubled(seconds) for step, seconds in expected.items()}
    assert values("time/step") == [2 * (FORWARD + BACKWARD) + OPTIMIZER] * 4
    assert "backward" not in vars(job.accelerator)
