import json

import pytest

import otel_ml
from support.importing import (
    ARCHIVE,
    do_import,
    new_values,
    remarks,
    seconds,
    series,
    trials,
    write,
)

NOISY = """\
2023-11-15T00:00:00Z pod: 2023-11-14T22:13:20Z INFO all_reduce with num_devices = 1, size = 5
2023-11-15T00:00:00Z pod: 2023-11-14T22:13:21Z INFO Epoch 1/2. accuracy=0.75 - loss=0.5
2023-11-15T00:00:00Z pod: 2023-11-14T22:13:22Z INFO Epoch 2/2. accuracy=1 - loss=2.5e-1
"""


def test_a_printed_nan_is_kept_and_never_best():
    write("job.log", "loss=0.5\nloss=nan\nloss=\n")

    said = remarks(do_import("job.log"))

    assert series() == {"loss": [(0, 0.5), (1, "nan")]}
    assert "skipped values of 'loss' that are no numbers ('' in line 3)" in said
    assert otel_ml.read(ARCHIVE).summary()["best"].to_pylist() == [0.5]


def test_noise_is_left_out_and_the_jobs_own_time_is_kept():
    write("job.log", NOISY)

    said = remarks(do_import("job.log"))

    assert series() == {"accuracy": [(1, 0.75), (2, 1)], "loss": [(1, 0.5), (2, 0.25)]}
    assert seconds("loss") == [1, 2]
    assert "num_devices = 1, size = 5': 'num_devices'" in said


def test_metric_picks_names_and_a_later_import_adds_others():
    write("job.log", NOISY)

    do_import("job.log", "--metric", "loss")
    assert set(series()) == {"loss"}

    assert new_values(do_import("job.log", "-m", "loss", "-m", "acc*,size")) == 3
    assert set(series()) == {"loss", "accuracy", "size"}
    assert trials("attempts") == [(1,)]
    assert "no name given with --metric" in remarks(do_import("job.log", "-m", "los", code=1))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("step=7 val/loss=0.5 mAP@0.5=.25", {"val/loss": [(7, 0.5)], "mAP@0.5": [(7, 0.25)]}),
        ("Step 1,200/5,000 | loss = -1e-3;", {"loss": [(1200, -0.001)]}),
        ("step=3,loss=0.5,acc=93.5%", {"loss": [(3, 0.5)], "acc": [(3, 93.5)]}),
        ("step=1 loss=0,5", {"loss": [(1, 0.5)]}),
        ("step=1e3 loss=0.5", {"loss": [(1000, 0.5)]}),
        ("\x1b[32mStep=2 loss=\x1b[1m0.5\x1b[0m\r", {"loss": [(2, 0.5)]}),
        ("iter 4: loss=tensor(0.5, device='cuda:0')", {"loss": [(4, 0.5)]}),
        ("Epoch [2/9], Step [10/50], Loss: 0.5", {"Loss": [(10, 0.5)], "epoch": [(10, 2)]}),
        (
            "Epoch 3/9\n60/60 - 2s - loss: 0.5 - val_loss: 0.75",
            {"loss": [(3, 0.5)], "val_loss": [(3, 0.75)]},
        ),
        (
            "Epoch 1 Train Loss: 0.5 Acc: 1 Val Loss: 0.75 Acc: 0",
            {"Loss": [(1, 0.5)], "Acc": [(1, 1)], "Val/Loss": [(1, 0.75)], "Val/Acc": [(1, 0)]},
        ),
        (
            "epoch=1 split=train loss=1\nepoch=1 split=val loss=2",
            {"loss": [(1, 1)], "val/loss": [(1, 2)]},
        ),
        (
            "{'loss': 2.0, 'epoch': 0.5}\n{'loss': 1.0, 'epoch': 1.0}",
            {"loss": [(0, 2), (1, 1)], "epoch": [(0, 0.5), (1, 1)]},
        ),
        (
            "{metricName: acc, metricValue: 0.5};{metricName: n, metricValue: 2}",
            {"acc": [(0, 0.5)], "n": [(0, 2)]},
        ),
        (
            "epoch 3 val_loss=2.0\nbest: epoch 1 val_loss=1.0",
            {"val_loss": [(3, 2)], "best/val_loss": [(1, 1)]},
        ),
        ("step 5: train loss 4.5, val loss 4.75", {"loss": [(5, 4.5)], "val/loss": [(5, 4.75)]}),
        ("saved at global step 9\niter=3 loss=0.5", {"loss": [(3, 0.5)]}),
        ('INFO {"step": 5, "loss": "0.5"}', {"loss": [(5, 0.5)]}),
        ("step=1 loss=0.5\ndone, test_acc=0.75", {"loss": [(1, 0.5)], "test_acc": [(1, 0.75)]}),
        ("training for epochs=10 steps=500\nloss=1.5\nloss=0.5", {"loss": [(0, 1.5), (1, 0.5)]}),
    ],
)
def test_lines_as_jobs_print_them(text, expected):
    write("logs/slurm-1.out", text)

    do_import("logs")

    assert series() == expected


