"""Copies of histograms, texts, tables, images, tags and notes, beside what the trackers store."""

import io
import json
import pathlib

import mlflow
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import tensorboardX
import torch
import torch.utils.tensorboard
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import otel_ml
from otel_ml._record import copies
from support import frameworks, under_run, wait_for
from support.importing import do_import
from support.trackers import local_trackers, wandb_rows  # noqa: F401

TorchWriter = torch.utils.tensorboard.SummaryWriter
PIXELS = np.arange(2 * 5 * 6 * 3, dtype=np.uint8).reshape(2, 5, 6, 3)


def init(**options):
    return otel_ml.init(capture="trackers", strict=True, **options)


def media():
    """Each name's steps and contents."""
    found = {}
    for row in frameworks.media():
        is_json = row["kind"] in ("histogram", "table")
        content = json.loads(row["content"]) if is_json else row["content"]
        found.setdefault(row["name"], []).append((row["step"], content))
    return found


def labels():
    trial = frameworks.only_trial()
    return json.loads(trial["tags"]), trial["notes"]


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_wandbs_rich_values_equal_what_it_was_given(mode):
    PIL.Image.fromarray(PIXELS[0]).save("photo.jpg")
    histogram = wandb.Histogram([1, 2, 2, 5], num_bins=4)
    rows = [["a", 0.5, wandb.Image(PIXELS[0])]]
    with init(), wandb.init(mode=mode) as run:
        run.log({"loss": 1, "weights": histogram, "said": "héllo", "note": "token=s3cr3tv4lu3"}, 3)
        run.log({"val": {"image": wandb.Image(PIXELS[0])}, "file": wandb.Image("photo.jpg")}, 4)
        run.log({"all": [wandb.Image(one) for one in PIXELS], "none": [], "numbers": [1]}, 5)
        run.log({"rows": wandb.Table(["text", "reward", "frame"], rows)}, 6)
        run.log({"frame": pd.DataFrame({"n": [1, 2]}), "page": wandb.Html("<b>", inject=False)}, 7)

    found = media()
    ((step, bins),) = found.pop("weights")
    assert (step, bins["edges"], bins["counts"]) == (3, [1, 2, 3, 4, 5], [1, 2, 0, 1])
    assert (bins["min"], bins["max"], bins["sum"]) == (1, 5, "NaN")
    for name, step, pixels in [("val/image", 4, 0), ("all/0", 5, 0), ("all/1", 5, 1)]:
        ((at, content),) = found.pop(name)
        assert at == step and np.array_equal(PIL.Image.open(io.BytesIO(content)), PIXELS[pixels])
    assert found == {
        "said": [(3, "héllo".encode())],
        "note": [(3, b"token=[redacted]")],
        "file": [(4, pathlib.Path("photo.jpg").read_bytes())],
        "rows": [(6, {"columns": ["text", "reward", "frame"], "rows": [["a", 0.5, "[Image]"]]})],
        "frame": [(7, {"columns": ["n"], "rows": [[1], [2]]})],
        "page": [(7, b"<b>")],
    }
    assert frameworks.steps("loss") == [3]


def test_an_array_is_a_histogram_wherever_wandb_makes_one():
    longest_list, weights = np.arange(32), torch.arange(40.0, requires_grad=True).reshape(4, 10)
    with init(), wandb.init() as run:
        run.log({"list": longest_list, "array": np.arange(33), "nested": {"tensor": weights}}, 3)
        run.log({"loss": np.ones((1, 1))}, 4)

    found = {
        name: (step, sum(bins["counts"]), bins["min"], bins["max"])
        for name, [(step, bins)] in media().items()
    }
    assert found == {"array": (3, 33, 0, 32), "nested/tensor": (3, 40, 0, 39)}
    assert frameworks.steps("loss") == [4]
    do_import("wandb", "--directory", "imported")
    assert set(otel_ml.read("imported").media()["name"].to_pylist()) == set(found)


def test_wandbs_rich_values_wait_for_their_step_metric_and_increments_come_once(monkeypatch):
    monkeypatch.setattr(copies, "LONG_WAIT_S", 60)
    table, model = wandb.Table(["n"], log_mode="INCREMENTAL"), torch.nn.Linear(2, 1, bias=False)
    with init(), wandb.init() as run:
        run.define_metric("*", step_metric="global_step")
        run.watch(model, log_freq=1)
        for step in (10, 20):
            model(torch.ones(2)).backward()
            table.add_data(step)
            run.log({"global_step": step, "rows": table})

    found = media()
    assert [(step, one["rows"]) for step, one in found["rows"]] == [(10, [[10]]), (20, [[20]])]
    assert [(step, sum(one["counts"])) for step, one in found["gradients/weight"]] == [
        (10, 2),
        (20, 2),
    ]


