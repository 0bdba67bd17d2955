"""`prometheus://`: the SDK's own /metrics."""

import gc
import gzip
import logging
import math
import re
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import otel_ml
from otel_ml._base import limits
from otel_ml._destinations import latest
from otel_ml._destinations.prometheus import names
from otel_ml._model.instruments import INSTRUMENTS, describe
from support import ROOT, fake_nvml, free_port, need, wait_for
from support.stack import Prometheus, fetch, scrape


@pytest.fixture
def page():
    return f"127.0.0.1:{free_port()}"


@pytest.fixture
def ctx(page):
    with otel_ml.init("e", "t", send_to=f"prometheus://{page}", sample_interval_s=0) as context:
        yield context


def shown(ctx, page, name="otel_ml_metric", by="name"):
    assert ctx.flush(60)
    return {one.labels.get(by): one.value for one in scrape(page, name)}


def test_a_value_logged_once_is_in_every_scrape(ctx, page):
    ctx.report({"val_loss": 0.25}, step=0)

    for step in (1, 2, 3):
        ctx.report({"loss": step}, step=step)
        assert shown(ctx, page) == {"val_loss": 0.25, "loss": step}
        assert shown(ctx, page, "otel_ml_step", "trial") == {"t": step}


def test_prometheus_keeps_awkward_names_apart(ctx, page, tmp_path):
    awkward = ["mAP@0.5", "timing(s)/gen", "val/loss", "val_loss", "val.loss", 'a"b\\c} 1', "損失"]
    values = {name: float(number) for number, name in enumerate(awkward)}
    ctx.report(values)

    with Prometheus(tmp_path, page) as prometheus:
        found = prometheus.wait_for('otel_ml_metric{experiment="e",trial="t",rank="0"}')

    assert {labels["name"]: value for labels, value in found} == values


@pytest.mark.parametrize(
    ("name", "series"),
    [
        ("hw.gpu.utilization", "hw_gpu_utilization_ratio"),
        ("hw.power", "hw_power_watts"),
        ("hw.temperature", "hw_temperature_celsius"),
        ("hw.energy", "hw_energy_joules_total"),
        ("hw.gpu.io", "hw_gpu_io_bytes_total"),
        ("otel_ml.rdma.io", "otel_ml_rdma_io_bytes_total"),
        ("hw.errors", "hw_errors_total"),
        ("otel_ml.gpu.clock", "otel_ml_gpu_clock_hertz"),
        ("process.cpu.time", "process_cpu_time_seconds_total"),
        ("system.memory.usage", "system_memory_usage_bytes"),
        ("cluster.nodes.idle", "cluster_nodes_idle"),
        ("3.d__a:b/é", "_d_a:b_"),
    ],
)
def test_series_are_named_as_a_collector_names_them(name, series):
    assert names.series_name(name, describe(name)) == series


def test_every_instrument_has_a_series_of_its_own():
    every = INSTRUMENTS | latest.TRIAL_INSTRUMENTS

    assert len({names.series_name(name, every[name]) for name in every}) == len(every)


