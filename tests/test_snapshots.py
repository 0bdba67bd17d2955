"""All that was stored at some time keeps opening, and keeps its meaning.

`data/snapshot-N.tar.xz` never changes. tools/snapshot made it, and `jobs.py` there has its values.
"""

import hashlib
import json
import pathlib
import pickle
import shutil
import tarfile
import time

import pytest

import otel_ml
from support import ROOT, terminal
from support.aws import aws  # noqa: F401
from support.parts import compact
from support.rich_values import through_report
from support.snapshots import S3, columns_of, watch_until

SNAPSHOTS = sorted((ROOT / "tests/data").glob("snapshot-*.tar.xz"))
FOLDERS = ["recorded", "compacted", "pruned"]


@pytest.fixture(autouse=True, params=SNAPSHOTS, ids=lambda path: path.name.partition(".")[0])
def expected(request, own_folder_and_environment):
    """Unpacks it here, and gives each archive's tables as they were read at the time."""
    with tarfile.open(request.param) as files:
        files.extractall(filter="data")
    return json.loads(pathlib.Path("expected.json").read_text())


def assert_tables(uri, tables):
    """A table may have gained columns."""
    archive = otel_ml.read(uri)
    for table, columns in tables.items():
        found = columns_of(archive, table)
        assert {name: found[name] for name in columns} == columns, table
    assert archive.problems == []


def upload(cloud):
    for path in pathlib.Path("bucket").rglob("*.gz"):
        cloud.client("s3").upload_file(str(path), cloud.bucket, str(path.relative_to("bucket")))


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def readdress(folder, change):
    """Cursors are named after their destination, and a test's server has a new port each time."""
    for path in list(pathlib.Path(folder).rglob("cursors/*.json")):
        cursor = json.loads(path.read_text())
        assert path.stem == digest(cursor["destination"])[:16]
        cursor["destination"] = change(cursor["destination"])
        path.unlink()
        path.with_stem(digest(cursor["destination"])[:16]).write_text(json.dumps(cursor))


@pytest.mark.parametrize("folder", FOLDERS)
def test_an_archive_has_the_same_tables(folder, expected):
    assert all(next(iter(columns.values())) for columns in expected[folder].values())
    assert_tables(folder, expected[folder])


def test_a_bucket_has_the_same_tables(aws, expected):  # noqa: F811
    upload(aws)

    assert_tables(S3, expected["bucket"])


def test_parts_are_used_and_not_made_again():
    assert all(" 0 new records" in line for line in compact("compacted").out.splitlines())


@pytest.mark.parametrize("folder", FOLDERS)
def test_an_archive_still_tells_what_happened(folder):
    archive = otel_ml.read(folder)

    trials = {row["trial"]: row for row in archive.trials(experiment="lab").to_pylist()}
    assert sorted(trials) == ["crashed", "layers", "offline", "sharded"]
    edited = [trials["layers"][key] for key in ("shown_name", "tags", "notes")]
    assert edited == ["paper", '["best"]', "As edited"]
    assert trials["crashed"]["error"] == "killed by SIGSEGV"
    assert "Loading the next shard." in archive.logs(trial="crashed")["message"].to_pylist()
    assert {"sample", "gil", "crash"} <= set(archive.stacks(trial="crashed")["kind"].to_pylist())
    assert "+lr = 0.2" in terminal.run("show", folder, "paper", "--diff").out
    said = " ".join(terminal.run("why", folder, "-e", "lab").out.split())
    assert "first layer to go wrong was mix" in said
    assert "killed by SIGSEGV after step 19" in said

    terminal.run("rm", folder, "hidden", "--undo")
    assert otel_ml.read(folder).metrics(trial="hidden")["value"].to_pylist() == [7]


@pytest.mark.parametrize("folder", FOLDERS)
def test_an_archive_takes_new_work_and_is_pruned(folder, expected):
    with otel_ml.init("lab", "new", directory=folder, capture=False) as ctx:
        ctx.report({"loss": 1})
    compact(folder, "--prune")
    terminal.run("rm", folder, "new", "--purge", "--yes")

    kept = ("metrics", "media", "logs", "stacks", "samples")
    assert_tables(folder, {table: expected[folder][table] for table in kept})


def test_sync_goes_on_from_the_cursors(aws):  # noqa: F811
    terminal.run("sync", "recorded", "--send-to", S3)

    def with_values():
        return set(otel_ml.read(S3).metrics(experiment="lab")["trial"].to_pylist())

    assert with_values() == {"offline"}
    upload(aws)
    assert with_values() == {"offline", "layers", "crashed"}


