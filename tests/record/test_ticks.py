"""With no flush, a report is on the disk after the recorder's next tick."""

import itertools
import queue

import pytest

import otel_ml
from otel_ml._record import recorder
from otel_ml._record.ticks import TickTimes
from support import wait_for


def test_a_report_reaches_the_disk_in_the_first_tick_that_begins_after_it(monkeypatch, column):
    tick, reported, ticks = recorder.Recorder._tick, [], queue.SimpleQueue()

    def watched_tick(*arguments, **options):
        due = list(reported)
        tick(*arguments, **options)
        if due:  # Read on the recorder's thread, so that no later tick can help.
            ticks.put((due, column("metrics", "step", "loss")))

    monkeypatch.setattr(recorder.Recorder, "_tick", watched_tick)
    with otel_ml.init(sample_interval_s=0) as ctx:
        for step in range(3):
            ctx.report({"loss": 0.5}, step=step)
            reported.append(step)
            due = []
            while step not in due:
                due, on_disk = ticks.get(timeout=120)

            assert on_disk == due


def play(ticks):
    """Each tick is its delay and its length. Gives when each began and ended."""
    times, played = TickTimes(0.0), [(0.0, 0.0)]
    for late_s, took_s in ticks:
        began_s = times.due_s + late_s
        played.append((began_s, began_s + took_s))
        times.note_tick(*played[-1])
    return played


QUICK = [(0, 0.001)] * 100


@pytest.mark.parametrize(
    "ticks",
    [
        [(0, 0.12)] * 50,
        [(0.06, 0.06)] * 50,
        [*QUICK, (0.03, 0.039), *QUICK],
        [*QUICK, (0, 0.03), *[(0, 0.12), *QUICK[:3]] * 20],
        [*QUICK, (0.03, 0.001), (0.12, 0.001)],
    ],
    ids=["all long", "all late", "one surprise", "a burst begins", "the machine gets busy"],
)
def test_no_report_waits_for_the_disk_longer_than_the_quarter_second_that_a_kill_may_lose(ticks):
    waits = [ended - began for (began, _), (_, ended) in itertools.pairwise(play(ticks))]

    assert max(waits) <= 0.25


def test_ticks_grow_rarer_while_they_are_quick():
    began = [began for began, _ in play(QUICK)]

    assert (began[1] - began[0], began[-1] - began[-2]) == pytest.approx((0.125, 0.18))


def test_timers_are_written_although_nothing_is_reported(column):
    with otel_ml.init(sample_interval_s=0) as ctx:
        with ctx.timer("data"):
            pass

        assert wait_for(lambda: column("metrics", "name")) == ["time/data"]


@pytest.mark.parametrize("first_step", [0, 500])
def test_timers_that_are_already_written_land_at_the_first_step_reported(first_step, column):
    with otel_ml.init(sample_interval_s=0) as ctx:
        for step in (first_step, first_step + 1):
            with ctx.timer("data"):
                pass
            ctx.flush()
            ctx.report({"loss": 1}, step=step)

    assert column("metrics", "step", "time/data") == [first_step, first_step + 1]
