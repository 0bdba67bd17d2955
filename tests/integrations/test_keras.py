import os
import threading

import keras
import pytest

import otel_ml
from otel_ml.integrations.keras import OtelMLCallback
from support import frameworks, free_port
from support.frameworks import only_trial, spans, steps, table, values
from support.jobs.keras_job import AtEpoch, X, Y, fit, model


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

    assert [attempt["status"] for attempt in table("attempts")] == ["stopped", "finished"]
    assert steps("loss") == list(range(8))
    assert spans("checkpoint.restore") == [{"step": 4}]


def test_more_epochs_and_an_evaluation_join_the_trial():
    line, callback = model(), OtelMLCallback()
    fit(line, callback)
    fit(line, callback, initial_epoch=2, epochs=3)
    scores = line.evaluate(X, Y, callbacks=[callback], verbose=0, return_dict=True)

    assert only_trial()["attempts"] == 3
    assert steps("loss") == list(range(12))
    assert (steps("test_mae"), values("test_mae")) == ([11], [scores["mae"]])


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
