"""What stacks add, in jobs that are too long or wide to run, or that need GPUs."""

import re

import numpy as np
import pytest

import otel_ml
from support import sampled_job
from support.sampled_job import record
from support.simulation_archive import process
from support.terminal import run

LONG = 12_000  # Twenty minutes, of which only parts are read.


def found():
    rows = otel_ml.read(".").findings().to_pylist()
    return [(row["kind"], row["rank"], row["code"]) for row in rows]


def said_by_why():
    return " ".join(run("why", ".").out.split())


def goodput():
    return {row["part"]: row["seconds"] for row in otel_ml.read(".").goodput().to_pylist()}


@pytest.mark.parametrize("timers", [True, False], ids=["with phases", "stacks alone"])
@pytest.mark.parametrize("since", [0, 600])
@pytest.mark.parametrize(
    ("part", "code"),
    [("data", "5 in decode"), ("forward", "12 in forward"), ("log", "30 in log_statistics")],
)
def test_a_straggler_is_named_with_its_line(part, code, since, timers):
    record(timers=timers, **{part: lambda rank, at: 0.05 * (rank == 1) * (at >= since)})

    assert found() == [("straggler", 1, f"train.py:{code}")]
    (lost_s,) = otel_ml.read(".").findings()["lost_s"].to_pylist()
    assert lost_s == pytest.approx(0.05 * (1000 - since), rel=0.2)


@pytest.mark.parametrize("timers", [True, False])
def test_one_of_many_ranks_is_found(timers):
    record(40, 300, timers=timers, data=lambda rank, at: 0.08 * (rank == 23))

    assert found() == [("straggler", 23, "train.py:5 in decode")]


@pytest.mark.parametrize("timers", [True, False])
@pytest.mark.parametrize("since", [0, 600])
def test_slow_input_on_every_rank_blames_none(since, timers):
    record(timers=timers, data=lambda rank, at: 0.06 * (at >= since))

    assert found() == [("input_bound", None, "train.py:5 in decode")]
    assert goodput()["input"] == pytest.approx(0.062 * (1000 - since), rel=0.15)


@pytest.mark.parametrize("part", ["data", "log"])
def test_a_slower_stretch_does_not_hide_input_that_is_slow_throughout(part):
    more = {"data": 0.0, "log": 0.0, part: 0.1}
    record(
        timers=False,
        data=lambda rank, at: 0.1 + more["data"] * (at >= 700),
        log=lambda rank, at: more["log"] * (at >= 700),
    )

    throughout, later = otel_ml.read(".").findings().to_pylist()

    assert (throughout["kind"], throughout["code"]) == ("input_bound", "train.py:5 in decode")
    assert (later["kind"], later["code"]) == {
        "data": ("input_bound", "train.py:5 in decode"),
        "log": ("slowdown", "train.py:30 in log_statistics"),
    }[part]
    assert throughout["lost_s"] == pytest.approx(100 + 300 * more["data"], rel=0.1)
    assert later["lost_s"] == pytest.approx(30, rel=0.1)
    assert goodput()["input"] == pytest.approx(102 + 300 * more["data"], rel=0.05)
    assert goodput()["slow_steps"] == pytest.approx(300 * more["log"], abs=3)


def test_input_that_the_timer_misses_is_in_goodput_beside_a_slowdown():
    record(stream=lambda rank, at: 0.1, log=lambda rank, at: 0.1 * (at >= 700))

    assert [kind for kind, _, _ in found()] == ["input_bound", "slowdown"]
    assert goodput()["input"] == pytest.approx(102, rel=0.05)
    assert goodput()["slow_steps"] == pytest.approx(30, rel=0.1)


def test_a_busy_host_does_not_hide_input_that_is_slow_throughout():
    record(
        timers=False,
        data=lambda rank, at: 0.4 + 0.2 * (at >= 600),
        forward=lambda rank, at: 0.05 * (at >= 600),
    )

    assert found() == [("input_bound", None, "train.py:5 in decode")]
    (lost_s,) = otel_ml.read(".").findings()["lost_s"].to_pylist()
    assert lost_s == pytest.approx(0.4 * 1000 + 0.2 * 400, rel=0.05)
    assert goodput()["productive"] == pytest.approx(0.09 * 1000, rel=0.1)


@pytest.mark.parametrize("timers", [True, False])
@pytest.mark.parametrize("since", [0, 600])
def test_a_generator_that_feeds_the_loop_is_input(since, timers):
    record(timers=timers, stream=lambda rank, at: 0.06 * (at >= since))

    assert found() == [("input_bound", None, "train.py:3 in cut")]


