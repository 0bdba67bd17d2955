"""`otel-ml export --format tensorboard`, read back by TensorBoard."""

import json
import math
import pathlib

import numpy as np
from tensorboard.backend.event_processing import event_accumulator, plugin_event_multiplexer
from tensorboard.plugins.hparams import metadata

import otel_ml
from support.importing import (
    ARCHIVE,
    T0,
    do_import,
    event_file,
    scalars,
    series,
    steps_by_attempt,
    trials,
)
from support.terminal import run


def export(*options):
    return run("export", "--format", "tensorboard", "--output", "out/tb", *options)


def read_back(folder):
    return event_accumulator.EventAccumulator(f"out/tb/{folder}", {"scalars": 0}).Reload()


def runs():
    return plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory("out/tb").Reload()


def test_tensorboard_gets_back_names_steps_times_values_and_parameters():
    params = {"lr": 0.1, "opt": "sgd", "amp": False, "sizes": [1, 2]}
    with otel_ml.init(experiment="e", trial="t", params=params) as ctx:
        for step in range(12_000):
            ctx.report({"val/mAP@0.5 é": step / 7}, step=step)
        for step, value in ((-1, 0.0), (1, math.nan), (2**62, -math.inf), (2**62, 1e300)):
            ctx.report({"odd": value}, step=step)

    assert "1 values of 't' exceed float32" in export().err
    assert "Wrote 12,004 values of 1 trial" in export().err

    found = read_back("e/t")
    points = found.Scalars("val/mAP@0.5 é")
    assert [(p.step, p.value) for p in points] == [(n, np.float32(n / 7)) for n in range(12_000)]
    stored = otel_ml.read(ARCHIVE).metrics("val/mAP@0.5 é")["time"].cast("int64").to_pylist()
    assert [p.wall_time for p in points] == [float(time) / 1e9 for time in stored]
    assert [(p.step, str(p.value)) for p in found.Scalars("odd")] == [
        (-1, "0.0"),
        (1, "nan"),
        (2**62, "-inf"),
        (2**62, "inf"),
    ]
    (content,) = runs().PluginRunToTagToContent("hparams")["e/t"].values()
    settings = metadata.parse_session_start_info_plugin_data(content).hparams
    given = {name: value.ListFields()[0][1] for name, value in settings.items()}
    assert given == params | {"sizes": "[1, 2]"}
    do_import("out/tb", "--experiment", "back")
    assert json.loads(dict(trials("experiment", "params"))["back"]) == given


def test_attempts_and_ranks_survive_the_round_trip():
    for pid in (1, 2):
        event_file("logs", scalars("loss", range(4)), pid=pid)
    event_file("logs", scalars("loss", [2, 3, 4], since=500), began=500, pid=3)
    do_import("logs")

    export()
    do_import("out/tb", "--experiment", "back")

    points = read_back("logs/logs").Scalars("loss")
    assert [p.step for p in points] == [0, 1, 2, 3, 2, 3, 4]
    assert points[-1].wall_time == T0 + 502
    assert steps_by_attempt("loss", "logs/logs") == {1: [0, 1, 2, 3], 2: [2, 3, 4]}
    assert len(series("logs/logs/rank=1")["loss"]) == 4


def test_every_name_gets_a_folder_of_its_own_inside_the_output(tmp_path):
    names = ["../../up", f"{tmp_path}/abs", "..", ".", "a/b", "a//b", "a\\b", "A/b", "a%2Fb", "a"]
    names += ["a/rank=1", "nul", "tfevents", "x\0\n", "é" * 900, "é" * 901, "/".join("x" * 500)]
    with otel_ml.init(experiment="..") as ctx:
        for number, name in enumerate(names):
            with ctx.trial(name) as trial:
                trial.report({"x": number})

    export()

    files = list(tmp_path.rglob("events.out.*"))
    assert all(path.is_relative_to(tmp_path / "out/tb") for path in files)
    assert len({str(path.parent).casefold() for path in files}) == len(names)
    values = [read_back(folder).Scalars("x")[0].value for folder in runs().Runs()]
    assert sorted(values) == list(range(len(names)))


def test_one_trial_can_be_chosen_and_other_files_stay():
    event_file("logs/a", scalars("loss", [1]))
    event_file("logs/b", scalars("loss", [2]))
    do_import("logs")
    theirs = event_file("out/tb/logs/a", scalars("other", [5]))

    export("--trial", "a")

    assert theirs.exists()
    assert [path.name for path in pathlib.Path("out/tb/logs").iterdir()] == ["a"]
    assert sorted(read_back("logs/a").Tags()["scalars"]) == ["loss", "other"]
