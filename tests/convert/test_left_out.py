"""What is not imported is named, and what is no curve does not become one."""

import json

import pytest

from support.importing import (
    do_import,
    event_file,
    remarks,
    scalar,
    series,
    steps_by_attempt,
    trials,
    write,
)
from support.terminal import run

TRAINING = "step 1 loss=0.5 lr=0.25\nstep 2 loss=0.25 lr=0.125\n"
CURVES = {"loss": [(1, 0.5), (2, 0.25)], "lr": [(1, 0.25), (2, 0.125)]}
SETTINGS = {
    "a line each": "lr=0.5\ndropout=0.1\nlayers=4\n",
    "with a prefix": "[2024-01-02 03:04:05,678] INFO lr = 0.5\n[2024-01-02 03:04:05] INFO n = 1\n",
    "named like metrics": "lr: 0.5\nz_loss: 0.001\nprecision: 16\nloss_weight: 2.5\ngrad_acc: 4\n",
    "named like steps": "batch: 32\nlr: 0.5\nepoch: 10\n",
    "one line": "lr=0.5 batch=16 epochs=3 iou=0.7 amp=True half=False resume=None\n",
    "a dict": "config: {'lr': 0.5, 'epoch': 10, 'label_loss_weight': 0.5}\n",
    "a class": "TrainingArguments(\nadam_beta1=0.9,\nlr=0.5,\nloss_scale=1.5,\n)\n",
    "nested": "lr = 0.5\nmodel = dict(\n    p=0.1,\n    p=0.2,\n    p=0.3,\n    loss=1.0,\n)\n",
    "a model": "lr=0.5\nDropout(p=0.1)\nDropout(p=0.2)\nDropout(p=0.3)\n",
    "a loss last": "lr=0.5\nz_loss: 0.25\n",
    "by each rank": "lr=0.5\nz_loss=0.1\nseed=1\n" * 4,
}


def params():
    return json.loads(trials("params")[0][0])


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_settings_are_parameters_and_not_curves(settings):
    write("logs/job.log", settings + TRAINING)

    said = remarks(do_import("logs"))

    assert series() == CURVES
    assert params()["lr"] == 0.5
    assert "took names as parameters" in said


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_settings_are_no_curves_at_a_restart_or_without_steps(settings):
    write("logs/again.log", (settings + TRAINING) * 2)
    write("logs/plain.log", settings + "loss=0.5\nloss=0.25\n")

    do_import("logs")

    assert series("again") == {name: points * 2 for name, points in CURVES.items()}
    assert series("plain") == {"loss": [(0, 0.5), (1, 0.25)]}


def test_settings_in_mid_training_are_told_from_curves_that_begin_there():
    lines = ["step 1 loss=3", "step 2 loss=2", "speed=7.5", "decay=0.5", "frozen=3"]
    write("job.log", "\n".join([*lines, "step 3 loss=1", "speed=8.5", "step 4 loss=0"]))

    do_import("job.log")

    assert series().keys() == {"loss", "speed"}
    assert series()["speed"] == [(2, 7.5), (3, 8.5)]
    assert params() == {"decay": 0.5, "frozen": 3}


def test_a_job_that_died_before_training_has_no_curves():
    write("job.log", "lr=0.5\ndropout=0.1\nTraceback\n")

    assert "'lr', 'dropout'" in remarks(do_import("job.log", code=1))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("lr=0.5\nlayers=3\naccuracy=0.75\n", {"accuracy": [(0, 0.75)]}),
        ("lr=0.5\nn=3\nscore=1.5\nscore=2.5\n", {"score": [(0, 1.5), (1, 2.5)]}),
        ("n=3\nFirst val loss: 9.5\n" + TRAINING, {"val/loss": [(0, 9.5)], **CURVES}),
        ("n=3\nstep=5 score=1.5\nstep=6 score=1.5\n", {"score": [(5, 1.5), (6, 1.5)]}),
        ("step=100\nloss=0.5\nstep=200\nloss=0.25\n", {"loss": [(100, 0.5), (200, 0.25)]}),
        (
            "n=3\nEpoch 1\nlr=0.5\nloss: 2\nEpoch 2\nlr=0.5\n",
            {"lr": [(1, 0.5), (2, 0.5)], "loss": [(1, 2)]},
        ),
        (TRAINING + "speed=7.5\n", {**CURVES, "speed": [(2, 7.5)]}),
        ("loss=0.5\nloss=0.5\nloss=0.5\n", {"loss": [(0, 0.5), (1, 0.5), (2, 0.5)]}),
    ],
)
def test_results_are_not_taken_for_settings(text, expected):
    write("job.log", text)

    do_import("job.log")

    assert series() == expected


def test_the_environment_and_secrets_stay_out_of_parameters_and_notes():
    write("job.log", "HOME=/home/me\noptim=sgd\nlr=0.5 api_key=abc123\n" + TRAINING)

    assert "abc123" not in remarks(do_import("job.log"))
    assert params() == {"optim": "sgd", "lr": 0.5, "api_key": "[redacted]"}


