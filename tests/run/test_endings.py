"""What is left of a rank that hangs, crashes or is killed."""

import os
import pathlib
import signal
import subprocess
import sys
import time

import pytest

from otel_ml._helper import endings, messages, served
from otel_ml._helper.messages import HelperFolder
from support import terminal, wait_for
from support.aws import aws  # noqa: F401
from support.under_run import exits, kill_everything, lines, rows, run, started, trials, write

FOUR_FATES = """
    import ctypes, os, signal, threading, time

    def wait_for_lock():
        lock = threading.Lock()
        lock.acquire()
        lock.acquire()

    def hold_the_gil():
        ctypes.PyDLL(None).sleep(600)
        print("The call was cut short.")

    def read_address_zero():
        ctypes.CDLL(None).write(2, b"native last words", 17)
        ctypes.string_at(0)

    def be_killed():
        os.kill(os.getpid(), signal.SIGKILL)

    rank = int(os.environ["RANK"])
    print("last line of", rank)
    [wait_for_lock, hold_the_gil, read_address_zero, be_killed][rank]()
"""


def functions(archive=None, **where):
    return {
        row["code"].split()[-1] for row in rows("stacks", archive=archive, **where) if row["code"]
    }


def test_each_fate_leaves_its_stack_or_last_lines_though_the_whole_job_is_killed():
    job = " ".join(write(FOUR_FATES))
    launch = f"ulimit -c 0; for r in 0 1 2 3; do RANK=$r WORLD_SIZE=4 {job} & done; wait"
    with started(["bash", "-c", launch]) as running:
        wait_for(lambda: functions(rank=0, kind="stall") and functions(rank=1, kind="gil"))
        wait_for(lambda: len(exits()) == 2)
        kill_everything(running)

    assert functions(rank=0, kind="stall") == {"wait_for_lock"}
    assert functions(rank=1, kind="gil") == {"hold_the_gil"}
    assert functions(rank=2, kind="crash") == {"read_address_zero"}
    assert [sorted(lines(rank=rank)) for rank in range(4)] == [
        ["last line of 0"],
        ["last line of 1"],
        ["last line of 2", "native last words"],
        ["last line of 3"],
    ]
    assert [row["status"] for row in rows("attempts")][:2] == ["lost", "lost"]


def test_a_python_launcher_tells_how_each_rank_ended():
    write("""
        import os, signal, sys
        rank = int(os.environ["RANK"])
        if rank == 1:
            raise SystemExit(3)
        if rank == 2:
            os._exit(4)
        if rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 4:
            raise KeyError("shard")
    """)
    launcher = """
        import os, subprocess, sys
        for rank in range(5):
            os.environ.update(RANK=str(rank), WORLD_SIZE="5")
            subprocess.run([sys.executable, "job.py"])
    """

    run(write(launcher, "launcher.py"))

    ended = {rank: (one["code"], one["signal"]) for rank, one in exits().items()}
    assert [ended[rank] for rank in range(5)] == [
        (0, None),
        (3, None),
        (4, None),
        (None, "SIGKILL"),
        (1, None),
    ]
    assert [(row["status"], row["error"]) for row in rows("attempts")] == [
        ("finished", None),
        ("failed", "exit code 3"),
        ("failed", "exit code 4"),
        ("failed", "killed by SIGKILL"),
        ("failed", "KeyError: 'shard'"),
    ]
    assert lines(rank=4)[-1] == "KeyError: 'shard'"


def test_all_of_a_killed_rank_is_at_the_destination_when_run_returns(aws):  # noqa: F811
    archive = f"s3://{aws.bucket}/runs"
    job = write("""
        import os, otel_ml
        ctx = otel_ml.init()
        ctx.report({"loss": 1.0})
        ctx._session.wait_for_disk(60)
        print("about to die")
        os.kill(os.getpid(), 9)
    """)

    run(job, "--send-to", archive, code=-signal.SIGKILL)

    assert trials("status", "error", archive=archive) == [("failed", "killed by SIGKILL")]
    assert lines(archive=archive, rank=0) == ["about to die"]
    assert len(rows("metrics", archive=archive)) == 1


def test_a_plain_init_has_its_stack_taken_and_sent_while_the_gil_is_held(script, receiver):
    source = """
        import ctypes, otel_ml, sys
        def tokenize_é():
            ctypes.PyDLL(None).sleep(600)
        with otel_ml.init(send_to=sys.argv[1]) as ctx:
            print("not captured", flush=True)
            tokenize_é()
    """
    child = script(source, receiver.url)

    assert wait_for(lambda: functions("received", kind="gil")) == {"tokenize_é"}
    assert child.poll() is None
    assert lines() == []


