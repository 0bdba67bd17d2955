import copy
import os
import threading
import time

import keras
import optuna
import pytest

import otel_ml
from otel_ml.integrations.keras import OtelMLCallback
from support import frameworks, free_port
from support.frameworks import curve, last, only_trial, spans, steps, story, table, values
from support.jobs import keras_job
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


def test_results_that_keras_delivers_backwards_are_stored_in_order():
    delivered = [threading.Event() for _ in range(4)]

    class Backwards(OtelMLCallback):
        def on_train_batch_end(self, batch, logs=None):
            assert batch == 3 or delivered[batch + 1].wait(60)
            super().on_train_batch_end(batch, logs)
            delivered[batch].set()

    history = fit(model(), Backwards(), epochs=1).history

    assert curve("loss") == [0, 1, 2, 3]
    assert last("loss") == history["loss"][-1]


@pytest.mark.parametrize("times", [3, pytest.param(30, marks=pytest.mark.soak)])
def test_a_plain_fit_is_always_in_order_and_ends_on_keras_own_value(times):
    for number in range(times):
        history = fit(model(), OtelMLCallback(trial=number), batch_size=1, epochs=10).history

        points = [point for point in table("metrics", "loss") if point["trial"] == str(number)]
        assert [point["step"] for point in points] == list(range(80))
        assert [point["value"] for point in points][7::8] == history["loss"]


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("kind", keras_job.KINDS)
def test_fit_in_a_loop_makes_one_rising_curve(kind, shared):
    line, callback, losses = keras_job.KINDS[kind](), OtelMLCallback(), []
    for _ in range(3):
        callback = callback if shared else OtelMLCallback()
        losses += fit(line, callback, epochs=1).history["loss"]
        line.evaluate(X, Y, callbacks=[callback], verbose=0)

    assert story() == ("finished", 3, 11)
    assert curve("loss") == curve("time/step") == list(range(12))
    assert values("loss")[3::4] == losses
    assert curve("test_loss") == [3, 7, 11] and not spans("checkpoint.restore")


@pytest.mark.parametrize("unit", ["epoch", "train_batch"])
def test_a_loop_of_the_users_own_may_have_only_epochs_or_only_batches(unit):
    line, losses = model(), []
    callbacks = keras.callbacks.CallbackList([OtelMLCallback()], model=line)
    for _ in range(2):
        callbacks.on_train_begin()
        for number in range(3):
            getattr(callbacks, f"on_{unit}_begin")(number)
            losses.append(line.train_on_batch(X, Y, return_dict=True))
            getattr(callbacks, f"on_{unit}_end")(number, losses[-1])
        callbacks.on_train_end()

    assert curve("loss") == list(range(6))
    assert values("loss") == [logs["loss"] for logs in losses]


def test_jax_counts_steps_that_run_together_and_data_of_unknown_length():
    frameworks.python(frameworks.JOBS / "keras_on_jax.py", env={"KERAS_BACKEND": "jax"})

    def drawn(trial, name):
        return [point["step"] for point in table("curves", name) if point["trial"] == trial]

    assert drawn("together", "loss") == drawn("together", "time/step") == [2, 3, 6, 7]
    assert drawn("unknown", "loss") == drawn("unknown", "time/step") == list(range(8))
    for trial in ("together", "unknown"):
        assert drawn(trial, "val_loss") == drawn(trial, "test_loss") == [3, 7]


def test_a_new_callback_with_other_params_starts_another_trial_for_the_same_model():
    line = model()
    for rate in (1, 2):
        fit(line, OtelMLCallback(params={"rate": rate}), epochs=1)
    line.evaluate(X, Y, callbacks=[OtelMLCallback()], verbose=0)

    assert len(table("trials")) == 2
    (evaluation,) = table("metrics", "test_loss")
    assert evaluation["trial"] == max(table("metrics", "loss"), key=lambda p: p["time"])["trial"]


def test_what_later_callbacks_add_to_an_epochs_logs_is_recorded():
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    history = fit(model(), OtelMLCallback(), halve).history

    assert (curve("learning_rate"), values("learning_rate")) == ([3, 7], history["learning_rate"])


def test_an_epochs_mean_is_last_when_train_step_gives_each_batchs_own_loss():
    class EachBatch(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data) | {"loss": 100.0}

    history = fit(model(EachBatch), OtelMLCallback()).history

    assert last("loss") == history["loss"][-1] != 100


def test_training_on_from_the_best_weights_hides_nothing():
    line, callback = model(), OtelMLCallback()
    saver = keras.callbacks.ModelCheckpoint("{epoch}.weights.h5", save_weights_only=True)
    fit(line, callback, saver)
    line.load_weights("1.weights.h5")
    fit(line, callback, epochs=1)

    assert curve("loss") == list(range(12))


@pytest.mark.parametrize("clone", [copy.deepcopy, frameworks.pickled])
def test_a_copy_made_during_training_disturbs_nothing_and_records_later(clone):
    line, callback, copies = model(), OtelMLCallback(), []
    fit(line, clone(callback), epochs=1)
    fit(line, callback, AtBatch(2, lambda: copies.extend(clone([callback, line]))), epochs=1)
    fit(line, copies[0], epochs=1)

    assert story() == ("finished", 3, 11) and curve("loss") == list(range(12))
    assert "save" not in vars(copies[1])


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
    assert curve("loss") == list(range(last + 1))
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

    assert story() == ("finished", 2, 7) and curve("loss") == list(range(8))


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
    assert story() == ("finished", 2, 9) and curve("loss") == list(range(10))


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
