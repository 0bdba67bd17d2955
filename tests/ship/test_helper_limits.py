"""Jobs that a helper cannot serve as it serves the others, and helpers that must not be trusted."""

import concurrent.futures
import os
import signal
import threading
import time

import pytest

import otel_ml
from otel_ml._helper import messages, shipping
from support import wait_for
from support.accounts import points, report
from support.aws import aws
from support.otlp import HttpReceiver

__all__ = ["aws"]

QUIET = {"sample_interval_s": 0, "close_timeout_s": 120}


@pytest.mark.parametrize(
    "oddity",
    [
        "sys.path.append(os.environ.get('NOT_SET'))",
        "sys.executable = None",
        "sys.frozen = True; del signal.SIGCONT",  # As on Windows.
    ],
)
def test_an_odd_interpreter_still_sends(script, receiver, oddity):
    job = script(f"""
        import os, signal, sys, otel_ml
        {oddity}
        with otel_ml.init(send_to={receiver.url!r}, capture="none", **{QUIET}) as ctx:
            ctx.report({{"loss": 1}})
            print(ctx.flush(120))
    """)

    assert job.communicate()[0] == "True\n" and points(receiver.folder) == {("loss", 0)}


def test_a_program_that_resolves_names_itself_decides_where_the_data_goes(
    script, receiver, tmp_path
):
    with HttpReceiver(tmp_path / "other") as other:
        job = script(f"""
            import socket, otel_ml
            resolve, port = socket.getaddrinfo, {receiver.url.rpartition(":")[2]}
            socket.getaddrinfo = lambda host, _, *rest: resolve(host, port, *rest)
            with otel_ml.init(send_to={other.url!r}, **{QUIET}) as ctx:
                ctx.report({{"loss": 1}})
        """)
        job.communicate()

    assert not other.requests and points(receiver.folder) == {("loss", 0)}


def test_a_profile_with_mfa_asks_for_its_code_in_the_job(script, aws, tmp_path):
    (config := tmp_path / "config").write_text(
        "[profile train]\nrole_arn = arn:aws:iam::123456789012:role/train\nsource_profile = admin\n"
        "[profile admin]\nrole_arn = arn:aws:iam::123456789012:role/admin\nsource_profile = me\n"
        "mfa_serial = arn:aws:iam::123456789012:mfa/me\n"
        "[profile me]\naws_access_key_id = me\naws_secret_access_key = me\n"
    )
    job = script(
        f"""
        import getpass, otel_ml
        getpass.getpass = lambda prompt: print("asked") or "123456"
        with otel_ml.init(send_to="s3://archive/runs?profile=train", **{QUIET}) as ctx:
            ctx.report({{"loss": 1}})
        """,
        env={"AWS_CONFIG_FILE": str(config)},
    )

    assert job.communicate()[0] == "asked\n" and points("s3://archive/runs") == {("loss", 0)}


def test_a_helper_that_cannot_see_the_journal_does_not_call_it_sent(receiver, monkeypatch):
    send = messages.send

    def send_from_a_container(line, kind, *rest, **fields):
        if kind == "open":
            fields["root"] += "-as-mounted-there"
        return send(line, kind, *rest, **fields)

    monkeypatch.setattr(messages, "send", send_from_a_container)
    with otel_ml.init(send_to=receiver.url, strict=True, **QUIET) as ctx:
        report(ctx, range(10))

        assert ctx.flush(120) and len(points(receiver.folder)) == 100


def test_the_socket_of_another_user_is_not_given_the_environment(receiver, monkeypatch):
    with otel_ml.init(send_to=receiver.url, **QUIET) as first:
        other_user = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: other_user)
        with otel_ml.init(trial="second", send_to=receiver.url, **QUIET) as second:
            assert first._session.takers[0]._helper != second._session.takers[0]._helper


def test_a_process_that_has_a_helpers_old_number_is_not_killed(script, receiver):
    bystander = script("print(input())")
    with otel_ml.init(send_to=receiver.url, **QUIET) as ctx:
        (shipper,) = ctx._session.takers
        with shipper._changing:
            shipper._pid = bystander.pid
            shipper._signal(signal.SIGKILL)

    assert bystander.communicate("alive\n")[0] == "alive\n"


def test_the_end_of_a_flush_is_told_though_the_line_was_full_at_the_time(aws):
    with otel_ml.init(send_to="s3://archive/runs?interval_s=3600", **QUIET) as ctx:
        assert ctx.flush(120)
        (shipper,), may_read = ctx._session.takers, threading.Event()
        shipper._on_ready = lambda _: may_read.wait(120)
        for _ in range(5000):  # Their answers fill the line.
            while not messages.send(shipper._line, "ping"):
                time.sleep(0.001)
        ctx.report({"loss": 1})
        aws.requests.clear()
        ctx._session.wait_for_disk(120)
        done = shipper.flush()
        wait_for(lambda: aws.calls("PutObject"))
        time.sleep(0.5)  # The round ends meanwhile.
        may_read.set()

        assert done.wait(60)


def left_by_a_rank(timeout_s):
    """As the helper that watches is told of it. S3 lacks the last value."""
    ctx = otel_ml.init(send_to="s3://archive/runs?interval_s=3600", **QUIET)
    session = ctx._session
    described = {
        "folder": str(session.folder),
        "directory": str(session.options.directory),
        "timeout_s": timeout_s,
        "send_to": shipping.describe(session.takers),
    }
    session.takers[0].stop()
    ctx.report({"loss": 1})
    session.close(0)
    return described


def test_what_a_rank_left_is_named_even_if_no_sender_started_in_time(aws):
    (line,) = shipping.ship([left_by_a_rank(timeout_s=0)])

    assert "was not sent to s3://archive/runs" in line and "otel-ml sync" in line


def test_what_a_rank_left_is_sent_with_its_own_keys(aws, monkeypatch, ships_in_job):
    with monkeypatch.context() as of_rank:
        of_rank.setenv("AWS_ACCESS_KEY_ID", "of-the-rank")
        described = left_by_a_rank(timeout_s=120)

    with concurrent.futures.ThreadPoolExecutor() as thread:
        assert thread.submit(shipping.ship, [described]).result() == []
    assert {put.access_key for put in aws.calls("PutObject")} == {"of-the-rank"}
