"""Pauses for garbage collection."""

import gc
import inspect
import itertools
import time

import pytest

import otel_ml
from otel_ml._collect.stacks import collector, pauses
from otel_ml._model.stacks import CodeLine
from support import wait_for
from support.stacks import rows


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    monkeypatch.setattr(collector, "WINDOW_MS", 100)
    monkeypatch.setenv("OTEL_ML_SAMPLE_INTERVAL_S", "0")


@pytest.fixture
def heap():
    """With it, a full collection is a long pause on any machine."""
    return [[number] for number in range(300_000)]


def full_collections():
    return [row for row in rows("gc") if row["generation"] == 2]


def tidy_up():
    return gc.collect(), inspect.currentframe().f_lineno


def test_a_long_pause_has_its_generation_duration_and_step(heap):
    with otel_ml.init() as ctx:
        ctx.report({"loss": 1.0}, step=6)
        ctx.report({"epoch_loss": 1.0}, step=0)
        wait_for(lambda: rows("sample"))
        began = time.monotonic()
        gc.collect()
        took_s = time.monotonic() - began
        ctx.report({"loss": 1.0}, step=7)

    pause = full_collections()[-1]
    assert (pause["step"], pause["pauses"]) == (7, 1)
    assert 0.001 <= pause["seconds"] <= took_s


@pytest.mark.parametrize("also_runs", ["nothing", "a callback"])
def test_a_long_pause_has_the_line_that_set_it_off(heap, also_runs, request):
    """Python code within a collection, such as JAX's callback, lets the sampler in early."""
    if also_runs == "a callback":
        gc.callbacks.insert(0, callback := lambda phase, info: None)
        request.addfinalizer(lambda: gc.callbacks.remove(callback))

    def tidy_up_and_look():
        _, line = tidy_up()
        stacks = [row["stack"] or "" for row in full_collections()]
        return sum(f"test_pauses.py:{line} in tidy_up\n" in f"{one}\n" for one in stacks) >= 3

    with otel_ml.init():
        assert wait_for(tidy_up_and_look, timeout_s=120)


@pytest.mark.parametrize(("later_ns", "is_its_own"), [(-1, False), (50_000, True), (10**6, False)])
def test_a_sample_after_a_pause_shows_its_place_only_if_it_follows_at_once(
    later_ns, is_its_own, monkeypatch
):
    stack, end_ns = (CodeLine("train.py", 1, "train"),), 10**9
    with monkeypatch.context() as patch:
        patch.setattr(pauses.time, "monotonic_ns", itertools.cycle([0, end_ns]).__next__)
        timer = pauses.PauseTimer()
    gc.collect()  # So that no other collection is due.
    timer.open()
    gc.collect(0)
    timer.close()

    timer.note_sample(stack, end_ns + later_ns)

    assert timer.take()[0][1] == (stack if is_its_own else ())


def test_a_pause_has_no_stack_when_stacks_are_off(heap):
    with otel_ml.init(capture="-stacks"):
        gc.collect()

    assert {(row["stack"], row["code"]) for row in full_collections()} == {(None, None)}


def test_short_pauses_are_summed_and_none_is_lost():
    with otel_ml.init(capture=["gc"]):
        before = sum(one["collections"] for one in gc.get_stats())
        for _ in range(1000):
            gc.collect(0)
        made = sum(one["collections"] for one in gc.get_stats()) - before
        time.sleep(0.2)

    assert made <= sum(row["pauses"] for row in rows("gc")) < made + 50
    assert len(rows("gc")) < 100 and rows("sample") == []


def test_a_collection_runs_no_python_code_of_ours_and_no_audit_hook(script):
    """A Ctrl-C would be raised in it and ignored, and `torch.compile` would trace it."""
    child = script(
        """
        import gc, sys, otel_ml

        heap, called = [[number] for number in range(1_000_000)], []

        def hook(event, arguments):
            pass

        hook.__cantrace__ = True
        sys.addaudithook(hook)
        with otel_ml.init():
            gc.collect()
            sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame))
            gc.collect(0)
            gc.collect()
            during = len(called)
            sys.setprofile(None)
        print(during)
        """
    )

    assert child.communicate()[0] == "0\n" and full_collections()
