"""What a trial's attempts add up to."""

import json
import signal

import numpy as np
import pytest

import otel_ml
from support.simulation_archive import process
from support.terminal import run


def the_trial(archive=None):
    (row,) = otel_ml.read(archive).trials().to_pylist()
    return row | {"params": json.loads(row["params"])}


def train(steps, *, error=None, **settings):
    with otel_ml.init("e", "a", sample_interval_s=0, **settings) as ctx:
        for step in steps:
            ctx.report({"loss": 1 / (step + 1)}, step=step)
        if error:
            raise error


def test_torchrun_agents_that_count_restarts_apart_make_one_attempt(monkeypatch, column):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job-7")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for steps, counts in ((range(5), (0, 0)), (range(3, 9), (0, 1))):
        ranks = []
        for rank, count in enumerate(counts):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(count))
            ranks.append(otel_ml.init(trial="a", sample_interval_s=0))
        for ctx in ranks:
            for step in steps:
                ctx.report({"loss": ctx.rank}, step=step)
            ctx.close()

    assert (the_trial()["attempts"], the_trial()["ranks"]) == (2, 2)
    assert column("attempts", "rank") == [0, 1, 0, 1]
    assert column("curves", "step") == list(range(9))
    assert column("curves", "value") == [0] * 9


def test_a_resumed_attempt_comes_last_although_its_clock_is_behind(column):
    with process("data", "e", "node-0") as first:
        first.start("a", 0)
        first.series("loss", range(40), np.arange(40), np.ones(40))
        first.end(40, "failed", "OOM")
    with process("data", "e", "node-1", skew_s=-120) as second:
        second.start("a", 45)
        second.series("loss", range(30, 100), 46 + np.arange(70) / 10, np.zeros(70))
        second.end(54)

    trial = the_trial("data")

    assert (trial["status"], trial["step"], trial["error"]) == ("finished", 99, None)
    assert column("curves", "step", archive="data") == list(range(100))
    assert column("curves", "value", archive="data") == [1] * 30 + [0] * 70


@pytest.mark.parametrize("params", [None, {"lr": 0.1}])
def test_a_note_hides_nothing(params, column):
    with pytest.raises(MemoryError):
        train(range(5), error=MemoryError("no room"), params={"lr": 0.1})

    with otel_ml.init("e", "a", params) as ctx:
        ctx.set_params({"note": "the batch was too large"})

    trial = the_trial()
    assert (trial["status"], trial["error"]) == ("failed", "MemoryError: no room")
    assert (trial["attempts"], trial["step"]) == (1, 4)
    assert trial["params"] == {"lr": 0.1, "note": "the batch was too large"}
    assert column("curves", "step") == list(range(5))


def test_an_evaluation_at_step_0_supersedes_nothing(column):
    with otel_ml.init("e", "a") as ctx:
        for step in range(30):
            ctx.report({"loss": 1.0} | ({"val_loss": step} if step % 10 == 9 else {}), step=step)

    with otel_ml.init("e", "a") as ctx:
        ctx.report({"val_loss": 100, "test_loss": 200})

    assert (the_trial()["attempts"], the_trial()["step"]) == (1, 29)
    assert set(column("curves", "value", "val_loss")) == {9, 19, 29, 100}
    assert column("summary", "last", "val_loss", "test_loss") == [29, 200]


def test_a_name_that_is_used_again_is_announced_and_listed(said):
    train(range(5), params={"lr": 0.1, "depth": 2})
    train(range(5, 7), params={"lr": 0.1, "depth": 2})
    assert not said("exists")

    train(range(3), params={"lr": 0.01, "depth": 2})

    (warning,) = said("trial 'a' exists")
    assert "lr: 0.1 then, 0.01 now" in warning and "depth" not in warning
    assert "0.1→0.01" in run("ls").line("a")
    assert run("ls", "--json").json()[0]["changed_params"] == {"lr": [0.1, 0.01]}


RANK = """
    import sys, otel_ml

    def load_batch():
        raise ValueError("a bad shard")

    with otel_ml.init("e", "a", rank=int(sys.argv[1]), world_size=2) as ctx:
        ctx.report({"loss": 1})
        ctx.flush(60)
        print("ready")
        if input() == "own":
            load_batch()
        raise RuntimeError("[gloo] Connection closed by peer [127.0.0.1]:4711")
"""


@pytest.mark.parametrize("killed", [True, False])
def test_the_first_rank_to_go_comes_first(script, killed):
    first, second = script(RANK, 0), script(RANK, 1)
    assert first.stdout.readline() == second.stdout.readline() == "ready\n"
    if killed:
        second.kill()
        assert second.wait() == -signal.SIGKILL
    first.communicate("echo\n")  # An echo can be recorded before its cause.
    if not killed:
        second.communicate("own\n")

    shown = " ".join(run("show", "a").out.split())

    assert the_trial()["status"] == "failed"
    assert [one["rank"] for one in run("show", "a", "--json").json()["failures"]] == [1, 0]
    if killed:
        assert the_trial()["error"].startswith("Rank 1 on ")
        assert shown.index("Rank 1") < shown.index("Connection closed")
    else:
        assert the_trial()["error"] == "ValueError: a bad shard"
        assert shown.index("in load_batch") < shown.index("Connection closed")

    train(range(3))  # The cause is still first once a restart has ended well.
    shown = " ".join(run("show", "a").out.split())
    failures = run("show", "a", "--json").json()["failures"]

    assert the_trial()["status"] == "finished"
    assert [(one["attempt"], one["rank"]) for one in failures] == [(1, 1), (1, 0)]
    assert shown.index("1 1 lost" if killed else "a bad shard") < shown.index("Connection closed")


def test_the_trial_exists_when_init_returns(script):
    job = script("""
        import ctypes, otel_ml
        otel_ml.init("e", "a", {"lr": 0.1})
        libc = ctypes.PyDLL(None)  # Its calls keep the GIL.
        libc.write(1, b"ready\\n", 6)
        libc.pause()
    """)
    assert job.stdout.readline() == "ready\n"

    assert (the_trial()["status"], the_trial()["params"]) == ("running", {"lr": 0.1})
