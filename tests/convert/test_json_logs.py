"""JSON lines, and the folders of Tune and of Hugging Face's Trainer."""

import json
import os

import pytest

from support.importing import (
    T0,
    do_import,
    new_values,
    remarks,
    seconds,
    series,
    steps_by_attempt,
    trials,
    write,
)

RECORDS = [{"step": 1, "val": {"loss": 0.5}}, {"step": 2, "val": {"loss": 0.25}}]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
SAVED_AS = {
    "lines": LINES,
    "utf-16 and crlf": LINES.replace("\n", "\r\n").encode("utf-16"),
    "comments and commas": "// run 3\n\n" + LINES.replace("\n", ",\n"),
    "texts": LINES.replace("0.5", '"0.5"').replace(": 1", ': "1"').replace("step", "Step"),
    "last commas": LINES.replace("}}", ",},}"),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "an entry a line": "[" + LINES.strip().replace("\n", ",\n") + "]",
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "under a key": json.dumps({"name": "a", "history": RECORDS}, indent=1),
    "columns": json.dumps({"epoch": [1, 2], "val/loss": [0.5, 0.25]}, indent=1),
}
CSV = "loss,done,training_iteration,trial_id,timestamp,config/lr\n0.5,False,1,1e5,1700000001,0.1\n"


def result(iteration, pid=10, since=None, **more):
    record = {"loss": 1 / iteration, "done": False, "training_iteration": iteration, "pid": pid}
    record |= {"timestamp": T0 + pid + iteration, "hostname": "node7", "config": {"lr": 0.1}}
    record |= {"trial_id": "12345_00000", "iterations_since_restore": since or iteration}
    return json.dumps(record | more) + "\n"


def trainer_state(steps, loss=1.0):
    history = [{"epoch": step / 40, "loss": loss / step, "step": step} for step in steps]
    return json.dumps({"global_step": steps[-1], "log_history": history, "max_steps": 40}, indent=2)


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_json_reads_the_same_however_it_was_saved(content):
    write("logs/history.json", content)

    summary = do_import("logs")

    assert series() == {"val/loss": [(1, 0.5), (2, 0.25)]}
    assert summary["notes"] == []


def test_bad_lines_values_and_times_cost_no_others():
    lines = [
        '"global_step": "0", "loss": "9"',
        '{"global_step": "0", "loss": "0.5", "timestamp": "invalid"}',
        f'{{"global_step": 1, "loss": NaN, "timestamp": {T0 + 1}}}',
        '{"global_step": 2, "loss": "oops", "acc": null}',
        '{"global_step": 2.5, "loss": 9}',
        f'{{"global_step": {2**63}, "loss": 9}}',
        '{"global_step": 3, "loss": "-Infinity", "\\ud800": 1}',
        '{"global_step": 4, "loss": 0.',
    ]
    write("m.jsonl", "\n".join(lines))

    said = remarks(do_import("m.jsonl"))

    assert series() == {"loss": [(0, 0.5), (1, "nan"), (3, float("-inf"))], "\\ud800": [(3, 1)]}
    assert seconds("loss") == [1, 1, 1]
    for cause in ("not JSON (line 1, and 1 more)", "'invalid' in line 2", "'oops' in line 4"):
        assert cause in said
    assert "'global_step' is no whole number (line 5, and 1 more)" in said


def test_settings_and_data_sets_make_no_trials():
    write("logs/config.json", json.dumps({"epochs": 3, "lr": 0.1}, indent=2))
    write("logs/args.json", json.dumps({"epochs": 3, "lr": 0.1}))
    write("logs/train.jsonl", '{"text": "a", "label": 1}\n' * 3)
    write("logs/model.pt", b"\x80")
    write("logs/m.jsonl", LINES)

    summary = do_import("logs")

    assert trials("trial") == [("m",)]
    assert len(summary["skipped"]) == 4


