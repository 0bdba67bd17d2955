"""`why` names the first layer to go wrong in real training, and no layer that is innocent."""

import itertools
import math
import re
import time

import pytest
import torch
from torch import nn

import otel_ml
from otel_ml._hooks.layers import passes
from otel_ml._hooks.layers.model import WatchedModel
from otel_ml._record.media import arrays
from support import cli, frameworks
from support.jobs import planted_layers
from support.jobs.planted_layers import Scaled, with_one_nan


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(planted_layers, "STEPS_AFTER", 40)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def thinned(monkeypatch):
    """Most of a pass's activations are let go, as in a model of some size."""
    monkeypatch.setattr(passes, "CACHED_VALUES", 0)


@pytest.fixture(params=["whole", "thinned"])
def pass_size(request):
    if request.param == "thinned":
        request.getfixturevalue("thinned")


def diverged():
    found = [one["evidence"] for one in frameworks.table("findings") if one["kind"] == "diverged"]
    assert len(found) <= 1
    return "".join(found)


def named():
    return re.findall(r"The first layer to go wrong was (\S+):", diverged())


def planted(fault, shape, layer=None, options=None, **more):
    plan = planted_layers.draw(0, 0, fault) | {"shape": shape, "layer": layer, "step": 37}
    with otel_ml.init(strict=True) as ctx:
        planted_layers.train(plan | more, ctx, **options or {})