@pytest.mark.parametrize(
    ("rest", "taken", "named"),
    [
        (", time 75.1ms, mfu 0.50%", {"mfu": 0.5}, "'time 75.1ms'"),
        (" | grad norm 1.5 | tokens 4096 | 12 tok/s", {"grad_norm": 1.5, "tokens": 4096}, "'12'"),
        (" lr 1e-3 eta 0:12:00", {"lr": 0.001}, "'eta 0:12:00'"),
        (" (3.3) mem:512", {}, "'mem:512', '3.3'"),
        (", saved in 3.5 seconds", {}, "'in 3.5'"),
        (" | time per step (ms): 38.5", {}, "'per_step (ms): 38.5'"),
        (" dice: [0.1, 0.2]", {}, "'0.1'"),
        (" (best at iter 0)", {}, "iter '0"),
    ],
)
def test_each_number_beside_a_step_is_taken_or_named(rest, taken, named):
    write("job.log", f"iter 1: loss 3.1{rest}\n")

    (note,) = do_import("job.log")["notes"]

    assert series() == {name: [(1, value)] for name, value in ({"loss": 3.1} | taken).items()}
    assert "(line 1" in note["note"] and "iter 1: loss 3.1" in note["note"]
    assert named in note["note"]


def test_lines_that_recur_are_listed_first_and_a_long_list_is_cut_only_on_a_terminal():
    prose = "".join(f"loaded {'x' * n} 3 times\n" for n in range(1, 60))
    write("job.log", prose + TRAINING + "| reward | 1.5 |\n| reward | 2.5 |\n")

    shown, said = run("import", "job.log").out, remarks(do_import("job.log"))

    assert ": '| reward | 1.5 |' in line 62, 'loaded x 3 times' in line 1" in shown
    assert "and more; --json lists them all" in shown
    assert "x" * 59 in said


def test_a_log_with_nothing_known_names_what_it_has():
    write("logs/job.log", "s:0 tel:6.5\ns:1 trl:6.25\ns:250 tel:6.1\n")

    said = remarks(do_import("logs", code=1))
    assert "--pattern" in said and "as in 's:0 tel:6.5': 's', 'tel'" in said

    said = remarks(do_import("logs", "-m", "tel", "-m", "typo"))
    assert "--pattern can name the step" in said and "'typo' matches no name" in said


def test_two_curves_under_one_name_are_remarked_on():
    write("job.log", "step 1\nactor loss: 0.5\ncritic loss: 7.5\n")

    assert "several values at one step" in remarks(do_import("job.log"))


@pytest.mark.parametrize("form", [str, json.dumps])
@pytest.mark.parametrize("epochs", [(2.2, 2.4, 2.6, 2.8), (0.0, 0.0, 0.0, 0.01)])
def test_an_evaluation_without_a_step_is_level_with_the_loss_of_its_moment(form, epochs):
    rows = [{"loss": 4.0 - at, "epoch": epoch} for at, epoch in enumerate(epochs)]
    rows.insert(3, {"eval_loss": 0.5, "epoch": epochs[2]})
    write("job.log", "\n".join(map(form, rows)))

    do_import("job.log")

    assert series()["loss"] == [(0, 4), (1, 3), (2, 2), (3, 1)]
    assert series()["eval_loss"] == [(2, 0.5)]


def test_metric_does_not_move_a_curve():
    write("job.log", "loss=3\nloss=2\nval_loss=0.5\nloss=1\nloss=0\nval_loss=0.25\n")

    do_import("job.log", "-m", "val_loss")
    assert series() == {"val_loss": [(1, 0.5), (3, 0.25)]}

    do_import("job.log", "-m", "loss")
    assert len(series()["loss"]) == 4
    assert trials("attempts") == [(1,)]


def two_counters(epochs):
    for epoch in epochs:
        for step in range(10 * epoch - 5, 10 * epoch + 1, 5):
            yield {"loss": 1 / step, "time": 0.5, "epoch": epoch, "step": step}
        yield {"acc": epoch / 10, "time": 0.25, "step": epoch}


@pytest.mark.parametrize("name", ["scalars.json", "scalars.csv"])
def test_rows_that_count_epochs_among_rows_that_count_batches_are_no_restart(name):
    def text(rows):
        if name.endswith(".json"):
            return "".join(json.dumps(row) + "\n" for row in rows)
        header = ["step", "epoch", "loss", "acc", "time"]
        lines = [header, *([str(row.get(key, "")) for key in header] for row in rows)]
        return "".join(",".join(line) + "\n" for line in lines)

    for epochs in ([1], [1, 2, 3]):
        said = remarks(do_import(write(name, text(two_counters(epochs)))))

    assert steps_by_attempt("loss") == steps_by_attempt("time") == {1: [5, 10, 15, 20, 25, 30]}
    assert steps_by_attempt("acc") == steps_by_attempt("time (2)") == {1: [1, 2, 3]}
    assert "count steps of their own" in said

    do_import(write(name, text(two_counters([1, 2, 3, 3]))))
    assert steps_by_attempt("loss")[2] == [25, 30]


