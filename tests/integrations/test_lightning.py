import os

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import otel_ml
from otel_ml.integrations.lightning import OtelMLCallback
from support import frameworks, free_port
from support.frameworks import only_trial, spans, steps, table, values
from support.jobs.lightning_job import Model, loader, trainer


def test_one_line_records_a_fit_and_leaves_the_trainer_as_it_was():
    model = Model()
    job = trainer(OtelMLCallback(experiment="e", params={"seed": 7}), logger=CSVLogger("logs"))
    job.fit(model, loader(8, 0.01), loader())

    trial = only_trial()
    assert (trial["experiment"], trial["status"]) == ("e", "finished")
    assert (trial["params"]["lr"], trial["params"]["seed"]) == (0.01, 7)
    assert values("train/loss") == model.losses
    assert steps("train/loss") == steps("time/data") == steps("time/step") == list(range(8))
    assert min(values("time/data")) >= 0.02
    assert steps("val/loss") == [3, 7]
    assert spans("epoch") == [{"number": 0}, {"number": 1}]
    assert [span["sanity_check"] for span in spans("validation")] == [True, False, False]
    path = job.checkpoint_callback.best_model_path
    assert [span["step"] for span in spans("checkpoint.save")] == [4, 8]
    assert spans("checkpoint.commit")[1] == {
        "step": 8,
        "path": path,
        "bytes": os.stat(path).st_size,
    }
    assert path.startswith("logs/lightning_logs/version_0")
    assert [type(logger) for logger in job.loggers] == [CSVLogger]
    assert "save_checkpoint" not in vars(job) and "start" not in vars(job.profiler)


def test_timers_cover_every_step_however_seldom_it_logs_or_steps():
    job = trainer(OtelMLCallback(), log_every_n_steps=2, accumulate_grad_batches=2)
    job.fit(Model(), loader(8, 0.01))

    assert steps("train/loss") == [1, 3]
    assert steps("time/data") == [0, 1, 2, 3]
    assert min(values("time/data")) >= 0.04
    assert os.listdir("checkpoints")


def test_resuming_continues_an_unnamed_trial_even_in_the_middle_of_an_epoch():
    saver = ModelCheckpoint("ckpt", "{step}", every_n_train_steps=2, save_top_k=-1)
    with pytest.raises(ZeroDivisionError):
        trainer(OtelMLCallback(), saver).fit(Model(fail_at=3), loader())
    trainer(OtelMLCallback()).fit(Model(), loader(), ckpt_path="ckpt/step=2.ckpt")

    first, second = table("attempts")
    assert (first["status"], second["status"]) == ("failed", "finished")
    assert "in the model" in first["error"] and only_trial()["attempts"] == 2
    assert steps("train/loss") == steps("time/step") == [0, 1, 2, 2, 3, 4, 5, 6, 7]
    assert spans("checkpoint.restore") == [{"step": 2, "path": "ckpt/step=2.ckpt"}]
    assert [span["number"] for span in spans("epoch")] == [0, 0, 1]


def test_a_test_joins_the_trial_of_its_fit_and_a_new_fit_does_not():
    callback, model = OtelMLCallback(), Model()
    job = trainer(callback)
    job.fit(model, loader())
    job.test(model, loader())
    assert only_trial()["attempts"] == 2 and len(values("test/loss")) == 1

    trainer(callback).fit(Model(), loader())
    assert len(table("trials")) == 2


def test_a_context_of_the_users_own_stays_open():
    with otel_ml.init() as ctx:
        job, model = trainer(OtelMLCallback(ctx)), Model()
        job.fit(model, loader())
        job.test(model, loader())
        ctx.report({"after": 1})

    assert only_trial()["attempts"] == 1
    assert values("after") == [1] and len(values("test/loss")) == 1


def test_the_older_package_name_works_too():
    class Older(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = Model().layer

        def training_step(self, batch, index):
            self.log("index", index)
            self.logger.experiment.add_image("meant for TensorBoard", batch)
            return self.inner(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer(OtelMLCallback(), package=pytorch_lightning, max_epochs=1).fit(Older(), loader())

    assert values("index") == [0, 1, 2, 3]


def test_wrong_arguments_are_refused_at_once():
    with pytest.raises(otel_ml.ConfigError, match="'project'"):
        OtelMLCallback(project="e")
    with pytest.raises(otel_ml.ConfigError, match="by name"):
        OtelMLCallback("e")


@pytest.mark.parametrize(
    ("launch", "strategy"),
    [(frameworks.torchrun, "ddp"), (frameworks.python, "ddp"), (frameworks.python, "ddp_spawn")],
)
def test_an_alarm_on_one_rank_stops_both(launch, strategy):
    launch(frameworks.JOBS / "lightning_job.py", strategy, env={"MASTER_PORT": str(free_port())})

    frameworks.assert_ranks_stopped_together()
