"""`diverged`, on curves with made-up times and on real trainings."""

import numpy as np
import pytest

import otel_ml
from support import ROOT
from support.simulation_archive import process, seconds
from support.terminal import run

STEPS = np.arange(1000)
SAMPLES = ROOT.parent / "shared" / "samples" / "logs"


def falling(noise=0.05, floor=0.3, seed=0):
    wobble = np.random.default_rng(seed).lognormal(0, noise, len(STEPS))
    return (floor + 2.5 * np.exp(-STEPS / 120)) * wobble


def changed(values, first, stop, to):
    values = values.copy()
    values[first:stop] = to
    return values


def train(curves, rank=0, saved=(), deleted=(), **ending):
    """A step takes a second."""
    with process(".", "e", f"node-{rank}") as writer:
        writer.start("t", 0, rank, launch="job")
        for name, values in curves.items():
            steps = STEPS[: len(values)]
            writer.series(name, steps, steps + 1.0, values)
        for what, steps, delay_s in (("committed", saved, 1.5), ("deleted", deleted, 300)):
            for step in steps:
                body = {"id": f"c{step}", "step": step}
                writer.event(f"otel_ml.checkpoint.{what}", step + delay_s, body)
        writer.end(len(values) + 1, **ending)


def diverged(archive="."):
    return [f for f in otel_ml.read(archive).findings().to_pylist() if f["kind"] == "diverged"]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_the_first_bad_step_and_the_last_good_checkpoint_are_named(bad):
    train({"loss": changed(falling(), 635, None, bad)}, saved=range(100, 1000, 100), deleted=[600])

    (found,) = diverged()

    assert "at step 635" in found["evidence"]
    assert found["advice"].startswith("Resume from checkpoint step 500.")
    assert (seconds(found["start"]), seconds(found["end"]), found["lost_s"]) == (635, 1000, 365)


def test_a_spike_that_runs_into_nan_counts_from_the_spike():
    loss = changed(falling(), 480, 520, 2 * 1.5 ** np.arange(40))
    train({"train/loss": changed(loss, 520, None, np.nan)}, saved=[400, 500])

    (found,) = diverged()

    assert "at step 480" in found["evidence"] and "NaN at step 520" in found["evidence"]
    assert "checkpoint step 400" in found["advice"]


def test_a_loss_that_explodes_from_the_start_has_no_usual_value():
    train({"loss": 2 * 3.0 ** np.arange(100)})

    (found,) = diverged()

    assert found["evidence"].startswith(
        "loss rose from the start: it was 2 before step 1, and reached 3.44e+47."
    )


def test_a_spike_that_recovers_costs_the_time_until_then():
    train({"loss": falling() + np.where(STEPS >= 600, 4 * np.exp(-(STEPS - 600) / 30), 0)})

    (found,) = diverged()

    assert "at step 600" in found["evidence"] and "recovered by step" in found["evidence"]
    assert 60 < found["lost_s"] < 150


@pytest.mark.parametrize(
    ("curves", "step"),
    [
        ({"loss": changed(falling(), 700, None, 2.3)}, 700),
        ({"loss": 2 * 1.05 ** STEPS[:300]}, None),
        ({"loss": changed(falling()[:301], 300, None, np.nan)}, 300),
        ({"loss": np.full(8, np.nan)}, 0),
        ({"policy_loss": changed(falling() - 1, 400, None, np.nan), "reward": falling()}, 400),
        ({"loss": changed(falling(), 500, 600, np.nan)}, 500),
    ],
    ids=["back to chance", "from the start", "ended at once", "no number", "RL", "for a while"],
)
def test_other_ways_to_diverge(curves, step):
    train(curves)

    (found,) = diverged()

    assert step is None or f"at step {step}" in found["evidence"]


