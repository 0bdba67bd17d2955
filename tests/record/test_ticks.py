"""With no flush, a report is on the disk after the recorder's next tick."""

import queue

import otel_ml
from otel_ml._record import recorder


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


def test_two_ticks_fit_in_the_quarter_second_that_a_kill_may_lose():
    assert 2 * recorder.TICK_S <= 0.25
