"""`otel-ml compact`, and reading what it wrote."""

import gzip
import json
import os
import pathlib
import re
import shutil
import subprocess
import sys

import duckdb
import pandas
import pyarrow.parquet as pq
import pytest

import otel_ml
from otel_ml._format import layout
from otel_ml._read import files, source
from otel_ml._read.stored import removal
from support import ROOT, terminal
from support.parts import (
    compact,
    globbed,
    parts_in,
    read_afresh,
    stored_points,
    tables_of,
    write_foreign_file,
    write_odd_trial,
)
from support.released import released_source  # noqa: F401

DATA = pathlib.Path("otel-ml-data")


def train(trial="t", steps=50, names=("loss", "acc"), **options):
    with otel_ml.init("e", trial, sample_interval_s=0, capture=False, **options) as ctx:
        for step in range(steps):
            ctx.report({name: step + 1 / len(name) for name in names}, step=step)


def flip(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 3 if at is None else at] ^= 1
    path.write_bytes(data)


@pytest.fixture
def decoded(monkeypatch):
    """The keys of the OTLP files that are decoded."""
    keys, records = [], files.FileReader.records
    monkeypatch.setattr(files.FileReader, "records", lambda s: keys.append(s._key) or records(s))
    return keys


@pytest.fixture
def fetched(monkeypatch):
    """The key and size of each range that is read from a part."""
    seen, read_ranges = [], source.Folder.read_ranges

    def noting(self, key, ranges):
        seen.extend((layout.part_file(key).kind, size) for _, size in ranges)
        return read_ranges(self, key, ranges)

    monkeypatch.setattr(source.Folder, "read_ranges", noting)
    return seen


def test_a_reader_decodes_only_what_came_after_the_parts(decoded):
    train("early")
    assert re.fullmatch(r"experiment=e: \d+ new records; 100 values in 1 part .*\n", compact().out)
    train("late")
    shutil.copytree(DATA, "copy", copy_function=shutil.copy)
    decoded.clear()

    assert otel_ml.read("copy").metrics("loss").num_rows == 100
    assert len({key.split("/")[1] for key in decoded}) == 1

    compact("copy")
    decoded.clear()
    assert read_afresh("copy") and not decoded


def test_a_second_compaction_changes_nothing():
    write_odd_trial(DATA, 1)
    write_foreign_file(DATA / "logs.json")
    compact()
    before = sorted(DATA.rglob("*"))

    assert compact().out.count(": 0 new records") == 2
    assert sorted(DATA.rglob("*")) == before


def test_small_parts_are_merged_and_large_ones_are_left(small_parts):
    train("large", steps=2000)
    compact()
    before = parts_in(DATA)
    largest = max(before, key=lambda part: part.stat().st_size)
    for number in range(8):
        train(f"t{number}", steps=3)
        compact()

    assert largest in parts_in(DATA) and len(parts_in(DATA)) <= len(before) + 3
    assert globbed(DATA) == stored_points(DATA)


def test_a_query_fetches_only_the_rows_that_it_asks_for(small_parts, monkeypatch, fetched):
    monkeypatch.setattr("otel_ml._read.tail.MAX_WEIGHT", 10**6)
    monkeypatch.setattr("otel_ml._read.stored.parquet.GAP_BYTES", 0)
    train(steps=640, names=[f"m{number}" for number in range(20)])
    for seed in range(8):
        write_odd_trial(DATA, seed, f"odd{seed}", "e")
    compact()
    (part,) = parts_in(DATA)
    footer = pq.read_metadata(part).serialized_size + 8

    def bytes_for(kind, *command):
        fetched.clear()
        terminal.run(*command)
        return sum(size for own, size in fetched if own == kind)

    assert bytes_for("metrics", "ls") == 0
    one_metric = bytes_for("metrics", "export", "--table", "curves", "--metric", "m7")
    assert 0 < one_metric - footer < (part.stat().st_size - footer) / 10
    assert bytes_for("events", "export", "--table", "events", "--trial", "odd1") < bytes_for(
        "events", "export", "--table", "events"
    )
    assert bytes_for("stacks", "why", "--trial", "t") == 0


def test_the_files_are_plain_parquet_sorted_by_name_and_step():
    train("b", names=("z", "a"))
    train("a", names=("a",))
    compact()
    (part,) = parts_in(DATA)

    frame, ours = pandas.read_parquet(part.parent), otel_ml.read().metrics()
    assert set(ours.column_names) - set(frame.columns) == {"attempt"}
    rows = list(zip(frame["name"], frame["trial"], frame["step"], strict=True))
    assert rows == sorted(rows) and len(rows) == 150
    group = pq.read_metadata(part).row_group(0)
    encodings = {one for at in range(group.num_columns) for one in group.column(at).encodings}
    assert encodings <= {"PLAIN", "RLE", "RLE_DICTIONARY", "DELTA_BINARY_PACKED"}


def test_the_duckdb_and_athena_lines_of_the_docs_fit_the_files():
    train()
    compact()
    duck, athena = re.findall(
        r"```sql\n(.*?)```", (ROOT / "docs/reference/parts.md").read_text(), re.DOTALL
    )

    assert duckdb.sql(duck).fetchall() == [("t", step, step + 0.25) for step in range(50)]
    types = {"string": "string", "int64": "bigint", "double": "double"}
    stored = [
        (f.name, types.get(str(f.type), "timestamp")) for f in pq.read_schema(*parts_in(DATA))
    ]
    assert re.findall(r"`(\w+)` (\w+)", athena) == stored
    assert f"/{parts_in(DATA)[0].parent.relative_to(DATA / 'experiment=e')}/'" in athena


