import gzip
import json
import os
import pathlib
import random
import shutil
import subprocess
import sys
import zlib

import pyarrow as pa
import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

import otel_ml
from otel_ml._format import layout, segment, wire
from otel_ml._read import source, store, tail

TABLES = ("trials", "attempts", "metrics", "curves", "summary", "samples", "spans", "events")


def record(steps, every=1, **options):
    chance = random.Random(0)
    with otel_ml.init(
        **{"experiment": "e", "trial": "t", "sample_interval_s": 0, **options}
    ) as ctx:
        for step in range(steps):
            ctx.report({"a": step, "b": chance.random()}, step=step)
            if step % every == 0:
                ctx.flush(60)
    return next(pathlib.Path(options.get("directory", "otel-ml-data")).rglob("logs_*"))


def values(archive):
    return otel_ml.read(archive).metrics("a")["value"].to_pylist()


@pytest.fixture
def reads(monkeypatch):
    """The key and size of every read of an archive's OTLP."""
    seen, original = [], source.Folder.read

    def read(self, key, offset):
        data = original(self, key, offset)
        if not layout.part_file(key):
            seen.append((key, len(data)))
        return data

    monkeypatch.setattr(source.Folder, "read", read)
    return seen


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.soak)])
def test_a_journal_cut_at_any_byte_reads_as_a_prefix(monkeypatch, stride):
    """Whatever the stride, each byte of each gzip member's header and trailer is tried."""
    monkeypatch.setattr(segment, "MEMBER_BYTES", 1500)
    path = record(8)
    whole, growing, lengths = path.read_bytes(), otel_ml.read(), []
    edges = [*(member.start for member in segment.members(whole, pytest.fail)), len(whole)]
    for cut in range(len(whole) + 1):
        if cut % stride and all(abs(cut - edge) > 24 for edge in edges):
            continue
        path.write_bytes(whole[:cut])
        found = values(None)
        assert found == list(range(len(found)))
        assert growing.metrics("a")["value"].to_pylist() == found
        lengths.append(len(found))

    assert lengths == sorted(lengths) and set(lengths) == set(range(9))
    assert not growing.problems


@pytest.mark.parametrize("flips", [150, pytest.param(20_000, marks=pytest.mark.soak)])
def test_a_flipped_bit_costs_one_member_and_never_gives_a_wrong_value(monkeypatch, flips):
    monkeypatch.setattr(segment, "MEMBER_BYTES", 2000)
    path, chance = record(40), random.Random(1)
    whole, right = path.read_bytes(), otel_ml.read().metrics("b")["value"].to_pylist()
    last_member = list(segment.members(whole, pytest.fail))[-1].start
    for _ in range(flips):
        damaged = bytearray(whole)
        damaged[chance.randrange(last_member)] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        table = (archive := otel_ml.read()).metrics("b")

        assert table["value"].to_pylist() == [right[step] for step in table["step"].to_pylist()]
        assert table.num_rows >= 34
        assert table.num_rows == 40 or path.name in archive.problems[0]


def test_zeros_after_a_power_cut_cost_nothing_before_them():
    with otel_ml.init(sample_interval_s=0) as ctx:
        ctx.report({"a": 1})
        ctx.flush(60)
        copy = pathlib.Path(shutil.copytree("otel-ml-data", "copy"))
    with next(copy.rglob("logs_*")).open("ab") as file:
        file.write(bytes(4096))

    assert values(copy) == [1]


def test_anyones_tools_open_a_journal_and_small_blocks_are_plain():
    request = ExportLogsServiceRequest.FromString(gzip.decompress(record(1).read_bytes()))
    assert '"key": "a"' in json_format.MessageToJson(request)


@pytest.mark.parametrize("suffix", ["binpb", "binpb.gz", "binpb.zst", "json", "json.gz"])
def test_files_named_as_the_collector_names_them_open_once_each(suffix):
    data = gzip.decompress(record(300, every=200).read_bytes())
    if "json" in suffix:
        data = json_format.MessageToJson(ExportLogsServiceRequest.FromString(data)).encode()
    data = {"gz": gzip.compress, "zst": lambda d: pa.compress(d, "zstd", asbytes=True)}.get(
        suffix.rpartition(".")[2], bytes
    )(data)
    (folder := pathlib.Path("s3/year=2026")).mkdir(parents=True)
    for name in (f"logs_1.{suffix}", f"prefix-logs_2.{suffix}"):
        (folder / name).write_bytes(data)

    assert values("s3") == values(folder / f"logs_1.{suffix}") == list(range(300))


def test_other_programs_telemetry_opens_and_bad_files_are_named(column, said):
    span = {
        "traceId": "ab" * 16,
        "spanId": "cd" * 8,
        "name": "GET",
        "startTimeUnixNano": 1,
        "kind": 2,
    }
    point = {"asDouble": float("nan"), "timeUnixNano": "5"}
    metric = {"name": "queue", "gauge": {"dataPoints": [point]}}
    files = {
        "traces_1.json": {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}], "new": 1},
        "metrics_1.json": {"resourceMetrics": [{"scopeMetrics": [{"metrics": [metric]}]}]},
        "logs_1.json": {
            "resourceLogs": [{"scopeLogs": [{"logRecords": [{"body": {"stringValue": "hi"}}]}]}]
        },
        "logs_2.json": [1],
        "traces_2.json": {"resourceSpans": [{"scopeSpans": [{"spans": [{"kind": 1e300}]}]}]},
    }
    for name, content in files.items():
        pathlib.Path(name).write_text(json.dumps(content) + "\n")
    pathlib.Path("logs_3.binpb").write_bytes(b"not protobuf")

    assert column("spans", "trace_id", archive=".") == ["ab" * 16]
    assert repr(column("samples", "value", archive=".")) == "[nan]"
    assert json.loads(column("events", "body", archive=".")[0])["body"] == "hi"
    assert said("logs_2.json") and said("logs_3.binpb")


