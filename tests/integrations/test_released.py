"""`data/callbacks-v1.pickle` has each framework's callback, as version 0.1.0 pickled it."""

import pickle

import pytest

import otel_ml
from support import ROOT
from support.jobs.huggingface_sequence import HuggingFaceSequence
from support.jobs.keras_sequence import KerasSequence
from support.jobs.lightning_sequence import LightningSequence


@pytest.mark.parametrize(
    ("framework", "kind"),
    [
        ("huggingface", HuggingFaceSequence),
        ("keras", KerasSequence),
        ("lightning", LightningSequence),
    ],
)
def test_a_callback_that_the_first_release_pickled_records(framework, kind):
    sequence = kind(0)
    sequence.naming, sequence.vary_callback = "unnamed", lambda: None
    sequence.callback = pickle.loads((ROOT / "tests/data/callbacks-v1.pickle").read_bytes())[
        framework
    ]

    assert sequence.run(length=3).points > 0
    assert set(otel_ml.read().trials()["experiment"].to_pylist()) == {"released"}
