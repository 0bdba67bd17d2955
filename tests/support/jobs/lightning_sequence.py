import csv
import os
import signal

import lightning
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from otel_ml.integrations.lightning import OtelMLCallback
from support.jobs.lightning_job import Model, loader, trainer
from support.jobs.sequences import Fuse, Outcome, Sequence


class Hooks(lightning.Callback):
    def __init__(self):
        self.at = lambda hook: None

    def on_train_start(self, *_):
        self.at("start")

    def on_train_batch_start(self, *_):
        self.at("batch start")

    def on_train_batch_end(self, *_):
        self.at("batch end")

    def on_validation_batch_start(self, *_):
        self.at("evaluation")

    def on_test_batch_start(self, *_):
        self.at("evaluation")

    def on_train_epoch_end(self, *_):
        self.at("epoch end")


class LightningSequence(Sequence):
    callback_class = OtelMLCallback

    def new_model(self):
        self.model, self.trainer, self.loaded_step = Model(), None, None

    def fit(self, error):
        self._vary_trainer()
        self.trainer.fit_loop.max_epochs = self.trainer.current_epoch + self.choose("more", [1, 2])
        return self._fit(error, self.done - self._count(), None)

    def resume(self, checkpoint, error):
        path, offset, _, epoch = checkpoint
        if self.chance("new model"):
            self.new_model()
        self._vary_trainer()
        self.trainer.fit_loop.max_epochs = epoch + 2
        return self._fit(error, offset, path)

    def evaluate(self, error):
        self._vary_trainer()
        path = None
        if self.checkpoints and self.chance("a checkpoint", 0.4):
            path, _, self.loaded_step, _ = self.choose("path", self.checkpoints)
        call = getattr(self.trainer, self.choose("call", ["test", "validate"]))
        self.hooks.at = Fuse(self, error, {"evaluation": 2}).at
        status = self.attempt(lambda: call(self.model, loader(), ckpt_path=path, verbose=False))
        step = self.done if self.loaded_step is None else self.loaded_step
        return Outcome([(step, *row[1:]) for row in self._new_rows()], trains=False, status=status)

    def _vary_trainer(self):
        before = self.callback
        self.vary_callback()
        if self.trainer and not self.chance("new trainer"):
            self.trainer.callbacks[self.trainer.callbacks.index(before)] = self.callback
            return
        self.hooks, self.rows_read = Hooks(), 0
        callbacks = [self.callback, LearningRateMonitor("step"), self.hooks]
        self.random.shuffle(callbacks)
        self.log.append(f"  order: {[type(one).__name__ for one in callbacks]}")
        every = self.choose("save every", [None, 3])
        self.trainer = trainer(
            *callbacks,
            ModelCheckpoint(f"ckpt{self.loops}", save_top_k=-1, every_n_train_steps=every),
            logger=CSVLogger(f"logs{self.loops}"),
            log_every_n_steps=self.choose("log_every_n_steps", [1, 1, 2]),
            val_check_interval=self.choose("val_check_interval", [1.0, 2]),
            num_sanity_val_steps=self.choose("sanity", [0, 1]),
        )
        self.trainer.checkpoint_callback._save_checkpoint = self._save

    def _save(self, job, path):
        type(job.checkpoint_callback)._save_checkpoint(job.checkpoint_callback, job, path)
        self.checkpoints.append((path, self.offset, self.done, job.current_epoch))

    def _count(self):
        return self.trainer.fit_loop.epoch_loop._batches_that_stepped

    def _fit(self, error, offset, path):
        hooks = {"batch start": 4, "batch end": 4, "evaluation": 6, "epoch end": 1}
        fuse, self.offset, self.loaded_step = Fuse(self, error, hooks), offset, None

        reached = set()

        def at(hook):
            reached.add(hook)
            if hook == "start":
                self.done = offset + self._count()
            if hook == "batch end":
                self.done = offset + self._count() + 1
            fuse.at(hook)

        self.hooks.at = at
        status = self.attempt(
            lambda: self.trainer.fit(self.model, loader(), loader(), ckpt_path=path)
        )
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Lightning leaves it ignored.
        rows = [(step + offset, name, value) for step, name, value in self._new_rows()]
        # With `max_epochs` reached, Lightning returns without starting a loop.
        return Outcome(rows, trains=bool(reached), status=status)

    def _new_rows(self):
        path = f"{self.trainer.logger.log_dir}/metrics.csv"
        if not os.path.exists(path):
            return []
        with open(path) as file:
            rows = list(csv.DictReader(file))
        rows, self.rows_read = rows[self.rows_read :], len(rows)
        return [
            (int(row["step"]), name, float(value))
            for row in rows
            for name, value in row.items()
            if value and name != "step"
        ]
