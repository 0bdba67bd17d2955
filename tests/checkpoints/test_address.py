"""A checkpoint address is written like one for sending or reading."""

import os

import pytest

import otel_ml
from otel_ml._checkpoints.storage import open_storage
from support.checkpoints import restored, save, start


@pytest.fixture
def lab_profile(aws, tmp_path, monkeypatch):
    """The only credentials there are."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    config = tmp_path / "config"
    config.write_text("[profile lab]\naws_access_key_id = lab-key\naws_secret_access_key = s\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))


def test_one_address_sends_reads_and_keeps_checkpoints(aws, lab_profile):
    uri = "s3://archive/ckpt?profile=lab&region=eu-west-1&interval_s=5"
    with start(uri, send_to=uri, close_timeout_s=120) as ctx:
        ctx.report({"loss": 1})
        save(ctx, 1)

    assert restored(ctx.latest_checkpoint()) == (1, "1")
    assert otel_ml.read(uri).metrics("loss").num_rows == 1
    assert {request.access_key for request in aws.requests} == {"lab-key"}
    assert open_storage(uri).client.meta.region_name == "eu-west-1"
    assert all(key.startswith("ckpt/experiment=e/") for key in aws.keys(""))


def test_an_unknown_profile_is_found_at_init(aws):
    with pytest.raises(otel_ml.ConfigError, match="list-profiles"):
        start("s3://archive/ckpt?profile=nobody")


@pytest.mark.parametrize("prefix", ["a b/100%25", "tab\tstop", "x" * 750])
def test_the_prefix_is_used_as_it_is_written(aws, prefix):
    with start(f"s3://archive/{prefix}") as ctx:
        save(ctx, 1)

    assert restored(ctx.latest_checkpoint()) == (1, "1")
    assert len(aws.keys(f"{prefix}/experiment=e/trial=t/")) == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_keeps_the_options(bucket, lab_profile, script):
    job = script(
        """
        import os, sys, otel_ml
        with otel_ml.init("e", "t", checkpoints=sys.argv[1]) as ctx:
            if not os.fork():
                with ctx.trial("child").checkpoint(step=2) as folder:
                    (folder / "model").touch()
                os._exit(0)
            assert os.wait()[1] == 0
        """,
        f"{bucket.uri}?profile=lab",
    )
    _, errors = job.communicate(timeout=240)

    assert job.returncode == 0, errors
    assert bucket.steps() == [2]
