"""In each, training goes on, and reported = read back + counted as dropped."""

import errno
import os
import random
import shutil
import subprocess
import sys
import threading
import time
import types

import pytest

import otel_ml
from otel_ml._api import context
from otel_ml._record import journal
from support import lacking, wait_for


def assert_accounted(ctx, archive=None):
    stats = ctx.stats()
    dropped = sum(n for reason, n in stats["dropped"].items() if reason != "other_records")
    assert stats["reported"] == otel_ml.read(archive).metrics().num_rows + dropped


def report(ctx, steps):
    chance = random.Random(0)
    for step in steps:
        ctx.report({f"m{n}": chance.random() for n in range(10)}, step=step)


@pytest.fixture
def disk(monkeypatch):
    """The journal's own `os`, whose `write` a test can replace."""
    fake = types.SimpleNamespace(**vars(os))
    monkeypatch.setattr(journal, "os", fake)
    return fake


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO])
def test_a_disk_that_refuses_and_recovers_loses_nothing(disk, said, code):
    chance = random.Random(code)

    def half_write(fd, data):
        os.write(fd, data[: chance.randrange(len(data))])
        raise OSError(code, os.strerror(code))

    with otel_ml.init() as ctx:
        for round_ in range(6):
            disk.write = half_write if round_ % 2 else os.write
            report(ctx, range(round_ * 50, round_ * 50 + 50))
            assert ctx.flush(60) == (round_ % 2 == 0)
        disk.write = os.write

    assert otel_ml.read().metrics("m0")["step"].to_pylist() == list(range(300))
    assert len(said("otel_ml: Cannot write")) == 1 and not ctx.stats()["dropped"]
    assert ctx.stats()["errors"][0].startswith("Earlier, and over now: Cannot write")


def test_after_a_quota_error_the_scripts_own_error_comes_out(disk, tmp_path, monkeypatch):
    def refuse(fd, data):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(journal, "UNWRITTEN_BYTES", 50_000)
    with pytest.raises(ZeroDivisionError), otel_ml.init(directory="chosen", strict=True) as ctx:
        report(ctx, range(10))
        ctx.flush(60)
        disk.write = refuse
        report(ctx, range(10, 5000))
        raise ZeroDivisionError

    assert ctx.stats()["dropped"]["disk_error"] == 49_900
    assert_accounted(ctx, "chosen")
    assert os.listdir(tmp_path) == ["chosen"]


def test_a_real_full_disk(tmp_path):
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    (tmp_path / "small").mkdir()
    mount = "mount -t tmpfs -o size=256k none small"
    if not shutil.which("unshare") or subprocess.run([*inside, mount]).returncode:
        lacking("mounting a small file system needs unshare and user namespaces")
    (tmp_path / "fill.py").write_text(
        "import random, otel_ml\n"
        "with otel_ml.init(directory='small', close_timeout_s=60) as ctx:\n"
        "    [ctx.report(dict(a=random.random())) for _ in range(100_000)]\n"
        "print(otel_ml.read('small').metrics().num_rows, ctx.stats()['dropped']['disk_error'])"
    )
    done = subprocess.run(
        [*inside, f"{mount} && {sys.executable} fill.py"], capture_output=True, text=True
    )

    kept, dropped = map(int, done.stdout.split())
    assert kept > 0 and 100_000 <= kept + dropped <= 100_000 + 4 * 4096
    assert "No space left" in done.stderr


def test_a_stalled_disk_holds_up_neither_the_loop_nor_the_exit(disk, said):
    stalled, release = threading.Event(), threading.Event()
    with otel_ml.init(queue_size=1000, close_timeout_s=2) as ctx:
        report(ctx, range(5))
        ctx.flush(60)
        disk.write = lambda fd, data: stalled.set() or (release.wait() and os.write(fd, data))
        report(ctx, [5])
        stalled.wait()
        report(ctx, range(6, 500))

    assert said("s for the disk") and ctx.stats()["dropped"]["close_timeout"] > 0
    assert_accounted(ctx)
    release.set()
    wait_for(lambda: "close_timeout" not in ctx.stats()["dropped"])
    assert_accounted(ctx)


