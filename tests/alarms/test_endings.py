"""`failed()`, `lost()` and `ended()`, and what is said of a trial that stops."""

import math

import pytest

import otel_ml
from otel_ml import Alarm
from otel_ml._alarms.actions import notice
from otel_ml._alarms.engine.evaluator import Evaluator
from support import cli
from support.alarms import Hook, Story, events

DATA = "otel-ml-data"
TIMED_OUT = "RuntimeError: [gloo/transport/tcp] Timed out waiting 25000ms for recv operation"


def text_of(change):
    return notice.describe(change, []).text


@pytest.mark.parametrize(
    ("when", "fired"),
    [
        ("failed()", {"failed": 10}),
        ("lost()", {"killed": 700}),
        ("ended()", {"finished": 10, "stopped": 10, "failed": 10, "killed": 700}),
        ("ended() and not (failed() or lost())", {"finished": 10, "stopped": 10}),
        ('ended() and last("acc") < 0.6', {"stopped": 10}),
        ("any_trial(failed())", {None: 10}),
        ("all_trials(ended())", {}),
    ],
)
def test_each_way_to_end_is_told_from_the_others(when, fired):
    story = Story(when)
    runs = {name: story.start(0, name) for name in ("finished", "stopped", "failed", "killed")}
    alive = story.start(0, "alive")
    story.report(1, runs["stopped"], acc=0.5)
    story.report(1, alive, acc=0.5)

    for status in ("finished", "stopped", "failed"):
        story.end(10, runs[status], status)
    for at in range(100, 2000, 100):
        story.beat(at, alive)
        story.tick(at)

    assert story.log == [(at, trial, "firing") for trial, at in fired.items()]


def test_every_failure_of_a_trial_that_is_retried_fires_once():
    story = Story("failed()")

    for at in (0, 100):
        story.end(at + 50, story.start(at, run=f"from-{at}"), "failed")
    story.tick(200, 3000, 4000)

    states = ["firing", "restarted", "firing", "ended"]
    assert story.log == list(zip((50, 100, 150, 4000), "tttt", states, strict=True))


@pytest.mark.parametrize("count", [2, 100])
def test_one_rank_s_failure_fires_at_once_and_its_notice_has_the_error(count):
    story = Story("failed()")
    ranks = [story.start(0, rank=rank, world_size=count) for rank in range(count)]

    story.end(5, ranks[-1], "failed", "ValueError: bad batch")
    story.end(6, ranks[0], "failed", TIMED_OUT)
    story.start(7, run="again", world_size=count)

    assert story.log[0] == (5, "t", "firing")
    expected = f"Host: node-0, rank {count - 1}\nError: ValueError: bad batch"
    assert expected in text_of(story.changes[0])


def test_an_exit_code_that_is_seen_after_a_clean_end_is_a_failure():
    story = Story("failed()")
    story.end(5, run := story.start(0))

    story.end(6, run, "failed", observed=True)

    assert story.log == [(6, "t", "firing")]


def test_a_lost_trial_can_come_back_and_one_lost_rank_is_enough():
    story = Story("lost()")
    first, second = (story.start(0, rank=rank, world_size=2) for rank in range(2))

    for at in range(100, 1000, 100):
        for run in (first, second) if at >= 800 else (first,):
            story.beat(at, run)
        story.tick(at)

    assert story.log == [(700, "t", "firing"), (800, "t", "recovered")]


def test_a_job_that_was_frozen_does_not_call_itself_lost():
    story = Story("lost() or ended()")
    story.evaluator = Evaluator([Alarm("alarm", "lost() or ended()")], in_job=True)
    story.start(0)

    story.tick(1000)

    assert story.log == []


def test_a_condition_that_the_end_makes_false_has_not_recovered():
    story = Story('not ended() and last("loss") > 3')
    story.report(1, run := story.start(0), loss=5)

    story.end(2, run)

    assert story.log == [(1, "t", "firing"), (2, "t", "ended")]


def test_the_nameless_trial_around_a_sweep_does_not_count_once_it_has_ended():
    story = Story("ended()")
    outer = story.start(0, "outer", has_trials=True, unnamed=True)

    story.end(2, story.start(1, "fold"))
    story.end(3, outer)

    assert story.log == [(2, "fold", "firing")]


def hang(when):
    """Rank 1 stops loading data. Rank 0 waits for it, and is the last to be heard."""
    story = Story(when)
    ranks = [story.start(0, rank=rank, world_size=2) for rank in range(2)]
    for run in ranks:
        story.report(1, run, step=1, loss=1)
    story.report(2, ranks[0], step=2, **{"time/data": 0.01})
    for at in range(10, 610, 10):
        for run in ranks:
            story.beat(at, run)
        story.tick(at)
    story.report(602, ranks[0], step=2, **{"time/backward": 600})
    return story, ranks


@pytest.mark.parametrize("is_end_seen", [True, False])
def test_a_hang_that_ends_in_a_crash_has_not_recovered_and_blames_no_rank(is_end_seen):
    story, ranks = hang("silent_s() > 60")

    story.end(603, ranks[0], "failed", TIMED_OUT)
    if is_end_seen:
        story.end(604, ranks[1], "stopped")
    story.tick(*range(610, 5000, 10))

    assert story.log == [(70, "t", "firing"), (604 if is_end_seen else 640, "t", "ended")]
    assert "Seen on: node-0" in text_of(story.changes[0])
    assert "rank" not in text_of(story.changes[0])


