import sys
import time

import lightning
import torch

from otel_ml.integrations.lightning import OtelMLCallback
from support import frameworks


class Rows(torch.utils.data.Dataset):
    def __init__(self, count=8, delay_s=0.0):
        self.count, self.delay_s = count, delay_s

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.delay_s)
        return torch.ones(2) * index / self.count


class Model(lightning.LightningModule):
    def __init__(self, lr=0.01, fail_at=None, alarm_rank=None):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, 1)
        self.losses = []

    def training_step(self, batch, index):
        if self.global_step == self.hparams.fail_at:
            raise ZeroDivisionError("in the model")
        if self.global_step >= 2 and self.global_rank == self.hparams.alarm_rank:
            self.log("alarming", 1.0)
            time.sleep(0.05)
        loss = self.layer(batch).square().mean()
        self.log("train/loss", loss)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, index):
        self.log("val/loss", self.layer(batch).square().mean())

    def test_step(self, batch, index):
        self.log("test/loss", self.layer(batch).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


class Copier(lightning.Callback):
    def __init__(self, clone):
        self.clone, self.copy = clone, None

    def on_train_epoch_end(self, trainer, module):
        self.copy = self.copy or self.clone(trainer)


def loader(*rows):
    return torch.utils.data.DataLoader(Rows(*rows), batch_size=2)


def trainer(callback, *others, package=lightning, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    options = quiet | {"accelerator": "cpu", "max_epochs": 2, "log_every_n_steps": 1} | options
    return package.Trainer(callbacks=[callback, *others], **options)


if __name__ == "__main__":
    callback = OtelMLCallback(alarms=[frameworks.STOP])
    job = trainer(callback, devices=2, strategy=sys.argv[1], max_epochs=1)
    job.fit(Model(alarm_rank=1), loader(4000))
