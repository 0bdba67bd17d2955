"""Reading archives that have parts, and making the parts. Every figure is of a new process with no
cache, and the median of five unless it takes over a minute.

Archives are those of a slow run: a block for each report, and float32 values on a falling curve
with 5% of noise. They are written without otel_ml's recorder. `--archives=FOLDER` keeps them there
for the next time, or takes ones with the same names and sizes that were written otherwise.
`--quick` measures only the smallest. S3 is moto, in this process.
"""

import argparse
import gzip
import io
import json
import operator
import os
import pathlib
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from array import array
from typing import NamedTuple
from unittest import mock

import numpy as np
import pyarrow.parquet as pq

import otel_ml
from benchmarks import _subjects
from otel_ml._format import decode, layout, segment, wire
from otel_ml._model.records import Block, BlockTable
from support import ROOT
from support.aws import Aws
from support.released import RELEASED

# Steps, metrics and trials.
SIZES = {
    "s100k": (100_000, 10, 1),
    "s1m": (1_000_000, 10, 1),
    "s3d": (2_592_000, 10, 1),
    "wide2k": (2_000, 5_000, 1),
    "wide": (20_000, 5_000, 1),
    "sweep": (1_000, 10, 1_000),
}
CURVE = """
import sys, time
from otel_ml import read
began = time.perf_counter()
rows = len(read(sys.argv[1]).metrics("m0"))
print([rows, time.perf_counter() - began])
"""
# Where pandas is installed, `read_table` imports it, which would flatter us.
BARE = """
import sys
class NoPandas:
    def find_spec(name, *_):
        if name == "pandas":
            raise ImportError(name)
sys.meta_path.insert(0, NoPandas)
import pyarrow.parquet as pq
print(len(pq.read_table(sys.argv[1])))
"""
TRACKIO = """
import os, sys, time
os.environ["TRACKIO_DIR"] = sys.argv[1]
from trackio.sqlite_storage import SQLiteStorage
began = time.perf_counter()
rows = len(SQLiteStorage.get_metric_values("bench", "t", "train/m0"))
print([rows, time.perf_counter() - began])
"""
ONE_OF_MANY = """
import sys, otel_ml
from otel_ml._storage.folder import FolderStorage
fetched = []
def counted(method):
    return lambda *args, **more: fetched.append(len(data := method(*args, **more))) or data
for name in ("read", "read_range"):
    setattr(FolderStorage, name, counted(getattr(FolderStorage, name)))
archive = otel_ml.read(sys.argv[1])
query = "select step, value from metrics where name = 'm7'"
table = archive.metrics("m7") if sys.argv[2] == "metrics" else archive.sql(query)
print([len(table), sum(fetched)])
"""
# A child's peak memory starts at its parent's, so a small process stands between.
MEASURED = """
import json, os, subprocess, sys, time
began = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, text=True)
output = child.stdout.read()
_, status, usage = os.wait4(child.pid, 0)
print(json.dumps([status, time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6, output]))
"""


class Measured(NamedTuple):
    seconds: float
    mb: float
    output: str


def run(*arguments, python=sys.executable, **environment):
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "OTEL_ML_CACHE_DIR": cache, **environment}
        command = [sys.executable, "-S", "-c", MEASURED, python, *map(str, arguments)]
        status, *measured = json.loads(subprocess.check_output(command, env=environment))
    assert status == 0, arguments
    return Measured(*measured)


def cli(*arguments, **environment):
    return run("-m", "otel_ml", *arguments, **environment)


def in_turns(*jobs):
    """Five results of each."""
    return zip(*([job() for job in jobs] for _ in range(5)), strict=True)


def median(results, key=lambda one: one.seconds):
    return statistics.median(map(key, results))


def size_of(folder, pattern="*"):
    return sum(file.stat().st_size for file in folder.rglob(pattern) if file.is_file())


