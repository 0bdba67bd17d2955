"""Every test has a target that CI or `make soak` runs, and CI runs each target once."""

import ast
import itertools
import os
import shlex
import subprocess

import pytest

from support import ROOT, need
from support.suites import CORE, DEFAULT, SUITES, TESTS

ENTRIES = [entry for entries in SUITES.values() for entry in entries]


def selections(make_command):
    """The environment and the expression of marks of each pytest that a `make` would start."""
    need("make", "install it with your system's package manager")
    outer_make = ("MAKEFLAGS", "MARKS", "WORKERS")
    env = {name: value for name, value in os.environ.items() if name not in outer_make}
    command = [*shlex.split(make_command.rstrip("&")), "--dry-run"]
    printed = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=True)
    for line in printed.stdout.splitlines():
        program, _, arguments = line.partition("pytest ")
        words = shlex.split(arguments) if program.endswith(("/bin/", "python -m ")) else []
        if "-m" in words and not program.startswith("TEST_S3"):
            yield program.partition("/bin/")[0].split()[-1], words[words.index("-m") + 1]


def environments_that_run(marks, found):
    every_mark = (DEFAULT, *SUITES, "alone", "core", "soak")
    truths = {mark: mark in marks for mark in every_mark}
    chosen = [place for place, expression in found if eval(expression, truths)]
    # The frameworks' tests are collected in their own environment, and no others are.
    return sorted(p for p in chosen if (p == "build/frameworks") == ("frameworks" in marks))


@pytest.fixture(scope="module")
def in_ci():
    lines = (ROOT / ".ci/run").read_text().replace("\\\n", " ").splitlines()
    return [found for line in lines if line.startswith("make ") for found in selections(line)]


def test_ci_runs_each_suite_once_and_soak_runs_the_rest(in_ci):
    in_soak = list(selections("make soak"))

    for suite, more in itertools.product((DEFAULT, *SUITES), ((), ("alone",))):
        home = "build/frameworks" if suite == "frameworks" else ".venv"
        assert environments_that_run({suite, *more}, in_ci) == [home], suite
        assert environments_that_run({suite, *more, "soak"}, in_ci) == [], suite
        assert environments_that_run({suite, *more, "soak"}, in_soak) == [home], suite


def test_ci_runs_the_core_tests_on_three_pythons(in_ci):
    found = environments_that_run({DEFAULT, "core"}, in_ci)

    assert found == [".venv", "build/python-newest", "build/python-oldest"]


def test_every_collected_test_is_in_one_suite(request):
    for item in request.session.items:
        suites = {mark.name for mark in item.iter_markers()} & {DEFAULT, *SUITES}
        assert len(suites) == 1, item.nodeid


def test_only_the_frameworks_folder_is_in_their_suite():
    assert SUITES["frameworks"] == ["integrations"], "their target looks nowhere else"


def exists(entry):
    path, _, function = entry.partition("::")
    if not function or not (TESTS / path).exists():
        return (TESTS / path).exists()
    definitions = ast.parse((TESTS / path).read_text()).body
    return function in {getattr(node, "name", None) for node in definitions}


def test_the_lists_name_what_exists_and_name_it_once():
    assert [entry for entry in (*ENTRIES, *CORE) if not exists(entry)] == []
    assert len(set(ENTRIES)) == len(ENTRIES)