def test_the_page_is_gzipped_text_whatever_else_is_asked_for(ctx, page):
    assert ctx.flush(60)
    headers = {"Accept": "application/openmetrics-text", "Accept-Encoding": "gzip"}
    request = urllib.request.Request(f"http://{page}/metrics?name[]=other", headers=headers)

    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        assert reply.headers["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
        assert b"otel_ml_trial_running{" in gzip.decompress(reply.read())


def test_nan_is_shown_and_counted_and_never_zero(ctx, page):
    ctx.report({"loss": 0.5})
    ctx.report({"loss": math.nan})
    assert math.isnan(shown(ctx, page)["loss"])

    ctx.report({"loss": math.inf})
    ctx.report({"loss": 0.4})

    assert shown(ctx, page) == {"loss": 0.4}
    assert shown(ctx, page, "otel_ml_nonfinite_total") == {"loss": 2}


def test_a_large_page_is_valid_and_has_the_documented_series(page, monkeypatch):
    promtool = need("promtool", "install your system's prometheus package")
    fake_nvml.install(monkeypatch, [fake_nvml.gpu(0), fake_nvml.gpu(1)])
    with otel_ml.init("e", send_to=f"prometheus://{page}", sample_interval_s=0.1) as ctx:
        ctx.report({f"m{index}": index for index in range(95)})
        wait_for(lambda: sum("hw_id" in one.labels for one in scrape(page)) == 2 * 17)
        wait_for(lambda: scrape(page, "process_cpu_utilization_ratio"))
        wait_for(lambda: scrape(page, "system_cpu_utilization_ratio"))
        kinds = [one.name.partition("_")[0] for one in scrape(page)]
        assert 4 <= kinds.count("process") <= 6
        assert 5 <= kinds.count("system") <= 9  # A container may show no disk or interface.
        text = fetch(f"http://{page}/metrics")
        assert shown(ctx, page) == {f"m{index}": index for index in range(95)}

    check = subprocess.run([promtool, "check", "metrics"], input=text.encode(), capture_output=True)
    assert check.returncode == 0, check.stderr


def test_the_manuals_queries_answer(page, tmp_path, monkeypatch):
    manual = (ROOT / "docs/destinations/prometheus.md").read_text()
    table = manual.partition("| Question | PromQL |")[2].partition("\n\n")[0]
    queries = re.findall(r"`(.+)`", table)
    fake_nvml.install(monkeypatch, [fake_nvml.gpu(0)])

    with (
        otel_ml.init("resnet", send_to=f"prometheus://{page}") as ctx,
        Prometheus(tmp_path, page) as prometheus,
    ):
        ctx.report({"loss": math.nan})
        with pytest.raises(ValueError), ctx.trial("bad"):
            raise ValueError
        answers = [prometheus.wait_for(query.replace("> 600", "> 1")) for query in queries]

    assert [len(answer) for answer in answers] == [1] * 6


def test_scrapes_at_the_same_time_are_each_whole(ctx, page):
    ctx.report({f"m{index}": index for index in range(300)})
    assert ctx.flush(60)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: len(scrape(page)), range(12))) == {304}


def test_an_ended_trial_stays_for_a_grace_period(ctx, page, monkeypatch):
    with ctx.trial("short") as trial:
        trial.report({"loss": 1.0})
    assert shown(ctx, page, "otel_ml_trial_running", "trial") == {"t": 1, "short": 0}
    assert shown(ctx, page, by="trial") == {"short": 1.0}

    monkeypatch.setattr(latest, "GRACE_S", 0)

    assert {one.labels["trial"] for one in scrape(page)} == {"t"}


def test_a_trial_that_starts_again_is_running_again(ctx, page, monkeypatch):
    ctx.trial("again").close()
    with ctx.trial("again"):
        assert ctx.flush(60)
        monkeypatch.setattr(latest, "GRACE_S", 0)

        assert shown(ctx, page, "otel_ml_trial_running", "trial") == {"t": 1, "again": 1}


def test_ten_thousand_short_trials_take_flat_memory(ctx, page, monkeypatch):
    monkeypatch.setattr(latest, "GRACE_S", 3600)
    monkeypatch.setattr(latest, "SILENCE_S", 3600)
    values, blocks = {f"m{index}": 0.5 for index in range(10)}, []
    for thousand in range(10):
        for number in range(1000):
            with ctx.trial(f"{thousand}-{number}") as trial:
                trial.report(values)
        assert ctx.flush(120)
        gc.collect()
        blocks.append(sys.getallocatedblocks())

    # The limit is reached in the fourth thousand.
    assert blocks[9] - blocks[4] < (blocks[2] - blocks[1]) / 2
    series, kept = scrape(page), (limits.LIVE_SERIES - 4) // 14
    assert ctx.stats()["errors"] == []
    assert sum("trial" in one.labels for one in series) == kept * 14 + 2
    assert any(one.labels.get("trial") == "9-999" for one in series)
    [overflow] = [one.value for one in series if one.name == "otel_ml_series_overflow_total"]
    assert overflow == (10_000 - kept) * 10


