"""Wrong settings and missing credentials: one message that names the fix, and nothing lost."""

import http.server
import json
import pathlib
import shlex
import socket
import sys
import threading

import pytest

import otel_ml
from otel_ml._destinations import registry
from otel_ml._destinations.latest import LatestValues
from otel_ml._ship.destination import Retry
from support import terminal, wait_for

S3, CLOUDWATCH = "s3://archive/runs", "cloudwatch://Training"
both = pytest.mark.parametrize("to", [S3, CLOUDWATCH])


def delivered(aws, to):
    """How many values of `loss` are there, repeats included."""
    if to.startswith("cloudwatch"):
        datums = [datum for datum in aws.datums() if datum["MetricName"] == "loss"]
        return sum(datum["StatisticValues"]["SampleCount"] for datum in datums)
    return otel_ml.read(to).metrics("loss").num_rows


def error_of(ctx):
    (state,) = ctx.stats()["destinations"].values()
    return state["error"]


def train_in_vain(to, caplog):
    """The one message of a run that delivers nothing, and the command that it suggests."""
    with otel_ml.init("exp", "t", send_to=to, close_timeout_s=3) as ctx:
        ctx.report({"loss": 1})
        wait_for(lambda: error_of(ctx))
        assert not ctx.flush(1)
    (message,) = ctx.stats()["errors"]
    assert "The data waits on disk" in message
    return message, shlex.split(caplog.text.rpartition("To send it, run: otel-ml")[2])


def check(to):
    destination = registry.open_one(to, LatestValues())
    try:
        destination.check(30)
    finally:
        destination.close()


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture
def no_keys(aws, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(path := pathlib.Path("config").absolute()))
    return path


def profile(key, name="default", more=""):
    return f"[{name}]\naws_access_key_id = {key}\naws_secret_access_key = s\n{more}"


