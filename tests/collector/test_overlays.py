"""The overlays, the defaults, and the stand-in that judges CloudWatch's requests."""

import functools
import http.server
import json
import math
import re
import subprocess
import threading
import time
import urllib.error
import urllib.request

import psutil
import pytest
import yaml
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

import otel_ml
from support import ROOT, fake_nvml, need, wait_for
from support.cloudwatch_otlp import CloudWatchOtlp, Refused, accepted_points
from support.stack import CONFIGS, Collector, scrape
from support.tls import self_signed
from support.training import assert_complete, train


@pytest.fixture
def certificate(tmp_path):
    cert, key = self_signed(tmp_path)
    return {"OTELCOL_TLS_CERT": cert, "OTELCOL_TLS_KEY": key}


@pytest.fixture
def exporter(tmp_path):
    """Serves a page of Prometheus text, and returns its HOST:PORT."""
    servers = []

    def serve(text):
        folder = tmp_path / f"exporter-{len(servers)}"
        folder.mkdir()
        (folder / "metrics").write_text(text)

        class Handler(http.server.SimpleHTTPRequestHandler):
            def guess_type(self, path):
                return "text/plain; version=0.0.4"

        handler = functools.partial(Handler, directory=folder)
        servers.append(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=servers[-1].serve_forever, args=[0.05], daemon=True).start()
        return f"127.0.0.1:{servers[-1].server_port}"

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize("scheme", ["https", "grpcs"])
def test_only_a_sender_with_the_token_and_tls_gets_in(start, aws, certificate, monkeypatch, scheme):
    collector = start(overlays=["token-tls"], OTELCOL_TOKEN="s3cret", **certificate)
    plain = collector.http_url if scheme == "https" else collector.grpc_url
    secure = plain.replace("://", "s://")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CERTIFICATE", str(certificate["OTELCOL_TLS_CERT"]))

    def refusal(url, headers):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", headers)
        with otel_ml.init("refused", send_to=url, close_timeout_s=0) as ctx:
            return wait_for(lambda: ctx.stats()["destinations"][url]["error"])

    assert "OTEL_EXPORTER_OTLP_HEADERS" in refusal(secure, "")
    assert "OTEL_EXPORTER_OTLP_HEADERS" in refusal(secure, "authorization=Bearer%20wrong")
    assert refusal(plain, "authorization=Bearer%20s3cret")
    with otel_ml.init("e", send_to=secure) as ctx:
        train(ctx, range(20))
    collector.drain()

    assert_complete(collector.archive_uri, "e", 20)
    assert aws.keys() == aws.keys("otel-ml/experiment=e/")


def test_ray_and_dcgm_are_scraped_for_prometheus_and_s3(start, aws, exporter, tmp_path):
    ray = exporter('# TYPE ray_tasks gauge\nray_tasks{State="RUNNING"} 3\n')
    dcgm = exporter('# TYPE DCGM_FI_DEV_GPU_UTIL gauge\nDCGM_FI_DEV_GPU_UTIL{gpu="0"} 87\n')
    (tmp_path / "ray.json").write_text(json.dumps([{"labels": {"job": "ray"}, "targets": [ray]}]))
    collector = start(
        overlays=["scrape"],
        OTELCOL_RAY_TARGETS_FILE=tmp_path / "ray.json",
        OTELCOL_DCGM_TARGETS=f'["{dcgm}"]',
        OTELCOL_SCRAPE_INTERVAL="1s",
    )
    page = collector.metrics_address

    [tasks] = wait_for(lambda: scrape(page, "ray_tasks", State="RUNNING", job="ray"))
    [gpu] = wait_for(lambda: scrape(page, "DCGM_FI_DEV_GPU_UTIL", gpu="0", instance=dcgm))
    collector.stop()

    assert (tasks.value, gpu.value) == (3, 87)
    assert aws.keys() == aws.keys("otel-ml/experiment=cluster/")
    stored = otel_ml.read(collector.archive_uri).samples(experiment="cluster").to_pylist()
    assert {("ray_tasks", 3), ("DCGM_FI_DEV_GPU_UTIL", 87)} <= {
        (row["name"], row["value"]) for row in stored
    }


