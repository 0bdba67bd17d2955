"""A recording of a real H100, which has a loss per step and GPU samples but no timers."""

import json

import numpy as np
import pytest

import otel_ml
from support import ROOT
from support.simulation_archive import gpu_attributes, process, seconds
from support.terminal import run


def lines(name):
    return [json.loads(line) for line in (ROOT / "tests/data/h100" / name).read_text().splitlines()]


def replay(directory, *, report_every=1, sample_every=1, with_gpu=True):
    steps, samples = lines("steps.jsonl")[::report_every], lines("nvml_samples.jsonl")
    samples = samples[::sample_every]
    readings = {
        "hw.gpu.utilization": [s["utilization"]["gpu"] / 100 for s in samples],
        "hw.power": [s["power_mw"] / 1000 for s in samples],
        "otel_ml.gpu.power.limit": [s["power_limit_mw"] / 1000 for s in samples],
        "hw.temperature": [s["temperature_c"] for s in samples],
        "otel_ml.gpu.clock": [s["sm_clock_mhz"] * 1e6 for s in samples],
        "otel_ml.gpu.throttle.reasons": [s["throttle_reasons"] for s in samples],
        "otel_ml.gpu.other.processes": [len(s["processes"]) - 1 for s in samples],
    }
    with process(directory, "h100") as writer:
        writer.start("transformer", 0, gpus=[{"uuid": "GPU-a", "index": "0"}] * with_gpu)
        writer.series("loss", *(np.array([s[key] for s in steps]) for key in ("step", "t", "loss")))
        if with_gpu:
            writer.samples([s["t"] for s in samples], readings, gpu_attributes("GPU-a", 0))
        writer.end(48.4)


@pytest.mark.parametrize(("report_every", "sample_every"), [(1, 1), (1, 8), (5, 8)])
def test_the_starved_and_the_stalled_stretch_are_found_within_2_s(
    tmp_path, report_every, sample_every
):
    replay(tmp_path, report_every=report_every, sample_every=sample_every)

    starved, stalled = otel_ml.read(tmp_path).findings().to_pylist()

    assert (starved["kind"], stalled["kind"]) == ("input_bound", "stall")
    edges = [seconds(found[edge]) for found in (starved, stalled) for edge in ("start", "end")]
    assert edges == pytest.approx([16, 28, 36, 42], abs=2)
    assert [starved["lost_s"], stalled["lost_s"]] == pytest.approx([9, 6], abs=0.5)
    assert (starved["gpu"], starved["host"]) == ("GPU-a", "node-0")
    assert "W of 700" in starved["evidence"] and "W of 700" in stalled["evidence"]


def test_without_gpu_samples_the_slow_stretch_is_a_doubt_and_not_a_finding(tmp_path):
    replay(tmp_path, with_gpu=False)

    outcome = run("why", tmp_path, "--json")

    assert [found["kind"] for found in outcome.json()] == ["stall"]
    assert "Nothing recorded shows the cause" in outcome.err
    assert 'ctx.timer("data")' in outcome.err