@pytest.mark.parametrize("writer_type", [TorchWriter, tensorboardX.SummaryWriter])
def test_a_writers_rich_values_equal_the_event_file(writer_type):
    with init(), writer_type("tb") as writer, writer_type("tb/val") as held_out:
        for step in (1, 2):
            writer.add_histogram("weights", np.arange(9.0) * step, step)
            writer.add_text("said", f"**{step}**", step)
        writer.add_image("image", PIXELS[0], 3, dataformats="HWC")
        writer.add_images("grid", PIXELS, 4, dataformats="NHWC")
        writer.add_pr_curve("passed over", np.ones(2), np.ones(2), 4)
        held_out.add_text("said", "apart", 5)

    found, events = media(), EventAccumulator("tb", {"histograms": 0}).Reload()
    for (step, bins), event in zip(found.pop("weights"), events.Histograms("weights"), strict=True):
        theirs = event.histogram_value
        filled = {(e, n) for e, n in zip(theirs.bucket_limit, theirs.bucket, strict=True) if n}
        assert {
            (e, n) for e, n in zip(bins["edges"][1:], bins["counts"], strict=True) if n
        } == filled
        assert (step, bins["max"], bins["sum"]) == (event.step, 8 * step, 36 * step)
    assert found == {
        "said": [(1, b"**1**"), (2, b"**2**")],
        "val/said": [(5, b"apart")],
        "image": [(3, events.Images("image")[0].encoded_image_string)],
        "grid": [(4, events.Images("grid")[0].encoded_image_string)],
    }


def test_a_value_that_goes_to_several_places_is_stored_once(monkeypatch):
    monkeypatch.setattr(copies, "LONG_WAIT_S", 60)
    with init() as ctx, wandb.init(sync_tensorboard=True) as run, TorchWriter("tb") as writer:
        for step in (10, 20):
            writer.add_histogram("synced", np.arange(3), step)
            writer.add_image("synced image", PIXELS[0], step, dataformats="HWC")
            writer.add_text("both", "text", step)
            run.log({"both": "text", "own": "copy"})
            ctx.report({"own": otel_ml.Text("reported")}, step=step)

    found = media()
    assert {name: [step for step, _ in values] for name, values in found.items()} == {
        name: [10, 20] for name in ("synced", "synced image", "both", "own")
    }
    assert {content for _, content in found["own"]} == {b"reported"}


def test_a_copy_that_waits_is_stored_by_flush_or_by_itself_and_keeps_the_numbering():
    with init() as ctx, TorchWriter("tb") as writer:
        writer.add_text("flushed", "text", 50)
        assert ctx.flush(60) and list(media()) == ["flushed"]
        writer.add_text("left", "text", 50)
        wait_for(lambda: "left" in media())
        ctx.report({"loss": 1})

    assert frameworks.steps("loss") == [0]


def test_under_run_the_trackers_write_what_they_would_have():
    command = under_run.write("""
        import sys, numpy as np, tensorboardX, wandb

        pixels = np.full((4, 4, 3), 7, np.uint8)
        with wandb.init(id=sys.argv[1], tags=["base"], notes="why") as run:
            nested = {"image": wandb.Image(pixels)}
            run.log({"in": nested, "h": wandb.Histogram([1, 2]), "all": [wandb.Image(pixels)]})
            print(type(nested["image"]))
        with tensorboardX.SummaryWriter(sys.argv[1]) as writer:
            writer.add_image("image", pixels, 1, dataformats="HWC")
    """)

    def written(name):
        (row,) = wandb_rows(name)
        (image,) = EventAccumulator(name).Reload().Images("image")
        return {k: v for k, v in row.items() if k[0] != "_"}, image.encoded_image_string

    assert under_run.run([*command, "with"]).stdout == frameworks.run(*command, "without")
    assert written("with") == written("without")
    assert sorted(media()) == ["all/0", "h", "image", "in/image"]
    assert labels() == (["base"], "why")


def test_wandbs_tags_and_notes_follow_it_and_the_users_own_stay():
    with init(tags=["own", "both"]) as ctx, wandb.init(tags=["both", "old"], notes="first") as run:
        ctx.flush(60)
        assert labels() == (["own", "both", "old"], "first")
        run.tags, run.notes = ["new"], "second"
        assert run.tags == ("new",)

    assert labels() == (["own", "both", "new"], "second")


@pytest.mark.parametrize("own", [None, "mine"])
def test_mlflows_tags_and_description_are_copied_without_its_own_or_secrets(own):
    with init(directory="earlier"):
        looked_at = mlflow.MlflowClient().create_run("0", tags={"other": "run"}).info.run_id
    with init(notes=own), mlflow.start_run(tags={"stage": "dev", "gone": "1"}, description="why"):
        mlflow.get_run(looked_at)
        mlflow.set_tags({"stage": "prod", "flag": "", "api_key": "k" * 20})
        mlflow.set_tag("long", "x" * 3000)
        mlflow.delete_tag("gone")

    (*tags, long), notes = labels()
    assert (sorted(tags), notes) == (["api_key=[redacted]", "flag", "stage=prod"], own or "why")
    assert long.startswith("long=x") and long.endswith("x…")
