"""A wide job into one real Collector with its default settings, moto and a CloudWatch stand-in.

First, 64 processes (8 simulated nodes of 8 ranks, a replayed GPU each) report 10 metrics 10 times
a second. The Collector's CPU time, memory, series and output are taken over that time, and then
the journals are deleted and every value is looked for in S3. Second, threads post requests of the
size that a writer sends as fast as they are acknowledged, which gives the most that one queue
takes on this disk. Third, one process reports 5,000 metrics after each step of 100 native calls
of 1 ms, and its steps are compared with those of the same loop without telemetry.
"""

import argparse
import contextlib
import gzip
import logging
import math
import multiprocessing
import os
import shutil
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import urllib3
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

import otel_ml

METRICS, STEPS_PER_S, RANKS_PER_NODE = 10, 10, 8
WIDE_METRICS, CALLS_PER_STEP = 5000, 100

# Children import this module again, so the heavy test support is imported where it is used.
_processes = multiprocessing.get_context("spawn")


def hush_waiting():
    logging.getLogger("otel_ml").addFilter(lambda record: "waiting up to" not in record.msg)


def rank_main(rank, ranks, steps, folder, url, together):
    import random

    import pytest

    from support import fake_nvml

    local = rank % RANKS_PER_NODE
    node = range(rank - local, rank - local + RANKS_PER_NODE)
    # Without energy and NVLink, which CloudWatch is not sent and sizing.md adds apart.
    lacking = {"energy_mj": fake_nvml.error("NotSupported"), "nvlinks": []}
    gpus = [
        fake_nvml.gpu(number, rows=[row | lacking for row in fake_nvml.recording()])
        for number in node
    ]
    fake_nvml.install(pytest.MonkeyPatch(), gpus)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), CUDA_VISIBLE_DEVICES=str(local))
    os.environ.update(LOCAL_RANK=str(local), LOCAL_WORLD_SIZE=str(RANKS_PER_NODE))
    hush_waiting()
    together.wait()
    with otel_ml.init("wide", "job", directory=folder, send_to=url, close_timeout_s=120) as ctx:
        together.wait()
        start = time.monotonic()
        for step in range(steps):
            ctx.report({f"metric_{n}": random.random() for n in range(METRICS)}, step=step)
            time.sleep(max(0, start + (step + 1) / STEPS_PER_S - time.monotonic()))
        together.wait()


def many_writers(folder, aws, cloudwatch, collector, writers, seconds):
    from support.stack import scrape

    steps, together = seconds * STEPS_PER_S, _processes.Barrier(writers + 1, timeout=600)
    shared = (writers, steps, folder / "journals", collector.http_url, together)
    ranks = [
        _processes.Process(target=rank_main, args=(rank, *shared), daemon=True)
        for rank in range(writers)
    ]
    server = psutil.Process(collector.process.pid)
    idle_rss = peak_rss = server.memory_info().rss
    for rank in ranks:
        rank.start()
    together.wait()
    together.wait()
    start, cpu_before, series = time.monotonic(), sum(server.cpu_times()[:2]), 0
    while (left_s := start + seconds - time.monotonic()) > 0:
        time.sleep(min(left_s, 5))
        series = len(scrape(collector.metrics_address))
        peak_rss = max(peak_rss, server.memory_info().rss)
    together.wait()
    wall_s, cpu_s = time.monotonic() - start, sum(server.cpu_times()[:2]) - cpu_before
    for rank in ranks:
        rank.join()
    collector.drain()
    collector.drain("otlp_http/cloudwatch")
    shutil.rmtree(folder / "journals")

    found = otel_ml.read(collector.archive_uri).metrics(experiment="wide")
    distinct = len(found.group_by(["rank", "name", "step"]).aggregate([]))
    reported = writers * steps * METRICS
    s3 = aws.client("s3")
    objects = [s3.get_object(Bucket=aws.bucket, Key=key)["Body"].read() for key in aws.keys("")]
    queued = sum(len(gzip.decompress(body)) for body in objects)
    each_s = writers * wall_s
    print(f"{writers} writers for {wall_s:.0f} s: {distinct:,} of {reported:,} values in S3")
    print(
        f"  Collector CPU     {cpu_s / wall_s:.3f} cores, {cpu_s / each_s * 1e3:.2f} ms/s a writer"
    )
    print(f"  Collector memory  {peak_rss / 1e6:.0f} MB, {peak_rss / idle_rss:.1f}x idle")
    print(f"  series            {series:,}, {series / writers:.1f} a writer")
    print(f"  S3 objects        {len(objects)}, {len(objects) / each_s * 3600:.1f} a writer-hour")
    print(f"  S3 bytes          {sum(map(len, objects)) / each_s:.0f}/s a writer")
    print(f"  S3 queue bytes    {queued / each_s:.0f}/s a writer")
    print(f"  CloudWatch bytes  {cloudwatch.bytes / cloudwatch.count:.0f} a point, uncompressed")
    assert len(found) == distinct == reported, "values were lost or repeated"
    assert cloudwatch.refusals == []
    return round(queued / each_s)


