"""Which end of a metric is best, when `mode` is left out."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

import otel_ml
from support.checkpoints import FolderPlace, save

SCORES = [5, 1, 9, 2, 8, 4, 6]
LOWEST, HIGHEST, NEWEST = {1, 2}, {8, 9}, {6}


@pytest.fixture
def train(tmp_path):
    """The scores that are kept, and the best one."""

    def run(store, **options):
        with otel_ml.init("e", "t", checkpoints=store, sample_interval_s=0, **options) as root:
            ctx = root.trial("fold")
            for score in SCORES:
                save(ctx, score, **{store.by: score})
            best = ctx.best_checkpoint().step
        return set(FolderPlace(tmp_path / "store").steps()), best

    return run


@pytest.mark.parametrize("by", ["val/loss", "valloss", "CTCLoss", "eval/WER", "val_rmse", "nll"])
def test_a_loss_with_no_mode_keeps_both_ends_and_says_so_once(train, said, by):
    assert train(otel_ml.Checkpoints("store", keep=2, by=by)) == (LOWEST | HIGHEST | NEWEST, 9)
    assert len(said('mode="min"')) == len(said("HIGHEST")) == 1


@pytest.mark.parametrize(
    ("by", "given", "modes", "kept", "best"),
    [
        ("val/loss", {}, {"val/loss": "min"}, LOWEST, 1),
        ("val/loss", {}, {"val/loss": "max"}, HIGHEST, 9),
        ("latency", {}, {"latency": "min"}, LOWEST, 1),
        ("val/loss", {"mode": "min"}, {}, LOWEST, 1),
        ("margin", {"mode": "max"}, {"margin": "min"}, HIGHEST, 9),
        ("val/acc", {}, {"loss": "min"}, HIGHEST, 9),
    ],
)
def test_mode_decides_and_then_modes(train, said, by, given, modes, kept, best):
    store = otel_ml.Checkpoints("store", keep=2, by=by, **given)

    assert train(store, modes=modes) == (kept | NEWEST, best)
    assert said("mode") == []


def test_a_loss_whose_highest_is_asked_for_keeps_only_that_end(train):
    store = otel_ml.Checkpoints("store", keep=2, by="neg_loss", mode="max")

    assert train(store) == (HIGHEST | NEWEST, 9)


def test_the_default_still_reads_as_max_and_a_copy_knows_that_it_was_left_out(train):
    store = otel_ml.Checkpoints("store", by="loss")
    assert (store.mode, repr(store.mode)) == ("max", "'max'")
    assert store == otel_ml.Checkpoints("store", by="loss", mode="max")

    store = pickle.loads(pickle.dumps(copy.deepcopy(dataclasses.replace(store, keep=2))))

    assert train(store)[0] == LOWEST | HIGHEST | NEWEST


def test_a_masked_score_is_not_the_best(tmp_path):
    store = otel_ml.Checkpoints("store", keep=1, by="loss", mode="min")
    with otel_ml.init("e", "t", checkpoints=store, sample_interval_s=0) as ctx:
        for step, loss in enumerate([0.5, np.ma.array([1.0], mask=[True]).mean(), 0.7]):
            save(ctx, step, loss=loss)

        assert ctx.best_checkpoint().step == 0
    assert set(FolderPlace(tmp_path / "store").steps()) == {0, 2}
