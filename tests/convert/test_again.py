"""Importing twice adds nothing, and hides nothing."""

import os
import pathlib
import random
import shutil
import sys

import pytest

import otel_ml
from support.importing import (
    ARCHIVE,
    archive_bytes,
    columns,
    do_import,
    event_file,
    new_values,
    remarks,
    scalars,
    series,
    steps_by_attempt,
    trials,
    write,
)


def rows(steps):
    return "".join(f"{step},{step / 2}\n" for step in steps)


@pytest.fixture
def logs():
    event_file("logs/tb", scalars("loss", range(3)))
    write("logs/keras.csv", "epoch,loss\n" + rows(range(3)))
    write("logs/lines.jsonl", '{"step": 0, "loss": NaN}\n')
    write("logs/job.log", "step=0 loss=7\n")
    write("logs/params.json", '{"lr": NaN, "none": null, "empty": {}}')
    assert new_values(do_import("logs")) == 8


def grow(root):
    event_file(f"{root}/tb", scalars("loss", [3], since=3))
    write(f"{root}/keras.csv", rows([3]), "a")
    write(f"{root}/lines.jsonl", '{"step": 1, "loss": 1}\n', "a")
    write(f"{root}/job.log", "step=1 loss=6\n", "a")


def test_the_same_files_from_anywhere_write_no_byte(logs):
    before = archive_bytes()
    shutil.copytree("logs", "backup/other")
    shutil.copy("logs/keras.csv", "renamed.csv")
    os.utime("logs/keras.csv")

    for path in ("logs", "logs/tb", "logs/job.log", "backup", "renamed.csv"):
        assert new_values(do_import(path)) == 0
    shutil.move("logs", "moved")

    assert "imported before from another place" in remarks(do_import("moved"))
    assert archive_bytes() == before


@pytest.mark.parametrize("carry", [None, shutil.move, shutil.copytree])
def test_growth_adds_only_what_is_new(logs, carry):
    root = carry("logs", "elsewhere") if carry else "logs"
    grow(root)

    assert new_values(do_import(root)) == 4
    assert new_values(do_import(root)) == 0
    assert trials("experiment", "attempts", "status") == [("logs", 1, "finished")] * 4
    assert series("tb") == series("keras") == {"loss": [(step, step / 2) for step in range(4)]}
    assert dict(trials("trial", "duration_s"))["tb"] == 3


def test_a_restart_after_the_last_import_is_an_attempt(logs):
    write("logs/keras.csv", rows([1, 2]), "a")
    event_file("logs/tb", scalars("loss", [1, 2], since=60), began=60)

    do_import("logs")

    for trial in ("keras", "tb"):
        assert steps_by_attempt("loss", trial) == {1: [0, 1, 2], 2: [1, 2]}


