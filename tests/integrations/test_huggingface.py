import contextlib
import copy
import json
import math
import pathlib
import sys
import traceback

import optuna
import pytest

import otel_ml
from otel_ml.integrations.huggingface import OtelMLCallback
from support import frameworks, wait_for
from support.frameworks import curve, only_trial, spans, steps, story, table, values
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


@pytest.mark.parametrize(
    ("options", "variable", "name"), [({}, "", "a"), ({"trial": "t"}, "", "t"), ({}, "v", "v")]
)
def test_run_name_names_a_trial_that_nothing_else_does(options, variable, name, monkeypatch):
    monkeypatch.setenv("OTEL_ML_TRIAL", variable)
    job = trainer(OtelMLCallback(**options), run_name="a")
    job.evaluate()
    job.train()

    assert only_trial()["trial"] == name and curve("eval_loss") == [0]


def test_another_run_name_is_another_trial_of_the_same_model():
    callback = OtelMLCallback()
    job = trainer(callback, run_name="a")
    job.train()
    trainer(callback, model=job.model, run_name="b").train()

    assert [(trial["trial"], trial["step"]) for trial in table("trials")] == [("a", 8), ("b", 8)]


def test_a_run_name_that_is_used_again_with_other_arguments_is_warned_of(said):
    for rate in (0.1, 0.2):
        job = trainer(OtelMLCallback(), run_name="a", learning_rate=rate)
        job.train()
    trainer(OtelMLCallback(), model=job.model, run_name="a", learning_rate=0.3).train()

    (warning,) = said("exists, with other params")
    assert "learning_rate: 0.1 then, 0.2 now" in warning


def test_a_run_name_that_is_too_long_is_cut():
    trainer(OtelMLCallback(), run_name="a" * 2000).evaluate()

    assert only_trial()["trial"] == "a" * 1024


@pytest.mark.parametrize("saved", [{"trial": "t"}, {"trial": "t", "run_name": "a"}])
def test_a_resume_keeps_the_checkpoints_trial_until_the_run_is_renamed(saved):
    trainer(OtelMLCallback(trial="t"), run_name="a", save_strategy="steps", save_steps=5).train()
    file = pathlib.Path("out/checkpoint-5/trainer_state.json")
    state = json.loads(file.read_text())
    assert saved.items() <= state["stateful_callbacks"]["otel_ml"].items()
    state["stateful_callbacks"]["otel_ml"] = saved
    file.write_text(json.dumps(state))
    for name in ("a", "b"):
        trainer(OtelMLCallback(), run_name=name).train(resume_from_checkpoint="out/checkpoint-5")

    expected = {"t": 2, "b": 1} if "run_name" in saved else {"t": 3}
    assert {trial["trial"]: trial["attempts"] for trial in table("trials")} == expected


def short_of_memory(job, fits, from_step=0):
    def check(model, args, inputs):
        if model.training and len(inputs["labels"]) > fits and job.state.global_step >= from_step:
            raise RuntimeError("CUDA out of memory.")

    job.model.register_forward_pre_hook(check, with_kwargs=True)
    return job


@pytest.mark.parametrize(("from_step", "attempts"), [(0, 1), (1, 3)])
def test_the_batch_size_that_was_found_is_recorded_with_its_own_curve(from_step, attempts):
    options = {"per_device_train_batch_size": 4, "auto_find_batch_size": True}
    job = short_of_memory(trainer(OtelMLCallback(), **options), fits=2, from_step=from_step)
    job.train()
    job.evaluate()

    assert story() == ("finished", attempts, 8)
    assert only_trial()["params"]["per_device_train_batch_size"] == 2
    history = [(row["step"], row["loss"]) for row in job.state.log_history if "loss" in row]
    assert [(point["step"], point["value"]) for point in table("curves", "loss")] == history
    assert curve("eval_loss") == [8]


def test_the_batch_size_is_found_again_after_a_resume():
    options = {"per_device_train_batch_size": 4, "auto_find_batch_size": True}
    trainer(OtelMLCallback(), save_strategy="steps", save_steps=1, **options).train()
    job = short_of_memory(trainer(OtelMLCallback(), **options), fits=2)
    job.train(resume_from_checkpoint="out/checkpoint-1")

    assert story() == ("finished", 2, job.state.global_step)
    assert only_trial()["params"]["per_device_train_batch_size"] == 2


def test_a_context_of_the_users_own_keeps_the_steps_from_before_memory_ran_out():
    options = {"per_device_train_batch_size": 3, "auto_find_batch_size": True}
    with otel_ml.init() as ctx:
        short_of_memory(trainer(OtelMLCallback(ctx), **options), fits=2, from_step=1).train()

    assert curve("loss") == list(range(1, 10))
    assert only_trial()["params"]["per_device_train_batch_size"] == 2


def test_no_batch_size_that_fits_is_a_failure():
    job = short_of_memory(trainer(OtelMLCallback(), auto_find_batch_size=True), fits=0)
    with pytest.raises(RuntimeError, match="No executable batch size"):
        job.train()

    assert (only_trial()["status"], only_trial()["attempts"]) == ("failed", 1)


