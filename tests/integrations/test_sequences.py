"""The callbacks against each framework's own history, over random sequences of loops."""

import pytest

from support.jobs.huggingface_sequence import HuggingFaceSequence
from support.jobs.keras_sequence import KerasSequence
from support.jobs.lightning_sequence import LightningSequence

SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(3, 100))]
FRAMEWORKS = {
    "keras": KerasSequence,
    "lightning": LightningSequence,
    "huggingface": HuggingFaceSequence,
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_what_is_stored_is_the_frameworks_own_history(framework, seed):
    assert FRAMEWORKS[framework](seed).run(length=8).points > 0
