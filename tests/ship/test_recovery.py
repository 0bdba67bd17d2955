"""One failure costs one batch or one wait, and switches nothing off."""

import itertools
import json
import pathlib
import signal
import threading
import time

import pytest

import otel_ml
from otel_ml._destinations.sync import once
from otel_ml._ship import backoff
from support import free_port, terminal, wait_for
from support.accounts import journal_bytes, last_health, points, report, values_dropped
from support.otlp import SLOW_HEADERS, HttpReceiver, Trickler

QUIET = {"sample_interval_s": 0, "close_timeout_s": 120}
HERE = "otel-ml-data"

in_job = pytest.mark.usefixtures("ships_in_job")


def sync(url, *more, code=0):
    return terminal.run("sync", HERE, "--send-to", url, *more, code=code)


def error_of(ctx, url):
    return ctx.stats()["destinations"][url]["error"]


def test_one_rejection_under_a_quota_costs_only_that_batch_which_stays_on_disk(receiver):
    receiver.replies = [500]
    with otel_ml.init(max_disk_mb=0.3, send_to=receiver.url, **QUIET) as ctx:
        for first in range(0, 10_000, 200):
            report(ctx, range(first, first + 200))
            ctx.flush(60)

    assert ctx.stats()["dropped"] == {} and journal_bytes() < 600_000
    assert 98_000 <= len(points(receiver.folder)) < 100_000
    sync(receiver.url, "--from-start")
    assert len(points(receiver.folder)) == 100_000


def test_rejected_segments_give_way_and_are_counted_rather_than_end_the_recording(receiver):
    receiver.otherwise = 400
    with otel_ml.init(max_disk_mb=0.1, send_to=receiver.url, **QUIET) as ctx:
        for first in range(0, 4000, 100):
            receiver.otherwise = 400 if first < 3000 else 200
            report(ctx, range(first, first + 100))
            ctx.flush(60)

    dropped = ctx.stats()["dropped"]
    assert {step for _, step in points(receiver.folder)} == set(range(3000, 4000))
    assert "quota" not in dropped
    assert len(points(HERE, receiver.folder)) + dropped["rejected"] == 40_000
    assert last_health()["dropped"] == dropped


def rotate_beside_a_healthy_one(receiver, folder, steps):
    with (
        HttpReceiver(folder) as other,
        otel_ml.init(max_disk_mb=0.1, send_to=[receiver.url, other.url], **QUIET) as ctx,
    ):
        for first in range(0, steps, 100):
            report(ctx, range(first, first + 100))
            ctx.flush(60)
    return ctx, other


def test_what_one_destination_rejects_is_not_lost_if_another_keeps_it(receiver, tmp_path):
    receiver.otherwise = 400
    ctx, other = rotate_beside_a_healthy_one(receiver, tmp_path / "other", 3000)

    assert ctx.stats()["dropped"] == {} and len(points(other.folder)) == 30_000


def test_what_was_rejected_and_has_left_the_journal_stays_lacking(receiver, tmp_path, said):
    receiver.replies = [500]
    ctx, _ = rotate_beside_a_healthy_one(receiver, tmp_path / "other", 2000)

    (closing,) = said("closed with trouble")
    assert "cannot be sent again" in closing and "run: otel-ml sync" not in closing
    rejected = ctx.stats()["destinations"][receiver.url]["rejected"]
    assert rejected and f"{rejected} rejected" in sync(receiver.url, "--from-start", code=1).out
    assert last_health()["destinations"][receiver.url]["rejected"] == rejected


def test_spans_that_a_backend_does_not_take_give_way_to_values(receiver, monkeypatch):
    monkeypatch.setattr("otel_ml._record.quota.LONGEST_WAIT_S", 0.1)
    receiver.otherwise = lambda kind, body: 404 if kind == "traces" else 200
    with otel_ml.init(max_disk_mb=0.1, send_to=receiver.url, capture=False, **QUIET) as ctx:
        for step in range(6000):
            with ctx.span("step"):
                ctx.report({"loss": 1}, step=step)
            if step % 100 == 99:
                ctx.flush(60)

    dropped = ctx.stats()["dropped"]
    assert len(points(receiver.folder)) == 6000 and list(dropped) == ["other_records"]
    assert otel_ml.read().spans().num_rows + dropped["other_records"] == 6001


def test_flush_after_close_is_true_if_an_outage_was_made_good(receiver):
    receiver.replies = [503]
    with otel_ml.init(send_to=receiver.url, **QUIET) as ctx:
        report(ctx, range(1))

    assert ctx.stats()["errors"] and ctx.flush()


@in_job
def test_a_burst_past_the_quota_wakes_the_shipper(receiver, monkeypatch):
    monkeypatch.setattr("otel_ml._record.quota.LONGEST_WAIT_S", 60)
    monkeypatch.setattr("otel_ml._ship.destination.Destination.interval_s", 3600)
    with otel_ml.init(max_disk_mb=0.3, send_to=receiver.url, **QUIET) as ctx:
        report(ctx, range(10_000))

    assert ctx.stats()["dropped"] == {} and len(points(receiver.folder)) == 100_000