def queue_capacity(collector, request_bytes, seconds):
    request, pool = ExportLogsServiceRequest(), urllib3.PoolManager(maxsize=8)
    record = request.resource_logs.add().scope_logs.add().log_records.add()
    record.body.bytes_value = os.urandom(request_bytes)
    body, headers = request.SerializeToString(), {"content-type": "application/x-protobuf"}
    start = time.monotonic()

    def post(_):
        count = 0
        while time.monotonic() < start + seconds:
            reply = pool.request("POST", f"{collector.http_url}/v1/logs", body, headers=headers)
            count += reply.status == 200
        return count

    with ThreadPoolExecutor(8) as threads:
        count = sum(threads.map(post, range(8)))
    collector.drain(timeout_s=600)
    return count / (time.monotonic() - start)


def wide_main(folder, send_to, steps, results):
    values = {f"layer_{n // 5}/statistic_{n % 5}": 0.5 + n for n in range(WIDE_METRICS)}
    ctx, calls, reports, durations = None, [], [], []
    hush_waiting()
    if send_to is not None:
        ctx = otel_ml.init("wide-report", directory=folder, send_to=send_to, close_timeout_s=120)
    for step in range(steps):
        began = mark = time.perf_counter()
        for _ in range(CALLS_PER_STEP):
            time.sleep(0.001)
            calls.append(-mark + (mark := time.perf_counter()))
        if ctx:
            ctx.report(values, step=step)
        reports.append(time.perf_counter() - mark)
        durations.append(time.perf_counter() - began)
    if ctx:
        ctx.close()
    written = ctx.stats()["written"] if ctx else 0
    results.send((durations, max(calls), statistics.median(reports), written))


def wide_report(folder, collector, steps):
    from support import free_port
    from support.stack import fetch

    page, done = f"127.0.0.1:{free_port()}", threading.Event()

    def scraper():
        while not done.wait(5):
            with contextlib.suppress(OSError):
                fetch(f"http://{page}/metrics")

    threading.Thread(target=scraper, daemon=True).start()
    cases = {
        "no telemetry": None,
        "journal": [],
        "Collector": [collector.http_url],
        "own /metrics": [f"prometheus://{page}"],
    }
    print(f"{WIDE_METRICS:,} metrics a step:  mean step  worst step  longest call  report()")
    bare_mean = bare_worst = math.nan
    for name, send_to in cases.items():
        ours, theirs = _processes.Pipe()
        child = _processes.Process(target=wide_main, args=(folder / "wide", send_to, steps, theirs))
        child.start()
        theirs.close()
        durations, longest_s, report_s, written = ours.recv()
        child.join()
        mean, worst = statistics.mean(durations), max(durations)
        if send_to is None:
            bare_mean, bare_worst = mean, worst
        print(
            f"  {name:<20}{mean / bare_mean:9.2f}x{worst / bare_worst:11.2f}x"
            f"{longest_s * 1e3:11.1f} ms{report_s * 1e3:7.2f} ms"
        )
        assert send_to is None or written == steps * WIDE_METRICS, "values were lost"
    done.set()


def main():
    from support.aws import Aws
    from support.cloudwatch_otlp import CloudWatchOtlp
    from support.stack import Collector

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as name, Aws() as aws:
        folder = Path(name)
        os.environ.update(aws.env, OTEL_ML_CACHE_DIR=str(folder / "cache"))

        @contextlib.contextmanager
        def stack(name, **options):
            with CloudWatchOtlp(keep=False) as cloudwatch:
                backends = {"s3": aws.url, "cloudwatch": cloudwatch.url}
                with Collector(folder / name, **backends, **options) as collector:
                    yield cloudwatch, collector

        with stack("job", hurried=quick) as (cloudwatch, collector):
            size = (8, 6) if quick else (64, 45)
            request_bytes = many_writers(folder, aws, cloudwatch, collector, *size)
        for fsync in ("true", "false"):
            with stack(f"fsync-{fsync}", OTELCOL_FSYNC=fsync) as (_, collector):
                rate = queue_capacity(collector, request_bytes, 1 if quick else 4)
                print(f"One queue with OTELCOL_FSYNC={fsync} delivers {rate:.0f} requests/s")
        with stack("report") as (_, collector):
            wide_report(folder, collector, 10 if quick else 100)


if __name__ == "__main__":
    main()
