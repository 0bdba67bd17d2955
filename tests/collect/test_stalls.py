"""The stacks of all threads when steps stop."""

import pathlib
import pickle
import sys
import types

import pytest

import otel_ml
from otel_ml._collect.stacks import collector, stalls
from otel_ml._collect.stacks.collectives import latest_collectives
from otel_ml._record.session import Options, Session
from support import wait_for
from support.stacks import rows, stack_at

JOB = """
import sys, threading, time
import otel_ml

def fetch_shard():
    lock.acquire()

def beat():
    while True:
        time.sleep(60)

lock = threading.Lock()
lock.acquire()
threading.Thread(target=beat, name="beat", daemon=True).start()
ctx = otel_ml.init(trial=sys.argv[1])
for step in range(int(sys.argv[1])):
    ctx.report({"loss": 1.0}, step=step)
fetch_shard()
"""


def test_a_job_that_hangs_and_is_killed_leaves_the_stack_of_each_thread(script):
    pathlib.Path("otel-ml-data").mkdir()
    jobs = [script(JOB, steps) for steps in (0, 3)]
    wait_for(lambda: len({row["trial"] for row in rows("stall")}) == 2, pause_s=0.2)
    for job in jobs:
        job.kill()
        job.wait()

    for number, (trial, step) in enumerate([("0", None), ("3", 3)]):
        dump = rows("stall", trial=trial)[:2]
        assert [(row["thread"], row["training"], row["step"], row["code"]) for row in dump] == [
            ("MainThread", True, step, f"script_{number}.py:6 in fetch_shard"),
            ("beat", False, step, f"script_{number}.py:10 in beat"),
        ]
        assert rows("sample", trial=trial)[-1]["code"] == dump[0]["code"]
    assert {row["thread"] for row in rows("stall")} == {"MainThread", "beat"}
    assert otel_ml.read().events("otel_ml.collectives").num_rows == 0


def test_the_dump_is_on_disk_before_the_workers_are_asked_for_theirs(tmp_path, monkeypatch):
    monkeypatch.setattr(stalls, "STALL_S", 0.2)
    monkeypatch.setattr(collector, "DISK_WAIT_S", 60)
    found = []
    session = Session(Options("exp", tmp_path / "data", capture=frozenset({"stacks"})))
    session.add(collector.StackCollector(session, lambda: found.append(rows("stall", "data"))))
    run = session.writer.start_run("a")
    run.report({"loss": 1.0}, 4)
    session.collect(run.subject)
    wait_for(lambda: found)
    session.close()

    assert [row["step"] for row in found[0] if row["training"]] == [5]


def dumps(seconds, step_at, line_at=lambda now: 1, report_at=lambda now: 0):
    """When dumps come, for a job that is looked at twice a second."""
    watch = stalls.StallWatch(0.0, stalls.dump_allowance())
    return [
        now
        for now in (half / 2 for half in range(2 * seconds))
        if watch.is_due(
            now, step=step_at(now), reported_ns=report_at(now), stack=stack_at(line_at(now))
        )
    ]


def moving(now):
    return 2 * now


def test_a_hang_is_dumped_after_five_seconds_and_then_ever_more_rarely():
    assert dumps(1000, lambda now: int(min(now, 100))) == [105, 110, 120, 140, 180, 260, 420, 740]


def test_slow_steps_are_given_five_times_their_usual_length():
    found = dumps(1200, lambda now: int(min(now, 1000) // 20), moving)

    assert [now for now in found if now > 40] == [1100]


def test_without_steps_only_a_stack_that_stays_the_same_is_a_stall():
    assert dumps(115, lambda now: None, lambda now: moving(min(now, 100))) == [105, 110]


def test_reports_at_one_step_are_progress():
    assert dumps(100, lambda now: 7, moving, report_at=int) == []


def test_a_hang_late_in_a_long_evaluation_is_dumped_at_once():
    found = dumps(2100, lambda now: 7, lambda now: moving(min(now, 2000)))

    assert found == [5, 10, 20, 40, 80, 160, 320, 640, 1280, 2005]


def test_frequent_evaluations_neither_flood_the_archive_nor_hide_a_hang():
    def step_at(now):
        epoch, within = divmod(min(now, 3600), 12)
        return int(epoch * 100 + 2 * min(within, 4))

    found = dumps(3700, step_at, lambda now: moving(min(now, 3600)))

    assert len([now for now in found if now < 3600]) <= 68
    assert [now for now in found if 3600 < now <= 3665]


@pytest.fixture
def torch_with_nccl(monkeypatch):
    """Stands in for a CUDA build, with counters as in a dump from a real job."""

    def dump(includeCollectives, includeStackTraces, onlyActive):
        assert not includeCollectives, "this would query CUDA events"
        status = {"last_enqueued_collective": 84925, "last_completed_collective": 84919}
        return pickle.dumps({"pg_config": {"0": {}, "35": {}}, "pg_status": {"5": status}})

    class Group:
        def __init__(self, uid):
            self._get_backend = lambda device: types.SimpleNamespace(uid=uid)

    default, tensor = Group(0), Group(5)
    world = types.SimpleNamespace(
        pg_map={default: None, tensor: None},
        pg_names={default: "0", tensor: "35"},
        pg_group_ranks={default: {0: 0, 1: 1, 2: 2}, tensor: {1: 0, 2: 1}},
        pg_backend_config=dict.fromkeys([default, tensor], "cuda:nccl"),
    )
    native = types.SimpleNamespace(_distributed_c10d=types.SimpleNamespace(_dump_nccl_trace=dump))
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(_C=native, device=str))
    c10d = types.SimpleNamespace(_world=world)
    monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", c10d)
    return world


def test_of_nccl_only_the_counters_are_read(torch_with_nccl):
    same = {"backend": "nccl", "collectives": []}

    assert latest_collectives() == [
        {"group": "35", "ranks": [1, 2], "entered": 84925, "done": 84919, **same},
        {"group": "0", "ranks": [0, 1, 2], "entered": 0, "done": 0, **same},
    ]


def test_a_torch_that_does_not_fit_costs_one_warning(torch_with_nccl, monkeypatch, said):
    del torch_with_nccl.pg_backend_config
    monkeypatch.setattr(stalls, "STALL_S", 0.1)
    with otel_ml.init(capture="stacks") as ctx:
        ctx.report({"loss": 1.0})
        wait_for(lambda: len({row["time"] for row in rows("stall")}) >= 3)

    assert len(said("Collectives are not recorded")) == 1 and ctx.stats()["errors"] == []