def test_a_forked_childs_journal_makes_room_too(receiver, script):
    child = script(f"""
        import multiprocessing, random, otel_ml
        from otel_ml._record import quota
        quota.LONGEST_WAIT_S = 60
        def work():
            for step in range(2500):
                ctx.report({{f"m{{n}}": random.random() for n in range(10)}}, step=step)
            ctx.flush(120)
            print(ctx.stats()["dropped"])
        with otel_ml.init(max_disk_mb=0.15, send_to={receiver.url!r}, close_timeout_s=60) as ctx:
            worker = multiprocessing.get_context("fork").Process(target=work)
            worker.start()
            worker.join()
    """)

    assert child.communicate()[0] == "{}\n" and len(points(receiver.folder)) == 25_000


def test_a_deleted_folder_loses_nothing_that_was_delivered(receiver):
    # Provenance may be written after the flush, and a segment that is not all sent counts as lost.
    with otel_ml.init(send_to=receiver.url, capture=False, **QUIET) as ctx:
        report(ctx, range(10))
        assert ctx.flush(60)
        for path in pathlib.Path(HERE).rglob("*.gz"):
            path.unlink()
        report(ctx, range(10, 20))

    assert len(points(receiver.folder)) + values_dropped(ctx.stats()) == 200


@pytest.mark.parametrize("limit", [256 << 10, 100_000])
def test_a_size_limit_and_throttling_get_everything_once(receiver, limit):
    with otel_ml.init(**QUIET) as ctx:
        report(ctx, range(12_000))
    numbers = itertools.count(1)
    receiver.otherwise = lambda _, body: (
        429 if next(numbers) % 6 == 0 else 413 if len(body) > limit else 200
    )

    sync(receiver.url)

    assert len(points(receiver.folder)) == 120_000
    assert receiver.history_bytes < 1.01 * journal_bytes()


def test_a_batch_that_was_going_in_pieces_is_taken_up_by_the_next_process(receiver):
    with otel_ml.init(**QUIET) as ctx:
        for number in range(200):
            ctx.report({"m0": 1}, step=number)
            ctx.set_params({"n": number})
    for _ in range(100):
        receiver.accepted.clear()
        receiver.otherwise = lambda signal, body: (
            413 if len(body) > 10_000 else 401 if len(receiver.accepted) >= 3 else 200
        )
        if once(pathlib.Path(HERE), [receiver.url], patience_s=60).complete:
            break

    kept = sum(path.stat().st_size for path in receiver.folder.glob("logs_*"))
    assert len(points(receiver.folder)) == 200 and kept < 1.1 * journal_bytes()


def test_a_cursor_of_the_first_format_is_taken_up(receiver):
    with otel_ml.init(send_to=receiver.url, **QUIET) as ctx:
        report(ctx, range(10))
    (path,) = pathlib.Path(HERE).rglob("cursors/*.json")
    logs = json.loads(path.read_text())["logs"]
    path.write_text(json.dumps({"destination": receiver.url, "logs": logs, "traces": [0] * 4}))
    receiver.accepted.clear()

    sync(receiver.url)

    assert len(logs) == 4 and {signal for signal, _ in receiver.accepted} == {"traces", "metrics"}


def test_from_start_beside_a_live_job_sends_everything_and_the_job_learns_of_it(receiver):
    receiver.replies = [500]
    with otel_ml.init(send_to=receiver.url, **QUIET) as ctx:
        report(ctx, [0])
        assert not ctx.flush(60)
        sync(receiver.url, "--from-start")
        report(ctx, [1])

    assert len(points(receiver.folder)) == 20
    assert ctx.stats()["destinations"][receiver.url]["rejected"] == 0
    assert ctx.stats()["errors"][0].startswith("Earlier, and over now")


@pytest.mark.parametrize("ending", ["timeout", "interrupt"])
@in_job
def test_backoff_holds_after_a_flush_that_gave_up(receiver, monkeypatch, ending):
    monkeypatch.setattr(backoff, "FIRST_BACKOFF_S", 3600)
    monkeypatch.setattr(backoff, "LONGEST_BACKOFF_S", 3600)
    monkeypatch.setattr(backoff, "AWAITED_BACKOFF_S", 0.01)
    receiver.otherwise = "drop"
    with otel_ml.init(send_to=receiver.url, **QUIET) as ctx:
        ctx.report({"m0": 1})
        wait_for(lambda: receiver.requests)
        if ending == "timeout":
            wait_for(lambda: not ctx.flush(0.3) and len(receiver.requests) > 3)
        else:
            receiver.replies = [interrupt_main]
            with pytest.raises(KeyboardInterrupt):
                ctx.flush(3600)
        asked = len(receiver.requests)
        time.sleep(1.5)
        assert len(receiver.requests) <= asked + 1  # One may have been on its way.
        receiver.otherwise = 200

    assert len(points(receiver.folder)) == 1


