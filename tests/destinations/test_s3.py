"""`s3://`: what is uploaded, when, and under which keys."""

import gzip
import re
import shutil
import time

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

import otel_ml
from otel_ml._model.records import Sample
from support import cli, terminal, wait_for

TO = "s3://archive/runs"


def sync(*more):
    return terminal.run("sync", "data", "--send-to", TO, "--timeout-s", 120, *more)


def objects(aws):
    s3 = aws.client("s3")
    return {
        key: s3.get_object(Bucket=aws.bucket, Key=key)["Body"].read() for key in aws.keys("runs/")
    }


def sequence_numbers(aws):
    """Of every stored log record, repeats included, read with nothing but gzip and protobuf."""
    logs = (data for key, data in objects(aws).items() if "/logs_" in key)
    return [
        attribute.value.int_value
        for data in logs
        for group in ExportLogsServiceRequest.FromString(gzip.decompress(data)).resource_logs
        for scope in group.scope_logs
        for record in scope.log_records
        for attribute in record.attributes
        if attribute.key == "otel_ml.seq"
    ]


def test_s3_gives_back_what_the_journal_held(aws):
    with otel_ml.init("exp", "t", directory="data", send_to=TO, close_timeout_s=120) as ctx:
        with ctx.trial("a") as a, ctx.trial("b") as b:
            for step in range(300):
                with a.span("epoch"):
                    a.report({"loss": step}, step=step)
                    b.report({"loss": -step}, step=step)
        wait_for(lambda: otel_ml.read("data").samples().num_rows)
    tables = ("trials", "metrics", "spans", "samples")
    local = {name: getattr(otel_ml.read("data"), name)() for name in tables}
    shutil.rmtree("data")

    archive = otel_ml.read(TO)

    for name, table in local.items():
        order = [(column, "ascending") for column in table.column_names]
        assert getattr(archive, name)().sort_by(order) == table.sort_by(order), name
    assert archive.metrics(trial="b")["value"].to_pylist() == [-step for step in range(300)]
    assert archive.problems == aws.invalid == []


def test_each_record_is_filed_once_under_its_trial_or_its_experiment(aws, journal):
    with journal() as writer:
        runs = [writer.start_run(name) for name in ("a", "b")]
        for run in runs:
            run.report({"loss": 1})
        writer.sample([Sample("cluster.nodes.active", 1)])

    sync()

    folders = {
        key.rpartition("/")[0].removeprefix("runs/experiment=exp") for key in aws.keys("runs/")
    }
    assert folders == {"", "/trial=a", "/trial=b"}
    numbers = sequence_numbers(aws)
    assert len(numbers) == len(set(numbers)) == 7


def test_uploads_come_at_the_interval_without_a_flush(aws):
    with otel_ml.init("exp", "t", send_to=f"{TO}?interval_s=0.2") as ctx:
        archive = otel_ml.read(TO)
        for step in range(3):
            ctx.report({"loss": 1}, step=step)
            wait_for(lambda step=step: archive.metrics().num_rows == step + 1)
        assert archive.trials()["status"].to_pylist() == ["running"]


def test_sending_again_changes_no_object(aws, journal):
    with journal() as writer:
        writer.start_run("t").report({"loss": 1})
    sync()
    before = objects(aws)

    sync("--from-start")

    assert len(aws.calls("PutObject")) == 2 * len(before)
    assert objects(aws) == before


def test_a_batch_that_fails_part_way_is_resumed(aws, journal):
    with journal() as writer:
        for number in range(6):
            writer.start_run(f"t{number}").report({"loss": 1})
    aws.fail("SlowDown", 503, operation="PutObject", after=3, times=2)

    sync()

    assert aws.turned_away == 2
    assert len(aws.calls("PutObject")) == len(aws.keys()) == 12


def test_an_outage_loses_nothing(aws):
    with otel_ml.init("exp", "t", send_to=f"{TO}?interval_s=0.1", close_timeout_s=120) as ctx:
        ctx.report({"loss": 0})
        assert ctx.flush(120)
        with aws.outage():
            ctx.report({"loss": 1})
            wait_for(lambda: aws.turned_away >= 2)
        ctx.report({"loss": 2})

    assert otel_ml.read(TO).metrics()["value"].to_pylist() == [0, 1, 2]


def test_keys_hold_no_time_so_an_old_run_from_any_zone_is_found_by_name(aws, journal):
    year_ago = (int(time.time()) - 365 * 86_400) * 10**9
    with journal() as writer:
        writer.start_run("t", start_ns=year_ago).report({"loss": 1}, time_ns=year_ago)
    keys = []
    for zone, prefix in (("AAA+11", "west"), ("BBB-13", "east")):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", zone)
            cli("sync", "data", "--send-to", f"s3://archive/{prefix}", "--timeout-s", 120)
        keys.append([key.removeprefix(prefix) for key in aws.keys(prefix)])

    assert keys[0] == keys[1] != []
    found = otel_ml.read("s3://archive/east").metrics(experiment="exp", trial="t")
    assert found["time"].cast("int64").to_pylist() == [year_ago]


@pytest.mark.parametrize("name", ["../../other", "a/b", "试验 %2F+", "X" * 1024])
def test_names_cannot_leave_the_prefix(aws, name):
    with otel_ml.init(name, name, send_to=TO, sample_interval_s=0, close_timeout_s=120) as ctx:
        ctx.report({"loss": 1})

    shape = r"runs/experiment=[\w.-]+/trial=[\w.-]+/(logs|traces)_\w+\.binpb\.gz"
    assert all(re.fullmatch(shape, key, re.ASCII) for key in aws.keys(""))
    assert otel_ml.read(TO).metrics(experiment=name, trial=name).num_rows == 1
