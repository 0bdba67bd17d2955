import os
import threading
import time

import keras
import optuna
import pytest

import otel_ml
from otel_ml.integrations.keras import OtelMLCallback
from support import frameworks, free_port
from support.frameworks import curve, only_trial, spans, steps, story, table, values
from support.jobs.keras_job import AtBatch, AtEpoch, X, Y, fit, model


def test_one_line_records_a_fit():
    line, saver = model(), keras.callbacks.ModelCheckpoint("{epoch}.keras")
    history = fit(line, OtelMLCallback(), saver, validation_data=(X, Y)).history

    trial = only_trial()
    assert trial["status"] == "finished"
    assert (trial["params"]["epochs"], trial["params"]["optimizer"]["learning_rate"]) == (2, 0.125)
    assert steps("loss") == steps("mae") == steps("time/step") == list(range(8))
    assert values("loss")[3::4] == history["loss"]
    assert (steps("val_loss"), values("val_loss")) == ([3, 7], history["val_loss"])
    assert spans("epoch") == [{"number": 0}, {"number": 1}]
    assert len(spans("validation")) == len(spans("checkpoint.save")) == 2
    size = os.stat("2.keras").st_size
    assert spans("checkpoint.commit")[1] == {"step": 7, "path": "2.keras", "bytes": size}
    assert "save" not in vars(line)
    assert keras.saving.load_model("2.keras").name == "line"


def test_results_are_still_read_off_the_training_thread():
    threads = set()

    class Watched(OtelMLCallback):
        def on_train_batch_end(self, batch, logs=None):
            threads.add(threading.current_thread())

    fit(model(), Watched())

    assert threads and threading.current_thread() not in threads


def test_backup_and_restore_continues_the_steps():
    callback = OtelMLCallback(trial="t")
    with pytest.raises(ZeroDivisionError):
        backup = keras.callbacks.BackupAndRestore("backup")
        fit(model(), callback, backup, AtEpoch(1, lambda: 1 / 0))
    fit(model(), callback, keras.callbacks.BackupAndRestore("backup"))

    assert [attempt["status"] for attempt in table("attempts")] == ["failed", "finished"]
    assert steps("loss") == list(range(8))
    assert spans("checkpoint.restore") == [{"step": 4}]


def test_more_epochs_and_an_evaluation_join_the_trial():
    line, callback = model(), OtelMLCallback()
    fit(line, callback)
    fit(line, callback, initial_epoch=2, epochs=3)
    scores = line.evaluate(X, Y, callbacks=[callback], verbose=0, return_dict=True)

    assert story() == ("finished", 2, 11)
    assert steps("loss") == list(range(12))
    assert (steps("test_mae"), values("test_mae")) == ([11], [scores["mae"]])


@pytest.mark.parametrize(
    ("again", "last"),
    [
        ({"initial_epoch": 2, "epochs": 3}, 11),
        ({"initial_epoch": 2, "epochs": 3, "batch_size": 4}, 9),
        ({"epochs": 1}, 11),
    ],
)
def test_compiling_again_keeps_the_trial_and_one_rising_curve(again, last):
    line, callback = model(), OtelMLCallback()
    fit(line, callback)
    line.compile(keras.optimizers.Adam(), "mse")
    line.evaluate(X, Y, callbacks=[callback], verbose=0)
    fit(line, callback, **again)
    line.evaluate(X, Y, callbacks=[callback], verbose=0)

    assert story() == ("finished", 2, last)
    assert sorted(curve("loss")) == list(range(last + 1))
    assert curve("test_loss") == [7, last] and not spans("checkpoint.restore")


def test_each_model_has_its_own_trial():
    first, second, callback = model(), model(), OtelMLCallback()
    fit(first, callback)
    fit(second, callback, epochs=1)
    fit(first, callback, epochs=1)

    assert sorted((t["attempts"], t["step"]) for t in table("trials")) == [(1, 3), (2, 11)]


def test_saved_weights_are_evaluated_at_their_step():
    line, callback = model(), OtelMLCallback()
    saver = keras.callbacks.ModelCheckpoint("{epoch}.weights.h5", save_weights_only=True)
    fit(line, callback, saver)
    line.load_weights("1.weights.h5")
    line.evaluate(X, Y, callbacks=[callback], verbose=0)

    assert story() == ("finished", 1, 7) and curve("test_loss") == [3]


def test_a_backup_takes_the_same_model_back_to_its_step():
    line, callback = model(), OtelMLCallback()
    with pytest.raises(KeyboardInterrupt):
        backup = keras.callbacks.BackupAndRestore("backup")
        fit(line, callback, backup, AtBatch(6, frameworks.interrupt))
    fit(line, callback, keras.callbacks.BackupAndRestore("backup"))

    assert story() == ("finished", 2, 7) and sorted(curve("loss")) == list(range(8))


@pytest.mark.parametrize(
    ("action", "kind", "status"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "failed"),
        (frameworks.interrupt, KeyboardInterrupt, "stopped"),
        (frameworks.prune, optuna.TrialPruned, "stopped"),
    ],
)
def test_a_fit_that_raises_ends_at_once_and_later_loops_are_recorded(action, kind, status):
    line, callback = model(), OtelMLCallback()
    with pytest.raises(kind):
        fit(line, AtBatch(6, action), callback)

    assert only_trial()["status"] == status and steps("loss") == list(range(6))
    assert ("ZeroDivisionError" in str(only_trial()["error"])) == (status == "failed")

    loss, _ = line.evaluate(X, Y, callbacks=[callback], verbose=0)
    assert (only_trial()["status"], only_trial()["attempts"]) == (status, 1)
    assert (curve("test_loss"), values("test_loss")) == ([5], [loss])

    fit(line, callback, epochs=1)
    assert story() == ("finished", 2, 9) and sorted(curve("loss")) == list(range(10))


def test_results_that_are_still_being_read_when_fit_raises_are_kept():
    raised = threading.Event()

    class Slow(OtelMLCallback):
        def on_train_batch_end(self, batch, logs=None):
            raised.wait()
            time.sleep(0.05)
            super().on_train_batch_end(batch, logs)

    with pytest.raises(ZeroDivisionError):
        fit(model(), AtBatch(3, lambda: (raised.set(), 1 / 0)), Slow())

    assert steps("loss") == [0, 1, 2]


def test_an_error_in_the_data_fails_the_trial():
    def batches():
        yield from [(X, Y)] * 6
        raise OSError("in the data")

    with pytest.raises(OSError, match="in the data"):
        model().fit(batches(), callbacks=[OtelMLCallback()], shuffle=False, verbose=0)

    assert only_trial()["status"] == "failed" and "in the data" in only_trial()["error"]


def test_an_alarm_stops_it():
    with otel_ml.init(alarms=[frameworks.STOP]) as ctx:
        alarm = AtEpoch(1, lambda: frameworks.sound_the_alarm(ctx))
        fit(model(), OtelMLCallback(ctx), alarm, epochs=5)

    assert (only_trial()["status"], steps("loss")) == ("stopped", [0, 1, 2, 3, 4])


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_an_alarm_on_one_rank_stops_both(backend):
    env = {"KERAS_BACKEND": backend, "COORDINATOR": f"127.0.0.1:{free_port()}"}
    frameworks.torchrun(frameworks.JOBS / "keras_job.py", env=env)

    frameworks.assert_ranks_stopped_together()
    assert steps("loss") == steps("time/step")
