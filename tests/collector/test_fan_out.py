"""SDK → Collector → Prometheus, CloudWatch and S3, when nothing is broken."""

import datetime
import math
import re
import shutil
import time
import urllib.request

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

import otel_ml
from otel_ml._destinations import latest
from support import fake_nvml, free_port, wait_for
from support.stack import Prometheus, scrape
from support.training import assert_complete, loss_at, train

AWKWARD_NAMES = ["mAP@0.5", "timing(s)/gen", "val/loss", "val_loss", "val.loss"]


def post(collector, signal, request, headers=()):
    headers = {"content-type": "application/x-protobuf", **dict(headers)}
    url = f"{collector.http_url}/v1/{signal}"
    urllib.request.urlopen(
        urllib.request.Request(url, request.SerializeToString(), headers)
    ).close()


@pytest.mark.parametrize("protocol", ["http_url", "grpc_url"])
def test_a_run_reaches_all_three_backends(start, aws, cloudwatch, tmp_path, monkeypatch, protocol):
    collector = start()
    busy = [row for row in fake_nvml.recording() if row["utilization"]["gpu"] > 50][:3]
    last = busy[-1]["utilization"]["gpu"] / 100
    fake_nvml.install(monkeypatch, [fake_nvml.gpu(0, rows=busy)])
    gpu = f'hw_gpu_utilization_ratio{{trial="a",hw_id="{fake_nvml.uuid(0)}"}}'

    with Prometheus(tmp_path, collector.metrics_address) as prometheus:
        send_to = getattr(collector, protocol)
        with otel_ml.init("resnet", "a", send_to=send_to, sample_interval_s=0.2) as ctx:
            train(ctx, range(500))
            prometheus.wait_for(f"{gpu} == {last}")
            prometheus.wait_for("hw_energy_joules_total")
        [(labels, loss)] = prometheus.query('otel_ml_metric{name="loss"}')
    shutil.rmtree("otel-ml-data")
    collector.drain()
    collector.drain("otlp_http/cloudwatch")

    assert (labels["experiment"], labels["trial"], labels["rank"]) == ("resnet", "a", "0")
    assert loss == loss_at(499)
    assert loss in cloudwatch.values("otel_ml.metric", name="loss", trial="a")
    assert last in cloudwatch.values("hw.gpu.utilization")
    assert not cloudwatch.values("hw.energy") and not cloudwatch.values("hw.gpu.io")
    assert_complete(collector.archive_uri, "resnet", 500)
    assert last in otel_ml.read(collector.archive_uri).samples()["value"].to_pylist()
    key = r"otel-ml/experiment=resnet/year=\d+/month=\d+/day=\d+/(logs|traces)_[-\w]{36}\.binpb\.gz"
    assert [one for one in aws.keys("") if not re.fullmatch(key, one)] == []


def test_series_are_those_of_the_sdks_own_page(start, monkeypatch):
    collector, own = start(), f"127.0.0.1:{free_port()}"
    fake_nvml.install(monkeypatch, [fake_nvml.gpu(0)])

    def identities(address):
        return {
            (name, frozenset((k, v) for k, v in labels.items() if k not in ("job", "instance")))
            for name, labels, _ in scrape(address)
            if name != "target_info"
        }

    send_to = [collector.http_url, f"prometheus://{own}"]
    with otel_ml.init("e", "t", send_to=send_to, sample_interval_s=0.2) as ctx:
        ctx.report({"loss": math.nan, "acc": 0.5})
        wait_for(
            lambda: scrape(own, "process_cpu_utilization_ratio") and scrape(own, "hw_power_watts")
        )
        wait_for(lambda: ctx.flush() and identities(own) == identities(collector.metrics_address))

        assert len({name for name, _ in identities(own)}) > 25


