import math

import pytest

import otel_ml
from otel_ml._model.records import Sample
from support.terminal import run


def record(values, **settings):
    with otel_ml.init(**{"experiment": "e", "trial": "a", **settings}) as ctx:
        for value in values:
            ctx.report({"loss": value})


def plot_rows(out):
    return [line[10:] for line in out.splitlines() if line[9:10] in ("│", "┤")]


def test_a_resumed_trial_shows_each_attempt_and_what_changed():
    with (
        pytest.raises(ZeroDivisionError),
        otel_ml.init(experiment="e", trial="a", params={"lr": 0.1}) as ctx,
    ):
        ctx.report({"loss": 0.1}, step=0)
        ctx.report({"loss": 1 / 0})
    assert "ZeroDivisionError: division by zero" in run("show", "otel-ml-data", "a").out
    record([0.9, 0.3, math.nan, 0.6], params={"lr": 0.01})

    outcome = run("show", "otel-ml-data", "a")

    assert outcome.line("e") == ["e", "/", "a", "finished"]
    assert outcome.line("1")[2] == "failed" and "ZeroDivisionError:" in outcome.line("1")
    assert outcome.line("2")[-1] == "lr=0.01"
    assert "loss ↓ 0.6 0.3 1 4 1" in " ".join(outcome.out.split())
    facts = run("show", "a", "--json").json()
    assert [row["status"] for row in facts["attempts"]] == ["failed", "finished"]


def test_one_spike_and_one_nan_among_many_steps_are_drawn_where_they_happened():
    values = [1.0] * 10_000
    values[2_500], values[7_500] = 9.0, math.nan
    record(values)

    out = run("show", columns=90).out

    top, *_, bottom = plot_rows(out)
    assert len(top.strip()) == 1 and len(top) == pytest.approx(20, abs=1)
    assert len(bottom) == 80 and " " not in bottom
    (axis,) = [line[10:] for line in out.splitlines() if "└" in line]
    assert axis.count("×") == 1 and axis.index("×") == pytest.approx(60, abs=1)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "values",
    [
        [0, 0],
        [math.nan, math.inf],
        [-1.7e308, 1.7e308],
        [5e-324, 0],
        [1e-300, 1e300],
        [math.nan, 1],
    ],
)
def test_any_values_can_be_drawn(values):
    record(values)

    out = run("show", columns=80).out

    assert bool("".join(plot_rows(out)).strip()) == any(map(math.isfinite, values))
    assert max(map(len, out.splitlines())) <= 80


def test_many_metrics_are_cut_short_and_can_be_chosen():
    with otel_ml.init() as ctx:
        for step in range(2):
            ctx.report({f"m{n}": step for n in range(500)})

    assert "470 more metrics" in run("show").out
    assert run("show", "-m", "m49?").out.count("└") == 10


def test_a_trial_is_found_or_the_choice_is_explained(tmp_path):
    assert "otel-ml demo" in run("show", tmp_path, code=1).err
    record([1], experiment="first", trial="same")
    record([], experiment="second", trial="same")

    assert "--experiment" in run("show", "same", code=2).err
    assert "Did you mean 'same'" in run("show", "sam", code=2).err
    assert run("show", "same", "-e", "first").line("first")
    assert run("show", "s…e", "-e", "first", "--json").json()["trial"] == "same"
    assert "No metrics" in run("show").out


def test_drops_are_shown_for_their_own_trial_only():
    record([1, "text"], trial="lossy")
    record([1], trial="clean")

    assert "dropped 1: " in run("show", "lossy").out
    assert "dropped" not in run("show", "clean").out


def test_gpus_are_summed_up_and_a_missing_reading_is_not_zero():
    with otel_ml.init() as ctx:
        for busy, memory in ((0.5, 3 * 2**30), (1.0, 2**30)):
            readings = {"hw.gpu.utilization": busy, "hw.gpu.memory.usage": memory}
            samples = [Sample(name, v, {"hw.id": "GPU-test"}) for name, v in readings.items()]
            ctx._session.writer.sample(samples, ctx._subject)

    assert run("show").line("GPU-test")[2:] == ["75%", "3.0", "GiB", "/", "-", "-", "-"]


def test_deleted_checkpoints_are_counted_but_not_offered():
    with otel_ml.init() as ctx:
        for change, step in (("committed", 10), ("committed", 20), ("deleted", 10)):
            body = {"id": step, "step": step, "path": f"c/{step}", "bytes": 2048}
            body["metrics"] = {"loss": 0.5}
            ctx._session.writer.event(f"otel_ml.checkpoint.{change}", body, ctx._subject)

    outcome = run("show")

    assert outcome.line("20") == ["20", "2.0", "KiB", "loss=0.5", "c/20"]
    assert "c/10" not in outcome.out and "1 checkpoint deleted" in outcome.out
    assert [c["deleted"] for c in run("show", "--json").json()["checkpoints"]] == [True, False]
