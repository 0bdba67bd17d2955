"""Saving and restoring, on a folder and on S3."""

import json
import math
import os
import shutil

import numpy as np
import pytest

import otel_ml
from support import terminal, wait_for
from support.checkpoints import restored, save, start


def test_a_restart_gets_the_last_checkpoint_with_all_its_files(place):
    with start(place.uri) as ctx:
        assert ctx.latest_checkpoint() is None
        save(ctx, 1)
        scores = {"val": {"acc": np.float32(0.5)}, "loss": math.inf, "n": np.array([3])}
        with ctx.checkpoint(step=np.int64(2), metrics=scores) as folder:
            (folder / "deep/er").mkdir(parents=True)
            (folder / "assets").mkdir()
            (folder / "deep/er/é 1+%.bin").write_bytes(b"\0\1")
            (folder / "metrics.json").touch()

    with start(place.uri, directory="another-machine") as ctx:
        last = ctx.latest_checkpoint()

    assert (last.step, last.metrics) == (2, {"val/acc": 0.5, "loss": math.inf, "n": 3})
    assert sorted(os.listdir(last.path)) == ["assets", "deep", "metrics.json"]
    assert (last.path / "deep/er/é 1+%.bin").read_bytes() == b"\0\1"


def test_the_newest_is_the_last_saved_even_at_an_older_or_the_same_step(place):
    with start(place.uri, keep=1) as ctx:
        save(ctx, 900)
    with start(place.uri, keep=1) as ctx:
        save(ctx, 200, "first")
        assert restored(ctx.latest_checkpoint()) == (200, "first")
        save(ctx, 200, "second")
        assert restored(ctx.latest_checkpoint()) == (200, "second")

    assert place.steps() == [200]


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_block_that_raises_commits_nothing(place, tmp_path, error):
    with start(place.uri, keep=1) as ctx:
        save(ctx, 1, wait=True)
        with pytest.raises(error), ctx.checkpoint(step=2) as folder:
            (folder / "half").write_text("")
            raise error

        assert ctx.latest_checkpoint().step == 1
    assert not list(tmp_path.rglob("half"))


@pytest.mark.parametrize("damage", [b"3333", b"33", None, "manifest"])
def test_a_damaged_checkpoint_is_passed_over_and_takes_no_sound_ones_place(place, caplog, damage):
    with start(place.uri) as ctx:
        save(ctx, 1, "1111", acc=0.1)
        save(ctx, 2, "2222", acc=0.9)
    if damage == "manifest":
        place.put(place.key("-step2-", ".json"), b'{"format": 1, "st')
    else:
        place.put(place.key("-step2-", "/model"), damage)

    with start(place.uri, keep=1, by="acc") as ctx:
        assert restored(ctx.latest_checkpoint()) == (1, "1111")
        save(ctx, 3, acc=0.0)
        assert restored(ctx.best_checkpoint()) == (1, "1111")

    assert sum(text.startswith("otel_ml: Passed over") for text in caplog.messages) == 1


def test_trials_and_experiments_share_a_store_whatever_their_names(place, tmp_path):
    names = ["t", "t2", "T", "../t", "/etc", ".", "a/b", "t/000001-step1-00000000"]
    for experiment in ("e", "../.."):
        with start(place.uri, keep=1, experiment=experiment, trial="parent") as ctx:
            for name in names:
                with ctx.trial(name) as trial:
                    save(trial, 1)
                    save(trial, 2, experiment + name)

    with start(place.uri) as ctx:
        found = [restored(ctx.trial(name).latest_checkpoint()) for name in names]
    assert found == [(2, f"e{name}") for name in names]
    assert place.steps() == [2] * 2 * len(names)
    assert set(os.listdir(tmp_path)) <= {"otel-ml-data", "store"}


def test_rank_0_saves_and_every_rank_restores(place):
    with start(place.uri, rank=0, world_size=2) as ctx:
        save(ctx, 5)

    with start(place.uri, rank=1, world_size=2) as ctx:
        assert ctx.latest_checkpoint().step == 5
        with pytest.raises(otel_ml.ConfigError, match=r"if ctx\.rank == 0"):
            save(ctx, 6)
    assert place.steps() == [5]


def test_an_unnamed_trial_is_told_how_to_resume(caplog):
    with start("store", trial=None) as ctx:
        save(ctx, 1)
        save(ctx, 2)

    assert caplog.text.count(f"resume this one with trial={ctx.name!r}") == 1
    with start("store", trial=ctx.name) as again:
        assert again.latest_checkpoint().step == 2