def test_init_can_ask_for_the_console_and_gives_it_back(script):
    source = """
        import os, otel_ml
        before = os.fstat(1)
        print("before")
        with otel_ml.init(trial="outer", capture="console") as ctx:
            os.system("echo from a child")
            for name in ("a", "b"):
                with ctx.trial(name):
                    print("in", name)
            print("unfinished", end="")
        print(" after", os.path.samestat(before, os.fstat(1)))
    """

    out, err = script(source).communicate()

    assert (out, err) == ("before\nfrom a child\nin a\nin b\nunfinished after True\n", "")
    assert [(row["trial"], row["message"]) for row in rows("logs")] == [
        ("outer", "from a child"),
        ("a", "in a"),
        ("b", "in b"),
        ("outer", "unfinished"),
    ]


def test_what_is_switched_off_is_not_stored():
    run(write("import time; print('private'); time.sleep(0.3)"), "--capture", "-console,-stacks")

    assert lines() == rows("stacks", kind="sample") == []
    assert exits()[0]["code"] == 0


@pytest.mark.parametrize(
    ("group", "counter"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.events"),
        ("4:cpu,memory:/docker/abc\n0::/", "memory/memory.oom_control"),
    ],
)
def test_each_kill_that_the_system_counts_explains_one_death(tmp_path, group, counter):
    for path, text in {"proc/7/cgroup": group, f"sys/fs/cgroup/{counter}": "oom_kill 2\n"}.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    kills = endings.memory_kills_of(7, tmp_path)
    assert not kills.claim()

    (tmp_path / "sys/fs/cgroup" / counter).write_text("oom_kill_disable 0\noom_kill 3\n")

    assert [kills.claim(), kills.claim()] == [True, False]


def test_an_exit_code_is_read_before_the_parent_collects_it(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", "input(); exit(9)"], stdin=subprocess.PIPE
    ) as child:
        handle = endings.ProcessHandle(child.pid)
        assert not handle.has_ended
        os.write(child.stdin.fileno(), b"\n")
        wait_for(lambda: handle.has_ended)

        assert handle.returncode(HelperFolder(pathlib.Path(tmp_path)), exited=False) == 9
        handle.close()


def test_a_kill_just_after_a_trial_has_ended_does_not_leave_it_lost():
    """As when torchrun ends a rank that is closing because its peer has died."""
    job = write("""
        import contextlib, os, signal, otel_ml
        def fail(trial):
            with contextlib.suppress(ZeroDivisionError), trial:
                1 / 0
        ctx = otel_ml.init(trial="outer")
        stored, queued, done = map(ctx.trial, ["stored", "queued", "done"])
        print("a line\\n" * 100, flush=True)
        fail(stored)
        ctx.flush(120)
        fail(queued)
        done.close()
        os.kill(os.getpid(), signal.SIGTERM)
    """)

    run(job, code=-signal.SIGTERM)

    failed = ("failed", "ZeroDivisionError: division by zero")
    found = {name: (status, error) for name, status, error in trials("trial", "status", "error")}
    assert found == {
        "outer": ("stopped", None),
        "stored": failed,
        "queued": failed,
        "done": ("finished", None),
    }
    assert "in fail" in terminal.run("show", "stored").out  # Only its own end has the traceback.


def test_an_end_has_the_time_that_it_happened_however_late_the_helper_turns_to_it(
    tmp_path, script, monkeypatch
):
    ends = []
    monkeypatch.setattr(served.Witness, "wants", lambda *_: True)
    monkeypatch.setattr(served.Witness, "exit", lambda _, time_ns, status: ends.append(time_ns))
    with messages.new_socket() as listener:
        listener.bind("line")
        listener.listen()
        child = script("""
            from otel_ml._helper import messages
            line = messages.new_socket()
            line.connect("line")
            input()
        """)
        process = served.ServedProcess(listener.accept()[0], HelperFolder(tmp_path))
    killed_ns = time.time_ns()
    child.kill()
    wait_for(lambda: process._hang_up.time_ns)
    turned_to_it_ns = time.time_ns()

    process.run()

    assert killed_ns < ends[0] < turned_to_it_ns


def test_show_tells_the_commands_end_from_those_of_its_ranks():
    job = " ".join(write("import otel_ml; otel_ml.init().close()"))

    run(["sh", "-c", f"{job}; exit 3"], "--directory", "data", code=3)

    shown = [" ".join(line.split()) for line in terminal.run("show", "data").out.splitlines()]
    ends = [line.partition(" 20")[0] for line in shown if " exit code " in line]
    assert ends[-2:] == ["- no rank exit code 3", "1 0 exit code 0"]