def test_the_rank_that_timed_out_is_not_named_as_the_one_that_failed():
    story, ranks = hang("failed()")

    story.end(603, ranks[0], "failed", TIMED_OUT)

    (change,) = story.changes
    assert "Timed out waiting" in text_of(change) and "rank" not in text_of(change)


@pytest.mark.parametrize("name", ["loss", "time/data"])
def test_a_hang_that_passes_recovers_with_the_next_work(name):
    story, ranks = hang("silent_s() > 60")

    story.report(603, ranks[0], step=3, **{name: 0.01})

    assert story.log == [(70, "t", "firing"), (603, "t", "recovered")]


def test_ranks_that_outlive_a_failed_one_are_still_a_hang():
    story = Story("silent_s() > 60")
    first, second = (story.start(0, rank=rank, world_size=2) for rank in range(2))
    story.end(5, second, "failed", "ValueError")

    for at in range(10, 100, 10):
        story.beat(at, first)
        story.tick(at)

    assert story.log == [(70, "t", "firing")]


def test_a_timer_that_is_not_a_number_ends_a_silence():
    story, ranks = hang("silent_s() > 60")

    story.report(603, ranks[0], step=3, **{"time/data": math.nan})

    assert story.log[-1] == (603, "t", "recovered")


def test_a_sweep_in_one_process_hears_of_the_trial_that_failed():
    told = []
    alarm = Alarm("failed", "failed()", then=told.append)
    with otel_ml.init("exp", alarms=alarm, sample_interval_s=0, close_timeout_s=120) as ctx:
        with ctx.trial("good") as trial:
            trial.report({"loss": 1})
        with pytest.raises(ValueError), ctx.trial("bad"):
            raise ValueError("bad batch, token=abcdefgh12345678")

    (only,) = told
    assert only.trial == "bad" and "Error: ValueError: bad batch" in only.text
    assert "abcdefgh" not in repr(only)


CRASHES = """
    import sys, otel_ml
    alarm = otel_ml.Alarm("failed", "failed()", then=sys.argv[1])
    ctx = otel_ml.init("exp", "t", alarms=alarm, sample_interval_s=0, close_timeout_s=120)
    ctx.report({"loss": 1.0})
    {}["batch"]
"""


def test_a_job_that_crashes_tells_of_it_and_so_does_watch(script, tmp_path):
    (tmp_path / "rules.toml").write_text("[[alarm]]\nname='failed'\nwhen='failed()'")
    with Hook() as hook:
        assert script(CRASHES, hook.url).wait() == 1

    replayed = cli("watch", "--rules", tmp_path / "rules.toml", "--replay", "--json").stdout

    (post,) = hook.posts
    assert "Error: KeyError: 'batch'" in post["text"] and post["finding"]["kind"] == "crash"
    assert len(events(DATA, "firing")) == 1
    assert replayed.count("Error: KeyError: 'batch'") == 1


@pytest.mark.parametrize("when", ["silent_s() > 600", "any_trial(silent_s() > 600)"])
def test_ranks_that_are_killed_after_one_has_raised_are_a_silence(when):
    story = Story(when)
    first, second = (story.start(0, rank=rank, world_size=2) for rank in range(2))
    story.report(1, first, loss=1)
    story.end(5, second, "failed", "ValueError: bad batch")

    story.tick(*range(10, 2000, 10))

    assert [(at, what) for at, _, what in story.log] == [(610, "firing")]
    assert "rank 1\nError: ValueError: bad batch" in text_of(story.changes[0])


def test_a_rank_that_is_heard_again_after_another_has_failed_is_judged_again():
    story = Story("nonfinite()")
    first, second = (story.start(0, rank=rank, world_size=2) for rank in range(2))
    story.report(1, first, loss=math.nan)
    story.end(5, second, "failed")
    story.tick(40)

    story.report(50, first, loss=1)
    story.tick(51)
    story.report(60, first, loss=math.nan)

    assert story.log == [(1, "t", "firing"), (40, "t", "ended"), (60, "t", "firing")]


def test_a_failure_does_not_fire_again_when_the_retry_first_reports():
    """Rank 0's end is not recorded, and the retry begins with a name that training lacked."""
    story = Story("failed()")
    ranks = [story.start(0, rank=rank, world_size=2, launch="job") for rank in range(2)]
    for at in range(1, 5):
        for rank in ranks:
            story.report(at, rank, loss=1.0)
    story.end(5, ranks[1], "failed", "ValueError: bad batch")

    ranks = [
        story.start(7, rank=rank, run=f"again-{rank}", world_size=2, launch="job")
        for rank in range(2)
    ]
    story.report(10, ranks[0], step=2, warm_up_s=3.0)
    for at in range(11, 15):
        story.report(at, ranks[0], loss=1.0)

    assert story.log == [(5, "t", "firing"), (7, "t", "restarted")]