def test_recording_goes_on_when_the_folder_is_deleted(column):
    with otel_ml.init(params={"lr": 1}, sample_interval_s=0) as ctx:
        report(ctx, range(10))
        ctx.flush(60)
        shutil.rmtree("otel-ml-data")
        report(ctx, range(10, 20))

    assert column("metrics", "step", "m0") == list(range(10, 20))
    assert (column("trials", "params"), column("trials", "status")) == (['{"lr": 1}'], ["finished"])
    assert ctx.stats()["dropped"] == {"journal_deleted": 100}


def folder_bytes():
    return sum(
        entry.stat().st_size for entry in otel_ml._base.settings.directory(None).rglob("*.gz")
    )


def test_at_the_quota_new_values_are_dropped_and_the_ending_kept(column):
    with otel_ml.init(max_disk_mb=0.1) as ctx:
        report(ctx, range(10_000))

    steps = column("metrics", "step", "m0")
    assert steps == list(range(len(steps))) and 100_000 < folder_bytes() < 300_000
    assert column("trials", "status") == ["finished"]
    assert_accounted(ctx)


def record_every_kind(ctx, times):
    for number in range(times):
        ctx.set_params({"note": f"{number} {os.urandom(500).hex()}"})
        with ctx.span(os.urandom(100).hex()):
            pass


def test_the_quota_holds_for_every_kind_of_record_and_the_last_params_are_kept(column):
    with otel_ml.init(max_disk_mb=0.1) as ctx:
        for _ in range(20):
            record_every_kind(ctx, 100)
            ctx.flush(60)

    assert folder_bytes() < 300_000 and ctx.stats()["dropped"]["other_records"] > 1000
    assert column("trials", "status") == ["finished"]
    assert '"note": "99 ' in column("trials", "params")[0]


def test_the_queue_limit_holds_for_every_kind_of_record_and_the_ending_is_kept(monkeypatch, column):
    write, free = journal.Journal._write, threading.Event()
    with otel_ml.init(queue_size=1000, sample_interval_s=0) as ctx:
        monkeypatch.setattr(journal.Journal, "_write", lambda *args: free.wait() and write(*args))
        try:
            ctx.report({"loss": 1})
            assert not ctx.flush(1)
            record_every_kind(ctx, 1000)
            assert len(ctx._inbox.items) <= 1000
        finally:
            free.set()

    assert ctx.stats()["dropped"]["other_records"] > 0
    assert column("trials", "status") == ["finished"]
    assert '"note": "999 ' in column("trials", "params")[0]


def test_at_the_quota_delivered_segments_make_room(receiver, column):
    with otel_ml.init(params={"lr": 1}, max_disk_mb=0.1, send_to=receiver.url, strict=True) as ctx:
        for first in range(0, 6000, 100):
            report(ctx, range(first, first + 100))
            ctx.flush(60)

    assert folder_bytes() < 150_000 and column("trials", "params") == ['{"lr": 1}']
    assert column("metrics", "step", "m0", archive=receiver.folder) == list(range(6000))


def test_order_holds_when_the_clock_steps_back(column, monkeypatch):
    with otel_ml.init() as ctx:
        for step in range(6):
            offset = 3600 * 10**9 * (step // 2)
            monkeypatch.setattr(context, "_now_ns", lambda back=offset: time.time_ns() - back)
            ctx.report({"a": step}, step=step)
            ctx.flush(60)

    assert column("metrics", "step") == list(range(6))
    assert (column("summary", "last"), column("trials", "step")) == ([5], [5])


@pytest.mark.parametrize("kills", [4, pytest.param(200, marks=pytest.mark.soak)])
def test_a_writer_killed_at_any_moment_leaves_a_prefix_with_all_it_flushed(script, kills):
    for seed in range(kills):
        child = script(f"""
            import itertools, random, otel_ml
            ctx = otel_ml.init(directory="d{seed}")
            for step in itertools.count():
                ctx.report({{"a": step, "noise": random.random()}}, step=step)
                if step == 500:
                    print(ctx.flush(60))
        """)
        assert child.stdout.readline() == "True\n"
        time.sleep(random.Random(seed).random() / 2)
        child.kill()
        child.wait()

        values = otel_ml.read(f"d{seed}").metrics("a")["value"].to_pylist()
        assert len(values) > 500 and values == list(range(len(values)))


def test_reports_reach_the_disk_without_a_flush(column):
    with otel_ml.init() as ctx:
        ctx.report({"a": 1})
        assert wait_for(lambda: column("metrics", "value")) == [1]
