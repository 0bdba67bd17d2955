"""A helper process does the sending, and the job does where none can."""

import json
import os
import signal
import socket
import sys
import textwrap
import threading

import psutil
import pytest

import otel_ml
from otel_ml._helper import messages, remote_shipper, shipping_helpers, starting
from support import is_gone, under_run, wait_for
from support.accounts import points, report
from support.aws import aws
from support.cloudwatch_otlp import cloudwatch
from support.otlp import GrpcReceiver, HttpReceiver
from support.under_run import shipping_helpers_of

__all__ = ["aws", "cloudwatch"]

QUIET = {"sample_interval_s": 0, "close_timeout_s": 120}
LIBRARIES = "print(sorted({'boto3', 'botocore', 'grpc', 'urllib3'} & set(sys.modules)))"


def helper_of(ctx):
    (shipper,) = ctx._session.takers
    return psutil.Process(wait_for(lambda: shipping_helpers.pid_of(shipper._helper)))


def hold_a_request(receiver):
    """The next request for logs is neither kept nor answered before the second event is set."""
    came, release = threading.Event(), threading.Event()
    receiver.replies = [lambda *_: came.set() or (release.wait(120) and "drop")]
    return came, release


def test_the_job_imports_no_network_library_and_the_helper_keeps_out_of_its_way(
    script, aws, cloudwatch, receiver, tmp_path
):
    with GrpcReceiver(tmp_path / "grpc") as grpc:
        url = receiver.url.replace("://", "://me:hunter2@")
        send_to = [url, grpc.url, "s3://archive/runs", "cloudwatch://T", "cloudwatch+otlp://"]
        job = script(f"""
            import sys, otel_ml
            with otel_ml.init(send_to={send_to}, strict=True, close_timeout_s=120) as ctx:
                ctx.report({{"loss": 1}})
                print(ctx.flush(120))
                input()
            {LIBRARIES}
        """)
        assert job.stdout.readline() == "True\n"
        (helper,) = shipping_helpers_of(job.pid)
        niceness = [os.getpriority(os.PRIO_PROCESS, thread.id) for thread in helper.threads()]
        assert sum(value > psutil.Process().nice() for value in niceness) >= len(send_to)
        assert "hunter2" not in " ".join(helper.cmdline())
        streams = {os.readlink(f"/proc/{helper.pid}/fd/{number}") for number in range(3)}
        assert streams == {"/dev/null"}

        assert job.communicate("\n")[0] == "[]\n" and job.returncode == 0

    for archive in (receiver.folder, grpc.folder, "s3://archive/runs"):
        assert points(archive) == {("loss", 0)}
    assert any(datum["MetricName"] == "loss" for datum in aws.datums())
    wait_for(lambda: is_gone(helper.pid))


def test_a_helper_that_is_killed_in_mid_send_is_replaced_and_the_flush_goes_on(receiver):
    with otel_ml.init(send_to=receiver.url, strict=True, **QUIET) as ctx:
        report(ctx, range(10))
        assert ctx.flush(120)
        first, sent = helper_of(ctx), ctx.stats()["destinations"][receiver.url]["sent_bytes"]
        receiver.replies = [lambda *_: first.kill() or "drop"]
        report(ctx, range(10, 20))

        assert ctx.flush(120) and len(points(receiver.folder)) == 200
        assert helper_of(ctx) != first
        assert ctx.stats()["destinations"][receiver.url]["sent_bytes"] > sent


def test_trouble_that_one_helper_met_is_over_when_the_next_gets_through(receiver):
    receiver.otherwise = 401
    with otel_ml.init(send_to=receiver.url, **QUIET) as ctx:
        assert not ctx.flush(120)
        helper_of(ctx).kill()
        receiver.otherwise = 200

    (error,) = ctx.stats()["errors"]
    assert error.startswith("Earlier, and over now: Cannot send")


def test_a_helper_that_is_stopped_at_close_is_woken(receiver):
    with otel_ml.init(send_to=receiver.url, strict=True, **QUIET) as ctx:
        assert ctx.flush(120)
        helper_of(ctx).suspend()
        report(ctx, range(10))

    assert len(points(receiver.folder)) == 100


def test_a_helper_that_cannot_be_woken_gives_up_its_claim(receiver, monkeypatch):
    kill = os.kill
    with otel_ml.init(send_to=receiver.url, strict=True, **QUIET) as ctx:
        assert ctx.flush(120)
        frozen, (came, release) = helper_of(ctx), hold_a_request(receiver)
        monkeypatch.setattr(os, "kill", lambda pid, one: one == signal.SIGCONT or kill(pid, one))
        report(ctx, range(10))
        assert came.wait(120)
        frozen.suspend()
        # Its other threads go on until one has taken the signal, and would see the request dropped.
        wait_for(lambda: frozen.status() == psutil.STATUS_STOPPED)
        release.set()
        with monkeypatch.context() as impatient:
            impatient.setattr(remote_shipper, "LOOKS_BEFORE_KILL", 1)
            wait_for(lambda: is_gone(frozen.pid))

    assert len(points(receiver.folder)) == 100


@pytest.mark.parametrize("why", ["sys.frozen = True", "sys.executable = sys.argv[1]"])
def test_without_a_helper_the_job_sends(script, receiver, tmp_path, why):
    (broken := tmp_path / "python").write_text("#!/bin/sh\nexit 1\n")
    broken.chmod(0o755)
    source = f"""
        import sys, otel_ml
        {why}
        with otel_ml.init(send_to={receiver.url!r}, strict=True, close_timeout_s=120) as ctx:
            ctx.report({{"loss": 1}})
        {LIBRARIES}
    """

    assert script(source, broken).communicate()[0] == "['urllib3']\n"
    assert points(receiver.folder) == {("loss", 0)} and list(receiver.folder.glob("metrics_*"))


