import base64
import json
import random
import subprocess
import sys
import threading
import time
import types

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

import otel_ml
from otel_ml._format.decode import as_dict
from otel_ml._record import device
from support import cli, free_port, need, wait_for
from support.otlp import GrpcReceiver, HttpReceiver


def train(send_to, steps=100, **options):
    with otel_ml.init("e", "t", send_to=send_to, **{"close_timeout_s": 120, **options}) as ctx:
        for step in range(steps):
            ctx.report({"loss": step / 7}, step=step)
    return ctx.stats()


def steps_in(folder):
    return otel_ml.read(folder).metrics("loss")["step"].to_pylist()


def gauges_in(folder):
    requests = map(
        ExportMetricsServiceRequest.FromString, map(_bytes, sorted(folder.glob("metrics_*")))
    )
    return [
        (metric.name, as_dict(point.attributes), point.as_double)
        for request in requests
        for resource in request.resource_metrics
        for metric in resource.scope_metrics[0].metrics
        for point in getattr(metric, metric.WhichOneof("data")).data_points
    ]


def _bytes(path):
    return path.read_bytes()


@pytest.fixture
def tls(tmp_path):
    files = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = [
        need("openssl", "apt install openssl"),
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
    ]
    command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        [*command, "-out", files[0], "-keyout", files[1]], check=True, capture_output=True
    )
    return files


@pytest.mark.parametrize("kind", [HttpReceiver, GrpcReceiver])
@pytest.mark.parametrize("secure", [False, True])
def test_everything_arrives_with_its_headers(kind, secure, tls, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Bearer%20abc, x-team=ml")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CERTIFICATE", str(tls[0]))
    with kind(tmp_path / "received", tls=tls if secure else None) as server:
        stats = train([server.url], strict=True)

    assert steps_in(server.folder) == list(range(100))
    assert otel_ml.read(server.folder).spans()["name"].to_pylist() == ["trial"]
    labels = {"experiment": "e", "trial": "t", "rank": "0", "name": "loss"}
    assert ("otel_ml.metric", labels, 99 / 7) in gauges_in(server.folder)
    headers = server.requests[0][1] if kind is HttpReceiver else server.metadata[0]
    assert (headers["authorization"], headers["x-team"]) == ("Bearer abc", "ml")
    assert stats["destinations"][server.url]["waiting_bytes"] == 0


def test_an_unknown_certificate_is_refused(tls, tmp_path):
    with HttpReceiver(tmp_path / "received", tls=tls) as server:
        with otel_ml.init(send_to=server.url, close_timeout_s=0) as ctx:
            assert "OTEL_EXPORTER_OTLP_CERTIFICATE" in wait_for(lambda: ctx.stats()["errors"])[0]
        assert not server.requests


def test_the_standard_variables_name_the_endpoint(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"{receiver.url}/base/")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"{receiver.url}/own/traces")
    train(None, strict=True)

    paths = {path for path, _, _ in receiver.requests}
    assert paths == {"/base/v1/logs", "/base/v1/metrics", "/own/traces"}


def test_an_outage_loses_nothing_and_warns_once(tmp_path, said):
    port = free_port()
    with otel_ml.init(send_to=f"http://127.0.0.1:{port}") as ctx:
        for step in range(50):
            ctx.report({"loss": 1}, step=step)
        assert not ctx.flush(1)
        wait_for(lambda: ctx.stats()["errors"])
        with HttpReceiver(tmp_path / "received", port) as server:
            assert ctx.flush(120)
            assert len(said("Cannot send")) == 1
            ctx.close()

    assert steps_in(server.folder) == list(range(50))
    assert "Earlier, and over now: Cannot send" in said("closed with trouble")[0]
    assert any(name == "otel_ml.errors" and n > 0 for name, _, n in gauges_in(server.folder))


