"""Files in an archive that are named like OTLP, and are not."""

import gzip
import json
import pathlib
import tracemalloc

import pytest

import otel_ml

REQUEST = {"resourceLogs": [{"scopeLogs": [{"logRecords": [{"eventName": "theirs"}]}]}]}


@pytest.fixture
def folder():
    with otel_ml.init(sample_interval_s=0) as ctx:
        ctx.report({"loss": 1})
    return pathlib.Path("otel-ml-data")


@pytest.mark.parametrize("name", ["logs_old.json", "metrics.jsonl", "events.json.gz"])
def test_a_large_one_is_not_read_whole(folder, name):
    head = b'[{"step": 1},' * 1000
    with open(folder / name, "wb") as file:
        file.write(gzip.compress(head) if name.endswith(".gz") else head)
        file.truncate(600 << 20)
    archive = otel_ml.read()

    tracemalloc.start()
    try:
        assert archive.metrics().num_rows == 1
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
    assert [name in problem and "not OTLP" in problem for problem in archive.problems] == [True]


@pytest.mark.parametrize("line", ["{oops", '{"resourceLogs": [oops', "[1]"])
def test_each_invalid_line_is_parsed_alone_and_costs_no_valid_one(folder, monkeypatch, line):
    sizes, decode = [], json.JSONDecoder.raw_decode

    def measured(self, text, idx=0):
        sizes.append(len(text))
        return decode(self, text, idx)

    text = f"{line}\n" * 20_000 + json.dumps(REQUEST, indent=1)
    (folder / "events.json").write_text(text)
    monkeypatch.setattr(json.JSONDecoder, "raw_decode", measured)

    assert "theirs" in otel_ml.read().events()["name"].to_pylist()
    assert sum(sizes) < 3 * len(text)
