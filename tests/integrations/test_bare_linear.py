"""A gradient that is worked out for a bare `Linear` layer tells `why` what a hook would have."""

import math
import re

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional

import otel_ml
from otel_ml._hooks.layers.model import WatchedModel
from support.jobs.planted_layers import Scaled

FAULTY_STEP = 21


class Attending(nn.Module):
    """Calls `at` with the name of each place between its layers, and the tensor there."""

    def __init__(self, rounds):
        super().__init__()
        self.rounds = rounds
        self.norm = nn.LayerNorm(8)
        for name in ("first", "unused", "q", "k", "v", "up", "down", "head", "extra"):
            setattr(self, name, nn.Linear(8, 8))

    def forward(self, rows, at):
        rows = early = self.first(rows)
        for _ in range(self.rounds):
            self.unused(normed := self.norm(rows))
            parts = [at(name, getattr(self, name)(normed)) for name in "qkv"]
            rows = rows + functional.scaled_dot_product_attention(*parts)
        rows = rows + at("down", self.down(functional.gelu(at("up", self.up(rows)))))
        return at("head", self.head(rows)) + at("extra", self.extra(early))


def verdict(trial, faulty_place, factor, batches=1, change=None, rounds=1):
    """What `why` says of the layers, less its figures. `change` is made to the model."""
    torch.manual_seed(0)
    model = Attending(rounds)
    optimizer = torch.optim.Adam(model.parameters())
    with otel_ml.init(trial=trial, strict=True, capture=[]) as ctx:
        ctx.watch_layers(model)
        for step in range(FAULTY_STEP + 14):
            if change and step == FAULTY_STEP:
                change(model)
            optimizer.zero_grad()
            for batch in range(batches):
                place = faulty_place if (step, batch) >= (FAULTY_STEP, batches - 1) else None
                (loss := loss_with_fault(model, place, factor)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            ctx.report({"loss": loss}, step=step)
    findings = otel_ml.read().findings(trial=trial).to_pylist()
    (evidence,) = [one["evidence"] for one in findings if one["kind"] == "diverged"]
    about_layers = re.search("(The first layer|At step 21 the trouble|The data cannot).*", evidence)
    return re.sub(r"\S+ times", "N times", about_layers[0])


def loss_with_fault(model, place, factor):
    def at(name, tensor):
        return Scaled.apply(tensor, factor) if name == place else tensor.clone()

    rows = torch.randn(4, 6, 8)
    penalty = at("penalty", model.k.weight).square().mean()
    return (model(rows, at) - rows).square().mean() + penalty


@pytest.mark.parametrize(("factor", "batches"), [(math.nan, 1), (1e6, 5)])
@pytest.mark.parametrize(
    ("place", "said"),
    [
        ("k", "when it reached k, and was sound at v"),
        ("up", "when it reached up, and was sound at down"),
        ("down", "when it reached down, and was sound at head"),
        ("head", "when it reached head, and was sound at extra"),
        ("extra", "when it reached extra, straight from the loss"),
        ("penalty", "wrong was k: at step 21 its gradient was"),
    ],
)
def test_the_verdict_is_that_of_a_hook(place, said, factor, batches, monkeypatch):
    inferred = verdict("inferred", place, factor, batches)
    monkeypatch.setattr(WatchedModel, "is_bare_linear", lambda *_: False)

    assert said in inferred and inferred == verdict("hooked", place, factor, batches)


def test_a_layer_that_runs_several_times_is_not_judged_by_the_sum_of_its_calls():
    assert "when it reached q, and was sound at k" in verdict("shared", "q", math.nan, rounds=3)


def spoil(output):
    return Scaled.apply(output, math.nan).view_as(output)


@pytest.mark.parametrize("how", ["hook", "hook on the gradient", "forward", "global hook"])
def test_a_layer_that_is_given_code_of_the_users_is_blamed_for_it(how, request):
    def change(model):
        up = model.up
        if how == "hook":
            up.register_forward_hook(lambda _, given, output: spoil(output))
        elif how == "hook on the gradient":
            up.register_full_backward_pre_hook(lambda _, given: (given[0] * math.nan,))
        elif how == "forward":
            up.forward = lambda rows: spoil(nn.Linear.forward(up, rows))
        else:
            handle = nn.modules.module.register_module_forward_hook(
                lambda module, given, output: spoil(output) if module is up else None
            )
            request.addfinalizer(handle.remove)

    assert "wrong was up: at step 21" in verdict("changed", None, None, change=change)


def test_a_layer_that_has_just_been_frozen_has_its_gradient_read():
    said = verdict("frozen", "up", math.nan, change=lambda model: model.up.requires_grad_(False))

    assert "when it reached up, and was sound at down" in said


def test_a_calm_pass_does_not_hold_the_gradient_of_its_output():
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 64), nn.Linear(64, 2)])
    storages, freed = [], []
    model[0].weight.register_hook(lambda _: freed.append(storages[-1].expired()))
    rows = torch.randn(8, 4)
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model)
        for _ in range(12):
            model.zero_grad()
            wide = model[1](model[0](rows)).tanh()
            wide.grad_fn.register_hook(
                lambda made, _: storages.append(StorageWeakRef(made[0].untyped_storage()))
            )
            model[2](wide).square().mean().backward()

    assert not freed[7] and all(freed[8:])  # The eighth pass adds to what is usual.
