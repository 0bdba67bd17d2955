import accelerate
import keras
import lightning
import numpy as np
import pytest
import transformers

import otel_ml
from support import ROOT, frameworks, python_blocks
from support.jobs import huggingface_job, lightning_job

LIGHTNING, TRANSFORMERS, KERAS, WITH_CONTEXT, REPORT_TO, LOG_WITH = python_blocks(
    ROOT / "docs/guides/frameworks.md"
)


@pytest.fixture
def one_epoch():
    """The page's trainers would go on for Lightning's default of 1,000 epochs."""

    class Model(lightning_job.Model):
        def on_train_epoch_end(self):
            self.trainer.should_stop = True

    return Model()


def assert_recorded(experiment, metric):
    trial = frameworks.only_trial()
    assert (trial["experiment"], trial["status"], trial["attempts"]) == (experiment, "finished", 1)
    assert frameworks.curve(metric)


def test_the_lightning_example(one_epoch):
    names = {"lightning": lightning}
    exec(LIGHTNING, names)
    names["trainer"].fit(one_epoch, lightning_job.loader())

    assert_recorded("resnet", "time/step")


def test_the_example_with_a_context(one_epoch):
    names = {"lightning": lightning, "otel_ml": otel_ml}
    exec(LIGHTNING + WITH_CONTEXT, names | {"model": one_epoch, "data": lightning_job.loader()})

    assert_recorded("resnet", "test/loss")


def test_the_transformers_example():
    own = huggingface_job.trainer(transformers.TrainerCallback())
    names = {"transformers": transformers, "model": own.model, "args": own.args}
    exec(TRANSFORMERS, names)
    names["trainer"].train_dataset = own.train_dataset
    names["trainer"].train()

    assert_recorded("bert", "loss")


def test_the_keras_example():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    exec(KERAS, {"model": model, "x": np.ones((64, 2)), "y": np.ones(64)})

    assert_recorded("mnist", "loss")


def test_the_report_to_example():
    given = {"model": huggingface_job.trainer().model, "data": huggingface_job.rows()}
    exec(REPORT_TO, {"transformers": transformers, **given})

    assert_recorded("bert", "train_loss")


def test_the_log_with_example():
    exec(LOG_WITH, {"accelerate": accelerate})

    assert_recorded("gan", "loss")
    assert sorted(row["kind"] for row in frameworks.table("media")) == ["table", "text"]
