"""Scripts that have no callback of ours. With `watched`, one is added as `otel-ml run` adds it."""

import functools
import hashlib
import os
import pathlib
import sys
import traceback

import otel_ml
from otel_ml._hooks import install, target
from otel_ml.integrations import _unasked

contexts = []


def open_once(place):
    if not contexts:
        where = place._asdict() if place else {}
        contexts.append(otel_ml.init(trial=os.environ["PART"], capture=["phases"], **where))
        contexts[0]._run.stop_reason = "an alarm"  # The job must not heed it.


def close():
    while contexts:
        contexts.pop().close()


if os.environ.get("WATCHED"):
    target.on_training.append(open_once)
    install.install(frozenset({"phases"}))
    _unasked.install(lambda: contexts[0] if contexts else None)

import lightning  # noqa: E402
import pytorch_lightning  # noqa: E402
import torch  # noqa: E402


def show_files(*patterns):
    for path in sorted(path for pattern in patterns for path in pathlib.Path().rglob(pattern)):
        print(path, hashlib.sha256(path.read_bytes()).hexdigest())


class Steps:
    def __init__(self, fails=False):
        super().__init__()
        self.layer, self.fails = torch.nn.Linear(2, 1), fails

    def training_step(self, batch, index):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss)
        if self.global_rank == 0:
            print(loss.item().hex(), [type(logger).__name__ for logger in self.loggers])
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.layer(batch).mean())

    def on_save_checkpoint(self, checkpoint):
        if self.fails:
            raise ZeroDivisionError

    def teardown(self, stage):
        if self.trainer.world_size > 1:
            close()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Newer(Steps, lightning.LightningModule):
    pass


class Older(Steps, pytorch_lightning.LightningModule):
    pass


def with_lightning(package, module, **options):
    data = torch.utils.data.DataLoader(torch.rand(8, 2), batch_size=2)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = package.Trainer(max_epochs=2, log_every_n_steps=1, **quiet, **options)
    try:
        trainer.fit(module(), data, data)
    except ZeroDivisionError:
        traceback.print_exc(file=sys.stdout)
    print([type(one).__name__ for one in trainer.callbacks], sorted(trainer.logged_metrics))
    show_files("*.ckpt", "*.csv")


def with_transformers():
    import transformers

    config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, n_positions=4)
    rows = [dict.fromkeys(["input_ids", "labels"], torch.tensor([1, 2, i])) for i in range(8)]
    args = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        logging_steps=1,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), args, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    print(trainer.callback_handler.callback_list)
    show_files("*.safetensors", "*.pt", "trainer_state.json")


def with_keras():
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x = torch.rand(8, 2).numpy()
    print(model.fit(x, x[:, 0], 2, 2, verbose=0, validation_data=(x, x[:, 0])).history)
    print(model.evaluate(x, x[:, 0], verbose=0))


PARTS = {
    "lightning": lambda: with_lightning(
        lightning, Newer, logger=lightning.pytorch.loggers.CSVLogger("logs")
    ),
    "no logger": functools.partial(with_lightning, pytorch_lightning, Older, logger=False),
    "failing": lambda: with_lightning(lightning, functools.partial(Newer, True), logger=False),
    "spawned": functools.partial(
        with_lightning, lightning, Newer, logger=False, devices=2, strategy="ddp_spawn"
    ),
    "transformers": with_transformers,
    "keras": with_keras,
}

if __name__ == "__main__":
    for os.environ["PART"], part in PARTS.items():
        (folder := pathlib.Path(sys.argv[1], os.environ["PART"])).mkdir(parents=True)
        os.chdir(folder)
        lightning.seed_everything(0)
        part()
        close()
        os.chdir("../..")