def test_tunes_json_is_preferred_because_its_csv_lacks_later_metrics():
    write("exp/t1/result.json", result(1) + result(2, val_acc=0.75, done=True))
    write("exp/t1/progress.csv", CSV)
    write("exp/t1/params.json", '{"lr": 0.1, "model": {"depth": 3}}')

    do_import("exp")

    assert series() == {"loss": [(1, 1), (2, 0.5)], "val_acc": [(2, 0.75)]}
    assert seconds("loss") == [11, 12]
    ((*head, params),) = trials("experiment", "trial", "status", "params")
    assert head == ["exp", "t1", "finished"]
    assert json.loads(params) == {"lr": 0.1, "model": {"depth": 3}}


def test_tunes_csv_alone_warns_and_broken_ones_spare_other_trials():
    write("exp/only_csv/progress.csv", CSV)
    write("exp/empty_json/progress.csv", CSV)
    write("exp/empty_json/result.json", "")
    write("exp/headerless/progress.csv", CSV.partition("\n")[2])
    write("exp/empty/progress.csv", "")
    write("exp/with_json/progress.csv", CSV.partition("\n")[2])
    write("exp/with_json/result.json", result(1))

    said = remarks(do_import("exp"))

    assert sorted(trials("trial")) == [("empty_json",), ("only_csv",), ("with_json",)]
    assert series("only_csv") == {"loss": [(1, 0.5)]}
    assert {json.loads(params)["lr"] for (params,) in trials("params")} == {0.1}
    for cause in ("lacks every metric that the first result lacked", "no header", "it is empty"):
        assert cause in said


def test_a_restored_trial_has_attempts_and_a_failed_one_its_error():
    failure = "Failure # 1 (occurred at 2023-11-14_22-13-20)\nTraceback\nValueError: too hot\n"
    write("exp/again/result.json", result(1) + result(2) + result(3, pid=99, since=1))
    os.utime(write("exp/again/error.txt", failure), (T0, T0))
    write("exp/broken/result.json", result(1))
    write("exp/broken/error.txt", failure)

    do_import("exp")

    assert steps_by_attempt("loss", "again") == {1: [1, 2], 2: [3]}
    assert sorted(trials("trial", "status", "error")) == [
        ("again", "finished", None),
        ("broken", "failed", "ValueError: too hot"),
    ]


def test_the_states_of_a_trainers_checkpoints_are_one_trial():
    write("out/checkpoint-20/trainer_state.json", trainer_state([10, 20]))
    write("out/checkpoint-100/trainer_state.json", trainer_state([10, 20, 30]))
    do_import("out")
    os.remove("out/checkpoint-20/trainer_state.json")
    write("out/trainer_state.json", trainer_state([10, 20, 30, 40]))

    assert new_values(do_import("out")) == 2
    assert new_values(do_import("out/checkpoint-100")) == 0
    assert steps_by_attempt("loss", "out") == {1: [10, 20, 30, 40]}
    assert series()["epoch"] == [(10, 0.25), (20, 0.5), (30, 0.75), (40, 1)]


def test_another_runs_checkpoint_in_the_same_folder_is_kept():
    os.utime(write("out/checkpoint-30/trainer_state.json", trainer_state([10, 30])), (T0, T0))
    write("out/checkpoint-20/trainer_state.json", trainer_state([10, 20], loss=2))

    do_import("out")

    assert steps_by_attempt("loss") == {1: [10, 30], 2: [10, 20]}
    assert new_values(do_import("out")) == 0


def test_a_cut_off_state_names_the_place():
    write("out/trainer_state.json", trainer_state([10, 20])[:90])

    assert "not valid JSON" in remarks(do_import("out", code=1))


def test_lists_of_different_lengths_are_remarked_on():
    write("history.json", json.dumps({"loss": [0.9, 0.8, 0.7], "val_loss": [0.85]}))

    assert "shorter ones may be at the wrong steps" in remarks(do_import("history.json"))
    assert series() == {"loss": [(0, 0.9), (1, 0.8), (2, 0.7)], "val_loss": [(0, 0.85)]}
