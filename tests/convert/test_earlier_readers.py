"""A log that an earlier version read in another way is not imported a second time."""

import functools
import json
import shutil
from unittest import mock

import pytest

from otel_ml._convert.importing import ledger, merging
from support.importing import do_import, new_values, remarks, series, trials, write

# A log, the rows that the first readers made of it, and a line that comes later.
CASES = {
    "settings and an evaluation": (
        "beta=0.9\nlr=0.5\nloss=3 lr=0.25\nloss=2 lr=0.125\nval_loss=0.75\n",
        [
            (0, {"beta": 0.9, "lr": 0.5, "loss": 3}),
            (1, {"lr": 0.25, "loss": 2}),
            (2, {"lr": 0.125}),
            (0, {"val_loss": 0.75}),
        ],
        "loss=1 lr=0.0625\n",
    ),
    "a setting that stays": (
        "lr=0.5\nstep 5 loss=3 lr=0.5\n",
        [(0, {"lr": 0.5}), (5, {"loss": 3, "lr": 0.5})],
        "step 6 loss=2 lr=0.5\n",
    ),
    "another name": (
        "step 1 loss: 0.5 batch size: 8\n",
        [(1, {"loss": 0.5, "size": 8})],
        "step 2 loss: 0.25 batch size: 8\n",
    ),
}


def import_as_before(path, rows):
    write(path, "".join(json.dumps({"step": step} | values) + "\n" for step, values in rows))
    with mock.patch.object(
        merging, "ImportedFile", functools.partial(ledger.ImportedFile, reader=1)
    ):
        do_import("logs")


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize(("text", "rows", "later"), CASES.values(), ids=CASES)
def test_only_what_came_later_is_added(text, rows, later, is_moved):
    import_as_before("logs/job.log", rows)
    before = series()
    write("logs/job.log", text)
    root = shutil.move("logs", "moved") if is_moved else "logs"

    assert "an earlier version imported it" in remarks(do_import(root))
    assert series() == before

    write(f"{root}/job.log", later, "a")
    assert [new_values(do_import(root)) for _ in range(2)] == [2, 0]
    assert trials("attempts") == [(1,)]


def test_a_name_that_was_dropped_is_added():
    import_as_before("logs/job.log", [(1, {"loss": 0.5})])
    write("logs/job.log", "iter 1: mfu 2.5%, loss 0.5\n")

    do_import(shutil.move("logs", "moved"))

    assert series() == {"loss": [(1, 0.5)], "mfu": [(1, 2.5)]}


def test_a_log_that_changed_is_still_a_new_attempt():
    import_as_before("logs/job.log", [(step, {"loss": step}) for step in range(3)])
    write("logs/job.log", "loss=0\nloss=7\nloss=2\n")

    assert new_values(do_import("logs")) == 3
    assert trials("attempts") == [(2,)]


def test_a_chart_export_stays_one_trial():
    import_as_before("logs/export.log", [(0, {"a - loss": 1, "a - loss__MIN": 1})])
    write("logs/export.log", "Step,a - loss,a - loss__MIN\n0,1,1\n")

    summary = do_import(shutil.move("logs", "moved"))

    assert new_values(summary) == 0
    assert "for a trial per run" in remarks(summary)