@pytest.mark.parametrize("seed", range(3))
def test_a_flapping_destination_that_answers_nonsense_gets_everything(receiver, seed):
    page = (200, {"Content-Type": "text/html"}, b"<h1>Sign in</h1>")
    faults = [503, 429, 502, 504, 401, 404, 302, "drop", "garbage", page]
    faults += [(503, {"Retry-After": "soon"}, b"\x1b[2J"), lambda *_: time.sleep(0.5) or 200]
    receiver.replies = random.Random(seed).sample(faults, len(faults))
    with otel_ml.init(send_to=receiver.url, close_timeout_s=120) as ctx:
        step = 0
        while receiver.replies:
            ctx.report({"loss": 1}, step=step)
            ctx.flush(0.3)
            step += 1

    assert steps_in(receiver.folder) == list(range(step))


def test_retry_after_is_honoured_even_at_close(receiver):
    receiver.replies = [(429, {"Retry-After": "2"}, b"")]
    train(receiver.url)

    first, second = [at for path, _, at in receiver.requests if path == "/v1/logs"][:2]
    assert second - first >= 2
    assert steps_in(receiver.folder) == list(range(100))


def partly_rejected():
    reply = ExportLogsServiceResponse()
    reply.partial_success.rejected_log_records, reply.partial_success.error_message = 2, "too old"
    return reply.SerializeToString()


@pytest.mark.parametrize("reply", [400, 500, (200, {}, partly_rejected())])
def test_a_rejected_batch_is_counted_and_does_not_hold_up_the_next(receiver, reply):
    receiver.replies = [reply]
    with otel_ml.init(send_to=receiver.url, sample_interval_s=0, capture=False) as ctx:
        ctx.report({"loss": 1}, step=0)
        ctx.flush(60)
        ctx.report({"loss": 1}, step=1)

    assert steps_in(receiver.folder) == [1]
    assert ctx.stats()["destinations"][receiver.url]["rejected"] == 2
    cli("sync", "otel-ml-data", "--send-to", receiver.url, "--from-start")
    assert steps_in(receiver.folder) == [0, 1]


def test_a_batch_that_is_too_large_is_split(receiver):
    receiver.otherwise = lambda signal, body: 413 if len(body) > 40_000 else 200
    train(receiver.url, steps=20_000, strict=True)
    assert steps_in(receiver.folder) == list(range(20_000))


def test_a_backend_that_takes_only_some_signals_gets_those(receiver):
    receiver.otherwise = lambda signal, body: 404 if signal == "logs" else 200
    stats = train(receiver.url)

    assert otel_ml.read(receiver.folder).spans().num_rows == 1 and gauges_in(receiver.folder)
    assert "HTTP 404 for /v1/logs" in stats["errors"][0]


def test_grpc_statuses_are_retried_or_counted(tmp_path):
    import grpc
    from google.rpc import error_details_pb2, status_pb2

    def throttle(context):
        status = status_pb2.Status()
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"nanos": 10**8}))
        context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "slow down")

    with GrpcReceiver(tmp_path / "received") as server, otel_ml.init(send_to=server.url) as ctx:
        for step, reply in enumerate([
            lambda context: context.abort(grpc.StatusCode.UNAVAILABLE, "later"),
            throttle,
            lambda context: context.abort(grpc.StatusCode.INVALID_ARGUMENT, "no"),
            lambda context: partly_rejected(),
            lambda context: b"",
        ]):  # fmt: skip
            server.replies = [reply]
            ctx.report({"loss": 1}, step=step)
            assert ctx.flush(60) == (step not in (2, 3))

    assert steps_in(server.folder) == [0, 1]
    assert ctx.stats()["destinations"][server.url]["rejected"] >= 3


@pytest.mark.parametrize("scheme", ["http", "grpc"])
@pytest.mark.parametrize("fault", ["closed", "silent"])
def test_exit_gives_up_on_a_dead_server_and_says_how_to_finish(script, receiver, scheme, fault):
    import socket

    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if fault == "silent" else free_port()
        # Were the deadline ignored, this timeout would outlast the test's.
        child = script(
            f"""
            import otel_ml
            both = ["{scheme}://127.0.0.1:{port}", "{receiver.url}"]
            with otel_ml.init(send_to=both, close_timeout_s=5) as ctx:
                ctx.report({{"loss": 1}})
            """,
            env={"OTEL_EXPORTER_OTLP_TIMEOUT": "3600000"},
        )
        errors = child.communicate()[1]

    assert child.returncode == 0
    assert f"s for {scheme}://127.0.0.1:{port}" in errors and "kB was not sent" in errors
    assert f"otel-ml-data --send-to {scheme}://127.0.0.1:{port}" in errors
    assert steps_in(receiver.folder) == [0]