def test_the_job_does_not_take_over_with_other_settings(receiver, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    with HttpReceiver(tmp_path / "other") as other, otel_ml.init(**QUIET) as ctx:
        assert ctx.flush(120)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", other.url)
        with monkeypatch.context() as no_helper:
            no_helper.setattr(starting, "adopts_orphans", lambda: True)
            no_helper.setattr(shipping_helpers, "_listed", list)
            helper_of(ctx).kill()
            report(ctx, range(10))
            assert "variables have changed" in wait_for(lambda: ctx.stats()["errors"])[0]
            assert not ctx.flush(3600)

    assert len(points(receiver.folder)) == 100 and not other.requests
    assert ctx.stats()["errors"][0].startswith("Earlier, and over now")


def test_what_a_killed_job_had_written_is_still_sent(script, aws):
    job = script("""
        import time, otel_ml
        ctx = otel_ml.init(send_to="s3://archive/runs?interval_s=3600", close_timeout_s=60)
        ctx.flush(120)
        ctx.report({"loss": 1})
        while not ctx.stats()["written"]:
            time.sleep(0.01)
        print("written")
        input()
    """)
    assert job.stdout.readline() == "written\n"
    (helper,) = shipping_helpers_of(job.pid)
    job.kill()

    wait_for(lambda: is_gone(helper.pid), 120)
    assert points("s3://archive/runs") == {("loss", 0)}


def test_a_burst_past_the_quota_wakes_the_helper(aws, monkeypatch):
    monkeypatch.setattr("otel_ml._record.quota.LONGEST_WAIT_S", 60)
    with otel_ml.init(max_disk_mb=0.3, send_to="s3://archive/runs?interval_s=3600", **QUIET) as ctx:
        report(ctx, range(5000))

    assert ctx.stats()["dropped"] == {} and len(points("s3://archive/runs")) == 50_000


def test_ranks_share_a_helper_unless_their_settings_differ(receiver, tmp_path):
    (rank := tmp_path / "rank.py").write_text(
        textwrap.dedent(f"""
            import os, pathlib, time, otel_ml
            rank = int(os.environ["RANK"])
            os.environ["OTEL_EXPORTER_OTLP_HEADERS"] = f"team={{'aab'[rank]}}"
            with otel_ml.init(f"e{{rank}}", send_to={receiver.url!r}, close_timeout_s=120) as ctx:
                ctx.flush(120)
                pathlib.Path(f"pid-{{os.getpid()}}").touch()
                while not os.path.exists("end"):
                    time.sleep(0.05)
        """)
    )
    ranks = f"for n in 0 1 2; do RANK=$n {sys.executable} {rank} & done; wait"
    with under_run.started(["sh", "-c", ranks], "--capture", "none") as job:
        wait_for(lambda: len(list(tmp_path.glob("pid-*"))) == 3, 120)
        helpers = shipping_helpers_of(*(path.name[4:] for path in tmp_path.glob("pid-*")))
        (tmp_path / "end").touch()
        job.communicate()

    assert len(helpers) == 2
    seen = {(h["x-otel-ml-prefix"][-2:], h["team"]) for p, h, _ in receiver.requests if "logs" in p}
    assert seen == {("e0", "a"), ("e1", "a"), ("e2", "b")}


def test_a_refusal_is_heard_though_the_helper_hangs_up_on_a_flush():
    job, helper = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with job:
        with helper:
            messages.send(job, "flush")
            messages.send(helper, "refused")

        assert messages.receive(job)["kind"] == "refused" and messages.receive(job) is None


def test_paths_and_servers_are_as_at_init_and_keys_may_come_later(aws, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    (tmp_path / "later").mkdir()
    with otel_ml.init(send_to="s3://archive/runs", **QUIET) as ctx:
        monkeypatch.chdir("later")
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"{aws.url}/elsewhere")
        assert not ctx.flush(120) and "No AWS credentials" in ctx.stats()["errors"][0]
        assert helper_of(ctx).cwd() == str(tmp_path)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "late")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "late")
        assert ctx.flush(120)

    puts = aws.calls("PutObject")
    assert {(put.access_key, put.path.split("/")[1]) for put in puts} == {("late", "archive")}


def test_aws_that_is_mocked_inside_the_program_gets_the_data(script, receiver):
    # A request that escaped the mock would go to the proxy, and so stay on this machine.
    job = script(
        """
        import json, boto3, moto, otel_ml
        with moto.mock_aws():
            s3 = boto3.client("s3")
            s3.create_bucket(Bucket="archive")
            with otel_ml.init(send_to="s3://archive/runs", strict=True, close_timeout_s=60) as ctx:
                ctx.report({"loss": 1})
            print(json.dumps(s3.list_objects_v2(Bucket="archive")["KeyCount"]))
        """,
        env={"HTTPS_PROXY": receiver.url},
    )

    assert json.loads(job.communicate()[0]) > 0 and job.returncode == 0


def test_more_gauges_than_fit_in_one_message_all_arrive(receiver):
    from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
        ExportMetricsServiceRequest,
    )

    values = {f"{'é' * 100}/{number}": number for number in range(900)}
    with otel_ml.init(send_to=receiver.url, strict=True, **QUIET) as ctx:
        ctx.report(values)

    last = ExportMetricsServiceRequest.FromString(
        max(receiver.folder.glob("metrics_*")).read_bytes()
    )
    metrics = last.resource_metrics[0].scope_metrics[0].metrics
    (metric,) = (one for one in metrics if one.name == "otel_ml.metric")
    assert sorted(point.as_double for point in metric.gauge.data_points) == list(values.values())
