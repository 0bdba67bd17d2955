"""An archive with every way in which trials share files, and what must hold when one is purged."""

import gzip
import io
import itertools
import pathlib
import random
import sys
from unittest import mock

import pyarrow.parquet

import otel_ml
from otel_ml._record import journal
from support import parts, terminal

# The victim's name is the start of another's. All that it records has the secret in it.
VICTIM, OTHERS, SECRET = "t1", ("t", "t10", "sweep", "odd"), "only-in-the-victim"


def train(name, steps=3, experiment="e", first=0, **options):
    with otel_ml.init(experiment, name, capture=False, sample_interval_s=0, **options) as ctx:
        for step in range(first, first + steps):
            ctx.report({"loss": 1 / (step + 1)}, step=step)


def write_sweep(directory, rounds=8, **options):
    """Three trials take turns in one journal of many segments. The victim has its own one too."""
    options |= {"directory": directory, "capture": False, "sample_interval_s": 0}
    with mock.patch.object(journal, "SEGMENT_BYTES", 1500):
        with otel_ml.init("e", "sweep", **options) as ctx:
            names = {"t": "t", VICTIM: SECRET, "t10": "t10"}
            trials = {ctx.trial(name, {"word": word}): word for name, word in names.items()}
            for step in range(rounds):
                for trial, word in trials.items():
                    with trial.span(f"span of {word}"):
                        trial.report({"loss": step, word: 1, "text": otel_ml.Text(word)}, step=step)
                ctx.flush()
            for trial in trials:
                trial.close()
        with otel_ml.init("e", VICTIM, {"word": SECRET}, **options) as ctx:
            ctx.report({"loss": 0, "text": otel_ml.Text(SECRET)}, step=rounds)
    parts.write_odd_trial(directory, 1, experiment="e", records=10)
    train(VICTIM, experiment="other", directory=directory)
    terminal.run("note", directory, VICTIM, SECRET, "-e", "e")
    terminal.run("tag", directory, "t10", "--add", "kept")


def as_a_collector_has_it(source, target):
    """Objects that each mix several journals, with repeats and another program's records."""
    rng, by_kind = random.Random(0), {}
    for file in sorted(pathlib.Path(source).rglob("*.binpb.gz")):
        home = file.relative_to(source).parts[0]
        objects = (gzip.decompress(data) for _, data in parts.as_objects(file, rng))
        by_kind.setdefault((home, file.name.partition("_")[0]), []).extend(objects)
    for (home, signal), requests in by_kind.items():
        rng.shuffle(requests)
        for at in range(0, len(requests), 4):
            path = pathlib.Path(target, home, "year=2026", f"{signal}_{at}-a.binpb.gz")
            path.parent.mkdir(parents=True, exist_ok=True)
            foreign = _foreign_request() if signal == "logs" else b""
            path.write_bytes(gzip.compress(b"".join(requests[at : at + 4]) + foreign))


def of_the_others(uri, *, has_problems=False):
    """Every table, less the victim's rows and the health reports, which name no trial."""
    with mock.patch.dict("os.environ", OTEL_ML_CACHE_DIR="/dev/null"):
        archive = otel_ml.read(uri)
    found = {}
    for table in parts.TABLES:
        rows = getattr(archive, table)().to_pylist()
        found[table] = [
            repr(row)
            for row in rows
            if (row["experiment"], row["trial"]) != ("e", VICTIM)
            and not str(row.get("name")).startswith(("otel_ml.health", "otel_ml.errors"))
        ]
    found["summary"].sort()  # All trials together decide the order of the names.
    assert has_problems or archive.problems == []
    return found


def traces_in(*folders, word=SECRET):
    """The files that have `word` in them, however they are compressed."""
    files = itertools.chain.from_iterable(pathlib.Path(one).rglob("*") for one in folders)
    return [str(file) for file in files if file.is_file() and word.encode() in _content(file)]


def purge(uri, trial=VICTIM, code=0):
    return terminal.run("rm", uri, trial, "-e", "e", "--purge", "--yes", code=code)


def answering(text):
    typed = io.StringIO(text)
    typed.isatty = lambda: True
    return mock.patch.object(sys, "stdin", typed)


def _content(file):
    if ".parquet" in file.name:
        return repr(pyarrow.parquet.ParquetFile(file).read().to_pydict()).encode()
    data = file.read_bytes()
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


def _foreign_request():
    from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

    request = ExportLogsServiceRequest()
    log = request.resource_logs.add().scope_logs.add().log_records.add(time_unix_nano=5)
    log.body.string_value = "another program's"
    return request.SerializeToString()