def fill(target, value):
    if isinstance(value, dict):
        for key, item in value.items():
            fill(target.kvlist_value.values.add(key=key).value, item)
    elif isinstance(value, list):
        for item in value:
            fill(target.array_value.values.add(), item)
    else:
        kind = {str: "string", int: "int", float: "double", bytes: "bytes"}[type(value)]
        setattr(target, f"{kind}_value", value)


def requests(writer, trial, steps, metrics):
    def request(seq, name, time_ns, body):
        whole = decode.REQUESTS["logs"]()
        group = whole.resource_logs.add()
        log = group.scope_logs.add().log_records.add(event_name=name, time_unix_nano=time_ns)
        resource = {wire.FORMAT: 1, wire.EXPERIMENT: "e", wire.WRITER: writer}
        own = {wire.SEQ: seq, wire.TRIAL: trial, wire.RUN: writer, wire.RANK: 0}
        for pairs, values in ((group.resource.attributes, resource), (log.attributes, own)):
            for key, value in values.items():
                fill(pairs.add(key=key).value, value)
        fill(log.body, body)
        return whole.SerializeToString()

    noise, start_ns = np.random.default_rng(int(writer, 16)), 1_780_000_000 * 10**9
    names = tuple(f"m{number}" for number in range(metrics))
    yield request(0, "otel_ml.trial.start", start_ns, {"params": {"lr": noise.random()}})
    for step in range(steps):
        time_ns = start_ns + int(((step + 1) / 4 + noise.random() / 200) * 1e9)
        values = 3 / (step + 10) ** 0.5 * (1 + 0.05 * noise.standard_normal(metrics))
        table = BlockTable(names, [0], array("d", values.astype("f4").astype("f8").tobytes()))
        block = Block(None, None, array("q", [step]), array("q", [time_ns]), [table])
        yield request(step + 1, wire.BLOCK, time_ns, wire.block_body(block))
    yield request(steps + 1, "otel_ml.trial.end", time_ns, {"status": "finished"})


def write_archive(folder, steps, metrics, trials):
    def append(journal, number, member):
        with (journal / layout.segment_name("logs", number)).open("ab") as file:
            file.write(gzip.compress(member, 1))
            member.clear()
            return number + (file.tell() > 4 << 20)

    for trial in range(trials):
        journal = folder / "experiment=e" / f"{trial + 1:016x}"
        journal.mkdir(parents=True)
        number, member = 1, bytearray()
        for request in requests(journal.name, f"t{trial}", steps, metrics):
            if len(member) > segment.MEMBER_BYTES:
                number = append(journal, number, member)
            member += request
        append(journal, number, member)


def compaction(folder):
    steps, metrics, trials = SIZES[folder.name]
    if not folder.exists():
        write_archive(folder, steps, metrics, trials)
    results = []
    while len(results) < 5 and sum(one.seconds for one in results) < 20:
        shutil.rmtree(folder / "experiment=e/columns", ignore_errors=True)
        results.append(cli("compact", folder))
    each = size_of(folder / "experiment=e/columns") / (steps * metrics * trials)
    print(
        f"compact {trials:,} x {steps:,} steps x {metrics:,}: {median(results):.1f} s, "
        f"{max(one.mb for one in results):.0f} MB, {each:.2f} bytes a value",
        flush=True,
    )
    return median(results)


def without_imports(result):
    return json.loads(result.output)[1]


def curve(folder, scratch):
    points = otel_ml.read(folder).metrics("m0")
    pq.write_table(points, file := scratch / "bare.parquet")
    ours, bare = in_turns(lambda: run("-c", CURVE, folder), lambda: run("-c", BARE, file))
    assert json.loads(ours[0].output)[0] == int(bare[0].output) == SIZES[folder.name][0]
    print(
        f"One curve of {len(points):,}: {median(ours):.3f} s, bare {median(bare):.3f} s, "
        f"{median(ours) / median(bare):.2f}x"
    )


