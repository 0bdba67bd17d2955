"""`stats()`, the closing message, `sync` and the archive's health say what is true now."""

import pathlib
import shlex
import signal
import socket
import subprocess
import sys
import threading

import pytest

import otel_ml
from otel_ml._record import journal
from support import terminal, wait_for
from support.accounts import last_health, points, report

QUIET = {"sample_interval_s": 0, "close_timeout_s": 120}
HERE = "otel-ml-data"
WELL = {"waiting_bytes": 0, "rejected": 0, "error": None}


@pytest.fixture
def silent():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


def shown_health(archive=HERE):
    return terminal.run("show", archive, "t", "--json").json()["health"]


def command_in(text):
    return shlex.split(text.rpartition("run: otel-ml")[2].splitlines()[0])


def test_a_healthy_run_leaves_nothing_waiting_in_either_archive(receiver, said):
    with otel_ml.init("e", "t", send_to=receiver.url, **QUIET) as ctx:
        report(ctx, range(100))

    for archive in (HERE, receiver.folder):
        assert shown_health(archive)["destinations"] == {receiver.url: WELL}
    assert not said("closed with trouble")
    assert "sent 0 B" in terminal.run("sync", HERE, "--send-to", receiver.url).out


def test_an_outage_that_ends_before_the_job_does_is_recorded_as_over(receiver):
    receiver.otherwise = 503
    with otel_ml.init("e", "t", send_to=receiver.url, **QUIET) as ctx:
        wait_for(last_health)
        receiver.otherwise = 200
        report(ctx, range(100))

    for health in (shown_health(), shown_health(receiver.folder)):
        assert health["destinations"] == {receiver.url: WELL}
        assert [error[:21] for error in health["errors"]] == ["Earlier, and over now"]


def test_the_error_is_the_latest_one(receiver):
    receiver.replies, receiver.otherwise = [503], 429
    with otel_ml.init(send_to=receiver.url, close_timeout_s=0) as ctx:
        wait_for(lambda: "HTTP 429 for /v1/logs" in "".join(ctx.stats()["errors"]))


@pytest.fixture
def after_an_outage(receiver, said):
    receiver.otherwise = 401
    with otel_ml.init("e", "t", send_to=receiver.url, **QUIET) as ctx:
        report(ctx, range(100))
        ctx.report({"x" * 5000: 1})
    state = shown_health()["destinations"][receiver.url]
    assert state["waiting_bytes"] > 8000 and "HTTP 401" in state["error"]
    receiver.otherwise = 200
    return command_in(said("closed with trouble")[0])


def test_an_outage_that_sync_has_made_good_is_recorded_as_over(receiver, after_an_outage):
    terminal.run(*after_an_outage)

    for health in (shown_health(), shown_health(receiver.folder)):
        assert health["destinations"] == {receiver.url: WELL}
        assert [error[:21] for error in health["errors"]] == ["Earlier, and over now"]
        assert health["dropped"] == {"bad_name": 1}
    reports = otel_ml.read().events("otel_ml.health").num_rows
    assert "sent 0 B" in terminal.run(*after_an_outage).out
    terminal.run(*after_an_outage, "--from-start")
    assert otel_ml.read().events("otel_ml.health").num_rows == reports


def test_so_is_one_that_a_sidecar_has_made_good(receiver, after_an_outage):
    sidecar = subprocess.Popen([sys.executable, "-m", "otel_ml", *after_an_outage, "--follow"])
    try:
        wait_for(lambda: len(points(receiver.folder)) == 1000)
    finally:
        sidecar.terminate()
        sidecar.wait()

    assert shown_health()["destinations"] == {receiver.url: WELL}


@pytest.mark.parametrize(("status", "key"), [(400, "rejected"), (401, "error"), (503, "error")])
def test_a_refusal_is_on_disk_without_waiting_for_a_heartbeat(receiver, script, status, key):
    receiver.otherwise = lambda signal, _: status if signal == "logs" else 200
    child = script(f"""
        import otel_ml, time
        from otel_ml._record import pulse
        pulse.HEARTBEAT_S = 3600
        otel_ml.init("e", "t", send_to={receiver.url!r}).report({{"loss": 1}})
        time.sleep(3600)
    """)
    wait_for(lambda: receiver.requests and last_health())
    child.kill()
    child.wait()

    assert shown_health()["destinations"][receiver.url][key]


