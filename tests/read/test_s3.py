"""Reading from S3: our objects and the Collector's, and no more of them than is needed."""

import gzip
import pathlib
import shutil
import uuid

import pytest

import otel_ml
from otel_ml._model.records import Sample
from support import terminal

URI = "s3://archive/runs"


@pytest.fixture
def sweeps(aws, journal):
    for experiment in ("a", "ab"):
        with journal(experiment) as writer:
            writer.sample([Sample("cluster.nodes.active", 1)])
            for trial in ("t1", "t10", "t2"):
                writer.start_run(trial).report({"loss": 1})
    terminal.run("sync", "data", "--send-to", URI, "--timeout-s", 120)
    aws.requests.clear()


def fetched_folders(aws):
    paths = (request.path for request in aws.calls("GetObject"))
    return {path.removeprefix("/archive/runs/").rpartition("/")[0] for path in paths}


def put(aws, key, body, **more):
    aws.client("s3").put_object(Bucket=aws.bucket, Key=f"runs/{key}", Body=body, **more)


def collector_upload(aws, journal, experiment, minutes):
    """The same records again and again, as awss3 files a batch that was sent more than once."""
    with journal(experiment) as writer:
        for trial in ("t1", "t2"):
            writer.start_run(trial).report({"loss": 1})
    request = gzip.decompress(
        next(pathlib.Path("data").rglob(f"{writer.origin.writer}/logs_*")).read_bytes()
    )
    for minute in range(minutes):
        partition = f"year=2026/month=01/day=02/hour=03/minute={minute:02}"
        key = f"experiment={experiment}/{partition}/logs_{uuid.uuid4()}.binpb.gz"
        put(aws, key, gzip.compress(request), ContentEncoding="gzip")


@pytest.mark.parametrize("command", ["ls", "export", "why"])
def test_commands_fetch_only_the_experiment_asked_for(aws, sweeps, command):
    terminal.run(command, URI, "--experiment", "a")

    assert {folder.partition("/")[0] for folder in fetched_folders(aws)} == {"experiment=a"}


def test_a_whole_experiment_is_listed_in_two_requests(aws, sweeps):
    assert otel_ml.read(URI).trials(experiment="a").num_rows == 3
    assert len(aws.calls("ListObjects")) == 2


def test_one_trial_is_opened_without_the_others(aws, sweeps):
    shown = terminal.run("show", URI, "t1", "--experiment", "a", "--json").json()

    assert shown["metrics"]["loss"]["last"] == 1
    assert fetched_folders(aws) == {"experiment=a", "experiment=a/trial=t1"}


def test_the_health_of_other_trials_processes_is_not_fetched(aws):
    for trial in ("t1", "t2"):
        with otel_ml.init("a", trial, send_to=URI, close_timeout_s=120) as ctx:
            ctx.report({"loss": 1, "x" * 5000: 1})

    shown = terminal.run("show", URI, "t1", "--experiment", "a", "--json").json()

    assert shown["health"]["dropped"] == {"bad_name": 1}
    assert fetched_folders(aws) == {"experiment=a/trial=t1"}


def test_a_trial_is_found_in_every_experiment_from_the_top_of_the_bucket(aws, sweeps):
    found = otel_ml.read("s3://archive").metrics(trial="t2")

    assert sorted(found["experiment"].to_pylist()) == ["a", "ab"]
    assert not any(folder.endswith(("t1", "t10")) for folder in fetched_folders(aws))


def test_a_later_call_fetches_only_what_is_new_and_reports_progress(aws, sweeps):
    seen = []
    archive = otel_ml.read(URI, progress=lambda done, total: seen.append((done, total)))

    archive.metrics()
    archive.trials()

    assert seen == [(done, 14) for done in range(1, 15)]
    assert len(aws.calls("GetObject")) == 14


def test_the_collectors_objects_are_read_once_and_not_listed_minute_by_minute(aws, journal):
    collector_upload(aws, journal, "a", minutes=12)
    collector_upload(aws, journal, "b", minutes=1)
    aws.requests.clear()

    archive = otel_ml.read(URI)

    assert archive.metrics(experiment="a", trial="t1").num_rows == 1
    assert (len(aws.calls("ListObjects")), len(aws.calls("GetObject"))) == (3, 12)
    assert archive.problems == []


def test_long_listings_are_paged(aws, sweeps, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")

    assert otel_ml.read(URI).metrics(experiment="ab", trial="t2").num_rows == 1
    assert otel_ml.read(URI).metrics().num_rows == 6
    assert sum("continuation-token" in call.body for call in aws.calls("ListObjects")) >= 7


def test_a_journal_copied_to_s3_is_followed_as_it_grows(aws):
    archive = otel_ml.read(URI)
    with otel_ml.init("exp", "t", directory="data") as ctx:
        for count in (1, 2):
            for _ in range(20_000):
                ctx.report({"loss": 1})
            assert ctx.flush(120)
            for path in pathlib.Path("data").rglob("*.gz"):
                put(aws, path.relative_to("data").as_posix(), path.read_bytes())

            assert archive.metrics().num_rows == 20_000 * count


def test_a_copy_of_the_bucket_opens_as_a_folder(aws, sweeps):
    shutil.rmtree("data")
    for key in aws.keys("runs/"):
        pathlib.Path(key).parent.mkdir(parents=True, exist_ok=True)
        aws.client("s3").download_file(aws.bucket, key, key)

    assert otel_ml.read("runs").metrics().num_rows == 6


def test_strangers_are_ignored_and_a_bad_object_costs_only_itself(aws, sweeps):
    put(aws, "experiment=a/model.pt", b"weights")
    put(aws, "experiment=a/trial=t1/000001-step5-0123abcd/metrics.json", b"a checkpoint's own")
    put(aws, "experiment=a/logs_broken.binpb.gz", b"\x1f\x8b\x08 nonsense")
    put(aws, "experiment=a/logs_cold.binpb.gz", b"", StorageClass="GLACIER")
    archive = otel_ml.read(URI)

    assert archive.metrics().num_rows == 6
    broken, cold = archive.problems
    assert broken.startswith(f"{URI}/experiment=a/logs_broken.binpb.gz")
    assert "restore it" in cold
    assert not any(call.path.endswith(".pt") for call in aws.calls("GetObject"))


def test_throttling_is_retried(aws, sweeps):
    aws.fail("SlowDown", 503, operation="GetObject", times=2)

    assert otel_ml.read(URI).metrics().num_rows == 6


@pytest.mark.parametrize(
    ("uri", "denied", "fix"),
    [
        ("s3://missing/runs", None, "aws s3 mb s3://missing"),
        ("s3:///runs", None, "s3://bucket/prefix"),
        (f"{URI}?profile=nobody", None, "aws configure list-profiles"),
        (URI, "ListObjects", "s3:ListBucket"),
        (URI, "GetObject", "s3:GetObject"),
    ],
)
def test_a_failure_to_read_names_the_fix(aws, sweeps, uri, denied, fix):
    if denied:
        aws.fail("AccessDenied", 403, operation=denied)

    (line,) = terminal.run("ls", uri, code=1).err.splitlines()

    assert fix in line