def train(model, loss_at, steps=50, scaler=None):
    """`loss_at` is given the step, and a batch."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model)
        for step in range(steps):
            optimizer.zero_grad()
            scaler.scale(loss := loss_at(step, torch.randn(32, 8))).backward()
            scaler.step(optimizer)
            scaler.update()
            ctx.report({"loss": loss}, step=step)


def linears(*names):
    torch.manual_seed(0)
    return nn.ModuleDict({name: nn.Linear(8, 8) for name in names})


def error(output):
    return (output - torch.randn_like(output)).square().mean()


@pytest.mark.parametrize(
    ("fault", "shape", "layer", "side", "optimizer", "clips"),
    [
        ("nan_weight", "conv", "4", "output", "adam", True),
        ("nan_output", "transformer", "blocks.1.up", "output", "sgd", False),
        ("nan_backward", "conv", "5", "input", "sgd", True),
        ("nan_backward", "conv", "4", "output", "adam", True),
        ("huge_backward", "residual", "2.first", "parameters", "adam", True),
        ("growing", "mlp", "4", "input", "adam", False),
        ("learning_rate", "mlp", "6", "output", "adam", False),
    ],
)
def test_the_planted_layer_is_named(fault, shape, layer, side, optimizer, clips, pass_size):
    planted(fault, shape, layer, side=side, optimizer=optimizer, clips=clips, growth=1.5)

    assert named() == [layer]


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("healthy", ""),
        ("nan_batch", "look at the batch"),
        ("nan_loss", "straight from the loss"),
        ("all_learning_rates", "The weights of several jumped at once"),
    ],
)
def test_no_layer_is_blamed_for_what_none_did(fault, said, thinned):
    planted(fault, "mlp", optimizer="adam")

    assert named() == [] and said in diverged() and bool(diverged()) == bool(said)


@pytest.mark.parametrize("rate", [3, 30])
def test_no_layer_is_blamed_for_a_learning_rate_that_is_too_high_from_the_start(rate):
    torch.manual_seed(1)
    model = planted_layers.mlp()
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model)
        for step, (given, wanted) in enumerate(itertools.islice(planted_layers.batches("mlp"), 30)):
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(given), wanted)).backward()
            optimizer.step()
            ctx.report({"loss": loss}, step=step)

    assert named() == [] and "the learning rate is too high" in diverged()


def test_without_activations_the_candidates_are_listed_with_the_reason():
    planted("nan_output", "mlp", "4", {"activations": False})

    assert named() == []
    assert "activations=False" in diverged() and "candidates are 10, 8, 6, 4" in diverged()


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (
            with_one_nan,
            "The input of b was already NaN, and every output up to that of a was sound",
        ),
        (
            lambda x: x + (x * 0).sqrt(),
            "reached a, and every one before it was sound, the last at b",
        ),
    ],
    ids=["forward", "backward"],
)
def test_a_fault_between_two_layers_is_placed_there(fault, said, pass_size):
    model = linears("a", "b")
    train(model, lambda step, x: error(model.b((fault if step == 33 else torch.tanh)(model.a(x)))))

    assert named() == [] and said in diverged()


@pytest.mark.parametrize(
    ("where", "masked_after", "said"),
    [
        ("batch", "up", "look at the batch"),
        ("up", "head", "wrong was up: at step 33 its output was NaN"),
        ("up", "norm", "may have done it. The candidates are down, up."),
        ("down", "norm", "may have done it. The candidates are down, up."),
    ],
)
def test_a_nan_that_is_masked_out_of_the_loss_is_not_a_later_layers(
    where, masked_after, said, thinned
):
    torch.manual_seed(0)
    layers = {"up": nn.Linear(8, 16), "down": nn.Linear(16, 8), "norm": nn.LayerNorm(8)}
    model, noise = nn.ModuleDict(layers | {"head": nn.Linear(8, 8)}), torch.zeros(32, 1)
    if where in model:
        model[where].register_forward_hook(lambda *call: call[2] + noise)

    def loss_at(step, x):
        noise[0] = math.nan if step == 33 else 0.0
        x = x + noise if where == "batch" else x
        for name, layer in model.items():
            x = layer(x.tanh())
            x = x[1:] if name == masked_after else x
        return error(x)

    train(model, loss_at)

    assert said in diverged()


@pytest.mark.parametrize(
    ("where", "said"), [("batch", "look at the batch"), ("up", "The candidates are down, up.")]
)
def test_infinity_that_a_tanh_hides_from_the_loss_is_not_taken_for_a_mask(where, said, thinned):
    torch.manual_seed(0)
    layers = {"up": nn.Linear(8, 16), "down": nn.Linear(16, 8), "head": nn.Linear(8, 8)}
    model, noise = nn.ModuleDict(layers), torch.zeros(32, 16)
    model.up.register_forward_hook(lambda *call: call[2] + noise if where == "up" else None)

    def loss_at(step, x):
        noise[0, 0] = math.inf if step == 33 else 0.0
        x = model.up(x + noise[:, :8]).tanh() if where == "batch" else model.up(x).relu()
        return error(model.head(model.down(x).tanh()))

    train(model, loss_at)

    assert named() == [] and said in diverged()


class WithoutFirstRow(nn.Linear):
    def forward(self, x):
        return super().forward(x)[1:]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gate = nn.Linear(8, 16), nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.inner(x)[:, :8] * self.gate


def test_a_layer_that_masks_the_nan_that_it_is_given_is_not_blamed(thinned):
    torch.manual_seed(0)
    model, noise = nn.Sequential(nn.Linear(8, 16), WithoutFirstRow(16, 8)), torch.zeros(32, 1)
    model[0].register_forward_hook(lambda *call: call[2] + noise)

    def loss_at(step, x):
        noise[0] = math.nan if step == 33 else 0.0
        return error(model(x))

    train(model, loss_at)

    assert named() == ["0"]


def test_a_layer_is_not_blamed_for_one_inside_it_whose_output_was_let_go(thinned):
    torch.manual_seed(0)
    layers = {"block": Gated(), "up": nn.Linear(8, 16), "head": nn.Linear(16, 8)}
    model, noise = nn.ModuleDict(layers), torch.zeros(32, 1)
    model.block.inner.register_forward_hook(lambda *call: call[2] + noise)

    def loss_at(step, x):
        noise[0] = math.nan if step == 33 else 0.0
        return error(model.head(model.up(model.block(x))[1:]))

    train(model, loss_at)

    assert named() == [] and "The candidates are block, block.inner." in diverged()


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(8))

    def forward(self):
        return self.weight + 1


@pytest.mark.parametrize("earlier_calls", [0, 5])
def test_an_output_that_serves_every_pass_is_not_taken_for_another_tensor(earlier_calls):
    model, kept, factor = linears("a", "b", "c"), [], [1.0]
    model.offset = Offset()
    model.a.weight.register_hook(lambda gradient: gradient * factor[0])

    def loss_at(step, x):
        if not kept:
            for _ in range(earlier_calls):
                model.c(x)
            kept.append(model.offset())
        factor[0] = math.nan if step == 33 else 1.0
        model.offset.requires_grad_(step < 33)
        return error(model.b(model.a(x.requires_grad_() * 1))) + (kept[0] * factor[0]).sum()

    train(model, loss_at)

    assert named() == ["a"]


@pytest.mark.parametrize("how", ["retained", "unused", "autograd.grad"])
def test_an_older_graph_that_runs_later_is_not_taken_for_this_passes(how):
    model, older, factor = linears("a", "b", "c"), [], [1.0]
    model.a.weight.register_hook(lambda gradient: gradient * factor[0])

    def loss_at(step, x):
        if step == 32:
            older.append(model.c(x).mean())
            if how == "autograd.grad":
                torch.autograd.grad(older[0], model.c.bias, retain_graph=True)
            elif how == "retained":
                older[0].backward(retain_graph=True)
        loss = error(model.b(model.a(x)))
        if step != 33:
            return loss
        factor[0] = math.nan
        model.c.requires_grad_(False)
        return loss + older[0] * math.nan

    train(model, loss_at)

    assert named() == ["a"]


def test_a_nan_in_a_second_towers_batch_is_not_placed_between_the_towers():
    model = linears("image", "text")

    def loss_at(step, x):
        return error(model.image(x) * model.text(with_one_nan(x) if step == 33 else x))

    train(model, loss_at)

    assert named() == [] and "the code that makes that input, and at the batch" in diverged()


@pytest.mark.parametrize("place", [0, 1])
def test_an_lstm_is_not_blamed_for_the_state_that_it_is_given(place, pass_size):
    model = nn.ModuleDict({"rnn": nn.LSTM(8, 8)})

    def loss_at(step, x):
        state = [torch.randn(1, 8), torch.randn(1, 8)]
        state[place][0, 0] = math.nan if step == 33 else 0.0
        return error(model.rnn(x, tuple(state))[0])

    train(model, loss_at)

    assert named() == [] and "The input of rnn was already NaN" in diverged()


@pytest.mark.parametrize(("earlier", "at"), [("skipped batch", 50), ("jump", 32)])
def test_trouble_that_had_passed_is_not_blamed_for_a_later_nan(earlier, at):
    model = linears("a", "b", "c")
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model)
        for step in range(80):
            x = torch.randn(32, 8)
            if step == at - 1 and earlier == "jump":
                model.a.weight.data *= 4
            if step == at and earlier == "skipped batch":
                x = with_one_nan(x)
            if step == 60:
                model.b.weight.data[0, 0] = math.nan
            optimizer.zero_grad()
            (loss := error(model.c(model.b(model.a(x).tanh())))).backward()
            if loss.isfinite():
                optimizer.step()
            ctx.report({"loss": loss}, step=step)

    assert named() == ["b"] and "There was other trouble at step" in diverged()


def test_a_nan_that_spoiled_a_buffer_earlier_leaves_both_layers_in_doubt():
    model, noise = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), torch.zeros(8)
    model[0].register_forward_hook(lambda *call: call[2] + noise)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model)
        for step in range(80):
            noise[0] = math.nan if step == 50 else 0.0
            model.train(step < 60)
            optimizer.zero_grad()
            (loss := error(model(torch.randn(32, 8)))).backward()
            if loss.isfinite():
                optimizer.step()
            ctx.report({"loss": loss}, step=step)

    assert named() == [] and "At step 50 it began in 0, and at step 60 in 1." in diverged()


class OfFirst(nn.Linear):
    def forward(self, parts):
        return super().forward(parts[0])


@pytest.mark.parametrize("kind", ["labels with gaps", "growing list"])
def test_what_else_a_layers_argument_holds_does_not_move_the_blame(kind):
    model, noise = nn.ModuleDict({"a": OfFirst(8, 8), "b": nn.Linear(8, 8)}), torch.zeros(8)
    model.b.register_forward_hook(lambda *call: call[2] + noise)

    def loss_at(step, x):
        noise[0] = math.nan if step == 33 else 0.0
        if kind == "labels with gaps":
            return error(model.b(model.a((x, with_one_nan(x)))))
        (features := [x]).append(model.b(model.a(features)))
        return error(features[-1])

    train(model, loss_at)

    assert named() == ["b"]


@pytest.mark.parametrize("how", ["replaced", "unfrozen"])
def test_a_layer_that_joins_the_training_has_not_jumped(how):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    if how == "replaced":
        model[1].weight.data *= 0.02
    else:
        model[1].requires_grad_(False)

    def loss_at(step, x):
        if step == 40 and how == "replaced":
            model[1] = nn.LayerNorm(8)
        model.requires_grad_(True) if step == 40 else None
        return error(model(x))

    train(model, loss_at, steps=80)

    assert "Weights had grown" not in diverged() + cli("why").stdout


def test_a_jump_is_seen_just_after_a_part_of_the_layer_was_frozen():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))

    def loss_at(step, x):
        model[0].bias.requires_grad_(step < 50)
        if step == 56:
            model[0].weight.data *= 10_000
        return error(model(x))

    train(model, loss_at, steps=90)

    assert named() == ["0"]


def test_what_is_usual_of_the_other_layers_outlasts_a_new_one():
    model, factor = linears("a", "b", "c"), [1.0]
    model.b.register_forward_hook(lambda *call: call[2] * factor[0])

    def loss_at(step, x):
        if step == 45:
            model.a.add_module("copy", nn.Linear(8, 8).requires_grad_(False))
        factor[0] = 1000.0 if step == 51 else 1.0
        return error(model.c(model.b(model.a(x))))

    train(model, loss_at, steps=70)

    assert named() == ["b"]


def test_a_container_that_is_made_only_to_be_watched_is_watched():
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.01)
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(nn.ModuleDict({"first": first, "rest": nn.ModuleList([second])}))
        for step in range(50):
            second.weight.data[0, 0] += math.nan if step == 33 else 0.0
            optimizer.zero_grad()
            (loss := error(second(first(torch.randn(32, 8))))).backward()
            optimizer.step()
            ctx.report({"loss": loss}, step=step)

    assert named() == ["rest.0"]


@pytest.mark.parametrize("change", ["head", "kept head", "adapter", "group", "copy"])
def test_layers_that_come_later_are_watched(change):
    model = linears("body", "head")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    old_head = model.head if change == "kept head" else None
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model, every=20)
        for step in range(60):
            if change == "copy":  # Of a target network, at every step.
                model["target"] = nn.Linear(8, 8)
            elif step == 10 and "head" in change:
                model["head"] = nn.Linear(8, 8)
                optimizer = torch.optim.SGD(model.parameters(), 0.01)
            elif step == 10:
                model.requires_grad_(False)
                model["head"] = nn.Sequential(model.head, nn.Linear(8, 8))
                if change == "group":
                    optimizer.add_param_group({"params": model.head[1].parameters()})
                else:
                    optimizer = torch.optim.SGD(model.head[1].parameters(), 0.01)
            if step == 45:
                *_, last = model.head.modules()
                last.register_forward_hook(lambda *call: with_one_nan(call[2]))
            optimizer.zero_grad()
            (loss := error(model.head(model.body(torch.randn(32, 8))))).backward()
            optimizer.step()
            ctx.report({"loss": loss}, step=step)

    assert model.head is not old_head
    assert named() == ["head.1" if change in ("adapter", "group") else "head"]
    assert [one["step"] for one in frameworks.table("media", "layers/norms")] == [0, 20, 40]


def test_layers_that_share_an_input_are_candidates_together():
    model = linears("first", "q", "k")

    def loss_at(step, x):
        x = model.first(x)
        return error(model.q(x) + model.k(x) + Scaled.apply(x, math.nan if step == 33 else 1.0))

    train(model, loss_at)

    assert named() == [] and "The candidates are q, k." in diverged()


def test_a_nan_that_is_added_in_place_is_not_the_earlier_layers():
    model = linears("main", "skip", "last")
    poisoned = []
    model.skip.register_forward_hook(lambda *call: with_one_nan(call[2]) if poisoned else None)

    def loss_at(step, x):
        poisoned[:] = [True] * (step == 33)
        out = model.main(x)
        out += model.skip(x)
        return error(model.last(out.relu_()))

    train(model, loss_at)

    assert named() == ["skip"]


def test_in_a_large_pass_a_nan_put_in_place_between_layers_is_not_the_next_ones(monkeypatch):
    monkeypatch.setattr(passes, "HELD_VALUES", 0)
    model = linears("a", "b")

    def loss_at(step, x):
        return error(model.b(model.a(x).add_(math.nan if step == 33 else 0.0)))

    train(model, loss_at)

    assert named() == [] and "The input of b was already NaN" in diverged()


@pytest.mark.parametrize(
    ("fault", "masked_steps", "expected"), [("b", [33], ["b"]), ("loss", [0, 33], [])]
)
def test_a_mask_of_infinity_in_some_batches_is_not_blamed(fault, masked_steps, expected):
    model, factors = linears("a", "b", "head"), {"b": 1.0, "loss": 1.0}
    model.b.register_forward_hook(lambda *call: Scaled.apply(call[2], factors["b"]))

    def loss_at(step, x):
        factors[fault] = math.nan if step == 33 else 1.0
        scores = model.head(model.b(model.a(x)))
        if step in masked_steps:
            scores[:, -1] = -math.inf
        return nn.functional.cross_entropy(scores, torch.randint(7, (32,))) * factors["loss"]

    train(model, loss_at)

    assert named() == expected and diverged()


def test_a_hook_on_a_layers_output_is_that_layers():
    model, factor = linears("a", "b"), [1.0]
    model.a.register_forward_hook(
        lambda *call: call[2].register_hook(lambda g: g * factor[0]) and None
    )

    def loss_at(step, x):
        factor[0] = math.nan if step == 33 else 1.0
        return error(model.b(model.a(x)))

    train(model, loss_at)

    assert named() == ["a"]


@pytest.mark.parametrize("breaks", [False, True])
def test_a_grad_scalers_skipped_steps_are_routine_until_its_scale_collapses(breaks):
    model, factor = linears("a", "b", "c"), [1.0]
    model.b.register_forward_hook(lambda *call: Scaled.apply(call[2], factor[0]))
    scaler, scales = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=5), []

    def loss_at(step, x):
        scales.append(scaler.get_scale())
        factor[0] = math.nan if breaks and step >= 40 else 1.0
        with torch.autocast("cpu", torch.float16):
            return error(model.c(model.b(model.a(x))).float())

    train(model, loss_at, steps=80, scaler=scaler)

    assert any(later < earlier for earlier, later in itertools.pairwise(scales[15:40]))
    assert named() == ["b"] * breaks
    assert bool(frameworks.table("events", "otel_ml.layers.trouble")) == breaks


def test_a_loop_that_raises_at_a_nan_loss_has_its_layer_named():
    model = linears("a", "b", "c")
    model.b.requires_grad_(False)

    def loss_at(step, x):
        if step == 33:
            model.b.weight[0, 0] = math.nan
        if (loss := error(model.c(model.b(model.a(x))))).isnan():
            raise FloatingPointError
        return loss

    with pytest.raises(FloatingPointError):
        train(model, loss_at)

    assert named() == ["b"] and "at step 33 its output was NaN" in diverged()


def test_one_harmless_burst_is_only_a_doubt():
    planted("huge_backward", "mlp", "4", is_once=True, clips=True, optimizer="sgd", factor=1e6)

    assert diverged() == ""
    assert "wrong was 4: at step 37" in " ".join(cli("why").stdout.split())


@pytest.mark.parametrize("fault", ["nan_weight", "nan_output", "nan_backward"])
def test_norms_that_arrive_late_and_in_pieces_as_from_a_gpu_tell_the_same(fault, monkeypatch):
    class Late(arrays.HostCopy):
        def __init__(self, array):
            super().__init__(array)
            self.due = time.monotonic() + 0.02

        def has_arrived(self):
            return time.monotonic() > self.due

    def find_parameters(model, own=WatchedModel.find_parameters):
        own(model)
        model.is_on_host = False

    monkeypatch.setattr(arrays, "copy_of", lambda tensor: Late(tensor.numpy().copy()))
    monkeypatch.setattr(WatchedModel, "find_parameters", find_parameters)
    monkeypatch.setattr(passes, "HELD_VALUES", 4000)
    planted(fault, "residual", "2.norm", side="input", is_once=True)

    assert named() == ["2.norm"] and "at step 37" in diverged().partition("first layer")[2]


def test_under_ddp_one_rank_records_and_the_one_at_fault_is_found_and_fsdp_is_skipped(tmp_path):
    source = """
