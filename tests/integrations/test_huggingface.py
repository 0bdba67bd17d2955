import math

import pytest

import otel_ml
from otel_ml.integrations.huggingface import OtelMLCallback
from support import frameworks, wait_for
from support.frameworks import only_trial, spans, steps, table, values
from support.jobs.huggingface_job import AtStep, rows, trainer


def test_one_line_records_a_training():
    pauses = {"eval_strategy": "epoch", "save_strategy": "steps", "save_steps": 3}
    job = trainer(OtelMLCallback(), logging_steps=2, hub_token="hunter2", **pauses)
    job.train()

    trial = only_trial()
    assert trial["status"] == "finished" and "hunter2" not in str(trial)
    assert (trial["params"]["save_steps"], trial["params"]["model"]["hidden_size"]) == (3, 4)
    assert values("loss") == [row["loss"] for row in job.state.log_history if "loss" in row]
    assert (steps("loss"), steps("eval_loss")) == ([2, 4, 6, 8], [4, 8])
    assert steps("time/data") == steps("time/step") == list(range(1, 9))
    assert spans("epoch") == [{"number": 0}, {"number": 1}]
    assert len(spans("validation")) == 2
    assert [span["step"] for span in spans("checkpoint.save")] == [3, 6, 8]
    assert [span["path"] for span in spans("checkpoint.commit") if span["bytes"]] == [
        f"out/checkpoint-{step}" for step in (3, 6, 8)
    ]


def test_several_evaluation_sets_make_no_false_save():
    sets = {"a": rows(), "b": rows()}
    trainer(
        OtelMLCallback(), evaluate_on=sets, eval_strategy="epoch", save_strategy="epoch"
    ).train()

    assert steps("eval_a_loss") == steps("eval_b_loss") == [4, 8]
    assert (len(spans("validation")), len(spans("checkpoint.commit"))) == (4, 2)
    assert not spans("checkpoint.save")


@pytest.mark.parametrize("restore", [False, True])
def test_resuming_continues_an_unnamed_trial(restore):
    trainer(OtelMLCallback(), save_strategy="steps", save_steps=5).train()
    job = trainer(OtelMLCallback(), restore_callback_states_from_checkpoint=restore)
    job.train(resume_from_checkpoint="out/checkpoint-5")

    assert only_trial()["attempts"] == 2
    assert [p["step"] for p in table("metrics", "loss") if p["attempt"] == 2] == [6, 7, 8]
    assert spans("checkpoint.restore") == [{"step": 5}]


def test_evaluating_predicting_and_logging_afterwards_join_the_trial():
    job = trainer(OtelMLCallback())
    job.train()
    job.evaluate()
    job.predict(rows())
    job.log({"bleu": 0.5})

    assert only_trial()["status"] == "finished"
    assert steps("eval_loss") == steps("test_loss") == steps("bleu") == [8]


@pytest.mark.parametrize("filtered", [True, False])
def test_a_nan_that_the_trainer_hides_in_the_loss_still_stops_the_run(filtered):
    alarm = otel_ml.Alarm("diverged", "nonfinite()", then=["stop_trial"])
    with otel_ml.init(alarms=[alarm]) as ctx:
        ruin = AtStep(2, lambda: job.model.classifier.weight.data.fill_(math.nan))
        pause = AtStep(3, lambda: wait_for(lambda: ctx.should_stop))
        job = trainer(OtelMLCallback(ctx), ruin, pause, logging_nan_inf_filter=filtered)
        job.train()

    assert math.isfinite(values("loss")[2]) == filtered
    assert math.isnan(values("grad_norm")[2])
    assert (job.state.global_step, only_trial()["status"]) == (4, "stopped")


def test_an_exception_that_ends_the_process_fails_the_trial_and_its_epoch():
    frameworks.python(frameworks.JOBS / "huggingface_job.py", "raise", code=1)

    assert only_trial()["status"] == "failed"
    assert all("ZeroDivisionError" in span["error"] for span in table("spans"))
    assert [span["number"] for span in spans("epoch")] == [0]


def test_an_alarm_on_one_rank_stops_both():
    frameworks.torchrun(frameworks.JOBS / "huggingface_job.py", "stop")

    frameworks.assert_ranks_stopped_together()
    assert steps("loss", rank=0) and not steps("loss", rank=1)
