"""Parts appear during a job and after it, and the job has no share in the work."""

import pathlib
import shutil
import signal

import psutil
import pytest

import otel_ml
from otel_ml._helper import compaction_child, compactions
from otel_ml._read.compaction import lease
from otel_ml._read.source import open_source
from support import is_gone, terminal, under_run, wait_for
from support.parts import globbed, parts_in, stored_points

DATA = pathlib.Path("otel-ml-data")
JOB = """
    import sys, otel_ml

    with otel_ml.init("e", "t", send_to=sys.argv[1:], capture=False, close_timeout_s=120) as ctx:
        ctx.report({"loss": 1}, step=0)
        ctx.flush(60)
        print("flushed")
        input()
        ctx.report({"loss": 2}, step=1)
    print("pyarrow" in sys.modules)
"""


def every(seconds):
    return {"OTEL_ML_COMPACT_INTERVAL_S": str(seconds)}


def helper_of(pid):
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if "_helper.main" in "".join(words) and str(pid) in words:
            return process


def wait_until_gone(process):
    wait_for(lambda: is_gone(process.pid), 280)


def test_parts_appear_during_the_job_and_after_it_here_and_on_s3(script, aws):
    job = script(JOB, f"s3://{aws.bucket}/runs", env=every(1))
    assert job.stdout.readline() == "flushed\n"
    helper = wait_for(lambda: helper_of(job.pid))
    wait_for(lambda: parts_in(DATA) and aws.keys("runs/experiment=e/columns/metrics/"), 200)
    assert not any("arrow" in one.path for one in helper.memory_maps())
    assert job.communicate("\n") == ("False\n", "")

    wait_until_gone(helper)
    assert [row[-1] for row in globbed(DATA)] == ["1.0", "2.0"]
    aws.requests.clear()
    assert stored_points(f"s3://{aws.bucket}/runs") == globbed(DATA)
    assert all("/columns/" in request.path for request in aws.calls("GetObject"))
    assert not list(DATA.rglob("lease*")) and not aws.keys("runs/experiment=e/columns/lease")


def test_a_killed_job_under_run_gets_parts_with_its_end(monkeypatch):
    monkeypatch.delenv("OTEL_ML_COMPACT_INTERVAL_S")
    source = "import os, otel_ml; c = otel_ml.init(); c.report({'a': 1}); c.flush(60); os.abort()"
    under_run.run(under_run.write(source), code=-signal.SIGABRT)

    wait_for(lambda: parts_in(DATA) and not list(DATA.rglob("lease*")), 200)
    assert ": 0 new records; " in terminal.run("compact").out
    assert under_run.trials("status") == [("failed",)]


def test_an_archive_that_the_script_deletes_does_not_come_back(script):
    job = script(JOB, env=every(300))
    assert job.stdout.readline() == "flushed\n"
    helper = wait_for(lambda: helper_of(job.pid))
    job.communicate("\n")
    helper.suspend()
    shutil.rmtree(DATA)
    helper.resume()

    wait_until_gone(helper)
    assert not DATA.exists()


@pytest.mark.parametrize("environment", [every(0), {**every(1), "RANK": "1", "WORLD_SIZE": "2"}])
def test_it_can_be_switched_off_and_other_ranks_do_not_ask(script, environment):
    job = script(JOB, env=environment)
    assert job.stdout.readline() == "flushed\n"
    assert helper_of(job.pid) is None


def test_a_bad_interval_names_its_variable(monkeypatch):
    monkeypatch.setenv("OTEL_ML_COMPACT_INTERVAL_S", "never")
    with pytest.raises(otel_ml.ConfigError, match="OTEL_ML_COMPACT_INTERVAL_S"):
        otel_ml.init()


def test_nothing_starts_where_memory_or_disk_is_short(monkeypatch):
    monkeypatch.setattr(compaction_child, "SPARE_MEMORY_BYTES", 0)
    monkeypatch.setattr(compaction_child, "SPARE_DISK_BYTES", 0)
    assert compaction_child._has_room(".")
    for name in ("SPARE_MEMORY_BYTES", "SPARE_DISK_BYTES"):
        with monkeypatch.context() as patch:
            patch.setattr(compaction_child, name, 2**60)
            assert not compaction_child._has_room(".")


def test_jobs_that_share_an_archive_share_one_last_compaction(monkeypatch):
    done = []
    monkeypatch.setattr(compactions, "AFTER_CLOSE_S", 0)
    monkeypatch.setattr(compactions, "TICK_S", 0.01)
    monkeypatch.setattr(compactions, "_compact", lambda archive, _: done.append(archive) or 0)
    schedule = compactions.Compactions(is_shipping=lambda: False)
    for user, archives in (("a", ["shared", "own"]), ("b", ["shared"])):
        schedule.begin(user, {"archives": archives, "experiment": "e", "interval_s": 1000})

    schedule.end("a")
    assert wait_for(lambda: done.copy()) == ["own"]
    schedule.end("b")
    wait_for(lambda: not schedule.is_busy)
    assert done == ["own", "shared"]


def test_a_last_compaction_tries_again_while_another_job_has_the_lease(monkeypatch):
    codes = [compactions.TAKEN, compactions.TAKEN, 0, "never"]
    for name, value in {"AFTER_CLOSE_S": 0, "TICK_S": 0.01, "RETRIES_S": (0, 0, 0)}.items():
        monkeypatch.setattr(compactions, name, value)
    monkeypatch.setattr(compactions, "_compact", lambda *_: codes.pop(0))
    schedule = compactions.Compactions(is_shipping=lambda: False)
    schedule.begin("a", {"archives": ["shared"], "experiment": "e", "interval_s": 1000})

    schedule.end("a")
    wait_for(lambda: not schedule.is_busy)
    assert codes == ["never"]


@pytest.mark.parametrize(("seconds", "is_free"), [(600, False), (-1, True)])
def test_a_lease_holds_until_it_runs_out(monkeypatch, seconds, is_free):
    monkeypatch.setattr(lease, "SETTLE_S", 0)
    storage = open_source(".").storage
    with lease.lease(storage, "", seconds) as first, lease.lease(storage, "", 600) as second:
        assert (first, second) == (True, is_free)
    assert not list(pathlib.Path().rglob("lease*"))