def test_a_cursor_remembers_what_was_rejected(receiver):
    readdress("rejected", lambda old: receiver.url)

    told = terminal.run("sync", "rejected", "--send-to", receiver.url, code=1)
    assert " 0 rejected" not in told.out
    assert otel_ml.read(receiver.folder).metrics().num_rows == 0

    terminal.run("sync", "rejected", "--send-to", receiver.url, "--from-start")
    assert otel_ml.read(receiver.folder).metrics()["value"].to_pylist() == [0.5]


@pytest.mark.parametrize("place", ["recorded", S3])
def test_watch_does_not_act_twice(place, expected, request, monkeypatch):
    """Its clock is set to just after the snapshot, when the alarm still held. A new alarm fires."""
    if place == S3:
        upload(cloud := request.getfixturevalue("aws"))
        monkeypatch.setenv("XDG_STATE_HOME", str(pathlib.Path("state").absolute()))
        [spool] = pathlib.Path("state/otel-ml").iterdir()
        spool.rename(spool.with_name(f"watch-{digest(f'{cloud.url} {S3}')[:24]}"))
    with open("rules.toml", "a") as rules:
        rules.write('[[alarm]]\nname = "new"\nwhen = "failed()"\n')
    then_ns = max(expected["recorded"]["events"]["time"]) + 300 * 10**9

    assert watch_until("new", place, shift_ns=then_ns - time.time_ns()) == [("new", "crashed")]


@pytest.mark.parametrize("folder", ["recorded", "pruned"])
def test_an_import_adds_only_what_is_new(folder):
    with open("logs/table.csv", "a") as table:
        table.write("3,1\n")

    terminal.run("import", "logs", "-e", "imported", "--directory", folder)

    archive = otel_ml.read(folder)
    found = archive.metrics(experiment="imported").sort_by([("trial", "ascending")])
    assert found["value"].to_pylist() == [6, 5, 4, 9.5, 8.5, 7.5, 4, 3, 2, 1]
    assert archive.media(experiment="imported", superseded=True).num_rows == 1


def test_checkpoints_are_restored_and_added_to():
    store = otel_ml.Checkpoints("checkpoints", keep=1, by="acc", mode="max")
    with otel_ml.init("lab", "offline", checkpoints=store, capture=False) as ctx:
        best, last = ctx.best_checkpoint(), ctx.latest_checkpoint()
        assert [(one.step, one.metrics["acc"]) for one in (best, last)] == [(1, 0.75), (2, 0.5)]
        assert (best.path / "weights.txt").read_text() == "weights of step 1"
        assert (best.path / "empty").is_dir()
        with ctx.checkpoint(step=3, metrics={"acc": 0.5}, wait=True) as folder:
            shutil.copy(last.path / "weights.txt", folder)
        assert (ctx.best_checkpoint().step, ctx.latest_checkpoint().step) == (1, 3)
    assert not last.path.exists()

    with otel_ml.init("lab", "sharded", checkpoints="checkpoints", capture=False) as ctx:
        shards = sorted(ctx.latest_checkpoint().path.iterdir())
        assert [path.read_text() for path in shards] == ["of rank 0", "of rank 1"]


def test_pickled_rich_values_are_reported():
    pickles = pickle.loads(pathlib.Path("pickles.pickle").read_bytes())

    found = through_report(pickle.loads(pickles["rich values"]))

    assert found["sample"] == "déjà vu"
    assert found["answers"] == {"columns": ["prompt", "answer"], "rows": [["2+2", 4]]}
    assert [found["weights"][key] for key in ("sum", "non_finite")] == [5, 1]
    assert found["picture"].ravel().tolist() == list(range(12))


@pytest.mark.skipif(not pathlib.Path("/proc/self/cwd").exists(), reason="its folder is below that")
def test_a_pickled_context_records_unless_it_was_closed(script):
    source = """
        import pickle
        pickles = pickle.load(open("pickles.pickle", "rb"))
        pickle.loads(pickles["closed"]).report({"loss": 1}, step=1)
        pickle.loads(pickles["open"]).report({"loss": 2}, step=2)
    """
    child = script(source)
    errors = child.communicate()[1]

    assert child.returncode == 0, errors
    rows = otel_ml.read("sent").metrics().select(["experiment", "trial", "value"]).to_pylist()
    assert rows == [{"experiment": "lab", "trial": "sender", "value": 2}]
