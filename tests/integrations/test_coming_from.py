"""The three scripts of docs/guides/coming-from.md record the same, and its commands work."""

import json
import pathlib
import re
import shlex
import sys

import pytest

import otel_ml
from support import ROOT, cli, python_blocks

PAGE = ROOT / "docs/guides/coming-from.md"
WANDB, TENSORBOARD, OURS = python_blocks(PAGE)
RUN, SHOW, IMPORT_WANDB, IMPORT_TENSORBOARD = (
    shlex.split(line, comments=True)
    for line in re.findall(r"^otel-ml (.*)", PAGE.read_text(), re.M)
)


def assert_has_the_curves(directory):
    rows = otel_ml.read(directory).curves("loss", "val/acc").to_pylist()
    expected = {("loss", step): 1 / (step + 1) for step in range(100)} | {("val/acc", 99): 0.9}

    assert {(row["name"], row["step"]): row["value"] for row in rows} == pytest.approx(expected)
    assert {row["trial"] for row in rows} == {"baseline"}


def test_our_script():
    exec(OURS, {})

    assert_has_the_curves("otel-ml-data")
    assert json.loads(otel_ml.read().trials()["params"][0].as_py()) == {"lr": 0.1}


@pytest.mark.parametrize(
    ("source", "importing"),
    [(WANDB, IMPORT_WANDB), (TENSORBOARD, IMPORT_TENSORBOARD)],
    ids=["wandb", "tensorboard"],
)
def test_a_trackers_script_is_copied_and_its_files_are_imported(source, importing):
    pathlib.Path("train.py").write_text(source)

    cli(*[sys.executable if word == "python" else word for word in RUN])
    cli(*importing, "--directory", "imported")

    assert "val/acc" in cli(*SHOW).stdout
    assert_has_the_curves("otel-ml-data")
    assert_has_the_curves("imported")
