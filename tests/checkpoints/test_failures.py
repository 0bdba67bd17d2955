"""A store that is slow, broken or away, and a process that ends while it uploads."""

import os
import pathlib
import re
import threading

import pytest

import otel_ml
from otel_ml._checkpoints import storage
from otel_ml._storage import s3
from otel_ml._storage.folder import FolderStorage
from support import wait_for
from support.checkpoints import restored, save, start


@pytest.fixture
def gate(monkeypatch):
    """Uploads to a folder hang until this is set."""
    gate, upload = threading.Event(), FolderStorage.upload
    monkeypatch.setattr(FolderStorage, "upload", lambda *given: gate.wait(120) and upload(*given))
    yield gate
    gate.set()


def break_store(tmp_path):
    (tmp_path / "store").rename("moved")
    (tmp_path / "store").touch()


def mend_store(tmp_path):
    (tmp_path / "store").unlink()
    (tmp_path / "moved").rename("store")


def files_named_in(error):
    return pathlib.Path(re.search(r"Its files are in (.*)\.$", str(error.value))[1])


def once_logged(caplog, text, then):
    thread = threading.Thread(target=lambda: wait_for(lambda: text in caplog.text) and then())
    thread.start()
    return thread


def test_a_failed_commit_is_raised_once_at_the_next_checkpoint_and_its_files_stay(tmp_path):
    with start("store") as ctx:
        break_store(tmp_path)
        save(ctx, 1, "precious")
        wait_for(lambda: ctx.stats()["errors"])
        mend_store(tmp_path)
        with pytest.raises(otel_ml.CheckpointError, match="step 1 was not committed") as error:
            save(ctx, 2)
        save(ctx, 3)
    with start("store", keep=1) as ctx:
        save(ctx, 4)

    assert (files_named_in(error) / "model").read_text() == "precious"


def test_close_raises_a_failed_commit_and_the_trial_has_failed(tmp_path):
    with pytest.raises(otel_ml.CheckpointError, match="step 1"), start("store") as ctx:
        break_store(tmp_path)
        save(ctx, 1)

    assert otel_ml.read("otel-ml-data").trials()["status"].to_pylist() == ["failed"]


def test_wait_raises_for_its_own_commit_and_a_broken_store_is_not_an_empty_one(tmp_path):
    with start("store") as ctx:
        break_store(tmp_path)
        with pytest.raises(otel_ml.CheckpointError, match="step 1"):
            save(ctx, 1, wait=True)
        with pytest.raises(otel_ml.CheckpointError, match="Cannot restore"):
            ctx.latest_checkpoint()
        (tmp_path / "store").unlink()
        with pytest.raises(otel_ml.CheckpointError, match="Cannot restore"):
            ctx.latest_checkpoint()


def test_one_trials_failure_is_not_raised_in_another(tmp_path):
    with start("store") as ctx:
        unlucky, other = ctx.trial("unlucky"), ctx.trial("other")
        break_store(tmp_path)
        save(unlucky, 1)
        wait_for(lambda: ctx.stats()["errors"])
        mend_store(tmp_path)
        save(other, 2, wait=True)
        other.close()
        with pytest.raises(otel_ml.CheckpointError, match="trial=unlucky"):
            unlucky.close()


def test_the_third_checkpoint_waits_for_the_first_and_says_so(gate, caplog):
    with start("store") as ctx:
        save(ctx, 1)
        save(ctx, 2)
        opener = once_logged(caplog, "waiting for the checkpoint of step 1", gate.set)
        with ctx.checkpoint(step=3) as folder:
            assert gate.is_set()
            (folder / "model").touch()
    opener.join()

    assert "the store is slower than the loop saves" in caplog.text


def test_close_waits_past_its_own_deadline_and_says_so(gate, caplog):
    with start("store", close_timeout_s=0) as ctx:
        save(ctx, 1)
        opener = once_logged(caplog, "waiting for the checkpoint of step 1", gate.set)
    opener.join()

    assert len(list(pathlib.Path("store").glob("*/*/*.json"))) == 1
    assert "otel_ml-checkpoints" not in [thread.name for thread in threading.enumerate()]


