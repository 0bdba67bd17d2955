"""`cloudwatch+otlp://`: what arrives at a stand-in that checks signatures and limits."""

import math
import os
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import otel_ml
from otel_ml._destinations.cloudwatch_otlp.excerpt import Excerpt
from otel_ml._destinations.cloudwatch_otlp.route import OtlpRoute
from otel_ml._destinations.cloudwatch_otlp.transport import SignedTransport
from otel_ml._format.attributes import unwrap
from otel_ml._model.console import ConsoleLine
from otel_ml._model.life_cycle import RunEnd
from otel_ml._model.records import RunKey, Sample, Span
from otel_ml._ship.destination import Batch, TooLarge
from support import cli, terminal, wait_for
from support.cloudwatch_otlp import (
    Refused,
    accepted_logs,
    accepted_points,
    accepted_spans,
    said,
)
from support.otlp import HttpReceiver
from support.tls import self_signed

TO = "cloudwatch+otlp://"
ALL = f"{TO}?include=alarms+console+spans&log_group=/ml"
HOUR_NS = 3600 * 10**9


def init(to=TO, experiment="exp", trial="t", **options):
    options = {"close_timeout_s": 120, "sample_interval_s": 0, **options}
    return otel_ml.init(experiment, trial, send_to=to, **options)


def sync(to=ALL, code=0):
    return terminal.run("sync", "data", "--send-to", to, "--timeout-s", 120, code=code)


def print_at(writer, run, text, time_ns=None):
    when = time_ns or time.time_ns()
    writer.submit(ConsoleLine.of(writer.origin, run.subject, when, text, "stdout"))


def span_at(writer, run, name, start_ns, end_ns, attributes=None, error=None):
    ids = os.urandom(16).hex(), os.urandom(8).hex(), None
    times = start_ns, end_ns
    writer.submit(Span(writer.origin, run.subject, name, *ids, *times, attributes or {}, error))


def lines(cloudwatch):
    records = (log.record for log in cloudwatch.logs if log.record.event_name == "otel_ml.console")
    return [unwrap(record.body)["message"] for record in records]


def paths(cloudwatch):
    return {path for path, _ in cloudwatch.calls}


def error_of(ctx):
    (state,) = ctx.stats()["destinations"].values()
    return state["error"]