def test_a_generator_that_runs_the_model_is_no_input(monkeypatch):
    loop = sampled_job.own(2, "steps")._replace(is_generator=True)
    for name, (main, *rest) in sampled_job.STACKS.items():
        monkeypatch.setitem(sampled_job.STACKS, name, (main, loop, *rest))

    record(log=lambda rank, at: 0.06 * (at >= 600))

    assert found() == [("slowdown", None, "train.py:30 in log_statistics")]


def test_there_is_no_all_clear_while_unknown_work_takes_much_of_each_step():
    record(log=lambda rank, at: 0.06)

    said = said_by_why()

    assert found() == [] and "Found nothing" not in said
    assert "goes on train.py:30 in log_statistics, outside the model" in said


@pytest.mark.parametrize("timers", [True, False])
@pytest.mark.parametrize(("steps", "since"), [(1000, 60), (1000, 140), (LONG, 200)])
def test_a_slowdown_that_comes_early_gets_no_all_clear(steps, since, timers):
    record(steps=steps, timers=timers, log=lambda rank, at: 0.09 * (at >= since))

    said = said_by_why()

    assert found() == [] and "Found nothing" not in said
    assert re.search(rf"18\d ms instead of 9\d ms from step {since - 1} to {steps - 1:,}\.", said)
    assert "The code at train.py:30 in log_statistics took" in said


def test_an_early_slowdown_keeps_its_step_when_the_host_is_busy_after_it():
    def busy(at):
        return 0.25 * ((at >= 100) & (at < 400))

    record(
        log=lambda rank, at: 0.09 * (at >= 100) + 0.09 * busy(at),
        forward=lambda rank, at: 0.03 * busy(at),
        backward=lambda rank, at: 0.06 * busy(at),
    )

    said = said_by_why()

    assert "from step 99 to 999." in said and "do more from step 99 on." in said


def test_an_early_slowdown_needs_no_stacks():
    record(stacks=False, forward=lambda rank, at: 0.1 * (at >= 100))

    assert "from step 99 to 999. Only the first steps were quicker" in said_by_why()


def test_an_early_slowdown_and_a_later_one_are_both_told():
    record(log=lambda rank, at: 0.1 * (at >= 100) + 0.2 * (at >= 700))

    assert found() == [("slowdown", None, "train.py:30 in log_statistics")]
    assert "from step 99 to 699." in said_by_why()


@pytest.mark.parametrize(
    "forward",
    [
        lambda rank, at: 0.1 * (at >= 40),
        lambda rank, at: 0.015 * (at >= 100),
        lambda rank, at: 0.1 * (at < 900),
        lambda rank, at: 0.1 * ((at < 400) | (at >= 500)),
    ],
    ids=["too few", "hardly quicker", "at the end", "in the middle"],
)
def test_other_quick_steps_raise_no_doubt(forward):
    record(forward=forward)

    assert "Only the first steps" not in said_by_why()


def test_what_is_compared_with_quicker_steps_did_not_last_the_whole_run():
    record(data=lambda rank, at: 0.06 * (at >= 100))

    (evidence,) = otel_ml.read(".").findings()["evidence"].to_pylist()

    assert "waited for input from step 99 to 999" in evidence and "otherwise" in evidence


@pytest.mark.parametrize("timers", [True, False])
def test_a_slowdown_late_in_a_long_run_has_its_line(timers):
    record(steps=LONG, timers=timers, log=lambda rank, at: 0.04 * (at >= 10_000))

    assert found() == [("slowdown", None, "train.py:30 in log_statistics")]
    assert goodput()["slow_steps"] == pytest.approx(80, rel=0.05)


@pytest.mark.parametrize("timers", [True, False])
def test_validation_and_saving_need_no_names_and_do_not_hide_a_stall(timers):
    record(
        steps=LONG,
        timers=timers,
        evaluate=lambda rank, at: 20.0 * (rank == 0) * (at % 500 == 499),
        save=lambda rank, at: 6.0 * (rank == 0) * (at % 2000 == 1700),
        data=lambda rank, at: 45.0 * (rank == 1) * (at == 7123),
    )

    assert found() == [("hang", 1, "train.py:5 in decode")]
    parts = goodput()
    assert [parts["validation"], parts["checkpoints"], parts["hangs"]] == pytest.approx(
        [480, 36, 45], rel=0.05
    )


