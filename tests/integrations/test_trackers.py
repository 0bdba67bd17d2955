"""Copies of what a script logs, compared with what the real trackers have stored."""

import contextlib
import json
import math
import signal
import sys
import time

import jax.numpy as jnp
import lightning
import mlflow
import numpy as np
import pytest
import tensorboardX
import torch
import torch.utils.tensorboard
import wandb
from lightning.pytorch import loggers
from mlflow.entities import Metric, Param

import otel_ml
from otel_ml._hooks import target
from otel_ml._record import copies
from otel_ml.integrations import huggingface
from otel_ml.integrations import lightning as our_lightning
from support import ROOT, frameworks, python_blocks, wait_for
from support.jobs import huggingface_job, lightning_job
from support.trackers import (
    as_float32,
    in_mlflow,
    in_tensorboard,
    in_wandb,
    local_trackers,  # noqa: F401
    ours,
    wandb_rows,
    wandb_server,
)

TorchWriter = torch.utils.tensorboard.SummaryWriter
both_writers = pytest.mark.parametrize(
    "writer_type", [TorchWriter, tensorboardX.SummaryWriter], ids=["torch", "tensorboardX"]
)


@pytest.fixture
def unhurried(monkeypatch):
    """For a test in which a later call replaces a copy, however busy the machine is."""
    monkeypatch.setattr(copies, "WAIT_S", 60)
    monkeypatch.setattr(copies, "LONG_WAIT_S", 60)


def init(**options):
    return otel_ml.init(capture="trackers", strict=True, **options)


def params():
    return frameworks.only_trial()["params"]


def line(steps, slope=1.0):
    return [(step, step * slope) for step in steps]


# W&B


def test_wandb_values_and_steps_equal_the_offline_run(unhurried):
    image = np.zeros((2, 2, 3), np.uint8)
    with init() as ctx, wandb.init() as run:
        wandb.log({"loss": 0.1, "val": {"acc": 0.2, "top": {"5": np.float32(0.3)}}, "ok": True})
        run.log({"loss": torch.tensor(0.4, requires_grad=True), "tokens": 2**53}, commit=False)
        run.log(data={"lr": np.array([1e-4]), "jax": jnp.float32(0.5)})
        run.log({})
        run.log({"loss": 9.0, "kept": 1}, step=10)
        run.log({"loss": 0.6}, 10)
        run.log({"joins": 2})
        run.log({"loss": 9.0}, step=10)
        run.log({"loss": 9.0}, step=3, commit=True)
        run.log({"loss": math.inf, "_step": 99, "_timestamp": time.time()})
        run.log({"loss": 0.7}, step=np.int64(20), commit=True)
        media = {"image": wandb.Image(image), "inner": {"image": wandb.Image(image), "n": 3}}
        others = {"text": "0.5", "none": None, "list": [1.0], "vector": torch.ones(3)}
        run.log({**media, **others, "table": wandb.Table(["a"]), "h": wandb.Histogram([1, 2])})
        with pytest.raises(TypeError, match="must be strings"):
            run.log({"loss": 9.0, 1: 2})
        with pytest.raises(TypeError, match="integer"):
            run.log({"loss": 9.0}, step=30.0)
        run.log({"loss": 0.8})

    assert ours() == in_wandb()
    assert [step for step, _ in ours()["loss"]] == [0, 1, 10, 11, 20, 22]
    rich = sorted(row["name"] for row in frameworks.table("media"))
    assert rich == ["h", "image", "inner/image", "table", "text"]
    stored = sum(map(len, ours().values())) + len(rich)
    assert ctx.stats()["reported"] == ctx.stats()["written"] == stored