def test_strict_raises_from_flush_and_close(receiver):
    receiver.otherwise = 401
    ctx = otel_ml.init(send_to=receiver.url, strict=True)
    ctx.report({"loss": 1})
    for call in (lambda: ctx.flush(60), ctx.close):
        with pytest.raises(otel_ml.TelemetryError, match="OTEL_EXPORTER_OTLP_HEADERS"):
            call()


def test_the_callers_thread_does_no_io_while_a_sink_is_stuck(script):
    child = script("""
        import sys, threading, otel_ml
        release, kept = threading.Event(), []
        def sink(batch):
            release.wait()
            kept.extend(batch.points())
        with otel_ml.init(send_to=[sink], close_timeout_s=120) as ctx:
            ctx.flush(0.5)
            calls = set()
            sys.setprofile(lambda frame, event, arg: event == "c_call" and calls.add(arg.__name__))
            for step in range(10_000):
                ctx.report(dict(a=1.0, b=2.0, c=3.0, d=4.0, e=5.0, f=6.0), step=step)
            sys.setprofile(None)
            release.set()
        print(sorted(calls), len(kept))
    """)
    expected = ["append", "copy", "len", "setprofile", "time_ns", "values"]
    assert child.communicate()[0] == f"{expected} 60000\n"


def test_a_sink_that_raises_and_recovers_gets_everything(said):
    class Sink:
        failures, points = 3, ()

        def send(self, batch):
            assert threading.current_thread() is not threading.main_thread()
            self.failures -= 1
            if self.failures >= 0:
                raise RuntimeError("down")
            self.points += tuple(batch.points())

    train([sink := Sink()])

    assert [(p["trial"], p["name"], p["step"]) for p in sink.points] == [
        ("t", "loss", n) for n in range(100)
    ]
    assert len(said("otel_ml: Cannot send to Sink: RuntimeError: down")) == 1


def test_a_full_queue_is_counted_and_the_count_exported(receiver):
    stats = train(receiver.url, steps=1000, queue_size=100, sample_interval_s=0, capture=False)

    dropped = stats["dropped"]["queue_full"]
    assert dropped > 0 and len(steps_in(receiver.folder)) + dropped == 1000
    exported = [
        (labels["reason"], n)
        for name, labels, n in gauges_in(receiver.folder)
        if name == "otel_ml.dropped"
    ]
    assert exported[-1] == ("queue_full", dropped)


def test_secrets_are_never_stored_exported_or_logged(receiver, tmp_path, caplog):
    import gzip

    receiver.replies = [503]
    url = receiver.url.replace("://", "://me:hunter2@") + "?api_key=hunter2"
    params = {
        "db": "postgres://u:hunter2@db/x",
        "hf_token": "hunter2",
        "aws": {"SecretAccessKey": "hunter2"},
    }
    params |= {"argv": ["--password", "hunter2", "--api-key=hunter2"]}
    harmless = {
        "max_tokens": 5,
        "pad_token": "<pad>",
        "tokenizer": "bpe",
        "key": "image",
        "token_dropout": 0.1,
    }
    params |= {"PGPASSWORD": "hunter2", "config": types.SimpleNamespace(api_key="hunter2")}
    params |= {"uri": "--uri=https://h/x?token=hunter2", "call": "login(token='hunter2')"}
    params |= {"said": "{'password': 'hunter2'} Authorization: Basic hunter2"}
    harmless |= {"d_token": 192, "image_token": "<image>", "data": "abfss://box@account/x"}
    with pytest.raises(OSError), otel_ml.init(params=params | harmless, send_to=url) as ctx:
        ctx.report({"a": 1})
        with ctx.span("fetch", {"password": "hunter2"}):
            raise OSError(f"cannot reach {url}")

    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in (gzip.decompress(b) if b[:1] == b"\x1f" else b) for b in files)
    assert "hunter2" not in caplog.text + repr(ctx.stats())
    assert json.loads(otel_ml.read().trials()["params"][0].as_py()).items() >= harmless.items()
    path, headers, _ = receiver.requests[0]
    assert path == "/v1/logs?api_key=hunter2"
    assert headers["authorization"] == f"Basic {base64.b64encode(b'me:hunter2').decode()}"