def test_checkpoints_do_not_depend_on_telemetry(monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    monkeypatch.setenv("OTEL_ML_CHECKPOINTS", "store")
    with otel_ml.init(trial="t") as ctx:
        save(ctx, 1)
    with otel_ml.init(trial="t") as ctx:
        assert ctx.latest_checkpoint().step == 1


def test_changing_folder_or_closing_first_loses_nothing(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    with start("store") as ctx:
        os.chdir("elsewhere")
        save(ctx, 1)
    save(ctx, 2)

    assert len(list(tmp_path.glob("store/*/*/*.json"))) == 2


def test_a_hard_linked_file_that_is_rewritten_later_does_not_change_the_checkpoint(tmp_path):
    (own := tmp_path / "model").write_text("old")
    with start("store") as ctx:
        with ctx.checkpoint(step=1, wait=True) as folder:
            os.link(own, folder / "model")
        own.write_text("new")

        assert restored(ctx.latest_checkpoint()) == (1, "old")


def test_a_saver_may_replace_the_folder(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model").write_text("copied")
    with start("store") as ctx:
        with ctx.checkpoint(step=1) as folder:
            folder.rmdir()
            shutil.copytree("out", folder)

        assert restored(ctx.latest_checkpoint()) == (1, "copied")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda folder: None, r"nothing was saved[^.]*\.$"),
        (lambda folder: (folder / "model").symlink_to("elsewhere"), "save a copy.*files are in"),
        (lambda folder: (folder / "a\\b").touch(), "not a portable name"),
    ],
)
def test_what_cannot_be_a_checkpoint_is_refused_at_once(write, message):
    with start("store", keep=1) as ctx:
        save(ctx, 1)
        with pytest.raises(otel_ml.CheckpointError, match=message), ctx.checkpoint(step=2) as into:
            write(into)

        assert ctx.latest_checkpoint().step == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"uri": ""}, "a folder or s3"),
        ({"uri": 3}, "a folder or s3"),
        ({"uri": "gs://bucket"}, "s3://bucket/prefix"),
        ({"uri": "s3:/bucket"}, "as text"),
        ({"uri": "s3://key:hunter2@bucket"}, "'s3://bucket'"),
        ({"uri": "s3://b/ckpt?profil=lab"}, "no option 'profil'. Use: .*profile"),
        ({"uri": "s3://b/ckpt?region="}, "needs a value"),
        ({"uri": "s3://b/ckpt#lab"}, "hold no '#'"),
        ({"uri": "s3://localhost:9000/b"}, "AWS_ENDPOINT_URL"),
        ({"uri": "x", "keep": 0}, "1 or more"),
        ({"uri": "x", "keep": "3"}, "1 or more"),
        ({"uri": "x", "by": 1}, "name of a metric"),
        ({"uri": "x", "mode": "best"}, '"min" or "max"'),
        ({"uri": "x", "rank_timeout_s": 0}, "seconds above 0"),
        ({"uri": "x", "rank_timeout_s": None}, "seconds above 0"),
    ],
)
def test_a_bad_store_names_the_fix(arguments, message):
    with pytest.raises(otel_ml.ConfigError, match=message):
        otel_ml.Checkpoints(**arguments)


def test_bad_calls_name_the_fix(tmp_path, caplog):
    (tmp_path / "file").touch()
    with pytest.raises(otel_ml.ConfigError, match="a folder that you can write to"):
        start("file/store")
    with start("store") as ctx:
        with pytest.raises(otel_ml.ConfigError, match="whole number"):
            save(ctx, 1.5)
        with pytest.raises(otel_ml.ConfigError, match="by="):
            ctx.best_checkpoint()
    with start("store", by="acc") as ctx:
        save(ctx, 1, note="text")
        assert ctx.best_checkpoint().metrics == {}

    for warning in ("'note' is no number", "no 'acc' in its `metrics`", "the newest is used"):
        assert warning in caplog.text


def test_each_stage_is_a_span_and_show_lists_what_is_kept(place):
    with start(place.uri, keep=1) as ctx:
        save(ctx, 10, "abc", acc=0.25)
        with ctx.checkpoint(step=20, metrics={"acc": 0.75}) as folder:
            (folder / "metrics.json").write_text("no OTLP")
        ctx.latest_checkpoint()

    spans = otel_ml.read("otel-ml-data").spans().to_pylist()
    own = [(s["name"], json.loads(s["attributes"])) for s in spans if s["name"] != "trial"]
    assert sorted((name, about["step"], about["bytes"]) for name, about in own) == [
        ("checkpoint.commit", 10, 3),
        ("checkpoint.commit", 20, 7),
        ("checkpoint.delete", 10, 3),
        ("checkpoint.restore", 20, 7),
        ("checkpoint.save", 10, 3),
        ("checkpoint.save", 20, 7),
    ]
    shown = terminal.run("show", "otel-ml-data", "t", columns=400)
    assert "acc=0.75" in shown.line("20")
    assert shown.line("20")[-1].startswith(f"{place.uri}/experiment=e/trial=t/000002-step20-")
    assert "1 checkpoint deleted." in shown.out
    assert not shown.err


def test_the_age_keeps_growing_and_survives_a_restart(monkeypatch):
    monkeypatch.setattr("otel_ml._record.pulse.HEARTBEAT_S", 0.1)

    def ages(directory):
        return otel_ml.read(directory).samples("otel_ml.checkpoint.age")["value"].to_pylist()

    with start("store", directory="first") as ctx:
        save(ctx, 1, wait=True)
        wait_for(lambda: len(ages("first")) >= 3)
    with start("store", directory="second") as ctx:
        ctx.latest_checkpoint()

    assert ages("first")[0] < ages("first")[-1] < ages("second")[0]


@pytest.mark.parametrize("by", ["val/loss", "top1_err", "valLoss", "CTCLoss", "eval/WER"])
def test_ranking_a_loss_by_its_highest_value_is_warned_about_once(by, caplog):
    with start("store", by=by, mode="max") as ctx:
        save(ctx, 1, **{by: 0.5})

    (warning,) = (record for record in caplog.records if "ranked last" in record.message)
    assert warning.name == "otel_ml" and 'mode="min"' in warning.message


@pytest.mark.parametrize(("by", "mode"), [("loss", "min"), ("power", "max"), ("terrain", "max")])
def test_a_sound_ranking_is_not_warned_about(by, mode, caplog):
    otel_ml.Checkpoints("store", by=by, mode=mode)

    assert caplog.records == []