HUMP = np.where((STEPS > 500) & (STEPS < 600), 1.0, 0)
QUIET = {
    "noise": {"loss": falling(noise=0.9)},
    "near zero": {"loss": falling(noise=1, floor=1e-5) + 0.03 * HUMP * (STEPS > 550)},
    "negative": {"loss": falling() - 1 + 3 * HUMP},
    "RL": {"loss": falling() + 3 * HUMP, "episode_reward": falling()},
    "GAN": {"g_loss": falling() + 3 * HUMP, "d_loss": falling()},
    "placeholders": {"val_loss": np.where(STEPS % 100 == 50, falling(), np.nan)},
    "placeholders in training": {"loss": np.where(STEPS % 20 == 0, falling(), np.nan)},
    "never measured": {"loss": falling(), "val_loss": np.full(1000, np.nan)},
    "warm-up": {"loss": falling() + changed(0 * HUMP, 10, 50, 6)},
    "scaler": {"loss": falling(), "grad_norm": changed(falling(), 900, None, np.inf)},
    "loss scale": {"loss": falling(), "loss_scale": 2.0 ** (STEPS // 100)},
    "blips": {"loss": changed(changed(falling(), 400, 402, np.nan), 700, 702, 50)},
    "overfitting": {"val_loss": falling() + (STEPS / 600) ** 2},
    "unshuffled": {"loss": falling() + (STEPS % 150 > 110)},
    "warm restart": {
        "loss": falling() + np.where(STEPS >= 600, np.exp(-(STEPS - 600) / 60), 0),
        "lr": 1 + np.cos(np.pi * (STEPS % 600) / 600),
    },
}


@pytest.mark.parametrize("case", QUIET)
def test_a_healthy_curve_has_not_diverged(case):
    train(QUIET[case])

    assert diverged() == []


@pytest.mark.parametrize(("first", "is_in_doubt"), [(600, True), (20, False)])
def test_a_loss_that_begins_with_much_nan_gets_no_all_clear(first, is_in_doubt):
    train({"loss": changed(falling(), 0, first, np.nan)})

    said = run("why", ".", columns=200).out

    assert (f"not a finite number before step {first}" in said) == is_in_doubt
    assert ("Found nothing" not in said) == is_in_doubt


@pytest.mark.parametrize(("onsets", "rank"), [((601, 600, 601), 1), ((600, 600, 601), None)])
def test_a_rank_is_named_only_if_it_alone_went_first(onsets, rank):
    for number, onset in enumerate(onsets):
        train({"loss": changed(falling(seed=number), onset, None, np.nan)}, rank=number)

    (found,) = diverged()

    assert found["rank"] == rank and "at step 600" in found["evidence"]


TRAINING = """
    import sys
    import numpy as np
    import otel_ml

    random = np.random.default_rng(0)
    x = random.normal(size=(512, 8))
    y = np.tanh(x @ random.normal(size=8))
    for trial, late_rate in (("healthy", 0.05), ("too fast", 50)):
        weights = np.zeros(8)
        store = otel_ml.Checkpoints("ckpt", keep=20)
        with otel_ml.init("real", trial, directory="data", checkpoints=store) as ctx:
            for step in range(600):
                batch = random.integers(512, size=4)
                error = x[batch] @ weights - y[batch]
                weights -= (0.05 if step < 330 else late_rate) * x[batch].T @ error / 4
                ctx.report({"loss": np.mean(error**2)}, step=step)
                if step % 100 == 0:
                    with ctx.checkpoint(step=step) as folder:
                        np.save(folder / "weights.npy", weights)
                    ctx.latest_checkpoint()
"""


def test_a_real_training_with_too_high_a_rate_diverges_and_its_twin_does_not(script):
    job = script(TRAINING)
    _, err = job.communicate()
    assert job.returncode == 0, err

    (found,) = diverged("data")

    assert found["trial"] == "too fast" and "at step 331" in found["evidence"]
    assert "Resume from checkpoint step 300." in found["advice"]


@pytest.mark.skipif(not SAMPLES.exists(), reason="The sample logs are not here")
def test_real_healthy_logs_have_not_diverged():
    for folder in (one for one in SAMPLES.glob("*-*") if not one.name.startswith("otlp")):
        run("import", str(folder), "--directory", "data")

    assert otel_ml.read("data").metrics("loss").num_rows
    assert diverged("data") == []