def test_wandb_step_metrics_give_the_steps(unhurried):
    with init(), wandb.init() as run:
        run.define_metric("*", step_metric=run.define_metric("batches"))
        wandb.define_metric("val/*", "epoch")
        run.define_metric("by_fraction", step_metric="progress")
        run.define_metric("loss", summary="min")
        for batches in (100, 200):
            run.log({"loss": 0.5}, commit=False)
            run.log({"batches": jnp.int32(batches)})
            run.log({"later": 1})
            run.log({"val/loss": 2, "epoch": batches // 100})
            run.log({"by_fraction": 3, "progress": batches / 300})

    stored = in_wandb(step="batches")
    assert ours()["loss"] == stored["loss"] == [(100, 0.5), (200, 0.5)]
    assert ours()["later"] == stored["later"]
    assert ours()["batches"] == line([100, 200])
    assert ours()["val/loss"] == [(r["epoch"], 2) for r in wandb_rows() if "val/loss" in r]
    assert ours()["by_fraction"] == in_wandb()["by_fraction"]
    assert frameworks.only_trial()["step"] == 200


def test_values_set_within_a_nested_summary_are_copied():
    with init(), wandb.init() as run:
        run.summary["test"] = {}
        run.summary["test"]["f1"] = 0.5
        run.summary["test"].update({"auc": 0.25})

    assert ours() == {"test/f1": [(0, 0.5)], "test/auc": [(0, 0.25)]}


def test_a_later_runs_settings_do_not_pass_for_the_first_ones():
    with init():
        for name, config in {"base": {"lr": 1}, "lr": {"lr": 2, "dropout": 0.5}}.items():
            with wandb.init(name=name, config=config) as run:
                run.log({"loss": 1})

    assert params() == {"wandb_run": "base", "lr": 1, "lr-run": {"lr": 2, "dropout": 0.5}}


def test_a_run_of_another_kind_leaves_a_later_ones_settings_at_the_top():
    with init():
        for name, config in {"prepare": {"shards": 2}, "train": {"lr": 1}}.items():
            with wandb.init(name=name, config=config) as run:
                run.log({name: 1})

    assert params() == {"wandb_run": "prepare", "shards": 2, "lr": 1}


def test_the_end_of_one_trackers_run_leaves_anothers_row_open(monkeypatch):
    monkeypatch.setattr(copies, "LONG_WAIT_S", 600)
    with init(), wandb.init() as run:
        run.define_metric("*", step_metric="epoch")
        run.log({"acc": 1}, commit=False)
        with TorchWriter("tb") as writer:
            writer.add_scalar("other", 1)
        wait_for(lambda: frameworks.curve("other"))
        run.log({"epoch": 10})

    assert ours()["acc"] == [(10, 1)]


@pytest.mark.parametrize("tracker", ["wandb", "tensorboard", "mlflow"])
def test_the_end_of_a_trackers_run_ends_the_long_wait(tracker, monkeypatch):
    monkeypatch.setattr(copies, "LONG_WAIT_S", 600)
    with init():
        if tracker == "wandb":
            with wandb.init() as run:
                run.log({"acc": 1})
        elif tracker == "mlflow":
            with mlflow.start_run():
                mlflow.log_metric("acc", 1)
        else:
            with TorchWriter("tb") as writer:
                writer.add_scalar("acc", 1)

        wait_for(lambda: frameworks.curve("acc"))


def test_wandb_config_name_and_summary():
    config = {"lr": 0.1, "seed": 1, "api_key": "hush", "model": {"depth": 2}}
    with init(params={"seed": 7}) as ctx, wandb.init(project="p", name="n", config=config) as run:
        wandb.config.update({"lr": 0.2, "mine": 1, "seed": 2}, allow_val_change=True)
        ctx.set_params({"mine": 2})
        wandb.config.update({"mine": 3}, allow_val_change=True)
        run.log({"loss": 0.5}, step=4)
        wandb.config.width, run.config["heads"] = 8, 4
        run.config.setdefaults({"lr": 9, "decay": 0.0})
        with pytest.raises(Exception, match="Attempted to change"):
            run.config.update({"lr": 9})
        run.name = "renamed"
        run.log({"loss": 0.4}, step=5)
        run.summary["best"] = 0.9
        wandb.summary.update({"loss": 0.1, "note": "text", "test": {"acc": 0.8}})

    assert params() == {
        "wandb_run": "renamed",
        "wandb_project": "p",
        "seed": 7,
        "mine": 2,
        "lr": 0.2,
        "api_key": "[redacted]",
        "model": {"depth": 2},
        "width": 8,
        "heads": 4,
        "decay": 0.0,
    }
    assert ours() == {**in_wandb(), "best": [(5, 0.9)], "test/acc": [(5, 0.8)]}


@pytest.mark.parametrize("first", [{"step": 40}, {"step": 40, "commit": True}, {"commit": False}])
def test_a_resumed_wandb_run_goes_on_from_its_last_step(unhurried, first):
    with wandb_server(last_step=41) as (url, rows), init():
        settings = wandb.Settings(base_url=url, api_key="0" * 40, mode="online")
        with wandb.init(entity="e", project="p", id="r", resume="must", settings=settings) as run:
            run.log({"loss": 9.0}, **first)
            run.log({"loss": 0.5})
            run.log({"loss": 0.4})

    assert ours()["loss"] == [(row["_step"], row["loss"]) for row in rows] == [(42, 0.5), (43, 0.4)]
    assert params() == {"wandb_run": "earlier-name", "wandb_project": "p", "lr": 0.5}


def test_a_disabled_wandb_run_is_copied_all_the_same():
    with init(), wandb.init(mode="disabled", config={"lr": 0.1}):
        wandb.config.depth = 2
        wandb.define_metric("val", step_metric="epoch")
        wandb.log({"loss": 0.5})
        wandb.log({"loss": 0.4, "val": 0.3, "epoch": 1}, step=7)
        wandb.log([("loss", 9.0)])

    assert ours() == {"loss": [(0, 0.5), (7, 0.4)], "val": [(1, 0.3)], "epoch": [(1, 1)]}
    assert params() == {"lr": 0.1, "depth": 2}


def test_wandb_runs_one_after_another_stay_apart():
    with init():
        for name, lr in (("a", 1.0), ("b", 2.0)):
            with wandb.init(id=name, name="fold", config={"lr": lr, "same": 1}) as run:
                for step in range(3):
                    run.log({"loss": step * lr})
        with pytest.raises(wandb.Error, match="is finished"):
            run.log({"loss": 9.0})

    assert ours() == {"loss": in_wandb("a")["loss"], "fold/loss": in_wandb("b")["loss"]}
    assert params() == {"wandb_run": "fold", "lr": 1.0, "same": 1, "fold": {"lr": 2.0}}


def test_a_trial_for_each_wandb_run_gets_its_values_and_config():
    with init(trial="sweep") as ctx:
        for lr in (1, 2, 3):
            with wandb.init(mode="disabled", config={"lr": lr}), ctx.trial(f"lr{lr}"):
                wandb.log({"loss": lr})

    found = {row["trial"]: json.loads(row["params"]) for row in frameworks.table("trials")}
    for lr in (1, 2, 3):
        assert (ours(f"lr{lr}"), found[f"lr{lr}"]) == ({"loss": [(0, lr)]}, {"lr": lr})


def test_what_wandb_syncs_from_tensorboard_is_copied_once():
    with init(), wandb.init(sync_tensorboard=True) as run, TorchWriter("tb") as writer:
        for step in (10, 20):
            writer.add_scalar("loss", step, step)
            run.log({"direct": step}, step=step)

    assert ours() == {"loss": in_tensorboard("tb")["loss"], "direct": line([10, 20])}


# TensorBoard


@both_writers
def test_scalars_equal_the_event_file(writer_type):
    class Doubling(writer_type):
        def add_scalar(self, tag, scalar_value, *args, **kwargs):
            super().add_scalar(tag, 2 * scalar_value, *args, **kwargs)

    with init(), writer_type("tb") as writer:
        for step in range(3):
            writer.add_scalar("loss", 1 / (step + 3), step)
            writer.add_scalar(tag="lm loss (x)", scalar_value=torch.ones(1), global_step=step)
            writer.add_scalar("no step", np.float64(step))
        writer.add_scalar("float step", math.inf, 2.7)
        writer.add_scalar("tensor step", 1, torch.tensor(2))
        if writer_type is TorchWriter:
            writer.add_scalar("new", 0.1, 1, new_style=True)
            writer.add_scalar("double", 0.1, 1, new_style=True, double_precision=True)
        else:
            with writer.use_metadata(global_step=5):
                writer.add_scalar("default step", 1)
        writer.add_text("text", "1", 0)
        writer.add_histogram("histogram", np.arange(9), 0)
        writer.add_image("image", np.zeros((3, 2, 2)), 0)
        with pytest.raises(AssertionError):
            writer.add_scalar("loss", torch.ones(2), 9)
        writer.close()
        with Doubling("tb", filename_suffix=".later") as again:
            again.add_scalar("loss", 0.125, 3)
            again.add_scalar("no step", 0)

    assert ours() == in_tensorboard("tb")
    assert ours()["loss"][-1] == (3, 0.25)
    assert frameworks.only_trial()["step"] == 3


@both_writers
def test_add_scalars_and_add_hparams_are_named_as_import_names_them(writer_type):
    with init(), writer_type("runs/one") as writer:
        for step in range(2):
            writer.add_scalar("acc", step, step)
            writer.add_scalar("ray/tune/acc", step, step)  # Of another trial.
            writer.add_scalars("lo/ss", {"train": step, "val": 2 * step}, global_step=step)
        writer.add_hparams({"lr": 0.1, "depth": 2, "kind": "a"}, {"acc": 0.5, "hparam/f1": 0.25})

    assert ours() == {
        "acc": line([0, 1]),
        "lo/ss/train": line([0, 1]),
        "lo/ss/val": line([0, 1], 2),
        "hparam/acc": [(0, 0.5)],
        "hparam/f1": [(0, 0.25)],
    }
    assert params() == {"tensorboard_folder": "runs/one", "lr": 0.1, "depth": 2, "kind": "a"}


@both_writers
def test_each_point_of_a_sweep_through_add_hparams_keeps_its_own_result(writer_type):
    with init(), writer_type("runs") as writer:
        writer.add_hparams({"lr": 0.5}, {"acc": 1})
        options = {"run_name" if writer_type is TorchWriter else "name": "slow"}
        writer.add_hparams({"lr": 0.25}, {"acc": 0.5}, **options)

    assert ours() == {"hparam/acc": [(0, 1)], "slow/hparam/acc": [(0, 0.5)]}
    assert params() == {"tensorboard_folder": "runs", "lr": 0.5, "slow": {"lr": 0.25}}


def test_add_hparams_at_every_epoch_makes_one_curve_for_each_point():
    with init(), TorchWriter("runs") as writer:
        for rate, name in ((0.5, "fast"), (0.25, "slow")):
            for epoch in range(3):
                settings, results = {"lr": rate, "epoch": epoch}, {"acc": rate * epoch}
                writer.add_hparams(settings, results, run_name=name, global_step=epoch)

    assert ours() == {"hparam/acc": line(range(3), 0.5), "slow/hparam/acc": line(range(3), 0.25)}


def test_one_writer_gives_each_trial_its_own_hyperparameters():
    with TorchWriter("runs") as writer:
        for rate in (0.5, 0.25):
            with init(trial=f"at {rate}"):
                writer.add_scalar("loss", 1, 0)
                writer.add_hparams({"lr": rate}, {"acc": rate})

    assert ours("at 0.25") == {"loss": [(0, 1)], "hparam/acc": [(0, 0.25)]}
    trials = otel_ml.read().trials().to_pylist()
    assert sorted(json.loads(one["params"])["lr"] for one in trials) == [0.25, 0.5]


def test_folders_of_one_name_are_told_apart_by_their_parents():
    with init():
        for run, loss in (("a", 1), ("b", 3)):
            with TorchWriter(f"{run}/train") as train, TorchWriter(f"{run}/val") as val:
                train.add_scalar("loss", loss, 0)
                val.add_scalar("loss", loss + 1, 0)

    names = ("loss", "val/loss", "b/train/loss", "b/val/loss")
    assert ours() == {name: [(0, loss)] for loss, name in enumerate(names, 1)}


def test_two_writers_with_one_tag_make_two_curves():
    with init():
        writers = {name: TorchWriter(f"runs/{name}") for name in ("val", "train", "ema")}
        for step in range(3):
            for slope, writer in enumerate(writers.values(), 1):
                writer.add_scalar("loss", step * slope, step)
        for writer in writers.values():
            writer.close()

    names = {"val/loss": "val", "loss": "train", "ema/loss": "ema"}
    assert ours() == {name: in_tensorboard(f"runs/{of}")["loss"] for name, of in names.items()}


def test_a_writer_that_outlives_its_trial_logs_to_the_next():
    with TorchWriter("tb") as writer:
        for first in (0, 10):
            with init(trial=f"from {first}"):
                for step in range(first, first + 5):
                    writer.add_scalar("loss", step, step)
            writer.add_scalar("loss", -1, first + 5)  # There is no trial for it.

    assert ours("from 0") == {"loss": line(range(5))}
    assert ours("from 10") == {"loss": line(range(10, 15))}


def test_a_walltime_is_kept_if_it_lies_within_the_run():
    with init(), TorchWriter("tb") as writer:
        began_s = time.time()
        for step, walltime in enumerate([began_s, 12.5, began_s + 1e6]):
            writer.add_scalar("loss", 1, step, walltime)

    given, *others = [point["time"].timestamp() for point in frameworks.table("curves")]
    assert given == pytest.approx(began_s, abs=1e-5)
    assert [began_s <= one <= time.time() for one in others] == [True, True]


# MLflow


def test_mlflow_values_and_params_equal_its_store():
    with init():
        mlflow.set_experiment("vision")
        with mlflow.start_run(run_name="first") as run:
            run_id, client, now_ms = run.info.run_id, mlflow.MlflowClient(), int(time.time() * 1e3)
            assert mlflow.log_param("lr", 0.1) == 0.1
            mlflow.log_params({"depth": 2, "code": "007", "flag": True, "hf_token": "hush"})
            for step in range(3):
                mlflow.log_metric("loss", 1 / (step + 3), step)
                mlflow.log_metrics({"acc": torch.tensor(0.1), "text": "0.5"}, step=step)
                client.log_metric(run_id, key="direct", value=np.float32(0.1), step=step)
                mlflow.log_metric("async", step, step=step, synchronous=False).wait()
            batch = [Metric("batch", value, now_ms, value // 2) for value in range(4)]
            client.log_batch(run_id, batch, [Param("batched", "yes")])
            mlflow.log_metric("final", 0.9)
            with pytest.raises(mlflow.MlflowException):
                mlflow.log_metric("loss", "high", 9)
            with pytest.raises(mlflow.MlflowException):
                mlflow.log_param("lr", 9)
            mlflow.set_tag("mlflow.runName", "renamed")
    mlflow.flush_async_logging()

    assert ours() == in_mlflow(run_id)
    assert len(ours()) == 7
    assert params() == {
        "mlflow_run": "renamed",
        "mlflow_experiment": "vision",
        "hf_token": "[redacted]",
        "lr": 0.1,
        "depth": 2,
        "code": "007",
        "flag": True,
        "batched": "yes",
    }
    assert frameworks.only_trial()["step"] == 2


def test_mlflows_samples_of_the_machine_are_left_out(monkeypatch):
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "0.05")

    def has_samples(run):
        with contextlib.suppress(ValueError):  # MLflow's reader met a file that is still empty.
            return len(mlflow.get_run(run.info.run_id).data.metrics) > 1

    with init(), mlflow.start_run(log_system_metrics=True) as run:
        mlflow.log_metric("system/mine", 1, 5)
        wait_for(lambda: has_samples(run))

    assert ours() == {"system/mine": [(5, 1)]}


def test_nested_mlflow_runs_stay_apart():
    init(trial="t").close()
    mlflow.set_experiment("folds")
    with init(trial="t"), mlflow.start_run(run_name="search"):
        mlflow.log_param("folds", 2)
        for fold in (1, 2):
            with mlflow.start_run(run_name=f"fold{fold}", nested=True):
                mlflow.log_param("fold", fold)
                mlflow.log_metric("loss", fold)

    assert ours() == {"loss": [(0, 1)], "fold2/loss": [(0, 2)]}
    assert params() == {
        "mlflow_run": "search",
        "mlflow_experiment": "folds",
        "folds": 2,
        "fold": 1,
        "fold2": {"fold": 2},
    }


# Several at once


def test_megatrons_way_gives_one_curve_and_counts_iterations(unhurried):
    with init(), wandb.init(), TorchWriter("tb") as writer, mlflow.start_run() as run:
        for step in (1, 2, 3):
            wandb.log({"samples vs steps": step * 512}, step)
            for name, value in (("learning-rate", 1e-4), ("lm loss", 1 / (step + 2))):
                writer.add_scalar(name, value, step)
                wandb.log({name: value}, step)
                mlflow.log_metric(name, value, step)
                writer.add_scalar(f"{name} vs samples", value, step * 512)
            assert target.current("trackers").steps.current == step + 1

    assert ours() == in_tensorboard("tb") | in_wandb() == ours() | in_mlflow(run.info.run_id)
    assert frameworks.only_trial()["step"] == 3


def test_wandbs_own_count_does_not_make_a_resumed_job_start_again(unhurried):
    for steps in ((10, 20), (30, 40)):
        with init(trial="t"), wandb.init(mode="disabled"), TorchWriter("tb") as writer:
            for step in steps:
                wandb.log({"loss": step})
                writer.add_scalar("loss", step, step)

    assert ours() == {"loss": line([10, 20, 30, 40])}


def test_a_value_that_stays_the_same_keeps_every_step_of_both_trackers(unhurried):
    with init(), mlflow.start_run(), TorchWriter("tb") as writer:
        for step in range(6):
            if step % 2 == 0:
                mlflow.log_metric("lr", 0.5, step)
            writer.add_scalar("lr", 0.5, step)

    assert ours() == in_tensorboard("tb")


def test_wandbs_own_count_does_not_replace_steps_that_were_given(unhurried):
    with init(), wandb.init(mode="disabled"), TorchWriter("tb") as writer:
        for step in range(4):
            writer.add_scalar("loss", step, step)
            wandb.log({"loss": step})
            wandb.log({"lr": 1})

    assert ours()["loss"] == line(range(4))


def test_the_trials_step_follows_a_second_loop_that_is_shorter():
    with init():
        for folder, count in (("pretrain", 50), ("finetune", 20)):
            with TorchWriter(folder) as writer:
                for step in range(count):
                    writer.add_scalar("loss", 1, step)

    assert frameworks.only_trial()["step"] == 19


def test_the_scripts_own_reports_win_and_keep_their_numbering(unhurried):
    with init() as ctx, TorchWriter("tb") as writer:
        for step in range(3):
            writer.add_scalar("before", 9, 100 + step)
            writer.add_scalar("only copied", 100 + step, 100 + step)
            ctx.report({"before": step, "after": step})
            writer.add_scalar("after", 9, 100 + step)
            assert ctx.flush()

    own = line(range(3))
    assert ours() == {"before": own, "after": own, "only copied": line([100, 101, 102])}
    assert frameworks.only_trial()["step"] == 2
    assert ctx.stats()["reported"] == ctx.stats()["written"] == 9


def test_a_first_value_waits_for_a_report_that_comes_some_ticks_later(monkeypatch):
    monkeypatch.setattr(copies, "LONG_WAIT_S", 60)
    with init() as ctx, TorchWriter("tb") as writer:
        writer.add_scalar("loss", 1, 0)
        writer.add_scalar("other", 0, 0)
        writer.add_scalar("other", 1, 1)
        wait_for(lambda: ctx.stats()["written"] == 2)
        ctx.report({"loss": 1}, step=0)

    assert ours() == {"loss": [(0, 1)], "other": line([0, 1])}


def test_hugging_face_reporting_to_all_three(unhurried, monkeypatch):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", "tb")
    options = {"report_to": ["tensorboard", "wandb", "mlflow"], "logging_steps": 2}
    profiler = huggingface_job.AtStep(5, lambda: wandb.log({"profiling/generate": 0.5}))
    callback = huggingface.OtelMLCallback(capture="trackers")
    huggingface_job.trainer(callback, profiler, **options).train()
    wandb.finish()

    stored, curves = in_wandb(step="train/global_step"), ours()
    for name in ("train/loss", "train/grad_norm", "train/epoch", "profiling/generate"):
        assert curves[name] == stored[name]
    assert as_float32(curves)["train/loss"] == in_tensorboard("tb")["train/loss"]
    assert curves["loss"] == curves["train/loss"]
    assert frameworks.curve("train_loss") == [8]
    assert frameworks.story() == ("finished", 1, 8)


@pytest.mark.parametrize("has_callback", [True, False])
def test_lightning_with_all_three_loggers(unhurried, has_callback):
    class Model(lightning_job.Model):
        def on_train_epoch_end(self):
            wandb.log({"direct": 0.5})

    with init() as ctx:
        lightning.Trainer(
            logger=[
                loggers.TensorBoardLogger("tb"),
                loggers.WandbLogger(),
                loggers.MLFlowLogger(tracking_uri=mlflow.get_tracking_uri()),
            ],
            callbacks=[our_lightning.OtelMLCallback(ctx)] if has_callback else [],
            max_epochs=2,
            log_every_n_steps=2,
            accelerator="cpu",
            enable_checkpointing=False,
            enable_progress_bar=False,
        ).fit(Model(), lightning_job.loader(), lightning_job.loader())
        wandb.finish()

    stored = in_wandb(step="trainer/global_step")
    for name in ("train/loss", "val/loss", "direct"):
        assert ours()[name] == stored[name]
    assert frameworks.curve("train/loss") == [1, 3, 5, 7]
    assert (params()["lr"], frameworks.story()) == (0.01, ("finished", 1, 7))


# The hooks themselves


def test_nothing_is_copied_unless_it_is_asked_for():
    init(trial="hooks").close()
    with otel_ml.init(trial="plain"), TorchWriter("tb") as writer:
        writer.add_scalar("loss", 1, 0)

    assert (ours(), in_tensorboard("tb")) == ({}, {"loss": [(0, 1)]})


def test_the_first_value_opens_the_run_and_brings_the_config(monkeypatch):
    init(trial="hooks").close()
    opened = []
    monkeypatch.setattr(target, "on_training", [lambda _: opened or opened.append(init(trial="t"))])
    with wandb.init(mode="disabled", config={"lr": 0.1}), TorchWriter("tb") as writer:
        wandb.log({"note": None})
        assert not opened
        writer.add_scalar("loss", 1, 0)
    opened[0].close()

    trial = next(row for row in frameworks.table("trials") if row["trial"] == "t")
    assert json.loads(trial["params"]) == {"lr": 0.1, "tensorboard_folder": "tb"}
    assert ours("t") == {"loss": [(0, 1)]}


LATE = """
import sys
import mlflow, tensorboardX, wandb

wandb.init(id="late", name="n", config={"lr": 0.1})
from wandb import log
writer = tensorboardX.SummaryWriter("tb")
add_scalar = writer.add_scalar
mlflow.start_run(run_name="m")
log({"early": 9})

if sys.argv[1] == "with":
    import otel_ml
    otel_ml.init(capture="trackers")
print(log({"a": 1}), add_scalar("b", 2, 3), mlflow.log_metric("c", 4), mlflow.log_param("d", 5))
wandb.finish()
writer.add_scalars("e", {"f": "text"})
"""


def test_hooks_that_come_late_copy_and_leave_the_output_as_it_was(tmp_path):
    (tmp_path / "late.py").write_text(LATE)
    output = frameworks.python("late.py", "with", code=1)

    assert ours() == {"a": in_wandb("late")["a"], "b": [(3, 2)], "c": [(0, 4)]}
    names = {"wandb_run": "n", "mlflow_run": "m", "tensorboard_folder": "tb"}
    assert params() == {"lr": 0.1, "d": 5, **names}
    if sys.version_info >= (3, 11):
        assert output == frameworks.python("late.py", "without", code=1)


def test_copies_survive_a_kill_and_a_hook_that_does_not_fit_is_left_out(script, tmp_path):
    (tmp_path / "wandb.py").write_text("def log(values): return 'its own'")
    job = script("""
        import sys, time
        import otel_ml
        ctx = otel_ml.init(capture="trackers")
        assert not {"wandb", "mlflow", "torch", "tensorboardX"} & set(sys.modules)
        import tensorboardX, wandb
        writer = tensorboardX.SummaryWriter("tb")
        for step in range(3000):
            writer.add_scalar("loss", step, step)
        print(wandb.log({"loss": 9}))
        time.sleep(600)
    """)
    assert job.stdout.readline() == "its own\n"
    wait_for(lambda: len(frameworks.curve("loss")) == 3000)
    job.send_signal(signal.SIGKILL)

    assert ours() == {"loss": line(range(3000))}
    (warning,) = job.stderr.read().splitlines()
    assert "What is logged to W&B will not be recorded" in warning


def test_the_example_of_the_page():
    (example,) = python_blocks(ROOT / "docs/guides/trackers.md")
    exec(example, {})

    assert ours() == in_wandb()
    assert params() == {"wandb_run": "baseline", "wandb_project": "resnet", "lr": 0.1}