def test_the_same_two_counters_in_an_event_file_are_no_restart():
    rows = list(two_counters(range(1, 4)))
    event_file("logs", [scalar(k, r["step"], r[k], 0) for r in rows for k in r if k != "step"])

    assert "not at a restart ('time')" in remarks(do_import("logs"))
    assert steps_by_attempt("loss") == {1: [5, 10, 15, 20, 25, 30]}


@pytest.mark.parametrize(
    ("first", "last"),
    [("train", "Total"), ("2024-01-02", "TOTAL:"), ("", "Grand Total"), ("7", "Average")],
)
def test_a_row_of_totals_is_left_out(first, last):
    write("h.csv", f"note,step,loss\n{first},1,0.5\n{first},2,0.25\n{last},3,0.75\nMax,2,0.5\n")

    said = remarks(do_import("h.csv"))

    assert series()["loss"] == [(1, 0.5), (2, 0.25)]
    assert "totals or averages (line 4, and 1 more)" in said


def test_a_total_may_be_labelled_at_the_end_of_its_row():
    write("h.csv", "step,loss,note\n1,0.5,\n2,0.25,best\n3,0.5,\n6,1.25,TOTAL\n")

    assert "totals or averages (line 5)" in remarks(do_import("h.csv"))
    assert series()["loss"] == [(1, 0.5), (2, 0.25), (3, 0.5)]


def test_a_decimal_point_on_the_line_shows_that_a_comma_marks_thousands():
    write("job.log", "step: 1  loss: 7.9  tps: 11,111\nstep: 2  loss: 7.8  tps: 12,222\n")

    assert do_import("job.log")["notes"] == []
    assert series()["tps"] == [(1, 11_111), (2, 12_222)]


def test_the_summary_counts_only_files_that_left_out_the_same():
    for number, name in enumerate(["mem"] * 5 + ["power"]):
        write(f"logs/{number}.log", f"iter 1: loss 3.{number}, {name} 75.1W\n")

    out = run("import", "logs").out

    assert "'power 75.1W'" in out and "likewise 2 other files" in out


def test_a_metric_may_be_called_total():
    write("h.csv", "name,step,value\nce,1,1\ntotal,1,2\nce,2,3\ntotal,2,4\n")

    assert do_import("h.csv")["notes"] == []
    assert series()["total"] == [(1, 2), (2, 4)]


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("h.csv", "step,a,loss,b\n0,n/a,1,x\n1,2,1,y\n", ["'a' ('n/a')", "'b' ('x')"]),
        ("h.csv", "step,seed,loss\n0,7,1\n1,8,1\n", ["seed=8"]),
        ("h.csv", "step,loss\n0,1\n1,1\nend,5\n", ["step=end, loss=5"]),
        ("m.jsonl", '{"step":0,"loss":1,"a":[1,2],"b":[3]}\n{"loss":1}', ["'a' ([1, 2])", "'b'"]),
        ("m.jsonl", '{"step":0,"loss":9,"loss":1}\n{"step":1,"loss":1}', ["twice", "'loss'"]),
        ("m.jsonl", '{"loss":1}\nval 0.25\n{"loss":1}', ["not JSON (line 2), as in 'val 0.25'"]),
        ("m.json", '{"history":[{"loss":1},{"loss":1}],"test":{"acc":0.5}}', ["'test/acc'"]),
        ("m.jsonl", '{"loss":1,"acc":null}\n{"loss":1}', ["null (line 1): 'acc'"]),
        ("m.json", '{"loss":[1,1],"epochs":2,"best":0.5}', ["'epochs', 'best'"]),
    ],
)
def test_every_field_that_is_skipped_is_named(name, text, named):
    said = remarks(do_import(write(f"logs/{name}", text).parent))

    assert [value for _, value in series()["loss"]] == [1, 1]
    assert [each for each in named if each not in said] == []


@pytest.mark.parametrize(
    ("start", "size", "reason"),
    [
        ('[{"message": "hello"},', 600 << 20, "its first MiB has no step"),
        ('[\n {"loss": 1,\n' + '  {"a": 1,\n' * 500, 600 << 20, "it is over 256 MiB"),
        ("{not json\n" * 20_000, None, "its first 1,000 lines are not JSON"),
    ],
    ids=["no log", "too large", "invalid"],
)
def test_other_large_json_files_are_passed_over(start, size, reason):
    write("logs/h.csv", "step,loss\n0,1\n")
    with write("logs/logs_old.json", start).open("ab") as file:
        file.truncate(size)

    assert reason in remarks(do_import("logs"))
