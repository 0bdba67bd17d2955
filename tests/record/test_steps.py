import decimal
import fractions
import sys
import threading

import numpy as np
import pytest

import otel_ml


@pytest.mark.parametrize("value", [0.5, np.array(0.5)], ids=["float", "array"])
@pytest.mark.parametrize("epoch_name", ["val", "loss"])
def test_batch_steps_rise_although_epochs_report_their_own(column, value, epoch_name):
    with otel_ml.init() as ctx:
        for epoch in range(3):
            for _ in range(5):
                ctx.report({"loss": value})
            ctx.report({epoch_name: 9}, step=epoch)

    points = list(zip(column("metrics", "step"), column("metrics", "value"), strict=True))
    assert [step for step, value in points if value == 0.5] == list(range(15))
    assert [step for step, value in points if value == 9] == [0, 1, 2]


def test_a_name_that_is_reported_rarely_rises_too(column):
    with otel_ml.init() as ctx:
        for epoch in range(4):
            for batch in range(50):
                if batch % 40 == 0:
                    ctx.report({"norm": 1})
                ctx.report({"loss": 1})
            ctx.report({"val": 1}, step=epoch)

    for name in ("norm", "loss"):
        steps = column("metrics", "step", name)
        assert steps == sorted(set(steps))


def test_reports_with_no_step_stay_beside_the_loops_own(column):
    with otel_ml.init() as ctx:
        for step in range(100):
            ctx.report({"loss": 1}, step=step)
            ctx.report({"lr": 1})
            ctx.report({"memory": 1})

    assert column("metrics", "step", "lr") == list(range(1, 101))
    assert column("metrics", "step", "memory") == list(range(2, 102))


def test_a_name_that_stops_giving_its_step_goes_on_from_its_own(column):
    with otel_ml.init() as ctx:
        ctx.report({"loss": 1}, step=9)
        ctx.report({"val": 1}, step=0)
        ctx.report({"loss": 1})

    assert column("metrics", "step", "loss") == [9, 10]


def test_threads_get_distinct_steps_while_another_reports_epochs(column):
    with otel_ml.init(strict=True, close_timeout_s=120) as ctx:

        def work():
            for _ in range(25_000):
                ctx.report({"loss": 0.5})

        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads]
        while any(thread.is_alive() for thread in threads):
            ctx.report({"val": 1}, step=0)
            threads[0].join(0.001)

    assert len(set(column("metrics", "step", "loss"))) == 100_000


def test_a_report_with_no_step_follows_a_loop_that_went_back(column):
    with otel_ml.init() as ctx:
        ctx.report({"loss": 1}, step=100)
        ctx.report({"loss": 1}, step=5)
        ctx.report({"loss": 1})

    assert column("metrics", "step") == [100, 5, 6]


@pytest.mark.parametrize("group", [None, "val"])
def test_timers_stay_with_the_loop_although_epochs_report_their_own_steps(column, group):
    with otel_ml.init() as ctx:
        for step in range(12):
            with ctx.timer("data"):
                pass
            ctx.report({"loss": 1}, step=step)
            if step % 4 == 3:
                ctx.report({"loss" if group else "acc": 1}, step=step // 4, group=group)
                ctx.report({"epoch_s": 1}, step=step // 4)

    assert column("metrics", "step", "time/data") == list(range(12))


def test_timers_follow_a_loop_that_went_back(column):
    with otel_ml.init() as ctx:
        for step in (10, 11, 3):
            ctx.report({"loss": 1}, step=step)
        with ctx.timer("data"):
            pass

    assert column("metrics", "step", "time/data") == [4]


@pytest.mark.parametrize(
    ("value", "reports"), [(0.5, 25_000), (np.array(0.5), 2_000)], ids=["float", "array"]
)
def test_threads_that_give_no_step_get_distinct_ones(column, value, reports):
    interval = sys.getswitchinterval()
    with otel_ml.init(strict=True, close_timeout_s=120) as ctx:

        def work():
            for _ in range(reports):
                ctx.report({"loss": value})

        threads = [threading.Thread(target=work) for _ in range(8)]
        sys.setswitchinterval(1e-5)
        try:
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
        finally:
            sys.setswitchinterval(interval)

    assert sorted(column("metrics", "step")) == list(range(8 * reports))


def test_fractional_steps_keep_their_order_and_are_named_once(column, said):
    with otel_ml.init() as ctx:
        for step in (-0.5, 0, 0.25, 0.5, 0.75, 1, np.float32(1.5), 2.0, fractions.Fraction(7, 2)):
            ctx.report({"loss": 1}, step=step)

    assert column("metrics", "step") == [-1, 0, 0, 0, 0, 1, 1, 2, 3]
    assert len(said("rounded down")) == 1


@pytest.mark.parametrize(
    "step",
    ["30", " 30 ", 30.0, 0.1 * 3 * 100, 29.999999999999996, decimal.Decimal(30), np.array([30])],
    ids=repr,
)
def test_a_whole_step_is_taken_in_any_form(step, column, said):
    with otel_ml.init() as ctx:
        ctx.report({"loss": 1}, step=step)

    assert column("metrics", "step") == [30] and not said()


@pytest.mark.parametrize(
    "step", ["final", float("nan"), float("inf"), (1, 2), np.ma.masked, np.arange(2)], ids=repr
)
def test_a_report_whose_step_is_no_number_gets_the_next_one(step, column, said):
    with otel_ml.init() as ctx:
        for one in (7, step, step):
            ctx.report({"loss": 1}, step=one)

    assert column("metrics", "step") == [7, 8, 9] and len(said("Python int")) == 1
