"""Simulated experiments, on seeds that the rules were not developed on."""

import pytest

from support import simulation


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("count", [208, pytest.param(1600, marks=pytest.mark.soak)])
def test_faults_are_named_and_healthy_experiments_are_left_alone(count):
    verdicts = [simulation.judge(seed) for seed in range(100_000, 100_000 + count)]

    faulty = [verdict for verdict in verdicts if verdict.truth]
    missed = [verdict.seed for verdict in faulty if not verdict.right]
    false = [verdict.seed for verdict in verdicts if not verdict.truth and verdict.findings]
    print(f"Missed: {missed}. Healthy, with a finding: {false}.")
    assert len(faulty) == count / 2
    assert {verdict.truth.kind for verdict in faulty if verdict.right} == set(simulation.KINDS)
    assert len(missed) <= 0.05 * len(faulty)
    assert len(false) <= 0.02 * (count - len(faulty))