def test_awsemf_is_given_only_the_series_that_it_declares(tmp_path, aws, cloudwatch, monkeypatch):
    """Our build lacks that exporter, so the overlay's pipeline ends at the OTLP one here."""
    overlay = yaml.safe_load((CONFIGS / "overlays" / "awsemf.yaml").read_text())
    declarations = overlay.pop("exporters")["awsemf"]["metric_declarations"]
    del overlay["service"]["pipelines"]["metrics/cloudwatch"]["exporters"]
    (tmp_path / "overlay.yaml").write_text(json.dumps(overlay))
    collector = Collector(tmp_path, s3=aws.url, cloudwatch=cloudwatch.url)
    collector.command.append(f"--config={tmp_path / 'overlay.yaml'}")
    fake_nvml.install(monkeypatch, [fake_nvml.gpu(0)])

    with collector:
        for rank in (0, 1):
            options = {"rank": rank, "world_size": 2, "sample_interval_s": 0.2}
            with otel_ml.init("e", "t", send_to=collector.http_url, **options) as ctx:
                ctx.report({"loss": 1, "norm": math.nan})
                page = collector.metrics_address
                wait_for(lambda c=ctx, p=page: c.flush() and scrape(p, "hw_gpu_utilization_ratio"))
        collector.drain("otlp_http/cloudwatch")

    names = {point.name for point in cloudwatch.points}
    assert names == {
        *("otel_ml.metric", "otel_ml.nonfinite"),
        *("hw.gpu.utilization", "hw.gpu.memory.utilization"),
    }
    selectors = [one.replace("$$", "$") for d in declarations for one in d["metric_name_selectors"]]
    assert all(re.match("|".join(selectors), name) for name in names)
    assert {p.labels["rank"] for p in cloudwatch.points if p.name.startswith("otel_ml")} == {"0"}


def test_amp_and_a_token_go_together_as_the_manual_says(tmp_path, certificate):
    [flag] = re.findall(r"'(--set=.*)'", (ROOT / "docs/destinations/collector.md").read_text())
    settings = {"OTELCOL_TOKEN": "s3cret", "OTELCOL_AMP_ENDPOINT": "http://127.0.0.1:1"}
    collector = Collector(tmp_path, overlays=["amp", "token-tls"], **settings, **certificate)
    collector.command.append(flag)

    with collector:
        wait_for(lambda: "Everything is ready" in collector.log())


def test_every_port_is_on_loopback(start):
    connections = psutil.Process(start().process.pid).net_connections()

    assert [c.laddr.ip for c in connections if c.status == "LISTEN"] == ["127.0.0.1"] * 4


@pytest.mark.parametrize(
    ("variable", "named"),
    [
        *(("OTELCOL_S3_BUCKET", "bucket"), ("AWS_REGION", "region")),
        *(("OTELCOL_TOKEN", "token"), ("OTELCOL_AMP_ENDPOINT", "endpoint")),
    ],
)
def test_a_missing_setting_stops_the_collector_and_is_named(tmp_path, certificate, variable, named):
    overlay = "amp" if "AMP" in variable else "token-tls"
    collector = Collector(tmp_path, overlays=[overlay], OTELCOL_TOKEN="s3cret", **certificate)
    collector.env.pop(variable, None)

    with pytest.raises(AssertionError, match=f"(?s)exited.*Error: .*{named}"), collector:
        pass


def test_cloudwatchs_address_follows_the_region(tmp_path):
    collector = Collector(tmp_path, AWS_REGION="eu-west-1")
    del collector.env["OTELCOL_CLOUDWATCH_ENDPOINT"]
    program, *configs = collector.command

    printed = subprocess.check_output([program, "print-config", *configs], env=collector.env)

    assert b"endpoint: https://monitoring.eu-west-1.amazonaws.com\n" in printed


def test_the_manual_lists_every_variable():
    configs = "".join(path.read_text() for path in CONFIGS.rglob("*.yaml"))
    manual = (ROOT / "docs/destinations/collector.md").read_text()

    assert set(re.findall(r"OTELCOL_\w+", configs)) == set(re.findall(r"OTELCOL_\w+", manual))


def test_prometheus_accepts_its_config():
    promtool = need("promtool", "install your system's prometheus package")

    subprocess.run([promtool, "check", "config", CONFIGS / "prometheus.yml"], check=True)


def metrics_request(points=1, value=1.0, labels=1, label="x", age_s=0):
    request = ExportMetricsServiceRequest()
    gauge = request.resource_metrics.add().scope_metrics.add().metrics.add(name="m").gauge
    for _ in range(points):
        point = gauge.data_points.add(as_double=value)
        point.time_unix_nano = time.time_ns() - age_s * 10**9
        for index in range(labels):
            point.attributes.add(key=f"k{index}").value.string_value = label
    return request.SerializeToString()


@pytest.mark.parametrize(
    "fault",
    [
        {"points": 1001},
        {"points": 1000, "label": "x" * 1000},
        {"value": math.nan},
        {"value": 1e200},
        {"labels": 151},
        {"label": "x" * 1025},
        {"age_s": 15 * 86400},
    ],
)
def test_the_stand_in_refuses_what_is_past_a_limit(fault):
    assert len(accepted_points(metrics_request(points=1000))) == 1000
    with pytest.raises(Refused):
        accepted_points(metrics_request(**fault))


def test_the_stand_in_refuses_a_missing_or_wrong_signature(tmp_path):
    with CloudWatchOtlp() as cloudwatch:
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(f"{cloudwatch.url}/v1/metrics", metrics_request())
        with Collector(tmp_path, cloudwatch=cloudwatch.url, AWS_SECRET_ACCESS_KEY="other") as wrong:
            otel_ml.init("e", send_to=wrong.http_url).close()
            wait_for(lambda: "Expected a signature that matches" in cloudwatch.refusals)

    assert cloudwatch.points == []
