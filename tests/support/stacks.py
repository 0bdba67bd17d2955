"""Reading stacks back, and writing records of them with times of a test's choice."""

import itertools

import otel_ml
from otel_ml._collect.stacks.windows import WindowMaker
from otel_ml._format.stack_windows import StackSample
from otel_ml._model.code_roots import CodeRoots
from otel_ml._model.stacks import CodeLine

START_NS = 1_700_000_000 * 10**9
ROOTS = CodeRoots(project="/home/ada/llama/")
MAIN = CodeLine("/home/ada/llama/train.py", 40, "<module>")
TORCH = CodeLine("/venv/lib/python3.12/site-packages/torch/nn/modules/module.py", 7, "_call_impl")


def rows(kind, archive=None, **where):
    found = otel_ml.read(archive).stacks(**where).to_pylist()
    return [row for row in found if row["kind"] == kind]


def function_of(row):
    return row["code"] and row["code"].rpartition(" in ")[2]


def stack_at(line, function="forward"):
    return (MAIN, CodeLine("/home/ada/llama/model.py", line, function), TORCH)


def windows(writer, run, stacks_of_each, roots=ROOTS):
    """Records of 2 s each. Every sample takes 50 ms, and has its window's number as its step."""
    maker = WindowMaker(writer, run.subject, lambda: roots, itertools.count())
    maker.thread = "MainThread"
    for number, stacks in enumerate(stacks_of_each):
        maker.samples += [StackSample(stack, 50, number) for stack in stacks]
        yield maker.take(START_NS + (number + 1) * 2 * 10**9, [])