def test_files_that_are_still_being_written_are_not_committed(gate):
    with pytest.raises(otel_ml.CheckpointError, match="inside `with`"), start("store") as ctx:
        with ctx.checkpoint(step=1) as folder:
            (folder / "model").write_text("ha")
        (folder / "model").write_text("half")
        gate.set()

    assert ctx.latest_checkpoint() is None


def test_an_upload_outlasts_a_short_outage_and_throttling(bucket, aws):
    with start(bucket.uri) as ctx:
        with aws.outage():
            save(ctx, 1)
            wait_for(lambda: aws.turned_away >= 2)
        aws.fail("SlowDown", 503, operation="PutObject", times=2)
        save(ctx, 2)

    assert bucket.steps() == [1, 2]


def test_a_refused_clean_up_is_a_warning_and_is_made_up_for(bucket, aws, caplog):
    with start(bucket.uri, keep=1) as ctx:
        save(ctx, 1, wait=True)
        aws.fail("AccessDenied", 403, operation="PostBucket", after=1)
        save(ctx, 2, wait=True)
        assert "Cannot clean up" in caplog.text
        aws.on()
        save(ctx, 3)

    assert all("-step3-" in key for key in bucket.listing())


def test_the_parts_of_a_failed_upload_are_cleared_after_the_next_commit(bucket, aws, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    with start(bucket.uri) as ctx:
        aws.fail("AccessDenied", 403, operation="PutObject", after=2, times=1)
        with pytest.raises(otel_ml.CheckpointError, match="Access was denied"):
            save(ctx, 1, "x" * (6 << 20), wait=True)
        assert bucket.unfinished_uploads()
        save(ctx, 2)

    assert not bucket.unfinished_uploads()
    assert all("-step2-" in key for key in bucket.listing())


def test_a_long_outage_fails_the_commit_and_the_restore(bucket, aws, monkeypatch):
    monkeypatch.setattr(storage, "PATIENCE_S", 0)
    aws.off()
    with start(bucket.uri) as ctx:
        with pytest.raises(otel_ml.CheckpointError, match="Cannot restore"):
            ctx.latest_checkpoint()
        with pytest.raises(otel_ml.CheckpointError, match="was not committed") as error:
            save(ctx, 1, "precious", wait=True)

    assert (files_named_in(error) / "model").read_text() == "precious"


def test_a_missing_bucket_is_found_at_init(bucket):
    with pytest.raises(otel_ml.ConfigError, match="s3://no-such-bucket"):
        start("s3://no-such-bucket")


def test_a_download_is_checked_again_and_goes_with_its_checkpoint(bucket):
    with start(bucket.uri, keep=1) as ctx:
        save(ctx, 1, "good")
        (ctx.latest_checkpoint().path / "model").write_text("evil")
        first = ctx.latest_checkpoint()
        assert restored(first) == (1, "good")
        save(ctx, 2)

    assert not first.path.exists()


def test_a_script_that_never_closes_commits_at_exit(place, script):
    job = script(
        """
        import atexit, sys, otel_ml
        ctx = otel_ml.init("e", "t", checkpoints=sys.argv[1])

        @atexit.register
        def save():
            with ctx.checkpoint(step=1) as folder:
                (folder / "model").write_text("0123456789" * 2_000_000)
        """,
        place.uri,
    )
    _, errors = job.communicate(timeout=240)

    with start(place.uri) as ctx:
        last = ctx.latest_checkpoint()
    assert last and restored(last) == (1, "0123456789" * 2_000_000), errors


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_commits_its_own_and_does_not_wait_for_its_parents(place, script):
    job = script(
        """
        import os, sys, otel_ml
        with otel_ml.init("e", "t", checkpoints=sys.argv[1]) as ctx:
            with ctx.checkpoint(step=1) as folder:
                (folder / "model").touch()
            if not os.fork():
                ctx.close()
                os._exit(0)
            if not os.fork():
                with ctx.trial("child").checkpoint(step=2) as folder:
                    (folder / "model").touch()
                os._exit(0)
            assert [os.wait()[1], os.wait()[1]] == [0, 0]
        """,
        place.uri,
    )
    _, errors = job.communicate(timeout=240)

    assert job.returncode == 0, errors
    assert place.steps() == [1, 2]