@pytest.mark.parametrize("kind", sorted(set(layout.PART_KINDS) - {"others"}))
@pytest.mark.parametrize("harm", [flip, lambda path: flip(path, -20), lambda p: os.truncate(p, 9)])
def test_a_damaged_part_gives_way_to_the_otlp_and_is_made_again(kind, harm, said):
    write_odd_trial(DATA, 3)
    tables = ("trials", "metrics", "media", "samples", "spans", "events", "stacks", "logs")
    expected = read_afresh(DATA, tables)
    compact()
    (file,) = DATA.rglob(f"{kind}-*")
    harm(file)

    assert tables_of(otel_ml.read(), tables) == expected
    (warning,) = said(file.name)
    assert "it is damaged" in warning and "the OTLP is read instead" in warning

    assert compact().err == ""
    assert not file.exists() and read_afresh(DATA, tables) == expected


def test_a_part_that_is_merged_away_under_a_reader_is_no_trouble(said):
    train("a")
    compact()
    archive = otel_ml.read()

    def merge_then_read(query):
        if not merged:
            train("b")
            merged.append(compact())
        return query.metrics(["loss"])

    merged = []
    assert archive._query(None, None, merge_then_read).num_rows == 100
    assert not said() and not archive.problems


def test_a_deleted_journal_leaves_the_parts_too():
    train("kept")
    kept = set((DATA / "experiment=e").iterdir())
    train("secret")
    (journal,) = set((DATA / "experiment=e").iterdir()) - kept
    compact()
    shutil.rmtree(journal)

    assert otel_ml.read().trials()["trial"].to_pylist() == ["kept"]
    compact()
    assert {row[1] for row in globbed(DATA)} == {"kept"}


def test_parts_with_no_otlp_at_all_are_named_and_not_deleted():
    train()
    compact()
    for file in DATA.rglob("*.binpb.gz"):
        file.unlink()

    archive = otel_ml.read()
    assert archive.trials().num_rows == 0 and "made from is gone" in archive.problems[0]
    assert "made from is gone" in compact().err and parts_in(DATA)


def test_damaged_otlp_is_still_named_and_is_read_again_once_it_is_mended():
    train(steps=3000)
    (file,) = DATA.rglob("logs_*")
    whole = file.read_bytes()
    flip(file)
    assert "is damaged after byte" in compact().err

    archive = otel_ml.read()
    assert archive.metrics("loss").num_rows < 3000 and file.name in archive.problems[0]
    file.write_bytes(whole)
    assert archive.metrics("loss").num_rows == 3000 and not archive.problems


def test_a_part_of_a_later_version_is_named_and_left_alone():
    train()
    compact()
    (manifest,) = DATA.rglob("manifest-*")
    manifest.write_bytes(gzip.compress(json.dumps({"version": 2}).encode()))

    archive = otel_ml.read()
    assert archive.metrics("loss").num_rows == 50 and "part version 2" in archive.problems[0]
    assert "Upgrade otel_ml" in terminal.run("compact", code=1).err and manifest.exists()


def test_what_a_kill_left_is_removed_once_it_is_old(monkeypatch):
    train()
    compact()
    (part,) = parts_in(DATA)
    part.rename(f"{part}.tmp")
    compact()
    assert len(list(DATA.rglob("manifest-*"))) == 2

    monkeypatch.setattr(removal, "LEFTOVER_S", 0)
    compact()
    assert len(list(DATA.rglob("manifest-*"))) == 1 and not list(DATA.rglob("*.tmp"))


def test_an_archive_that_cannot_be_written_is_refused_and_still_gets_the_cache(
    small_parts, decoded
):
    write_odd_trial(DATA, 1)
    (DATA / "experiment=exp/columns").touch()

    assert "Cannot write to" in terminal.run("compact", code=1).err
    expected = tables_of(otel_ml.read())
    decoded.clear()
    assert tables_of(otel_ml.read()) == expected and not decoded


def test_the_cache_gives_up_what_the_archive_has_parts_for(small_parts):
    write_odd_trial(DATA, 1)
    otel_ml.read().trials()
    assert parts_in(os.environ["OTEL_ML_CACHE_DIR"])
    compact()

    otel_ml.read().trials()
    assert not parts_in(os.environ["OTEL_ML_CACHE_DIR"])


def test_wrong_places_name_the_fix():
    train()
    journal = next(DATA.rglob("logs_*")).parent

    assert "experiment=e/ instead" in terminal.run("compact", journal, code=2).err
    assert "no experiment 'x'" in terminal.run("compact", "-e", "x", code=2).err
    assert "no archive at" in terminal.run("compact", "nowhere", code=1).err
    compact(journal.parent)
    assert compact().out.startswith("experiment=e: 0 new")


def test_the_first_release_reads_parts_and_names_a_pruned_archive(released_source):  # noqa: F811
    def read_by_release():
        code = "import otel_ml; a = otel_ml.read(); print(len(a.metrics()), a.problems)"
        environment = {**os.environ, "PYTHONPATH": str(released_source)}
        return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)

    train()
    compact()
    assert read_by_release() == "100 []\n"
    compact("--prune")
    assert "it has format version 2, and this otel_ml reads version 1" in read_by_release()