def interrupt_main(*_):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    return "drop"


@in_job
def test_flushing_at_every_step_does_not_hammer_a_server_that_is_down(receiver, monkeypatch):
    monkeypatch.setattr(backoff, "FIRST_BACKOFF_S", 3600)
    monkeypatch.setattr(backoff, "AWAITED_BACKOFF_S", 3600)
    receiver.otherwise = "drop"
    with otel_ml.init(send_to=receiver.url, close_timeout_s=0) as ctx:
        wait_for(lambda: error_of(ctx, receiver.url))
        for step in range(30):
            ctx.report({"m0": 1}, step=step)
            assert not ctx.flush(0.02)

    assert len(receiver.requests) == 1


@pytest.mark.parametrize("status", [404, 503])
@in_job
def test_a_signal_that_is_refused_does_not_slow_the_logs(receiver, monkeypatch, status):
    monkeypatch.setattr(backoff, "FIRST_BACKOFF_S", 3600)
    receiver.otherwise = lambda signal, _: 200 if signal == "logs" else status
    with otel_ml.init(send_to=receiver.url, close_timeout_s=0) as ctx:
        with ctx.span("load"):
            pass
        wait_for(lambda: "traces" in (error_of(ctx, receiver.url) or ""))
        ctx.report({"m0": 1})
        assert wait_for(lambda: points(receiver.folder)) == {("m0", 0)}


SLOW_REPLIES = {
    "headers": (b"", SLOW_HEADERS),
    "body": (b"HTTP/1.1 200 OK\r\nx-amz-id-2: x\r\nContent-Length: 50000\r\n\r\n", b" " * 50_000),
    "chunks": (
        b"HTTP/1.1 200 OK\r\nx-amz-id-2: x\r\nTransfer-Encoding: chunked\r\n\r\n",
        b"1\r\n \r\n" * 50_000,
    ),
    # An empty SETTINGS frame, and then a long frame of a kind that HTTP/2 ignores.
    "frames": (b"\0\0\0\4\0\0\0\0\0" + b"\0\x3f\xff\x77\0\0\0\0\0", b"x" * 16_000),
    "tls": (b"\x16\3\3\x3f\xff", b"\2" * 16_000),
}


@pytest.mark.parametrize(
    ("scheme", "slow", "words"),
    [
        ("http", "headers", "timed out"),
        ("http", "body", "timed out"),
        ("http", "chunks", "timed out"),
        ("https", "tls", "timed out"),
        ("grpc", "frames", "DEADLINE_EXCEEDED"),
    ],
)
def test_a_reply_that_trickles_in_is_a_timeout(monkeypatch, scheme, slow, words):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1")
    with Trickler(*SLOW_REPLIES[slow]) as server:
        url = f"{scheme}://{server.address}"
        with otel_ml.init(send_to=url, close_timeout_s=0) as ctx:
            assert words in wait_for(lambda: error_of(ctx, url))


@pytest.mark.parametrize("slow", ["headers", "body"])
@pytest.mark.parametrize("to", ["s3://archive/runs", "cloudwatch://Training"])
@in_job
def test_so_is_one_from_aws(monkeypatch, to, slow):
    monkeypatch.setattr("otel_ml._destinations.aws.TIMEOUT_S", 0.5)
    with Trickler(*SLOW_REPLIES[slow]) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{server.address}")
        with otel_ml.init(send_to=to, close_timeout_s=0) as ctx:
            ctx.report({"loss": 1})
            assert "does not answer" in wait_for(lambda: ctx.flush(0.2) or error_of(ctx, to))


@pytest.mark.parametrize("timeout", ["60", "120", "999", "30000", "half a minute"])
def test_a_timeout_in_either_unit_leaves_time_for_an_answer(receiver, monkeypatch, timeout):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", timeout)
    receiver.replies = [lambda *_: time.sleep(1.1) or 200]
    with otel_ml.init(send_to=receiver.url, strict=True, **QUIET) as ctx:
        ctx.report({"m0": 1})

    assert len(points(receiver.folder)) == 1


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("ENDPOINT", "unix:///run/otel.sock"),
        ("ENDPOINT", "unix:/run/otel.sock"),
        ("ENDPOINT", "unix-abstract:otel"),
        ("ENDPOINT", "dns:///localhost:4317"),
        ("ENDPOINT", "http://localhost:port"),
        ("CERTIFICATE", "absent.pem"),
        ("HEADERS", "no value"),
    ],
)
def test_inherited_variables_that_cannot_be_used_are_a_warning(monkeypatch, said, variable, value):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{variable}", value)
    with otel_ml.init(**QUIET) as ctx:
        ctx.report({"m0": 1})

    assert len(said("Nothing is sent there")) == 1 and ctx.stats()["destinations"] == {}
    assert len(points(HERE)) == 1
    terminal.run("sync", HERE, code=2)
    with pytest.raises(otel_ml.ConfigError):
        otel_ml.init(send_to="otlp://")