def test_fifty_trials_make_the_documented_series_and_then_leave(start, monkeypatch):
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "500")
    collector = start(OTELCOL_METRICS_EXPIRY="8s")
    page = collector.metrics_address

    with otel_ml.init("sweep", "t0", send_to=collector.http_url, sample_interval_s=0) as ctx:
        trials = [ctx, *(ctx.trial(f"t{number}") for number in range(1, 50))]
        for step in range(5):
            for trial in trials:
                trial.report({f"m{index}": step for index in range(10)})
        assert ctx.flush(90)
        # prometheus.md: (metrics + 4) for each trial and rank, and 1 for each writer.
        assert len(scrape(page)) == 50 * (10 + 4) + 1

        for trial in trials[1:]:
            trial.close()
        assert ctx.flush(90)
        assert sum(one.value for one in scrape(page, "otel_ml_trial_running")) == 1
        monkeypatch.setattr(latest, "GRACE_S", 0)
        wait_for(lambda: len(scrape(page)) == (10 + 4) + 1)

    wait_for(lambda: scrape(page) == [])


def test_awkward_names_stay_apart_in_each_backend(start, cloudwatch):
    collector, values = start(), {name: float(n) for n, name in enumerate(AWKWARD_NAMES)}
    with otel_ml.init("e", send_to=collector.http_url) as ctx:
        ctx.report(values)
    collector.drain()
    collector.drain("otlp_http/cloudwatch")

    scraped = scrape(collector.metrics_address, "otel_ml_metric")
    sent = [point for point in cloudwatch.points if point.name == "otel_ml.metric"]
    stored = otel_ml.read(collector.archive_uri).metrics().to_pylist()
    assert {one.labels["name"]: one.value for one in scraped} == values
    assert {one.labels["name"]: one.value for one in sent} == values
    assert {row["name"]: row["value"] for row in stored} == values


def test_prometheus_gets_the_latest_value_and_the_archive_the_spike(start):
    collector = start()
    with otel_ml.init("e", send_to=collector.http_url) as ctx:
        for step in range(1000):
            ctx.report({"loss": 99.0 if step == 500 else 0.5}, step=step)
    collector.drain()

    assert scrape(collector.metrics_address, "otel_ml_metric")[0].value == 0.5
    assert scrape(collector.metrics_address, "otel_ml_step")[0].value == 999
    stored = otel_ml.read(collector.archive_uri).metrics("loss")["value"].to_pylist()
    assert stored == [0.5] * 500 + [99.0] + [0.5] * 499


def test_values_that_cloudwatch_refuses_reach_only_the_others(start, cloudwatch):
    collector = start()
    good = {f"m{index}": index + 0.5 for index in range(19)} | {"edge": -(2.0**360)}
    bad = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan, "huge": 1e200}
    with otel_ml.init("e", send_to=collector.http_url, sample_interval_s=0) as ctx:
        ctx.report(good | bad | {"tiny": 1e-200})
    collector.drain("otlp_http/cloudwatch")

    sent = {p.labels["name"]: p.value for p in cloudwatch.points if p.name == "otel_ml.metric"}
    assert sent == good | {"tiny": 0}
    assert set(cloudwatch.values("otel_ml.nonfinite", name="nan")) == {1}
    withheld = collector.own(
        "otelcol_processor_filter_datapoints_filtered", filter="filter/cloudwatch_values"
    )
    assert withheld == len(bad) * len(cloudwatch.values("otel_ml.metric", name="m0"))
    shown = {s.labels["name"]: s.value for s in scrape(collector.metrics_address, "otel_ml_metric")}
    assert math.isnan(shown["nan"])
    assert (shown["inf"], shown["huge"], shown["tiny"]) == (math.inf, 1e200, 1e-200)


def test_cloudwatch_requests_stay_within_the_limits_with_the_longest_names(start, cloudwatch):
    collector, names = start(), {f"{index:01024}" for index in range(1500)}
    with otel_ml.init("e" * 1024, "t" * 1024, send_to=collector.http_url) as ctx:
        ctx.report(dict.fromkeys(names, 1.0))
    collector.drain("otlp_http/cloudwatch")

    assert {p.labels["name"] for p in cloudwatch.points if p.name == "otel_ml.metric"} == names