def test_sync_finishes_an_offline_run_and_a_second_sync_sends_nothing(receiver):
    train([])
    assert "0 B waiting" in cli("sync", "otel-ml-data", "--send-to", receiver.url).stdout
    assert steps_in(receiver.folder) == list(range(100))
    assert "sent 0 B" in cli("sync", "otel-ml-data", "--send-to", receiver.url).stdout


def test_sync_says_what_is_wrong():
    assert "no journal" in cli("sync", ".", "--send-to", "http://127.0.0.1:1", check=False).stderr
    train([])
    assert "--send-to" in cli("sync", "otel-ml-data", check=False).stderr
    url = f"http://127.0.0.1:{free_port()}"
    done = cli("sync", "otel-ml-data", "--send-to", url, "--timeout-s", "3", check=False)
    assert done.returncode == 1 and "refused" in done.stderr


@pytest.mark.parametrize("kills", [3, pytest.param(60, marks=pytest.mark.soak)])
def test_two_syncs_killed_at_random_beside_a_live_writer_lose_nothing(receiver, kills):
    chance, step = random.Random(kills), 0
    command = [sys.executable, "-m", "otel_ml", "sync", "otel-ml-data", "--send-to", receiver.url]
    receiver.otherwise = lambda *_: time.sleep(chance.random() / 10) or 200
    with otel_ml.init() as ctx:
        for _ in range(kills):
            syncs = [
                subprocess.Popen([*command, "--follow"], stderr=subprocess.DEVNULL) for _ in "ab"
            ]
            until = len(receiver.requests) + chance.randint(1, 4)
            while len(receiver.requests) < until:
                ctx.report({"loss": 1}, step=step)
                step += 1
                time.sleep(0.002)
            for sync in syncs:
                sync.kill()
                sync.wait()
    assert [sync.wait() for sync in [subprocess.Popen(command) for _ in "ab"]] == [0, 0]

    assert steps_in(receiver.folder) == list(range(step))
    assert any(name == "otel_ml.metric" for name, _, _ in gauges_in(receiver.folder))


def test_doctor_tries_each_destination_and_stores_nothing(receiver, tmp_path):
    dead = f"http://127.0.0.1:{free_port()}"
    done = cli("doctor", "--json", "--send-to", receiver.url, "--send-to", dead, check=False)

    checks = {check["check"]: check["ok"] for check in json.loads(done.stdout)}
    assert (done.returncode, checks[receiver.url], checks[dead]) == (1, True, False)
    assert "directory" in cli("doctor").stdout and not (tmp_path / "otel-ml-data").exists()


def test_a_value_that_never_leaves_the_gpu_does_not_hold_up_the_rest(receiver, monkeypatch):
    class Stuck(device.Pending):
        def take(self):
            return None

    monkeypatch.setattr(device, "read", lambda value: Stuck())
    with otel_ml.init(send_to=receiver.url, close_timeout_s=3600) as ctx:
        ctx.report({"loss": 1, "stuck": types.SimpleNamespace(shape=())})

    assert steps_in(receiver.folder) == [0]
    assert ctx.stats()["dropped"] == {"device_behind": 1}


def test_another_endpoint_in_the_variables_gets_everything_too(receiver, tmp_path, monkeypatch):
    train([])
    with HttpReceiver(tmp_path / "second") as second:
        for server in (receiver, second):
            monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
            assert server.url in cli("sync", "otel-ml-data").stdout
            assert steps_in(server.folder) == list(range(100))