def test_a_changed_file_is_a_new_attempt_even_with_its_old_size_and_time(logs):
    path = pathlib.Path("logs/keras.csv")
    stat = path.stat()
    path.write_text(path.read_text().replace("0.5", "0.7"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    assert "keras.csv: it contradicts what was imported" in remarks(do_import("logs"))
    assert new_values(do_import("logs")) == 0
    assert otel_ml.read(ARCHIVE).curves(trial="keras")["value"].to_pylist() == [0, 0.7, 1]
    assert steps_by_attempt("loss", "keras") == {1: [0, 1, 2], 2: [0, 1, 2]}


def test_a_row_that_was_read_half_written_is_superseded():
    write("h.csv", "step,acc,lr\n0,0,1\n1,0,2.5")
    do_import("h.csv")
    write("h.csv", "e-05\n2,0,3\n", "a")

    assert new_values(do_import("h.csv")) == 3
    assert do_import("h.csv")["notes"] == []
    assert new_values(do_import(shutil.copy("h.csv", "copy.csv"))) == 0
    assert otel_ml.read(ARCHIVE).curves("lr")["value"].to_pylist() == [1, 2.5e-05, 3]


def test_a_file_that_shrank_says_so(logs):
    write("logs/keras.csv", "epoch,loss\n" + rows([0]))

    assert "fewer values than were imported" in remarks(do_import("logs"))
    assert len(series("keras")["loss"]) == 3


def test_a_header_rewritten_with_more_columns_is_growth(logs):
    write("logs/keras.csv", "acc,epoch,loss\n,0,0\n,1,0.5\n,2,1\n0.9,2,\n")

    assert new_values(do_import("logs")) == 1


def test_a_run_that_took_anothers_place_is_told_apart(logs):
    shutil.move("logs/tb", "logs/tb_old")
    event_file("logs/tb", scalars("loss", [8, 9], since=500), began=500)

    assert new_values(do_import("logs")) == 2
    assert new_values(do_import("logs")) == 0
    assert steps_by_attempt("loss", "tb") == {1: [0, 1, 2]}
    assert steps_by_attempt("loss", "tb-2") == {1: [8, 9]}


def test_runs_with_the_same_seed_or_name_stay_apart():
    for name in ("a/logs/one", "a/logs/two"):
        write(f"{name}.csv", "epoch,loss\n" + rows(range(3)))
    write("b/logs/one.csv", "epoch,loss\n0,9\n")
    write("b/logs/longer.csv", "epoch,loss\n" + rows(range(5)))

    assert [new_values(do_import(path)) for path in ("a/logs", "b/logs") * 2] == [6, 6, 0, 0]
    assert sorted(trials("trial")) == [("longer",), ("one",), ("one-2",), ("two",)]


def test_another_experiment_gets_its_own_copy(logs):
    assert new_values(do_import("logs", "--experiment", "other")) == 8
    assert new_values(do_import("logs", "--experiment", "other")) == 0


def test_an_import_cut_off_at_any_byte_is_completed_by_the_next():
    write("logs/a.csv", "epoch,loss\n" + rows([*range(5000), *range(4000, 6000)]))
    write("logs/b.csv", "step,x,y,z\n" + "".join(f"{n},1,2,{n}\n" for n in range(3000)))
    event_file("logs/tb", scalars("loss", range(50)))
    event_file("logs/tb", scalars("loss", range(20, 70), since=99), began=99)

    def held():
        archive = otel_ml.read(ARCHIVE)
        points = columns(archive.metrics(), "trial", "attempt", "name", "step", "time", "value")
        return sorted(points), sorted(columns(archive.attempts(), "trial", "attempt", "status"))

    do_import("logs")
    whole = held()
    ((path, data),) = ((p, d) for p, d in archive_bytes().items() if p.name.startswith("logs"))
    for cut in (0, 300, *random.Random(8).sample(range(len(data)), 8), len(data) - 40):
        shutil.rmtree(ARCHIVE)
        write(path, data[:cut])

        do_import("logs")

        assert held() == whole, cut


def test_a_killed_import_is_completed_by_the_next(script):
    for number in range(30):
        write(f"logs/{number}.csv", "epoch,loss\n" + rows(range(5000)))
    child = script("""
        import os, signal
        from otel_ml._cli.app import main

        def write(fd, data, real=os.write, calls=[]):
            calls.append(real(fd, data))
            if len(calls) == 25:
                os.kill(os.getpid(), signal.SIGKILL)
            return calls[-1]

        os.write = write
        main(["import", "logs"])
    """)
    assert child.wait() == -9

    assert 0 < new_values(do_import("logs")) < 150_000
    assert otel_ml.read(ARCHIVE).summary()["count"].to_pylist() == [5000] * 30
    assert trials("status", "attempts") == [("finished", 1)] * 30


@pytest.mark.skipif(sys.platform == "win32", reason="needs setrlimit")
def test_a_full_disk_stops_the_import_and_the_next_completes_it(script):
    write("logs/a.csv", "epoch,loss\n" + rows(range(50_000)))
    child = script("""
        import resource
        from otel_ml._cli.app import main
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        main(["import", "logs"])
    """)

    assert "it goes on where it stopped" in child.communicate()[1]
    assert child.returncode == 1
    do_import("logs")
    assert steps_by_attempt("loss") == {1: list(range(50_000))}


@pytest.mark.skipif(sys.platform == "win32", reason="needs setrlimit")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("runs", [1000, pytest.param(10_000, marks=pytest.mark.soak)])
def test_many_more_runs_than_file_handles(script, runs):
    tiny = event_file("one", scalars("loss", range(2)))
    for number in range(runs):
        write(f"logs/{number}/{tiny.name}", tiny.read_bytes())
    source = """
        import resource, sys
        from otel_ml._cli.app import main
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        main(sys.argv[1:])
    """

    first = script(source, "import", "logs").communicate()[0]
    assert f"{runs:,} trials; {2 * runs:,} new" in first
    assert f"{runs:,} trials; 0 new" in script(source, "import", "logs").communicate()[0]
    assert f"{runs:,} finished" in script(source, "ls").communicate()[0]