@pytest.mark.parametrize("clone", [copy.deepcopy, frameworks.pickled])
def test_a_copy_made_during_training_disturbs_nothing_and_records_later(clone):
    callback, copies = clone(OtelMLCallback()), []
    job = trainer(callback, AtStep(2, lambda: copies.append(clone(callback))))
    job.train()
    trainer(copies[0], model=job.model).train()

    assert story() == ("finished", 2, 16) and curve("loss") == list(range(1, 17))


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

    assert story() == ("finished", 1, 8)
    assert curve("eval_loss") == curve("test_loss") == curve("bleu") == [8]


def test_an_evaluation_before_and_after_training_makes_one_curve():
    job = trainer(OtelMLCallback(), eval_strategy="steps", eval_steps=3)
    job.evaluate()
    job.train()
    job.evaluate()

    assert story() == ("finished", 1, 8)
    assert sorted(set(curve("eval_loss"))) == [0, 3, 6, 8]
    assert {point["attempt"] for point in table("metrics", "eval_loss")} == {1}


@pytest.mark.parametrize("own_context", [False, True])
def test_a_new_trainer_evaluates_a_model_at_its_last_step(own_context):
    with otel_ml.init() if own_context else contextlib.nullcontext() as ctx:
        options = {"ctx": ctx} if own_context else {"trial": "t"}
        job = trainer(OtelMLCallback(**options), learning_rate=0.5)
        job.train()
        trainer(OtelMLCallback(**options), model=job.model).evaluate()

    assert story() == ("finished", 1, 8) and curve("eval_loss") == [8]
    assert only_trial()["params"]["learning_rate"] == 0.5 and values("epoch")[-1] == 2


def test_training_a_model_again_goes_on_from_its_last_step():
    job = trainer(OtelMLCallback(), eval_strategy="epoch")
    job.train()
    job.train()
    job.evaluate()

    assert story() == ("finished", 2, 16) and job.state.global_step == 8
    assert curve("loss") == curve("time/step") == list(range(1, 17))
    assert sorted(set(curve("eval_loss"))) == [4, 8, 12, 16]


def test_a_second_trainer_hides_nothing_and_its_checkpoints_keep_their_place():
    job = trainer(OtelMLCallback(trial="t"))
    job.train()
    saves = {"save_strategy": "steps", "save_steps": 5}
    trainer(OtelMLCallback(trial="t"), model=job.model, **saves).train()
    trainer(OtelMLCallback()).train(resume_from_checkpoint="out/checkpoint-5")

    assert story() == ("finished", 3, 16) and curve("loss") == list(range(1, 17))
    assert [span["step"] for span in spans("checkpoint.commit")][:2] == [13, 16]
    assert [p["step"] for p in table("metrics", "loss") if p["attempt"] == 3] == [14, 15, 16]


def test_an_evaluation_on_start_does_not_replace_the_last_one():
    job = trainer(OtelMLCallback(), eval_strategy="epoch", eval_on_start=True)
    job.train()
    job.train()

    assert curve("eval_loss") == [0, 4, 8, 9, 13, 17]


def test_a_new_model_is_a_new_trial_even_if_it_is_evaluated_first():
    callback = OtelMLCallback()
    trainer(callback).train()
    job = trainer(callback)
    job.evaluate()
    job.train()

    assert [trial["step"] for trial in table("trials")] == [8, 8]
    assert curve("loss") == [*range(1, 9), *range(1, 9)]
    (evaluation,) = table("metrics", "eval_loss")
    assert evaluation["trial"] == max(table("metrics", "loss"), key=lambda p: p["time"])["trial"]


@pytest.mark.parametrize(
    ("action", "kind", "status"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "failed"),
        (frameworks.interrupt, KeyboardInterrupt, "stopped"),
        (frameworks.prune, optuna.TrialPruned, "stopped"),
    ],
)
def test_a_loop_that_raises_ends_at_once_and_later_ones_are_recorded(action, kind, status):
    job = trainer(OtelMLCallback(), AtStep(2, action))
    with pytest.raises(kind) as raised:
        job.train()

    assert story() == (status, 1, 2)
    assert ("ZeroDivisionError" in str(only_trial()["error"])) == (status == "failed")
    if sys.version_info >= (3, 11):
        frames = traceback.extract_tb(raised.tb)
        assert not [frame for frame in frames if "src/otel_ml" in frame.filename]

    job.evaluate()
    assert story() == (status, 1, 2) and curve("eval_loss") == [2]


def test_an_evaluation_that_raises_is_recorded_as_failed():
    job = trainer(OtelMLCallback())
    job.compute_metrics = lambda predictions: 1 / 0
    with pytest.raises(ZeroDivisionError):
        job.evaluate()

    assert only_trial()["status"] == "failed" and "ZeroDivisionError" in only_trial()["error"]


def test_a_subclass_with_its_own_evaluate_is_recorded():
    job = trainer(OtelMLCallback())
    job.train()
    type(job).evaluate.__wrapped__(job)

    assert story() == ("finished", 1, 8) and curve("eval_loss") == [8]


def test_a_search_has_a_trial_for_each_try_and_the_pruned_one_is_stopped():
    class PruneSecond(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return trial.number == 1

    job = trainer(OtelMLCallback(), eval_strategy="epoch", run_name="shared by all tries")
    model = job.model
    job.model_init = lambda: model
    job.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 0.01, 0.1)},
        n_trials=3,
        backend="optuna",
        pruner=PruneSecond(),
    )

    endings = sorted((trial["status"], trial["step"]) for trial in table("trials"))
    assert endings == [("finished", 8), ("finished", 8), ("stopped", 4)]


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
