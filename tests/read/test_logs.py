"""`archive.logs()`, and what other readers make of the same records."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

import otel_ml
from otel_ml._format.attributes import as_dict, unwrap
from otel_ml._model.console import CONSOLE_LINE, ConsoleLine
from otel_ml._model.records import RunKey
from otel_ml._model.run_info import RunInfo
from support import terminal
from support.console import record_lines
from support.released import released_source  # noqa: F401

COLUMNS = ["experiment", "trial", "attempt", "rank", "host", "time", "stream", "message"]


@pytest.fixture
def job(journal):
    """Two ranks and their launcher, whose lines another process has written."""
    with journal() as ranks, journal() as helper:
        info = RunInfo(launch="job", world_size=2)
        first, second = (ranks.start_run("t", info, rank=rank) for rank in (0, 1))
        at = first.start_ns
        record_lines(helper, second, "z", "y", time_ns=at + 2_000, stream="stderr")
        record_lines(helper, first, "größe", "", "", time_ns=at + 2_000)
        record_lines(helper, RunKey("t", "", 0), "launching", time_ns=at, stream="both")
        record_lines(helper, ranks.start_run("other"), "elsewhere")
    return at


def test_lines_come_by_time_and_then_as_each_rank_printed_them(job):
    table = otel_ml.read("data").logs(trial="t")

    assert table.column_names == COLUMNS
    assert [(r["attempt"], r["rank"], r["stream"], r["message"]) for r in table.to_pylist()] == [
        (None, None, "both", "launching"),
        (1, 0, "stdout", "größe"),
        (1, 0, "stdout", ""),
        (1, 0, "stdout", ""),
        (1, 1, "stderr", "z"),
        (1, 1, "stderr", "y"),
    ]
    query = "select message from logs where rank = 1 or trial = 'other' order by 1"
    found = terminal.run("sql", "data", query, "--json").json()
    assert [row["message"] for row in found] == ["elsewhere", "y", "z"]
    assert CONSOLE_LINE not in otel_ml.read("data").events()["name"].to_pylist()


def test_an_archive_without_lines_has_the_same_columns(job, tmp_path):
    (tmp_path / "empty").mkdir()

    for table in (otel_ml.read("empty").logs(), otel_ml.read("data").logs(trial="none")):
        assert (table.num_rows, table.schema) == (0, otel_ml.read("data").logs().schema)


def test_many_lines_read_the_same_from_the_cache(journal):
    messages = [f"line {number}" for number in range(20_000)]
    with journal() as writer:
        record_lines(writer, writer.start_run("t"), *messages, time_ns=1)
        record_lines(writer, writer.start_run("other"), "elsewhere")

    for _ in range(2):
        assert otel_ml.read("data").logs(trial="t")["message"].to_pylist() == messages


def test_a_body_that_is_not_ours_is_shown_as_json(journal):
    bodies = [{}, {"message": 7, "stream": ["a"]}, {"text": b"\xff", "loss": float("nan")}]
    with journal() as writer:
        subject = writer.start_run("t").subject
        for body in bodies:
            writer.submit(ConsoleLine(writer.origin, subject, 1, CONSOLE_LINE, body))
        writer.submit(ConsoleLine(writer.origin, None, 2, CONSOLE_LINE, {"message": "whose?"}))

    table = otel_ml.read("data").logs()

    assert table["message"].to_pylist() == [
        "{}",
        '{"message": 7, "stream": ["a"]}',
        '{"text": "/w==", "loss": "NaN"}',
        "whose?",
    ]
    assert table["stream"].null_count == 4
    assert table["trial"].to_pylist() == ["t", "t", "t", None]


def test_a_receiver_gets_log_records_and_a_repeat_is_read_once(job, receiver):
    terminal.run("sync", "data", "--send-to", receiver.url, "--timeout-s", 120)
    files = list(receiver.folder.glob("logs_*"))
    records = [
        record
        for file in files
        for group in ExportLogsServiceRequest.FromString(file.read_bytes()).resource_logs
        for record in group.scope_logs[0].log_records
        if record.event_name == "otel_ml.console"
    ]
    for file in files:
        shutil.copy(file, file.with_stem(f"{file.stem}0again"))

    assert len(records) == 7
    assert (records[0].time_unix_nano, unwrap(records[0].body)) == (
        job + 2_000,
        {"message": "z", "stream": "stderr"},
    )
    assert as_dict(records[0].attributes).items() >= {("otel_ml.trial", "t"), ("otel_ml.rank", 1)}
    assert otel_ml.read(receiver.folder).logs() == otel_ml.read("data").logs()


def test_the_first_release_reads_lines_as_plain_events(job, released_source):  # noqa: F811
    code = """if True:
        import json, otel_ml
        archive = otel_ml.read("data")
        bodies = archive.events("otel_ml.console", trial="t")["body"].to_pylist()
        ranks = archive.attempts(trial="t")["rank"].to_pylist()
        print(json.dumps([otel_ml.__file__, len(bodies), ranks, archive.problems]))
    """
    environment = {**os.environ, "PYTHONPATH": str(released_source)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)

    assert done.stderr == b""
    assert json.loads(done.stdout) == [str(released_source / "otel_ml/__init__.py"), 6, [0, 1], []]