import torch, otel_ml
from torch.distributed.fsdp import fully_shard
from support.jobs.planted_layers import mlp, with_one_nan

torch.distributed.init_process_group("gloo")
mesh = torch.distributed.init_device_mesh("cpu", (2,))
with otel_ml.init(trial="job") as ctx:
    model, sharded = torch.nn.parallel.DistributedDataParallel(mlp()), mlp()
    ctx.watch_layers(model, every=10)
    ctx.watch_layers(sharded)
    fully_shard(sharded, mesh=mesh)
    sharded(torch.randn(8, 36)).sum().backward()
    torch.optim.SGD(sharded.parameters(), 0.01).step()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(30):
        if step == 23 and ctx.rank == 1:
            model.module[4].register_forward_hook(lambda *call: with_one_nan(call[2]))
        optimizer.zero_grad()
        (loss := (model(torch.randn(8, 36)) - 1).square().mean()).backward()
        optimizer.step()
        if ctx.rank == 0:
            ctx.report({"loss": loss}, step=step)
    assert not ctx.stats()["errors"]
torch.distributed.destroy_process_group()
"""
    (tmp_path / "job.py").write_text(source)

    assert frameworks.torchrun("job.py").count("does not watch a sharded model") == 2

    tables = frameworks.table("media", "layers/norms")
    assert [(one["rank"], one["step"]) for one in tables] == [(0, 0), (0, 10), (0, 20)]
    assert named() == ["4"] and "That was on rank 1." in diverged()