def test_a_newer_format_is_named_and_not_guessed_at(monkeypatch):
    record(2)
    with monkeypatch.context() as future:
        future.setattr(wire, "VERSION", 2)
        record(3, trial="new")

    assert (archive := otel_ml.read()).trials()["trial"].to_pylist() == ["t"]
    assert "format version 2" in archive.problems[0] and "Upgrade" in archive.problems[0]


def test_a_file_that_inflates_without_end_is_refused_in_bounded_memory():
    stream = zlib.compressobj(1, wbits=31)
    head = stream.compress(bytes(1 << 24)) + stream.flush(zlib.Z_FULL_FLUSH)
    more = stream.compress(bytes(1 << 24)) + stream.flush(zlib.Z_FULL_FLUSH)
    pathlib.Path("logs_1.binpb.gz").write_bytes(head + more * 256)
    code = "import otel_ml, resource; otel_ml.read('.').metrics(); "
    code += "print(resource.getrusage(0).ru_maxrss)"
    # A child's peak memory starts at its parent's, so a small process stands between.
    command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, check=True)

    assert "limit of 256 MiB" in done.stderr
    assert int(done.stdout) < (1 << 30 if sys.platform == "darwin" else 1 << 20)


def test_names_cannot_escape_the_folder_or_meet(tmp_path):
    names = ["../../x", "/etc", "..", "a/b", "a-b", "A-b", "con", "\0", "é" * 1000, "experiment=x"]
    for name in names:
        record(1, experiment=name, trial=name, directory="in/here")

    assert (os.listdir(tmp_path), os.listdir("in")) == (["in"], ["here"])
    assert len({name.lower() for name in os.listdir("in/here")}) == len(names)
    for name in names:
        assert otel_ml.read("in/here").metrics("a", experiment=name)["trial"].to_pylist() == [name]


def test_only_the_experiment_asked_for_and_only_new_bytes_are_read(reads, monkeypatch):
    monkeypatch.setattr(segment, "MEMBER_BYTES", 2000)
    record(1, experiment="other")
    with otel_ml.init("live", sample_interval_s=0, capture=False) as ctx:
        archive = otel_ml.read()
        for step in range(30):
            ctx.report({"a": step})
            ctx.flush(60)
            assert archive.metrics(experiment="live").num_rows == step + 1

    assert all("live" in key and size < 2000 for key, size in reads)


@pytest.fixture
def cached(monkeypatch):
    """A store that caches everything, in many small parts."""
    monkeypatch.setattr(tail, "MAX_WEIGHT", 1000)
    monkeypatch.setattr(store, "CACHE_RECORDS", 1)
    return pathlib.Path(os.environ["OTEL_ML_CACHE_DIR"])


def everything(archive=None):
    return {name: getattr(otel_ml.read(archive), name)() for name in TABLES}


def test_the_cache_changes_no_result_and_spares_the_files(request, reads):
    record(400, every=30, sample_interval_s=1)
    record(250, every=70)
    record(100, every=70, trial="u")
    expected = everything()
    assert not os.path.exists(os.environ["OTEL_ML_CACHE_DIR"])

    request.getfixturevalue("cached")
    assert everything() == expected
    reads.clear()
    assert everything() == expected and not reads


def test_the_cache_follows_the_archive_and_mends_itself(cached, monkeypatch):
    record(200, every=50)
    assert len(values(None)) == 200
    record(10, trial="u")
    assert len(values(None)) == 210
    for spoil in (lambda f: f.write_bytes(b"x"), pathlib.Path.unlink):
        for file in [*cached.rglob("metrics-*.parquet")]:
            spoil(file)
        assert len(values(None)) == 210
    next(cached.rglob("manifest-*")).write_bytes(gzip.compress(b'{"version": 1, "reads": 3}'))
    assert len(values(None)) == 210
    shutil.rmtree("otel-ml-data")
    record(3)
    assert len(values(None)) == 3
    monkeypatch.setenv("OTEL_ML_CACHE_DIR", os.devnull)
    assert len(values(None)) == 3


def test_sql_joins_tables_and_reaches_no_file():
    archive = otel_ml.read(record(3).parent)
    query = """select status, sum(value) as total from metrics join trials using (trial)
        where name = 'a' group by 1"""
    assert archive.sql(query).to_pylist() == [{"status": "finished", "total": 3}]
    for bad in (
        "select * from nothing",
        "copy trials to 'out.csv'",
        "select * from read_text('/etc/hosts')",
        "",
    ):
        with pytest.raises(otel_ml.ArchiveError):
            archive.sql(bad)


def test_an_empty_archive_has_the_same_columns_and_a_missing_one_is_an_error():
    empty = everything(".")
    record(1, sample_interval_s=1)
    assert {n: t.schema for n, t in empty.items()} == {n: t.schema for n, t in everything().items()}
    with pytest.raises(otel_ml.ArchiveError, match="otel-ml demo"):
        otel_ml.read("nowhere")


def test_every_table_becomes_python_rows_without_pandas(script):
    record(1, sample_interval_s=1)
    child = script(f"""
        import sys, otel_ml
        class NoPandas:
            def find_spec(name, *_):
                if name == "pandas":
                    raise ImportError(name)
        sys.meta_path.insert(0, NoPandas)
        print(all(getattr(otel_ml.read(), name)().to_pylist() for name in {TABLES}))
    """)
    assert child.communicate() == ("True\n", "")