def against_trackio(folder, scratch):
    _subjects.run("trackio", "burst", scratch / "peer", steps=100_000)
    ours, peer = in_turns(
        lambda: run("-c", CURVE, folder),
        lambda: run("-c", TRACKIO, scratch / "peer", python=_subjects.PEER_PYTHON),
    )
    assert json.loads(peer[0].output)[0] == 100_000
    ours_s, peer_s = median(ours, without_imports), median(peer, without_imports)
    print(f"Without imports: {ours_s:.3f} s, trackio {peer_s:.3f} s, {peer_s / ours_s:.0f}x ours")


def one_of_many(folder):
    for how in ("metrics", "sql"):
        result = run("-c", ONE_OF_MANY, folder, how)
        rows, fetched = json.loads(result.output)
        assert rows == SIZES[folder.name][0]
        print(
            f"One metric of 5,000 by {how}: {result.seconds:.2f} s, {result.mb:.0f} MB, "
            f"{fetched / size_of(folder):.2%} of the archive's bytes and "
            f"{fetched / size_of(folder / 'experiment=e/columns'):.2%} of the parts'"
        )


def first_ls(folder, scratch):
    packed = subprocess.check_output(["git", "archive", RELEASED, "src"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(packed)) as files:
        files.extractall(scratch / "released", filter="data")
    shutil.copytree(folder, scratch / "unsent", ignore=shutil.ignore_patterns("columns"))
    with Aws() as cloud:
        uri = f"s3://{cloud.bucket}/runs"
        cli("sync", scratch / "unsent", "--send-to", uri, **cloud.env)
        cli("compact", uri, **cloud.env)
        released = cli("ls", uri, PYTHONPATH=str(scratch / "released/src"), **cloud.env)
        cloud.requests.clear()
        (ours,) = in_turns(lambda: cli("ls", uri, **cloud.env))
        assert "1,000 trials" in released.output and "1,000 trials" in ours[0].output
        print(
            f"First ls of 1,000 trials on S3: {median(ours):.2f} s and "
            f"{len(cloud.requests) / len(ours):.0f} requests; {RELEASED} {released.seconds:.1f} s, "
            f"{released.seconds / median(ours):.0f}x ours"
        )


def beside_a_loop(scratch):
    """15,000 steps of 1 ms that each report, with compaction as often as it will go, or none."""

    def loop(interval_s):
        folder = pathlib.Path(tempfile.mkdtemp(dir=scratch))
        with mock.patch.dict(os.environ, OTEL_ML_COMPACT_INTERVAL_S=str(interval_s)):
            result = _subjects.run("otel_ml", "loop", folder, steps=15_000)
        assert any(folder.rglob("metrics-*")) == bool(interval_s)
        shutil.rmtree(folder)  # So that no last compaction runs beside the next loop.
        return result

    for name, results in zip(
        ("on", "off"), in_turns(lambda: loop(1), lambda: loop(0)), strict=True
    ):
        mean, worst = (
            median(results, operator.itemgetter(key)) for key in ("mean_step", "worst_ms")
        )
        print(f"A 1 ms step with compaction {name}: {mean:.3f}x, worst {worst:.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--archives", type=pathlib.Path)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_known_args()[0]
    with tempfile.TemporaryDirectory() as temporary:
        scratch = pathlib.Path(temporary)
        archives = options.archives or scratch
        took = {name: compaction(archives / name) for name in list(SIZES)[: options.quick or None]}
        curve(archives / "s100k", scratch)
        against_trackio(archives / "s100k", scratch)
        if options.quick:
            return
        for small, large in (("s100k", "s1m"), ("wide2k", "wide")):
            print(f"Ten times the steps of {small}: {took[large] / took[small]:.1f}x the time")
        curve(archives / "s3d", scratch)
        one_of_many(archives / "wide")
        shown = cli("show", archives / "s1m", "t0")
        print(f"show of 1,000,000 steps: {shown.seconds:.2f} s, {shown.mb:.0f} MB")
        first_ls(archives / "sweep", scratch)
        beside_a_loop(scratch)


if __name__ == "__main__":
    main()