@pytest.mark.parametrize("value", ["1,234", "1.2.3", "12ms", "1.5k", "3/4", "12:30", "1,2,3"])
def test_part_of_a_value_is_never_taken_for_the_whole(value):
    write("job.log", f"step=1 loss=5e-1 other={value}\n")

    assert value.partition(",")[0] in remarks(do_import("job.log"))
    assert series() == {"loss": [(1, 0.5)]}


def test_ranks_that_print_out_of_step_are_no_restart():
    write("job.log", "[rank0]: step=1 loss=1\n[rank0]: step=2 loss=2\n[rank1]: step=1 loss=3\n")

    do_import("job.log")

    assert sorted(trials("trial", "attempts", "step")) == [("job", 1, 2), ("job/rank=1", 1, 1)]


def test_printed_arguments_become_parameters():
    write("job.log", "Namespace(lr=0.1, epochs=3, opt='sgd')\nloss=0.5\n")

    do_import("job.log")

    assert series() == {"loss": [(0, 0.5)]}
    assert json.loads(trials("params")[0][0]) == {"lr": 0.1, "epochs": 3, "opt": "sgd"}


def test_other_text_makes_no_trial():
    write("logs/requirements.txt", "numpy==1.26\ntorch>=2.1\n")
    write("logs/notes.txt", "Use a rate of lr=0.1 and it works.\n")

    assert len(do_import("logs", code=1)["skipped"]) == 2


EASILY_MISREAD = {
    "a later counter": (
        "epoch 2 loss=0.6 (best at epoch 1)\nepoch 3 loss=0.7 (best at epoch 1)\n",
        {"loss": [(2, 0.6), (3, 0.7)]},
    ),
    "values after a space": (
        "step 1 loss 12.5\nstep 2 loss 5e-05\nstep 3 loss inf\nstep 4 loss NaN\n",
        {"loss": [(1, 12.5), (2, 5e-05), (3, float("inf")), (4, "nan")]},
    ),
    "a split on its own line": (
        "Epoch 1\nTraining\nloss: 0.5\nValidation\nloss: 0.9\nEpoch 2\nTraining\nloss: 0.4\n",
        {"loss": [(1, 0.5), (2, 0.4)], "Validation/loss": [(1, 0.9)]},
    ),
    "two-word names": (
        "Epoch 1: loss: 0.5, learning rate: 0.001, error rate: 0.3\n",
        {"loss": [(1, 0.5)], "learning_rate": [(1, 0.001)], "error_rate": [(1, 0.3)]},
    ),
    "xgboost": (
        "".join(f"[{n}]\ttrain-rmse:0.{5 - n}\teval-rmse:0.{6 - n}\n" for n in range(3)),
        {"train-rmse": [(0, 0.5), (1, 0.4), (2, 0.3)], "eval-rmse": [(0, 0.6), (1, 0.5), (2, 0.4)]},
    ),
}


@pytest.mark.parametrize(("text", "expected"), EASILY_MISREAD.values(), ids=EASILY_MISREAD)
def test_lines_that_are_easily_misread(text, expected):
    write("job.log", text)

    do_import("job.log")

    assert series() == expected