def test_cloudwatch_can_be_switched_off(start, cloudwatch):
    collector = start(OTELCOL_CLOUDWATCH="off")
    with otel_ml.init("e", send_to=collector.http_url) as ctx:
        train(ctx, range(10))
    collector.stop()

    assert cloudwatch.requests == 0
    assert_complete(collector.archive_uri, "e", 10)


def test_experiments_share_no_object_and_writers_do(start, aws):
    collector = start(OTELCOL_S3_INTERVAL="1h")
    for experiment in ("a", "../Ünïcode b"):
        with otel_ml.init(experiment, send_to=collector.http_url) as ctx:
            for first in range(0, 50, 10):
                train(ctx, range(first, first + 10))
    for trial in range(3):
        otel_ml.init("c", str(trial), send_to=collector.http_url).close()
    assert aws.keys() == []
    collector.stop()

    assert len(aws.keys()) == len(aws.keys("otel-ml/experiment=")) == 3 * 2
    assert_complete(collector.archive_uri, "a", 50)
    assert all("/experiment=a/" in call.path for call in aws.calls("GetObject"))
    assert_complete(collector.archive_uri, "../Ünïcode b", 50)
    assert len(otel_ml.read(collector.archive_uri).trials(experiment="c")) == 3


def test_a_sender_cannot_choose_a_key_outside_the_prefix(start, aws):
    collector = start()
    prefixes = ["../out", "experiment=a/../../out", "/out", "experiment=..", "..", "x" * 2000, ""]
    for prefix in prefixes:
        request = ExportLogsServiceRequest()
        group = request.resource_logs.add()
        group.resource.attributes.add(key="otel_ml.prefix").value.string_value = prefix
        group.scope_logs.add().log_records.add(time_unix_nano=1).body.string_value = "hello"
        post(collector, "logs", request)
        post(collector, "logs", request, {"x-otel-ml-prefix": prefix})
    collector.drain()

    assert aws.keys() == aws.keys("otel-ml/shared/year=")
    assert len(otel_ml.read(collector.archive_uri).events("log")) == 2 * len(prefixes)


def test_other_programs_metrics_go_everywhere(start, cloudwatch):
    collector, request = start(), ExportMetricsServiceRequest()
    metrics, now = request.resource_metrics.add().scope_metrics.add().metrics, time.time_ns()
    metrics.add(name="queue.depth").gauge.data_points.add(time_unix_nano=now, as_int=7)
    latency = metrics.add(name="latency").histogram
    latency.aggregation_temporality = 2
    latency.data_points.add(time_unix_nano=now, count=1, sum=3, bucket_counts=[1])
    post(collector, "metrics", request)
    collector.drain()
    collector.drain("otlp_http/cloudwatch")

    assert scrape(collector.metrics_address, "queue_depth")[0].value == 7
    assert (cloudwatch.values("queue.depth"), cloudwatch.values("latency")) == ([7], [3])
    assert otel_ml.read(collector.archive_uri).samples("queue.depth")["value"].to_pylist() == [7]


def test_keys_are_in_utc_and_an_old_run_is_found_by_name(start, aws):
    def today():
        return datetime.datetime.now(datetime.timezone.utc).strftime("year=%Y/month=%m/day=%d")

    year_ago, days = (int(time.time()) - 365 * 86400) * 10**9, {today()}
    # At any hour, it is another day in one of these zones.
    for number, zone in enumerate(["Etc/GMT-14", "Etc/GMT+12"]):
        collector = start(TZ=zone)
        with otel_ml.init("old", f"t{number}", send_to=collector.http_url) as ctx:
            ctx._run.report({"loss": 1.0}, 0, None, year_ago)
        collector.stop()
    days.add(today())

    assert {"/".join(key.split("/")[2:5]) for key in aws.keys("otel-ml/")} <= days
    found = otel_ml.read(collector.archive_uri).metrics("loss", experiment="old")
    assert found["time"].cast("int64").to_pylist() == [year_ago] * 2