@pytest.mark.parametrize("timers", [True, False])
def test_what_one_rank_evaluates_in_each_step_is_its_work(timers, monkeypatch):
    reward = (sampled_job.MAIN, sampled_job.own(24, "train"), sampled_job.own(40, "eval_reward"))
    monkeypatch.setitem(sampled_job.STACKS, "log", reward)
    sampled_job.record(timers=timers, log=lambda rank, at: 0.1 * rank)

    (one,) = otel_ml.read(".").findings().to_pylist()

    assert (one["kind"], one["rank"], one["code"]) == ("straggler", 1, "train.py:40 in eval_reward")


def test_there_is_no_all_clear_where_a_wait_has_no_frame(monkeypatch):
    monkeypatch.setitem(
        sampled_job.STACKS, "backward", (sampled_job.MAIN, sampled_job.own(22, "train"))
    )
    sampled_job.record(timers=False, forward=lambda rank, at: 0.15 * rank)

    said = run("why", ".", columns=200).out

    assert "One of these may be a wait for a straggler" in said and "Found nothing" not in said


def test_slow_saving_is_named_with_its_line():
    record(save=lambda rank, at: 4.0 * (rank == 0) * (at % 100 == 99))

    assert found() == [("slow_checkpoint", None, "train.py:25 in train")]


@pytest.mark.parametrize("steps", [1000, LONG])
@pytest.mark.parametrize("rank", [None, 2])
def test_collection_pauses_are_no_straggler_and_no_imbalance(rank, steps):
    def pauses(own, at):
        return 0.4 * ((at % 40 == 10 * own) if rank is None else (at % 10 == 0) * (own == rank))

    record(4, steps, pauses=pauses)

    assert [one[:2] for one in found()] == [("gc", rank)]
    assert otel_ml.read(".").findings()["code"].to_pylist() == ["train.py:12 in forward"]
    assert goodput()["slow_steps"] == pytest.approx(0.04 * steps, rel=0.15)


@pytest.mark.parametrize(
    ("placed", "code"),
    [
        (["log"] * 2, None),
        (["log"] * 3, "train.py:30 in log_statistics"),
        (["log", "forward"] * 4, None),
    ],
)
def test_collection_gets_a_line_only_if_enough_pauses_agree_on_it(placed, code):
    record(pauses=lambda rank, at: 0.4 * (at % 10 == 0) * (at >= 100) * (rank == 1), placed=placed)

    assert found() == [("gc", 1, code)]


def test_a_rank_that_waits_for_its_gpu_where_it_logs_is_innocent():
    record(4, log=lambda rank, at: 0.06 * (rank == 0), use=lambda rank: 0.98)

    assert "straggler" not in [kind for kind, _, _ in found()]


def test_a_host_that_keeps_its_gpu_idle_is_not():
    record(4, log=lambda rank, at: 0.06 * (rank == 0), use=lambda rank: 0.98 if rank else 0.6)

    assert found() == [("straggler", 0, "train.py:30 in log_statistics")]


def test_a_slow_gpu_is_found_by_its_own_clock_though_the_hosts_look_alike():
    at, ends = np.arange(500), np.arange(1, 501) * 0.3
    for rank in range(4):
        forward = 0.1 if rank == 3 else 0.05
        with process(".", "e") as writer:
            writer.start("t", 0, rank, launch="t", world_size=4)
            writer.series("time/forward", at, ends, np.full(500, 0.004))
            writer.series("time/backward", at, ends, np.full(500, 0.29))
            writer.series("gpu_time/forward", at[:-2], ends[2:], np.full(498, forward))
            writer.series("gpu_time/backward", at[:-2], ends[2:], np.full(498, 0.3 - forward))
            writer.end(ends[-1])

    assert found() == [("straggler", 3, None)]


def test_sequences_of_uneven_length_blame_no_rank():
    lengths = np.random.default_rng(3).lognormal(0, 0.6, (8, 1000))
    record(
        8,
        forward=lambda rank, at: 0.03 * lengths[rank],
        backward=lambda rank, at: 0.06 * lengths[rank],
    )

    assert found() == [("imbalance", None, "train.py:12 in forward")]
    waited_s = 0.09 * (lengths.max(axis=0) - lengths.mean(axis=0)).sum()
    assert goodput()["waiting_for_ranks"] == pytest.approx(waited_s, rel=0.15)


def test_there_is_no_all_clear_while_ranks_are_missing():
    with process(".", "e") as writer:
        writer.start("t", 0, world_size=8)
        writer.series("time/data", np.arange(500), np.arange(500) * 0.1, np.full(500, 0.001))
        writer.end(50)

    out = run("why", ".").out

    assert "Only 1 of its 8 ranks" in out and "Found nothing" not in out
