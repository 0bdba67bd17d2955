"""The tutorial works as it is written. test_install.py does its installation too."""

import sys

import pytest

from support import ROOT, tutorial

SHOWN = "1. input_bound cost 47.8s in slow, rank 0, vm\n   86% at train.py:14 in get_batch.\n..."


@pytest.mark.timeout(900)
def test_the_tutorial_and_the_readme_show_what_its_job_gives():
    outputs = tutorial.follow(sys.executable)

    (_, _, commands), (_, _, shown) = tutorial.blocks(ROOT / "README.md")[:2]
    run, why = (line.partition("#")[0].strip() + "\n" for line in commands.splitlines())
    assert run in outputs
    assert tutorial.shows(shown, outputs[why]), outputs[why]


@pytest.mark.parametrize(
    ("old", "new", "is_shown"),
    [
        ("47.8s", "1m 3s", True),
        ("86%", "7%", True),
        ("vm", "ada-laptop", True),
        (":14", ":15", False),
        ("rank 0", "rank 1", False),
        ("input_bound", "slowdown", False),
        ("1. ", "A warning.\n1. ", False),
    ],
)
def test_only_figures_and_the_host_may_differ_from_a_page(old, new, is_shown):
    assert tutorial.shows(SHOWN, SHOWN.replace("...", "More.").replace(old, new)) == is_shown