def test_it_sends_only_the_gauges_of_the_otlp_destination(cloudwatch, aws, receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-api-key=for-another-backend")
    with init([TO, receiver.url], strict=True) as ctx, ctx.span("work"):
        for step in range(100):
            ctx.report({"val/loss": 100 - step, "mAP@0.5": 0.25}, step=step)

    def last(points):
        return {(point.name, *point.labels.items()): point.value for point in points}

    files = sorted(receiver.folder.glob("metrics_*"))
    assert last(cloudwatch.points) == last(accepted_points(files[-1].read_bytes()))
    assert cloudwatch.values("otel_ml.metric", name="val/loss", trial="t")[-1] == 1
    assert cloudwatch.values("otel_ml.trial.running")[-1] == 0
    assert paths(cloudwatch) == {"/v1/metrics"}
    assert not any("x-api-key" in headers for _, headers in cloudwatch.calls)
    assert aws.requests == []


def test_values_arrive_while_the_job_runs_with_a_roles_token_and_region(cloudwatch, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of/a+role=")
    cloudwatch.region = "eu-west-1"
    with init(f"{TO}?interval_s=0.1&region=eu-west-1") as ctx:
        for value in (3, 2):
            ctx.report({"loss": value})
            wait_for(lambda value=value: value in cloudwatch.values("otel_ml.metric"))

    assert {headers["X-Amz-Security-Token"] for _, headers in cloudwatch.calls} == {"of/a+role="}


def test_alarms_and_spans_go_on_request(cloudwatch):
    alarm = otel_ml.Alarm("diverged", when='nonfinite("loss") or last("loss") > 9')
    with init(ALL, "Résumé", alarms=[alarm]) as ctx, ctx.span("epoch"):
        ctx.report({"loss": math.inf})
        wait_for(lambda: cloudwatch.logs)

    firing = cloudwatch.logs[0]
    assert firing.record.event_name == "otel_ml.alarm.firing"
    assert unwrap(firing.record.body)["values"]['last("loss")'] == "inf"
    assert firing.group == "/ml"
    assert [path.name for path in Path("otel-ml-data").glob("experiment=*")] == [firing.stream]
    assert all(log.record.event_name.startswith("otel_ml.alarm.") for log in cloudwatch.logs)
    assert cloudwatch.spans[0].name == "epoch"
    assert len(cloudwatch.spans) == 2


def test_the_last_lines_of_a_job_that_is_killed_arrive_once(cloudwatch, tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, otel_ml\n"
        "ctx = otel_ml.init('named')\n"
        "ctx.report({'loss': 1})\n"
        "print('first', flush=True)\n"
        "ctx.flush(120)\n"
        "print('last words', flush=True)\n"
        "os.kill(os.getpid(), 9)\n"
    )

    cli("run", "--send-to", ALL, "--", sys.executable, "job.py", check=False)

    printed = [line for line in lines(cloudwatch) if not line.startswith("otel_ml: waiting")]
    assert printed == ["first", "last words"]
    assert cloudwatch.values("otel_ml.metric") != []
    (row,) = terminal.run("cloudwatch", "cost", "--send-to", TO, "--json").json()
    assert row["experiment"] == "named", "the run under default names published nothing"


@pytest.mark.parametrize("to", [pytest.param(TO, marks=pytest.mark.soak), ALL])
def test_the_quota_deletes_nothing_for_having_been_sent_there(cloudwatch, to, column):
    with init(to, max_disk_mb=0.05) as ctx:
        for step in range(60):
            ctx.report({f"m{n}": math.sin(step * n) for n in range(200)}, step=step)
            ctx.flush(120)

    kept = column("metrics", "step", "m1")
    assert 0 < len(kept) < 60, "the quota was reached"
    assert kept == list(range(len(kept)))


def test_values_that_cloudwatch_refuses_do_not_cost_the_others(cloudwatch, said):
    with init() as ctx:
        ctx.report({"nan": math.nan, "inf": -math.inf, "huge": 1e200, "tiny": 1e-200, "fine": 1})
        ctx.flush(120)

    sent = {p.labels["name"]: p.value for p in cloudwatch.points if p.name == "otel_ml.metric"}
    assert sent == {"tiny": 0, "fine": 1}
    assert cloudwatch.values("otel_ml.nonfinite", name="nan")[-1] == 1
    assert len(said("'huge' is beyond ±2^360")) == 1


def test_many_points_long_names_and_a_large_resource_fit(cloudwatch, journal, monkeypatch):
    attributes = [f"long{n}={'é' * 1500}" for n in range(30)] + [f"k{n}=v" for n in range(200)]
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", ",".join(attributes))
    alike = [f"{'精' * 1000}{n}" for n in range(300)]
    with journal("e" * 200) as writer:
        run = writer.start_run("t")
        run.report(dict.fromkeys(alike, 1))
        print_at(writer, run, "hello")
        run.end("finished")
    monkeypatch.delenv("OTEL_RESOURCE_ATTRIBUTES")
    with journal() as writer:
        writer.start_run("t").report({f"m{n}": 1 for n in range(2500)})

    sync()

    assert len({p.labels["name"] for p in cloudwatch.points if "name" in p.labels}) == 2800
    assert lines(cloudwatch) == ["hello"]
    assert cloudwatch.spans


def test_metrics_narrows_what_is_sent_but_not_how_a_trial_is_doing(cloudwatch, journal):
    with journal() as writer:
        run = writer.start_run("t")
        run.report({"loss": 1, "val/acc": 1, "lr": 1, "norm": math.nan})
        writer.sample([Sample(name, 1) for name in ("hw.power", "hw.energy", "hw.gpu.io")])

    def sent(options):
        cloudwatch.points.clear()
        sync(TO + options)
        named = (p for p in cloudwatch.points if p.name.startswith(("hw.", "otel_ml.metric")))
        assert cloudwatch.values("otel_ml.nonfinite")
        assert cloudwatch.values("otel_ml.step")
        return {point.labels.get("name", point.name) for point in named}

    assert sent("") == {"loss", "val/acc", "lr", "hw.power"}
    assert sent("?metrics=loss+val/*+hw.energy") == {"loss", "val/acc", "hw.energy"}


def test_days_of_lines_and_spans_arrive_once_and_what_is_too_old_is_counted(cloudwatch, journal):
    now, ages_h = time.time_ns(), [15 * 24, *range(100, 0, -10)]
    with journal() as writer:
        run = writer.start_run("t")
        for age_h in ages_h:
            print_at(writer, run, f"{age_h}", now - age_h * HOUR_NS)
            span_at(writer, run, f"{age_h}", now - age_h * HOUR_NS, now - age_h * HOUR_NS + 1)
        print_at(writer, run, "from the future", now + 3 * HOUR_NS)
        span_at(writer, run, "three days", now - 72 * HOUR_NS, now)

    outcome = sync(code=1)

    recent = [str(age_h) for age_h in ages_h[1:]]
    assert lines(cloudwatch) == recent
    assert [span.name for span in cloudwatch.spans][:11] == [*recent, "three days"]
    assert "0 B waiting, 3 rejected" in outcome.out


def test_records_that_are_too_large_lose_their_middle(cloudwatch, journal):
    now, text = time.time_ns(), f"start {'é' * 600_000} end"
    with journal() as writer:
        run = writer.start_run("t")
        for _ in range(3):
            print_at(writer, run, text)
        error = {"exception.message": text, "exception.stacktrace": text}
        span_at(writer, run, "failed", now, now, {"small": "whole"}, error)
        span_at(writer, run, "hopeless", now, now, {"many": list(range(10**6, 10**6 + 40_000))})

    assert "1 rejected" in sync(code=1).out

    (span,) = (span for span in cloudwatch.spans if span.name in ("failed", "hopeless"))
    for cut in (*lines(cloudwatch), span.status.message):
        assert (cut[:7], cut[-5:]) == ("start é", "é end")
    assert len(lines(cloudwatch)) == 3
    assert span.attributes[0].value.string_value == "whole"


def logs_request(count=1, size=1, apart_h=0, age_h=0, resource=1):
    request = ExportLogsServiceRequest()
    group = request.resource_logs.add()
    group.resource.attributes.add(key="k").value.string_value = "x" * resource
    records, now = group.scope_logs.add().log_records, time.time_ns() - age_h * HOUR_NS
    for number in range(count):
        when = now - number * apart_h * HOUR_NS
        records.add(event_name="otel_ml.console", time_unix_nano=when)
        records[-1].body.string_value = "x" * size
    return request.SerializeToString()


def spans_request(count=1, size=1, apart_h=0, age_h=0, resource=1):
    request = ExportTraceServiceRequest()
    group = request.resource_spans.add()
    group.resource.attributes.add(key="k").value.string_value = "x" * resource
    spans, now = group.scope_spans.add().spans, time.time_ns() - age_h * HOUR_NS
    for number in range(count):
        when = now - number * apart_h * HOUR_NS
        spans.add(name="x" * size, start_time_unix_nano=when, end_time_unix_nano=when)
    return request.SerializeToString()


@pytest.mark.parametrize(
    "past", [{"count": 10_001}, {"count": 30, "size": 190_000}, {"count": 2, "apart_h": 25}]
)
@pytest.mark.parametrize(
    ("signal", "make", "accepted"),
    [("logs", logs_request, accepted_logs), ("traces", spans_request, accepted_spans)],
)
def test_a_batch_that_the_stand_in_would_refuse_is_split(signal, make, accepted, past):
    assert len(accepted(make(count=10_000))) == 10_000
    for fault in (past, {"age_h": 15 * 24}, {"resource": 16_001}, {"size": 1_100_000}):
        with pytest.raises(Refused):
            accepted(make(**fault))

    with pytest.raises(TooLarge):
        Excerpt(Batch(signal, make(**past)), ["otel_ml.console"])


@pytest.mark.parametrize(
    ("path", "status", "message", "advice"),
    [
        ("logs", 500, "", "HTTP 500"),
        ("logs", 400, "Rate exceeded", "Rate exceeded"),
        pytest.param(
            "logs", 403, "User is not authorized", "Allow logs:PutLogEvents", marks=pytest.mark.soak
        ),
        ("traces", 403, "User is not authorized", "Allow xray:PutTraceSegments"),
        pytest.param(
            "traces",
            403,
            "role/signature-lab, with an explicit deny",
            "A policy denies",
            marks=pytest.mark.soak,
        ),
        ("traces", 400, "Use the UpdateTraceSegmentDestination API", "Transaction Search"),
        pytest.param(
            "traces", 403, "Signature expired: too early", "clock", marks=pytest.mark.soak
        ),
        pytest.param("traces", 404, "", "that the region takes OTLP", marks=pytest.mark.soak),
    ],
)
def test_trouble_with_records_loses_none_and_holds_up_no_values(
    cloudwatch, path, status, message, advice
):
    cloudwatch.replies[f"/v1/{path}"] = status, said(message)
    alarm = otel_ml.Alarm("high", when='last("loss") > 1')
    with init(f"{ALL}&interval_s=0.1", alarms=[alarm]) as ctx:
        with ctx.span("work"):
            ctx.report({"loss": 2})
        assert advice in wait_for(lambda: error_of(ctx))
        ctx.report({"loss": 3})
        wait_for(lambda: 3 in cloudwatch.values("otel_ml.metric"))
        cloudwatch.replies.clear()

    assert [log.record.event_name for log in cloudwatch.logs].count("otel_ml.alarm.firing") == 1
    assert [span.name for span in cloudwatch.spans].count("work") == 1


@pytest.mark.parametrize("path", ["logs", "traces"])
def test_one_services_retry_after_holds_up_no_other(cloudwatch, path):
    cloudwatch.replies[f"/v1/{path}"] = 429, said("slow down")
    cloudwatch.reply_headers["Retry-After"] = "3000"
    alarm = otel_ml.Alarm("high", when='last("loss") > 1')
    with init(f"{ALL}&interval_s=0.1", alarms=[alarm], close_timeout_s=0.1) as ctx:
        with ctx.span("work"):
            ctx.report({"loss": 2})
        assert "429" in wait_for(lambda: error_of(ctx))
        ctx.report({"loss": 3})
        wait_for(lambda: 3 in cloudwatch.values("otel_ml.metric"))
        wait_for(lambda: cloudwatch.spans if path == "logs" else cloudwatch.logs)

    assert [called for called, _ in cloudwatch.calls].count(f"/v1/{path}") == 1


@pytest.mark.parametrize(("to", "end"), [(TO, "\n"), (TO, "\u2019"), ("cloudwatch://Ml", "\n")])
def test_a_token_that_no_header_can_hold_is_not_shown(cloudwatch, monkeypatch, caplog, to, end):
    monkeypatch.setenv("AWS_SESSION_TOKEN", f"MadeUpValue123{end}")
    with init(to, close_timeout_s=0.1) as ctx:
        ctx.report({"loss": 2})
        ctx.flush(1)
        error = wait_for(lambda: error_of(ctx))

    assert "MadeUpValue" not in error + caplog.text
    assert to != TO or "X-Amz-Security-Token would have a line break" in error


def test_a_logs_endpoint_that_is_down_holds_up_no_values(cloudwatch, aws, monkeypatch):
    aws.off()  # It makes the log streams.
    monkeypatch.setenv("AWS_ENDPOINT_URL_CLOUDWATCH_LOGS", aws.url)
    alarm = otel_ml.Alarm("high", when='last("loss") > 1')
    with init(f"{ALL}&interval_s=0.1", alarms=[alarm], close_timeout_s=0.1) as ctx:
        ctx.report({"loss": 2})
        assert "does not answer" in wait_for(lambda: error_of(ctx))
        ctx.report({"loss": 3})
        wait_for(lambda: 3 in cloudwatch.values("otel_ml.metric"))


def test_points_that_are_refused_inside_a_200_are_told_and_the_rest_are_sent(cloudwatch):
    partial = {"rejected_data_points": 2, "error_message": "too many new series"}
    reply = ExportMetricsServiceResponse(partial_success=partial).SerializeToString()
    cloudwatch.replies["/v1/metrics"] = 200, reply
    with init(f"{TO}?interval_s=1000") as ctx:
        wait_for(lambda: error_of(ctx))
        ctx.report({f"m{n}": 1 for n in range(2500)})
        cloudwatch.calls.clear()
        ctx.flush(120)

        assert "too many new series" in error_of(ctx)
        assert len(cloudwatch.calls) >= 3


def test_a_key_that_is_renewed_in_its_file_is_read_again(cloudwatch, monkeypatch, tmp_path):
    def write_key(secret):
        text = f"[default]\naws_access_key_id=testing\naws_secret_access_key={secret}\n"
        (tmp_path / "new").write_text(text)
        (tmp_path / "new").replace(tmp_path / "keys")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    write_key("old")
    with init(f"{TO}?interval_s=0.1") as ctx:
        ctx.report({"loss": 1})
        assert "Check the credentials" in wait_for(lambda: error_of(ctx))
        write_key("testing")
        wait_for(lambda: cloudwatch.points)

    assert set(cloudwatch.refusals) == {"Expected a signature that matches"}
    cloudwatch.refusals.clear()


def test_a_group_that_is_missing_or_a_stream_that_is_deleted_loses_nothing(
    cloudwatch, aws, journal
):
    logs, to = aws.client("logs"), f"{TO}?include=console&log_group=later"
    with journal() as writer:
        print_at(writer, writer.start_run("t"), "one")
    sync(to, code=1)
    logs.create_log_group(logGroupName="later")
    sync(to)
    assert lines(cloudwatch) == ["one"]

    with init(f"{TO}?include=alarms&log_group=/ml", alarms=[high(1), high(2)]) as ctx:
        ctx.report({"loss": 1.5})
        wait_for(lambda: len(cloudwatch.logs) == 2)
        logs.delete_log_stream(logGroupName="/ml", logStreamName="experiment=exp")
        ctx.report({"loss": 2.5})
        wait_for(lambda: len(cloudwatch.logs) == 3)


def high(limit):
    return otel_ml.Alarm(f"over {limit}", when=f'last("loss") > {limit}')


def test_without_a_region_or_a_key_training_goes_on_and_is_told(cloudwatch, monkeypatch, tmp_path):
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    for lacking, advice in (("ACCESS_KEY_ID", "No AWS credentials"), ("DEFAULT_REGION", "region")):
        monkeypatch.delenv(f"AWS_{lacking}")
        monkeypatch.delenv("AWS_REGION", raising=False)
        with init() as ctx:
            ctx.report({"loss": 1})
            ctx.flush(120)
            assert advice in error_of(ctx)


def test_a_private_authority_is_trusted_as_boto3_would(aws, monkeypatch, tmp_path):
    def doctor(code):
        return terminal.run("doctor", "--send-to", TO, "--timeout-s", 60, "--json", code=code).out

    certificate, key = self_signed(tmp_path)
    with HttpReceiver(tmp_path / "received", tls=(certificate, key)) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        assert "AWS_CA_BUNDLE" in doctor(1)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        doctor(0)


@pytest.mark.parametrize(
    ("region", "suffix"),
    [("us-gov-west-1", "amazonaws.com"), ("cn-north-1", "amazonaws.com.cn")],
)
def test_each_endpoint_is_that_of_the_regions_partition(monkeypatch, region, suffix):
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
    route = OtlpRoute(urlsplit(f"{TO}?region={region}"))
    hosts = {"metrics": "monitoring", "logs": "logs", "traces": "xray"}

    for signal, host in hosts.items():  # Nothing is sent.
        url = SignedTransport(signal, route)._url
        assert url == f"https://{host}.{region}.{suffix}/v1/{signal}"


@pytest.mark.parametrize(
    ("rest", "advice"),
    [
        ("Training", "no namespace"),
        ("?include=steps", "alarms+console+spans"),
        ("?include=console", "log_group="),
        ("?log_group=/ml", "include="),
        ("?include=alarms&log_group=a%0Ab", "ASCII letters"),
        ("?period_s=60", "no option 'period_s'"),
        ("?interval_s=0", "interval_s"),
        ("?region=not a region", "region"),
    ],
)
def test_a_bad_address_is_refused_with_the_fix(rest, advice):
    with pytest.raises(otel_ml.ConfigError) as refusal:
        init(TO + rest)

    assert advice in str(refusal.value)


def test_the_name_in_a_message_leads_to_the_same_place_in_the_journal():
    reordered = f"{TO}?log_group=/ml&interval_s=9&include=spans,console,alarms"

    assert [OtlpRoute(urlsplit(to)).name for to in (reordered, ALL, f"{TO}/")] == [ALL, ALL, TO]


def test_doctor_tries_each_endpoint_and_stores_no_data(cloudwatch, aws):
    def doctor(to, code=1):
        return terminal.run("doctor", "--send-to", to, "--timeout-s", 60, "--json", code=code).out

    doctor(ALL, code=0)
    assert paths(cloudwatch) == {"/v1/metrics", "/v1/logs", "/v1/traces"}
    assert (cloudwatch.points, cloudwatch.logs, cloudwatch.spans) == ([], [], [])

    assert "aws logs create-log-group --log-group-name /other" in doctor(ALL[:-3] + "/other")
    aws.fail("AccessDeniedException", operation="CreateLogStream")
    assert "Allow logs:CreateLogStream" in doctor(ALL)
    cloudwatch.replies["/v1/metrics"] = 403, said("not authorized")
    assert "Allow cloudwatch:PutMetricData" in doctor(TO)
    cloudwatch.replies["/v1/metrics"] = 400, b"<UnknownOperationException/>"
    assert "UnknownOperation" in doctor(TO)


def test_the_estimate_counts_each_point_with_its_name_and_resource(cloudwatch, journal):
    start = time.time_ns() - HOUR_NS
    with journal() as writer:
        run = writer.start_run("t", start_ns=start)
        for minute in range(60):
            run.report({f"m{n}": 1 for n in range(50)}, time_ns=start + minute * HOUR_NS // 60)
            print_at(writer, run, "x" * 1000)
        resource = sum(len(f"{key}{value}") for key, value in writer.origin.resource.items())
    sync()
    sent = {(point.name, *point.labels.items()): point for point in cloudwatch.points}.values()
    text = sum(len("".join([p.name, *p.labels, *p.labels.values()])) + resource for p in sent)

    def bill(to):
        (row,) = terminal.run("cloudwatch", "cost", "data", "--send-to", to, "--json").json()
        return row

    usual, slower, everything = bill(TO), bill(f"{TO}?interval_s=30"), bill(ALL)
    assert usual["series"] == len(sent)
    assert 1 < usual["metrics_bytes"] / (text * 720) < 1.6, "the text, and protobuf around it"
    assert usual["usd"] == pytest.approx(usual["metrics_bytes"] / 1e9 * 0.5)
    assert usual["usd_per_month"] == pytest.approx(usual["usd"] * 730, rel=0.1)
    assert slower["usd"] == pytest.approx(usual["usd"] / 6, rel=0.01)
    assert bill(f"{TO}?metrics=m0")["series"] == len(sent) - 49
    assert usual["logs_bytes"] == usual["spans_bytes"] == 0 < everything["spans_bytes"]
    assert 60_000 < everything["logs_bytes"] < 120_000
    assert "MiB" in terminal.run("cloudwatch", "cost", "data", "--send-to", TO).line("exp")


def test_an_end_that_only_a_helper_recorded_costs_nothing(journal):
    with journal("seen") as helper:
        subject = RunKey("t", "1" * 16, 0)
        helper.submit(RunEnd.of(helper.origin, subject, time.time_ns(), status="finished"))
    with journal("trained") as rank:
        rank.start_run("t").end("finished")

    rows = terminal.run("cloudwatch", "cost", "data", "--send-to", TO, "--json").json()

    assert [row["experiment"] for row in rows] == ["trained"]
