"""A command under `otel-ml run` gets and gives what it would without it."""

import fcntl
import os
import pathlib
import signal
import struct
import subprocess
import sys
import termios
import venv

import pytest

from support import terminal, wait_for
from support.under_run import RUN, exits, helper_of, lines, run, started, trials, write


def test_input_output_and_files_pass_through_any_command():
    data = bytes(range(256)) * 20_000
    with open("extra", "wb") as extra:
        command = ["bash", "-c", f"cat; echo oops >&2; echo more >&{extra.fileno()}; exit 7"]
        done = run(command, code=7, input=data, text=False, pass_fds=[extra.fileno()])

    assert (done.stdout, done.stderr) == (data, b"oops\n")
    assert pathlib.Path("extra").read_text() == "more\n"
    assert trials("status", "ranks", "error") == [("failed", 1, "exit code 7")]
    assert lines(rank=0, stream="stderr") == ["oops"]


def test_streams_that_share_a_file_keep_their_order():
    job = write("""
        import os, sys
        for n in range(500):
            os.write(1 + n % 2, b"%d\\n" % n)
        print("buffered"); print("first", file=sys.stderr)
    """)
    command = ["sh", "-c", f"echo before; {' '.join(job)}; echo after"]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    bare = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, env=env)

    with open("log", "w") as log:
        run(command, stdout=log, stderr=subprocess.STDOUT, env=env)

    assert pathlib.Path("log").read_text() == bare
    assert lines(rank=0) == bare.split()[1:-1]
    assert lines(rank=None) == ["before", "after"]


def test_a_file_is_whole_when_the_script_that_wrote_it_has_ended():
    job = " ".join(write("print('x' * 3_000_000)"))

    done = run(["sh", "-c", f"{job} > out; wc -c < out; {job} > out; wc -c < out"])

    assert done.stdout.split() == ["3000001", "3000001"]


def test_a_terminal_stays_a_terminal():
    job = write("""
        import os, sys
        print(sys.stdin.isatty(), sys.stdout.isatty(), sys.stderr.isatty(), *os.get_terminal_size())
        print("\\x1b[31mred\\x1b[0m", input())
    """)
    screen, device = os.openpty()
    fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", 33, 111, 0, 0))
    shown = b""
    with started(job, stdin=device, stdout=device, stderr=device) as running:
        os.close(device)
        while b"\n" not in shown:
            shown += os.read(screen, 1000)
        os.write(screen, b"typed\n")
        assert running.wait() == 0
        while not shown.endswith(b"m typed\r\n"):
            shown += os.read(screen, 1000)
    os.close(screen)

    assert shown == b"True True True 111 33\r\ntyped\r\n\x1b[31mred\x1b[0m typed\r\n"
    assert lines() == ["True True True 111 33", "red typed"]


def test_a_reader_that_leaves_breaks_the_pipe():
    with started(["yes"]) as job:
        job.stdout.readline()
        job.stdout.close()

        assert job.wait() == -signal.SIGPIPE


# A handler that printed could cut into the last print, or be put off by a read that has just begun.
COUNTS_SIGNALS = """
    import os, select, signal, sys
    heard, tell = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(tell)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    print("ready", flush=True)
    while heard in select.select([heard, sys.stdin], [], [])[0]:
        print(os.read(heard, 1)[0], flush=True)
"""


def test_a_signal_arrives_once_whether_it_is_sent_to_us_or_to_the_group():
    with started(write(COUNTS_SIGNALS)) as job:
        job.stdout.readline()
        for send in (os.killpg, os.kill):
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                send(job.pid, number)
                assert job.stdout.readline() == f"{number}\n"
            # Until `run` has taken a signal, the kernel would merge another of its kind with it.
            os.kill(job.pid, signal.SIGUSR2)
            assert job.stdout.readline() == f"{signal.SIGUSR2}\n"

        assert job.communicate("\n") == ("", "")
        assert job.returncode == 0


def test_death_by_a_signal_is_passed_back():
    with started(write("import time; print('ready', flush=True); time.sleep(600)")) as job:
        job.stdout.readline()
        job.terminate()

        assert job.wait() == -signal.SIGTERM
    assert trials("status", "error") == [("stopped", None)]
    assert exits()[0]["signal"] == "SIGTERM"


def test_an_ignored_signal_stays_ignored():
    job = write("import signal; print(signal.getsignal(signal.SIGHUP).name)")

    assert subprocess.check_output(["nohup", *RUN, *job], text=True) == "SIG_IGN\n"


def test_options_after_the_commands_name_are_the_commands():
    assert subprocess.check_output([*RUN, "printf", "%s", "-e", "--help"]) == b"-e--help"


def test_a_command_that_cannot_start_exits_as_in_a_shell():
    assert "cannot run 'no-such-program'" in run(["no-such-program"], code=127).stderr
    assert trials("status") == [("failed",)]


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ((), "Say what to run"),
        (("--capture", "stack", "touch", "ran"), "Choose among stacks"),
        (("--params", "lr=1", "touch", "ran"), "JSON object"),
    ],
)
def test_wrong_use_names_the_fix(options, fix, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))

    assert fix in terminal.run("run", *options, code=2).err
    assert not os.path.exists("ran")


