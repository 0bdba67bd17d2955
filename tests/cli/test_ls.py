import math
from datetime import datetime, timezone
from unittest import mock

import pytest

import otel_ml
from otel_ml._read import reader
from support.terminal import run

SWEEP = {
    "t-10": ({"lr": 0.1, "opt": {"name": "sgd"}}, [0.9, 0.3, math.nan, 0.6]),
    "t-2": ({"lr": 0.01, "opt": {"name": "adam"}}, [0.8, 0.5, 0.4]),
    "t-3": ({"lr": "auto", "opt": {"name": "adam"}}, [math.nan]),
}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    for trial, (params, losses) in SWEEP.items():
        settings = {"params": {"seed": 7, **params}, "directory": directory, "send_to": []}
        with otel_ml.init(experiment="sweep", trial=trial, **settings) as ctx:
            for step, loss in enumerate(losses):
                ctx.report({"val_loss": loss, "acc[0]": step / 10}, step=step)
    return directory


def test_a_row_has_status_differing_params_and_last_and_best(sweep):
    outcome = run("ls", sweep, "--metric", "val_loss")

    _, status, _, *rest = outcome.line("t-10")
    assert (status, rest) == ("finished", ["3", "0.1", "sgd", "0.6", "0.3"])
    assert outcome.line("t-3")[-2:] == ["NaN", "-"]
    assert "opt.name" in outcome.out and "seed" not in outcome.out


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ("", "t-10 t-2 t-3"),
        ("--reverse", "t-3 t-2 t-10"),
        ("--sort trial", "t-2 t-3 t-10"),
        ("--sort step", "t-3 t-2 t-10"),
        ("--sort lr", "t-2 t-10 t-3"),
        ("--sort opt.name:param", "t-2 t-3 t-10"),
        ("--sort val_loss", "t-10 t-2 t-3"),
        ("--sort val_loss:last", "t-2 t-10 t-3"),
        ("--sort val_loss --reverse", "t-2 t-10 t-3"),
        ("--sort val_loss:last --mode val_loss=max", "t-10 t-2 t-3"),
        ("--sort acc[0]:best", "t-10 t-2 t-3"),
        ("--status failed", ""),
        ("--status failed --status finished", "t-10 t-2 t-3"),
    ],
)
def test_order_and_choice(sweep, options, order):
    listed = run("ls", sweep, "--json", *options.split()).json()
    lines = run("ls", sweep, *options.split()).out.splitlines()

    assert [row["trial"] for row in listed] == order.split()
    assert [line.split()[0] for line in lines if line.startswith("t-")] == order.split()


def test_json_is_strict_and_follows_the_direction_given(sweep):
    first, _, last = run("ls", sweep, "--json", "-m", "val*", "--mode", "val_loss=max").json()

    assert list(first["metrics"]) == ["val_loss"]
    loss = first["metrics"]["val_loss"]
    assert (loss["best"], loss["best_step"], loss["nonfinite"]) == (0.9, 0, 1)
    assert last["metrics"]["val_loss"]["last"] == "NaN"
    assert first["params"]["opt"] == {"name": "sgd"}
    start = datetime.strptime(first["start"], "%Y-%m-%dT%H:%M:%S.%f%z")
    assert 0 < (datetime.now(timezone.utc) - start).total_seconds() < 3600


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ("--sort val_los", "'val_loss'"),
        ("--metric val_los", "'val_loss'"),
        ("--experiment swep", "'sweep'"),
        ("--status done", "'finished'"),
        ("--mode val_loss=up", "NAME=max"),
    ],
)
def test_a_mistake_is_answered_with_the_fix(sweep, options, fix):
    assert fix in run("ls", sweep, *options.split(), code=2).err


@pytest.mark.parametrize(
    ("is_empty", "options", "said"),
    [
        (True, [], "No trials in"),
        (False, ["--hidden", "-e", "sweep"], "No trial is hidden."),
        (False, ["--hidden", "-e", "swep"], "No experiment is named 'swep'"),
        (False, ["-e", "swep"], "No experiment is named 'swep'"),
    ],
)
def test_an_empty_listing_opens_the_archive_once(sweep, tmp_path, is_empty, options, said):
    with mock.patch.object(reader, "open_source", wraps=reader.open_source) as opening:
        done = run("ls", tmp_path if is_empty else sweep, *options, code=None)

    assert said in done.out + done.err
    assert opening.call_count == 1


def test_an_empty_folder_is_no_error(tmp_path):
    assert "otel-ml demo" in run("ls", tmp_path).out
    assert run("ls", tmp_path, "--json").json() == []


@pytest.mark.parametrize("columns", [80, 140])
def test_many_metrics_and_params_fit_the_window(columns):
    for number in range(3):
        params = {f"setting_{n}": number for n in range(40)}
        with otel_ml.init(experiment="wide", trial=f"t{number}", params=params) as ctx:
            ctx.report({f"layer{n}/norm": n for n in range(499)} | {"val/loss": 0.5})

    out = run("ls", columns=columns).out

    assert max(map(len, out.splitlines())) <= columns
    assert "val/loss" in out and "setting_0" in out and "more metrics" in out
    assert len(run("ls", "--json").json()[0]["metrics"]) == 500


def test_experiments_are_apart_until_ranked():
    for experiment, loss in (("first", 2), ("second", 1)):
        with otel_ml.init(experiment=experiment, trial="a") as ctx:
            ctx.report({"loss": loss})

    assert run("ls").out.count("1 trial: 1 finished") == 2
    ranking = run("ls", "--sort", "loss").out.splitlines()[-2:]
    assert [line.split()[:2] for line in ranking] == [["second", "a"], ["first", "a"]]


@pytest.fixture(params=[None, {"note": "only an evaluation"}])
def sweep_with_a_stranger(request):
    constants = {f"constant_{n}": n for n in range(30)}
    sweep = {
        "a": constants | {"learning_rate": 0.1, "model": {"n_embd": 64}},
        "odd": request.param,
        "b": constants | {"momentum": 0.9, "learning_rate": 0.2, "model": {"n_embd": 64}},
    }
    for trial, params in sweep.items():
        with otel_ml.init("e", trial, params, sample_interval_s=0) as ctx:
            ctx.report({"loss": 1})


def test_a_trial_without_the_params_does_not_make_constants_vary(sweep_with_a_stranger):
    outcome = run("ls", columns=80)

    assert outcome.line("trial")[4:-2] == ["learning_rate", "momentum"]
    assert outcome.line("b")[4:-2] == ["0.2", "0.9"]
    assert "more param" not in outcome.out


def test_params_can_be_chosen(sweep_with_a_stranger):
    outcome = run("ls", "--param", "model.*", "-p", "constant_7", columns=40)

    assert outcome.line("trial")[4:-2] == ["model.n_embd", "constant_7"]
    assert outcome.line("a")[4:-2] == ["64", "7"]
    assert "Did you mean 'model.n_embd'?" in run("ls", "-p", "n_embd", code=2).err