@both
def test_a_bad_address(aws, to, closed_port, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", closed_port)
        message, command = train_in_vain(to, caplog)
        with pytest.raises(Retry, match="does not answer"):
            check(to)

    assert f"{closed_port} does not answer" in message
    assert "AWS_ENDPOINT_URL" in message
    terminal.run(*command)
    assert delivered(aws, to) == 1


@both
@pytest.mark.parametrize(
    ("status", "body"), [(200, b""), (200, b"<html>Hi</html>"), (404, b"\xff<p"), (400, b"[1]")]
)
def test_another_kind_of_server_is_not_taken_for_aws(to, status, body, monkeypatch):
    class Stranger(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = do_POST = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Stranger) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        with otel_ml.init(send_to=to, close_timeout_s=0) as ctx:
            ctx.report({"loss": 1})
            state = wait_for(lambda: (s := ctx.stats())["errors"] and s)
        with pytest.raises(otel_ml.ArchiveError, match="AWS_ENDPOINT_URL"):
            otel_ml.read(S3).trials()
        server.shutdown()

    assert "AWS_ENDPOINT_URL" in state["errors"][0]
    assert state["destinations"][to]["sent_bytes"] == 0


def test_a_missing_bucket(aws, caplog):
    message, command = train_in_vain("s3://later/runs", caplog)

    assert "aws s3 mb s3://later" in message
    with pytest.raises(Retry, match="bucket does not exist"):
        check("s3://later/runs")
    aws.client("s3").create_bucket(Bucket="later")
    terminal.run(*command)
    assert delivered(aws, "s3://later/runs") == 1


def test_a_missing_region(aws, monkeypatch, caplog):
    monkeypatch.delenv("AWS_DEFAULT_REGION")

    message, command = train_in_vain(f"{CLOUDWATCH}?dimensions=experiment,rank", caplog)

    assert "Set AWS_DEFAULT_REGION" in message
    with pytest.raises(Retry, match="Set AWS_DEFAULT_REGION"):
        check(CLOUDWATCH)
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    terminal.run(*command)
    assert len(aws.datums("loss", experiment="exp", rank="0")) == 1


@pytest.mark.parametrize(
    ("to", "code", "fix"),
    [
        (S3, "AccessDenied", "Allow s3:PutObject"),
        (CLOUDWATCH, "AccessDenied", "Allow cloudwatch:PutMetricData"),
        (S3, "InvalidAccessKeyId", "aws sts get-caller-identity"),
        (S3, "IllegalLocationConstraintException", "The region is wrong"),
    ],
)
def test_a_refusal(aws, to, code, fix, caplog):
    aws.fail(code, 403)

    message, command = train_in_vain(to, caplog)

    assert fix in message
    with pytest.raises(Retry, match=fix):
        check(to)
    aws.on()
    terminal.run(*command)
    assert delivered(aws, to) == 1


@both
def test_missing_credentials(aws, to, no_keys, caplog):
    message, command = train_in_vain(to, caplog)

    assert "Set AWS_PROFILE" in message
    no_keys.write_text(profile("found"))
    terminal.run(*command)
    assert delivered(aws, to) == 1


@both
def test_a_check_that_passes_leaves_nothing(aws, to):
    check(to)

    assert len(aws.invalid + aws.calls("PutObject")) == 1, "it did ask"
    assert aws.keys() == aws.datums() == []


@both
def test_expired_credentials_are_waited_out_and_read_again(aws, to, no_keys):
    no_keys.write_text(profile("old"))
    aws.fail("ExpiredToken", 400, access_key="old")
    with otel_ml.init("exp", "t", send_to=to, close_timeout_s=120) as ctx:
        ctx.report({"loss": 1})
        assert "expired" in wait_for(lambda: error_of(ctx))
        no_keys.with_name("draft").write_text(profile("new"))
        no_keys.with_name("draft").replace(no_keys)

    assert delivered(aws, to) == 1


HELPER = """
import pathlib, sys, time
gate = pathlib.Path(sys.argv[1])
while not gate.exists():
    time.sleep(0.05)
print(gate.read_text() or sys.exit("the vault is down"))
"""


@both
def test_init_does_not_wait_for_credentials_and_their_failure_loses_nothing(aws, to, no_keys):
    helper, gate = no_keys.with_name("helper.py"), no_keys.with_name("gate")
    helper.write_text(HELPER)
    no_keys.write_text(f"[default]\ncredential_process = {sys.executable} {helper} {gate}\n")

    with otel_ml.init("exp", "t", send_to=to, close_timeout_s=120) as ctx:  # The helper hangs.
        ctx.report({"loss": 1})
        gate.touch()
        assert "the vault is down" in wait_for(lambda: error_of(ctx))
        gate.write_text(json.dumps({"Version": 1, "AccessKeyId": "k", "SecretAccessKey": "s"}))

    assert delivered(aws, to) == 1
    assert len(aws.calls("PutObject")) == len(aws.keys()), "nothing was uploaded twice"


@both
def test_a_profile_gives_the_keys_the_region_and_the_endpoint(aws, to, no_keys, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    more = f"region = us-east-1\nendpoint_url = {aws.url}\n"
    no_keys.write_text(profile("lab-key", "profile lab", more))

    with otel_ml.init(send_to=f"{to}?profile=lab", close_timeout_s=120) as ctx:
        ctx.report({"loss": 1})

    assert delivered(aws, f"{to}?profile=lab") == 1
    assert {request.access_key for request in aws.requests} == {"lab-key"}


@pytest.mark.parametrize(
    ("to", "fix"),
    [
        ("s3://", "s3://bucket/prefix"),
        ("s3://localhost:9000/bucket", "AWS_ENDPOINT_URL"),
        ("s3://key:hunter2@bucket/runs", "AWS_PROFILE"),
        (f"{S3}/{'x' * 800}", "700 bytes"),
        (f"{S3}?interval=5", "interval_s"),
        (f"{S3}?interval_s=nan", "a number"),
        (f"{S3}?profile=nobody", "list-profiles"),
        ("cloudwatch://", "cloudwatch://Namespace"),
        ("cloudwatch://AWS/EC2", "do not start with AWS/"),
        ("cloudwatch://é", "ASCII"),
        (f"{CLOUDWATCH}?dimensions=step", "Choose from"),
        (f"{CLOUDWATCH}?period_s=45", "multiple of 60"),
        (f"{CLOUDWATCH}?max_series=0", "from 1 up"),
        (f"{CLOUDWATCH}?region=us east", "region"),
    ],
)
def test_an_address_that_cannot_work_fails_at_setup(aws, to, fix):
    with pytest.raises(otel_ml.ConfigError, match=fix) as caught:
        otel_ml.init(send_to=to)

    assert "hunter2" not in str(caught.value)


def test_a_malformed_endpoint_fails_at_setup(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "127.0.0.1:9000")

    with pytest.raises(otel_ml.ConfigError, match=r"http\(s\)://host:port"):
        otel_ml.init(send_to=S3)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)

    with pytest.raises(otel_ml.ConfigError, match=r"\[aws\]"):
        otel_ml.init(send_to=CLOUDWATCH)