def test_a_disk_or_quota_that_has_room_again_is_said_to(receiver, monkeypatch):
    monkeypatch.setattr("otel_ml._record.quota.LONGEST_WAIT_S", 0)
    receiver.otherwise = 401
    with otel_ml.init(max_disk_mb=0.1, send_to=receiver.url, **QUIET) as ctx:
        for first in range(0, 3000, 1000):
            report(ctx, range(first, first + 1000))
            ctx.flush(60)
        receiver.otherwise = 200
        assert ctx.flush(60)
        report(ctx, [3000])

    stats = ctx.stats()
    assert [error[:21] for error in stats["errors"]] == ["Earlier, and over now"] * 2
    assert len(points(receiver.folder)) + stats["dropped"]["quota"] == 30_010


@pytest.mark.parametrize("rejected_by", ["the job", "sync"])
def test_sync_says_what_was_rejected_until_it_is_sent_again(receiver, rejected_by):
    receiver.replies = [400]
    to = [receiver.url] if rejected_by == "the job" else []
    with otel_ml.init("e", "t", send_to=to, **QUIET) as ctx:
        report(ctx, range(10))

    for _ in range(2):
        outcome = terminal.run("sync", HERE, "--send-to", receiver.url, code=1)
        rejected = shown_health()["destinations"][receiver.url]["rejected"]
        assert rejected > 0 and f"0 B waiting, {rejected} rejected" in outcome.out
    terminal.run(*command_in(outcome.err))

    assert len(points(receiver.folder)) == 100
    assert " 0 rejected" in terminal.run("sync", HERE, "--send-to", receiver.url).out
    assert shown_health()["destinations"] == {receiver.url: WELL}


def test_close_names_only_the_silent_destination(receiver, silent, said):
    with otel_ml.init("e", "t", send_to=[silent, receiver.url], close_timeout_s=4) as ctx:
        report(ctx, range(100))
        wait_for(lambda: len(points(receiver.folder)) == 1000)

    (message,) = said("closed with trouble")
    assert f"was not sent to {silent}" in message and receiver.url not in message
    assert len(said("waiting up to")) == len(set(said("waiting up to")))
    assert ctx.stats()["destinations"][receiver.url]["waiting_bytes"] == 0
    states = shown_health()["destinations"]
    assert states[receiver.url] == WELL
    assert states[silent]["waiting_bytes"] > 8000 and states[silent]["error"]


def test_close_owns_up_to_one_span_that_a_backend_for_logs_would_not_take(receiver, said):
    receiver.otherwise = lambda signal, _: 404 if signal == "traces" else 200
    with otel_ml.init("e", "t", send_to=receiver.url, **QUIET) as ctx:
        pass

    (spans,) = pathlib.Path(HERE).rglob("traces_*")
    waiting = ctx.stats()["destinations"][receiver.url]["waiting_bytes"]
    assert waiting == pytest.approx(spans.stat().st_size, abs=20)  # Less gzip's closing bytes.
    assert f"was not sent to {receiver.url}" in said("closed with trouble")[0]


def test_a_close_with_no_time_says_that_the_last_reports_are_unsent(receiver, said):
    with otel_ml.init("e", "t", send_to=receiver.url, close_timeout_s=0) as ctx:
        assert ctx.flush(60)
        receiver.otherwise = "hang"
        report(ctx, range(100))

    assert f"--send-to {receiver.url}" in said("closed with trouble")[0]


INTERRUPTED = """
    import os, random, signal, sys, threading, otel_ml
    from otel_ml._record import journal

    # The disk is held until the signal has come, so that the reports are still queued by then.
    write, free = journal.Journal._write, threading.Event()
    def interrupt(*_):
        free.set()
        raise {raised}
    signal.signal(signal.SIGINT, interrupt)

    with otel_ml.init("e", "t", send_to={url!r}, close_timeout_s=3600) as ctx:
        with ctx.trial("fold"):
            pass
        if {queued}:
            journal.Journal._write = lambda *args: free.wait() and write(*args)
        for step in range(20_000):
            ctx.report({{"loss": random.random()}}, step=step)
        {last_line}
"""