def test_past_the_limit_values_are_counted_and_still_archived(ctx, page, monkeypatch):
    monkeypatch.setattr(limits, "LIVE_SERIES", 4 + 5)
    for step in range(2):
        ctx.report({f"m{index}": step for index in range(8)})
    with ctx.trial("no-room") as trial:
        trial.report({"loss": 1.0})

    assert shown(ctx, page) == {f"m{index}": 1 for index in range(5)}
    assert shown(ctx, page, "otel_ml_series_overflow_total") == {None: 2 * 3 + 1}
    assert len(otel_ml.read("otel-ml-data").metrics()) == 2 * 8 + 1


def test_a_port_in_use_is_refused_with_the_fix(ctx, page):
    with pytest.raises(otel_ml.ConfigError, match=r"Choose another port.*otel-ml sync"):
        otel_ml.init(send_to=f"prometheus://{page}")


def test_the_port_is_on_loopback_and_freed_at_close():
    port = free_port()
    for _ in range(2):
        with otel_ml.init(send_to=f"prometheus://:{port}") as ctx:
            assert list(ctx.stats()["destinations"]) == [f"prometheus://127.0.0.1:{port}"]
            wait_for(lambda: scrape(f"127.0.0.1:{port}", "otel_ml_trial_running"))


def test_a_stray_client_disturbs_nothing(ctx, page, capfd, caplog):
    host, port = page.split(":")
    with socket.create_connection((host, port)), socket.create_connection((host, port)) as noisy:
        noisy.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
        with pytest.raises(urllib.error.HTTPError, match="404"):
            fetch(f"http://{page}/other")
        assert shown(ctx, page, "otel_ml_trial_running", "trial") == {"t": 1}

    assert capfd.readouterr().err == ""
    assert [r for r in caplog.records if r.levelno >= logging.WARNING] == []


def test_sync_serves_every_process_of_a_machine(page):
    ranks = [otel_ml.init("e", "t", rank=rank, world_size=2) for rank in range(2)]
    for rank in ranks:
        rank.report({"loss": rank.rank})
    command = ["sync", "otel-ml-data", "--follow", "--send-to", f"prometheus://{page}"]

    def losses():
        try:
            return {one.labels["rank"]: one.value for one in scrape(page, "otel_ml_metric")}
        except OSError:
            return {}

    with subprocess.Popen([sys.executable, "-m", "otel_ml", *command]) as sidecar:
        try:
            wait_for(lambda: losses() == {"0": 0, "1": 1})
        finally:
            sidecar.kill()
            for rank in ranks:
                rank.close()


def test_an_error_in_rendering_is_counted_and_the_next_scrape_works(ctx, page, caplog):
    ctx.report({"loss": 1})
    assert ctx.flush(60)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(latest.LatestValues, "gauges", lambda self: 1 / 0)
        with pytest.raises(urllib.error.HTTPError, match="500"):
            urllib.request.urlopen(f"http://{page}/metrics")

    assert ctx.stats()["errors"] == [
        "Rendering /metrics failed: ZeroDivisionError: division by zero"
    ]
    wait_for(lambda: shown(ctx, page, "otel_ml_errors_total", "reason") == {None: 1})
    wait_for(lambda: ctx.stats()["errors"][0].startswith("Earlier, and over now"))
    caplog.clear()


@pytest.mark.parametrize(
    ("fork", "ending"),
    [
        ("os.fork()", "ctx.close()"),
        ("os.fork()", "os._exit(0)"),
        ("libc.fork()", "ctx.close()"),
    ],
)
def test_a_forked_child_that_outlives_its_parent_does_not_keep_the_port(script, page, fork, ending):
    parent = script(f"""
        import ctypes, os, sys, urllib.request, otel_ml
        # A child of C's fork must keep the GIL, or it may wait for a thread that it does not have.
        libc = ctypes.PyDLL(None)
        sys.setswitchinterval(1000)
        ctx = otel_ml.init(send_to="prometheus://{page}")
        if {fork} == 0:
            libc.write(1, b"forked\\n", 7)
            libc.getchar()
            libc._exit(0)
        urllib.request.urlopen("http://{page}/metrics").read()
        {ending}
    """)
    with parent.stdin:  # The child lives until this is closed.
        assert parent.stdout.readline() == "forked\n" and parent.wait() == 0

        with otel_ml.init(send_to=f"prometheus://{page}") as ctx:
            ctx.report({"loss": 1})
            assert shown(ctx, page) == {"loss": 1}
