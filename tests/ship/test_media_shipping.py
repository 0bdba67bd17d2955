"""Rich values reach the destinations that keep history, after the numbers, and no others."""

import pathlib
import shutil
import threading

import pytest

import otel_ml
from otel_ml._ship.awaited import AwaitedSegments
from support import cli, wait_for
from support.aws import aws  # noqa: F401
from support.otlp import GrpcReceiver
from support.rich_values import assert_every_kind, noise, report_every_kind

MEDIA = b"otel_ml.media"


def test_s3_gets_them_while_alarms_and_other_destinations_see_only_numbers(aws):  # noqa: F811
    payloads, archive = [], f"s3://{aws.bucket}/runs"
    send_to = [archive, "cloudwatch://Training", lambda batch: payloads.append(batch.payload)]
    alarms = [otel_ml.Alarm("spoilt", 'last("loss") > 100')]
    with otel_ml.init(
        "e", "t", send_to=send_to, alarms=alarms, close_timeout_s=120, strict=True
    ) as ctx:
        report_every_kind(ctx, range(5))
    segments = list(pathlib.Path().rglob("media-*/*.gz"))
    assert segments and not any(AwaitedSegments()(one, one.stat().st_size) for one in segments)
    shutil.rmtree("otel-ml-data")

    assert_every_kind(archive, range(5))
    assert b"loss" in b"".join(payloads) and MEDIA not in b"".join(payloads)
    assert "loss" in str(aws.series()) and "image" not in str(aws.series())
    assert [state["waiting_bytes"] for state in ctx.stats()["destinations"].values()] == [0] * 3


def test_sync_sends_the_largest_and_the_smallest_within_grpcs_default_limit(tmp_path):
    with otel_ml.init(directory="many", trial="t", close_timeout_s=120) as ctx:
        ctx.report({f"{number}": otel_ml.Text("") for number in range(12_000)})
    with otel_ml.init(close_timeout_s=120) as ctx:
        report_every_kind(ctx, range(3), side=830)
    assert max(otel_ml.read().media()["size"].to_pylist()) > 2_000_000

    for folder, most in (("otel-ml-data", 2_500_000), ("many", 1_100_000)):
        with GrpcReceiver(tmp_path / f"from-{folder}") as receiver:
            cli("sync", folder, "--send-to", receiver.url)
        assert max(path.stat().st_size for path in receiver.folder.iterdir()) < most

    assert_every_kind("from-otel-ml-data", range(3), side=830)
    assert otel_ml.read("from-many").media().num_rows == 12_000


def test_numbers_overtake_a_backlog_of_images(receiver):
    order, is_held, release = [], threading.Event(), threading.Event()

    def reply(signal, body):
        if signal == "logs":
            order.append("image" if MEDIA in body else "urgent" if b"urgent" in body else "")
        if MEDIA in body:
            is_held.set()
            release.wait()
        return 200

    receiver.otherwise = lambda signal, body: 503 if MEDIA in body else 200
    with otel_ml.init(send_to=receiver.url, close_timeout_s=120) as ctx:
        for step in range(8):
            ctx.report({"image": otel_ml.Image(noise(step, 600))})
        wait_for(lambda: ctx.stats()["written"] == 8)
        receiver.otherwise = reply
        assert is_held.wait(60)
        ctx.report({"urgent": 1})
        wait_for(lambda: ctx.stats()["written"] == 9)
        ctx.flush(0.01)
        release.set()

    assert [one for one in order if one][:3] == ["image", "urgent", "image"]
    assert otel_ml.read(receiver.folder).media().num_rows == 8


@pytest.mark.usefixtures("ships_in_job")
def test_numbers_go_on_while_the_shipper_rests_between_images(receiver, monkeypatch):
    monkeypatch.setattr("otel_ml._ship.shipper.REST_PER_WORK", 10**6)
    with otel_ml.init(send_to=receiver.url, close_timeout_s=120) as ctx:
        for step in range(3):
            ctx.report({"image": otel_ml.Image(noise(step, 600))})
        wait_for(lambda: any(size > 10**6 for _, size in receiver.accepted))
        ctx.report({"loss": 1})
        wait_for(lambda: otel_ml.read(receiver.folder).metrics().num_rows)
        assert otel_ml.read(receiver.folder).media().num_rows == 1

    assert otel_ml.read(receiver.folder).media().num_rows == 3


def test_a_server_that_takes_no_image_gets_every_number_and_close_says_what_is_left(receiver, said):
    receiver.otherwise = lambda signal, body: 403 if MEDIA in body else 200
    with otel_ml.init(send_to=receiver.url, close_timeout_s=120) as ctx:
        for step in range(3):
            report_every_kind(ctx, [step])
            assert not ctx.flush(60)
            assert otel_ml.read(receiver.folder).metrics("loss").num_rows == step + 1
    assert said("To send it, run: otel-ml sync")

    receiver.otherwise = 200
    cli("sync", "otel-ml-data", "--send-to", receiver.url)

    assert_every_kind(receiver.folder, range(3))