@pytest.mark.parametrize(
    ("queued", "raised", "last_line", "status"),
    [
        (True, "KeyboardInterrupt", "pass", "stopped"),
        (False, "KeyboardInterrupt", "pass", "stopped"),
        (True, "SystemExit(143)", "pass", "stopped"),
        (True, "KeyboardInterrupt", "1 / 0", "failed"),
    ],
)
def test_ctrl_c_during_close_keeps_the_queue_and_says_how_to_send_it(
    script, silent, queued, raised, last_line, status
):
    source = INTERRUPTED.format(url=silent, queued=queued, raised=raised, last_line=last_line)
    child = script(source, env={"OTEL_EXPORTER_OTLP_TIMEOUT": "3600000"})
    awaited = "the disk" if queued else silent
    next(line for line in child.stderr if "waiting up to" in line and awaited in line)
    child.send_signal(signal.SIGINT)
    errors = child.stderr.read()

    assert child.wait() == (-signal.SIGINT if raised == "KeyboardInterrupt" else 143)
    assert len(points(HERE)) == 20_000
    trials = otel_ml.read().trials().to_pylist()
    assert {row["trial"]: row["status"] for row in trials} == {"t": status, "fold": "finished"}
    assert command_in(errors)[-2:] == ["--send-to", silent]
    assert last_health()["destinations"][silent]["waiting_bytes"] > 100_000


def test_drops_that_close_could_not_wait_for_reach_the_archives_health(monkeypatch):
    free, write = threading.Event(), journal.Journal._write
    with otel_ml.init(max_disk_mb=0.01, close_timeout_s=0, sample_interval_s=0) as ctx:
        monkeypatch.setattr(journal.Journal, "_write", lambda *args: free.wait() and write(*args))
        report(ctx, range(3000))
    free.set()
    wait_for(lambda: not any(one.name.startswith("otel_ml-") for one in threading.enumerate()))

    assert last_health()["dropped"] == ctx.stats()["dropped"] and ctx.stats()["dropped"]["quota"]


def test_handle_sigterm_covers_close(script, silent):
    source = f"""
        import otel_ml
        with otel_ml.init(send_to={silent!r}, close_timeout_s=3600, handle_sigterm=True) as ctx:
            ctx.report({{"loss": 1}})
    """
    child = script(source, env={"OTEL_EXPORTER_OTLP_TIMEOUT": "3600000"})
    next(line for line in child.stderr if "waiting up to" in line and silent in line)
    child.terminate()

    assert command_in(child.stderr.read())[-1] == silent and child.wait() == 143


def test_sync_replaces_an_old_error_with_its_own(receiver):
    receiver.otherwise = 503
    with otel_ml.init(send_to=receiver.url, close_timeout_s=0.5) as ctx:
        ctx.report({"loss": 1})
        wait_for(lambda: ctx.stats()["errors"])
    receiver.otherwise = 400

    terminal.run("sync", HERE, "--send-to", receiver.url, code=1)

    now = [error for error in last_health()["errors"] if "over now" not in error]
    assert any("rejected data" in error for error in now) and "HTTP 503" not in "".join(now)


def test_a_second_ctrl_c_does_not_wait_for_the_disk_and_counts_the_rest(script):
    child = script("""
        import threading, otel_ml
        from otel_ml._record import journal
        with otel_ml.init(close_timeout_s=3600) as ctx:
            journal.Journal._write = lambda *_: threading.Event().wait()
            for step in range(100):
                ctx.report({"loss": 1}, step=step)
            ctx._session._cut_short = lambda *args, go=ctx._session._cut_short: (
                print("interrupted") or go(*args)
            )
    """)
    assert "waiting up to" in child.stderr.readline()
    child.send_signal(signal.SIGINT)
    assert child.stdout.readline() == "interrupted\n"
    child.send_signal(signal.SIGINT)

    assert "Dropped: 100 (close_timeout)" in child.stderr.read()
    assert child.wait() == -signal.SIGINT
