import gzip
import json

import pytest

from support.importing import (
    T0,
    do_import,
    remarks,
    seconds,
    series,
    steps_by_attempt,
    trials,
    write,
)
from support.terminal import run

CLEAN = "step,loss,tokens\n0,2.345,1500\n1,-0.5,2500.5\n"
EXPECTED = {"loss": [(0, 2.345), (1, -0.5)], "tokens": [(0, 1500), (1, 2500.5)]}
SAVED_AS = {
    "clean": CLEAN,
    "decimal commas": "step;loss;tokens\n0;2,345;1500\n1;-0,5;2500,5\n",
    "thousands points": "step;loss;tokens\n0;2,345;1.500\n1;-0,5;2.500,5\n",
    "thousands commas": 'step,loss,tokens\n0,2.345,"1,500"\n1,-0.5,"2,500.5"\n',
    "thousands spaces": "step;loss;tokens\n0;2,345;1\u202f500\n1;\u22120,5;2\u00a0500,5\n",
    "quoted decimal commas": 'step,loss,tokens\n0,"2,345",1500\n1,"-0,5","2500,5"\n',
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": CLEAN.replace(",", "    "),
    "padded": CLEAN.replace(",", " ,   "),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled cr": CLEAN.replace("\n", "\r\r\n"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-be"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n \n"),
    "title": "Loss by step, run 3\nEpochs,2\n\n" + CLEAN,
    "capitals": CLEAN.replace("step", " Step"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "no last newline": CLEAN.strip(),
    "header again": CLEAN.replace("\n1,-0.5,2500.5", "\ntokens,step,loss\n2500.5,1,-0.5"),
    "pandas index": ",step,loss,tokens\n7,0.0,2.345,1500\n8,1.0,-0.5,2500.5\n",
    "only the index": CLEAN.removeprefix("step"),
    "numpy comment": "# " + CLEAN,
    "tensors": CLEAN.replace("2.345", "\"tensor(2.345, device='cuda:0')\""),
    "long": "Step,Metric,Value\n0,loss,2.345\n0,tokens,1500\n1,loss,-0.5\n1,tokens,2500.5\n",
    "total row": CLEAN + "Total,1.845,4000.5\n,1,2\n",
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(content):
    write("logs/history.csv", content)

    do_import("logs")

    assert series("history") == EXPECTED


def test_other_endings_and_encodings():
    write("logs/a.CSV.gz", gzip.compress(CLEAN.encode()))
    write("logs/b.txt", CLEAN.replace(",", "\t"))
    write("logs/c.csv", "epoch;précision\n0;0,5\n".encode("cp1252"))

    assert "Windows-1252" in remarks(do_import("logs"))
    assert series("a") == series("b") == EXPECTED
    assert series("c") == {"précision": [(0, 0.5)]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("step;loss\n0;1,234\n", "'1,234' in line 2 may have three decimals or a thousands mark"),
        ("step;loss\n0;1.234\n", "'1.234' in line 2 may have three decimals"),
        ("step;loss\n0;0,5\n1;0.25\n", "mixes decimal points and commas"),
        ("step,loss\n0,0,5\n1,0,25\n", "do not have the header's 2 fields (3 in line 2"),
        ("0,0.5\n1,0.25\n", "no header"),
        ("step,loss\n", "a header and no rows"),
        ("", "it is empty"),
        (bytes(range(256)), "not text"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(content, cause):
    outcome = run("import", write("history.csv", content), code=1)

    assert cause in outcome.out
    assert "Nothing was imported" in outcome.err


def test_bad_cells_and_rows_are_reported_and_cost_no_others():
    write("h.csv", 'step,loss,acc\n0,#DIV/0!,1\n1,"0.5,2\n2,nan,3\n3,inf,\n4,0.1')

    said = remarks(do_import("h.csv"))

    assert series() == {"acc": [(0, 1), (2, 3)], "loss": [(2, "nan"), (3, float("inf"))]}
    assert "'#DIV/0!' in line 2" in said
    assert "unpaired quote (line 3)" in said
    assert "(2 in line 6)" in said


def test_lightnings_sparse_rows_and_own_counters_are_no_restart():
    rows = "49,0.5,,0\n0,,0.9,\n1,,0.8,\n99,0.4,,1\n2,,0.7,\n"
    write("logs/version_0/metrics.csv", "step,train_loss,val_loss_step,epoch\n" + rows)
    write("logs/version_0/hparams.yaml", "lr: 0.1\nsize: !!python/tuple [3, 4]\napi_key: abc\n")

    do_import("logs")

    assert series("version_0") == {
        "train_loss": [(49, 0.5), (99, 0.4)],
        "epoch": [(49, 0), (99, 1)],
        "val_loss_step": [(0, 0.9), (1, 0.8), (2, 0.7)],
    }
    ((attempts, params),) = trials("attempts", "params")
    assert attempts == 1
    assert json.loads(params) == {"lr": 0.1, "size": [3, 4], "api_key": "[redacted]"}


def test_keras_appending_makes_attempts():
    write("training.log", "epoch,loss,val_loss\n0,3,NA\n1,2,2\n2,1,1\n1,2,2\n2,1,1\n0,5,5\n")

    do_import("training.log")

    assert steps_by_attempt("loss") == {1: [0, 1, 2], 2: [1, 2], 3: [0]}


def test_steps_within_epochs_are_no_restart_but_an_earlier_epoch_is():
    write("h.csv", "epoch,step,loss\n0,0,1\n0,1,1\n1,0,1\n1,1,1\n0,1,1\n")

    assert "begin again in each epoch" in remarks(do_import("h.csv"))
    assert steps_by_attempt("loss") == {1: [0, 1, 0, 1], 2: [1]}


def test_splits_and_folds_do_not_run_into_one_curve():
    write("cv.csv", "fold,epoch,phase,loss\n0,0,train,1\n0,0,val,2\n1,0,train,3\n1,0,val,4\n")

    do_import("cv.csv")

    assert series("cv/fold=0") == {"loss": [(0, 1)], "val/loss": [(0, 2)]}
    assert series("cv/fold=1") == {"loss": [(0, 3)], "val/loss": [(0, 4)]}


def test_a_seed_names_a_trial_only_if_its_steps_are_its_own():
    write("logs/a.csv", "episode,seed,reward\n0,7,1\n1,8,2\n2,9,3\n")
    write("logs/b.csv", "episode,seed,reward\n0,7,4\n1,7,5\n0,8,6\n")

    do_import("logs")

    assert sorted(trials("trial", "step")) == [("a", 2), ("b/seed=7", 1), ("b/seed=8", 0)]


def test_a_table_sorted_by_another_column_is_one_attempt():
    write("h.csv", "epoch,loss\n3,1\n2,2\n1,3\n0,4\n")

    assert "out of order" in remarks(do_import("h.csv"))
    assert steps_by_attempt("loss") == {1: [3, 2, 1, 0]}


@pytest.mark.parametrize("name", ["all.csv", "all.jsonl"])
def test_our_own_export_comes_back(name):
    write("logs/a.csv", f"step,timestamp,loss,acc\n0,{T0},1,nan\n1,{T0},2,3\n")
    write("logs/b.csv", "step,loss\n5,4\n")
    do_import("logs")
    run("export", "--output", name)

    do_import(name, "--experiment", "back")

    assert series("all/logs/a/rank=0") == series("a")
    assert series("all/logs/b/rank=0") == series("b")


def test_two_columns_of_one_name_both_stay():
    write("h.csv", ",train,val\nepoch,loss,loss\n0,1,2\n")

    assert "share a name" in remarks(do_import("h.csv"))
    assert series() == {"loss": [(0, 1)], "loss (2)": [(0, 2)]}


@pytest.mark.parametrize(
    "written",
    [
        f"{T0}.25",
        f"{T0}250",
        f"{T0}250000000",
        "2023-11-14T22:13:20.25Z",
        "2023-11-15 03:43:20.250+0530",
        "14.11.2023 22:13:20.25 UTC",
        "14 Nov 2023 10:13:20.25 PM GMT",
    ],
)
def test_times_are_kept(written):
    write("h.csv", f"Wall time,Step,loss,time\n{written},0,1,3.5\n")

    do_import("h.csv")

    assert seconds("loss") == [0.25]
    assert series()["time"] == [(0, 3.5)]


def test_a_date_that_could_be_either_is_not_guessed():
    write("h.csv", "date,step,loss\n01/02/2024,0,1\n")

    assert "cannot tell the time from 'date'" in remarks(do_import("h.csv"))
    assert series() == {"loss": [(0, 1)]}


def test_a_data_set_is_left_alone_unless_it_is_named():
    write("logs/houses.csv", "rooms,price\n3,100\n")

    assert "no header has a step" in remarks(do_import("logs", code=1))
    assert "numbered in order" in remarks(do_import("logs/houses.csv"))
    assert series() == {"rooms": [(0, 3)], "price": [(0, 100)]}


def test_steps_go_on_rising_when_epochs_turn_out_to_be_fractional():
    write("log.csv", "epoch,loss\n1,0.9\n2,0.8\n2.5,0.7\n3,0.6\n")

    do_import("log.csv")

    assert series()["loss"] == [(1, 0.9), (2, 0.8), (3, 0.7), (4, 0.6)]