@pytest.mark.parametrize("option", [("--send-to", "ftp://x"), ("--alarms", "missing.toml")])
def test_a_bad_setting_is_refused_before_the_command_starts(option):
    assert option[1] in run(["touch", "ran"], *option, code=2).stderr
    assert not os.path.exists("ran")


PRINTS_MUCH = """
    import sys
    print("ready", flush=True)
    sys.stdin.readline()
    for n in range(300_000):
        print(n)
"""


@pytest.mark.parametrize("victim", ["helper", "stopped helper", "run"])
def test_the_job_and_its_output_outlive_our_processes(victim):
    with started(write(PRINTS_MUCH)) as job:
        job.stdout.readline()
        helper = helper_of(job.pid)
        {"helper": helper.kill, "stopped helper": helper.suspend, "run": job.kill}[victim]()
        job.stdin.write("\n")
        job.stdin.flush()
        printed = [job.stdout.readline() for _ in range(300_000)]

        assert printed == [f"{n}\n" for n in range(300_000)]
        assert job.wait() == (-signal.SIGKILL if victim == "run" else 0)
        assert job.stdout.read() == ""
    assert trials("status") == [("finished",)]


def test_the_helper_and_its_folder_go_with_the_job():
    with started(["cat"]) as job:
        helper = wait_for(lambda: helper_of(job.pid))
        folder = pathlib.Path(helper.cmdline()[4])
        job.communicate("")

    wait_for(lambda: not folder.exists() and not helper_of(job.pid))


def test_the_users_sitecustomize_and_path_are_kept(monkeypatch):
    os.mkdir("theirs")
    pathlib.Path("theirs/sitecustomize.py").write_text("mark = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("theirs"), prepend=os.pathsep)
    job = write("import sys, sitecustomize; print(sitecustomize.mark, sys.path)")

    assert run(job).stdout == subprocess.check_output(job, text=True)


def test_a_python_without_otel_ml_runs_and_is_named(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create("bare")

    done = run(["bare/bin/python", "-c", "print('hello')"])

    assert done.stdout == "hello\n"
    assert "cannot import otel_ml" in done.stderr
    assert lines(rank=0)[0] == "hello"


def test_installing_us_hooks_nothing():
    job = write("import sys; print([name for name in sys.modules if 'otel_ml.' in name])")

    assert subprocess.check_output(job, text=True) == "[]\n"


def test_the_off_switch_only_runs_the_command(monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")

    done = run([sys.executable, "-c", "print('hello')"])

    assert (done.stdout, done.stderr, os.listdir()) == ("hello\n", "", [])


def test_a_script_can_treat_its_output_as_the_file_that_it_is():
    job = write("""
        import io, os, sys
        sys.stdout.reconfigure(encoding="utf-8")
        out = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8")
        print("é", file=out, flush=True)
        os.fsync(sys.stdout.fileno())
    """)

    run(["sh", "-c", f"{' '.join(job)} > log"])

    assert pathlib.Path("log").read_bytes() == "é\n".encode()


def test_a_full_disk_under_the_log_does_not_kill_the_job():
    with open("/dev/full", "w") as full:
        run(["sh", "-c", "for n in 1 2 3; do echo $n; sleep 0.2; done"], stdout=full)

    assert lines() == ["1", "2", "3"]


def test_closed_streams_and_a_script_with_no_first_line():
    pathlib.Path("job").write_text("echo ran >&2; exit 4")
    os.chmod("job", 0o755)

    done = subprocess.run(["sh", "-c", '"$@" <&- >&-', "sh", *RUN, "./job"], capture_output=True)

    assert (done.returncode, done.stderr, lines()) == (4, b"ran\n", ["ran"])


def test_the_script_keeps_its_say_over_temporary_files_and_signals(tmp_path, monkeypatch):
    (tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / ("long" * 30)))
    job = write("""
        import os, signal, tempfile, time
        os.environ["TMPDIR"] = os.getcwd()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.3)
        print(tempfile.gettempdir(), signal.sigwait([signal.SIGUSR1]).name)
    """)

    assert run(job).stderr == ""
    assert lines(rank=0) == [f"{tmp_path} SIGUSR1"]


def test_no_library_that_reads_its_settings_once_is_loaded_before_the_script():
    job = write("""
        import sys
        print({"boto3", "grpc", "jax", "numpy", "pyarrow", "ray", "torch"} & sys.modules.keys())
    """)

    assert run(job).stdout == "set()\n"


def test_a_plain_init_gives_no_child_to_a_process_that_adopts_orphans(script):
    source = """
        import ctypes, otel_ml, psutil
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
        with otel_ml.init(capture="stacks"):
            print(psutil.Process().children())
    """

    assert script(source).communicate() == ("[]\n", "")
