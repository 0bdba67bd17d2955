"""What `watch_layers` records, and that it changes nothing."""

# ruff: noqa: F401, F811

import copy
import gc
import io
import json
import math
import pickle
import warnings
import weakref

import lightning
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import otel_ml
from otel_ml._hooks import imports
from otel_ml._hooks.layers import passes, samples
from otel_ml._record.media import arrays
from otel_ml.integrations import huggingface
from otel_ml.integrations import lightning as for_lightning
from support import ROOT, cli, frameworks, python_blocks
from support.jobs import huggingface_job, lightning_job
from support.real_gpu import on_gpu


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.ReLU(inplace=True), nn.Linear(8, 2))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)


def loss_of(model):
    return (model(torch.randn(8, 4)) - 1).square().mean()


def train_step(model, optimizer):
    optimizer.zero_grad()
    (loss := loss_of(model)).backward()
    optimizer.step()
    return loss


def norms():
    """By step, and then by layer."""
    found = {}
    for one in otel_ml.read().media("layers/norms", content=True).to_pylist():
        table = json.loads(one["content"])
        rows = [dict(zip(table["columns"], row, strict=True)) for row in table["rows"]]
        assert one["step"] not in found
        found[one["step"]] = {row.pop("layer"): row for row in rows}
    return found


def histograms(step):
    found = otel_ml.read().media(kind="histogram", step=step, content=True).to_pylist()
    return {one["name"]: json.loads(one["content"]) for one in found}


def joined(tensors):
    return torch.cat([one.detach().flatten() for one in tensors])


@pytest.mark.parametrize("scale", [None, 1024.0])
def test_the_figures_are_those_of_the_whole_step_unscaled_and_before_clipping(scale):
    model, expected = net(), {}
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1.0, enabled=bool(scale))
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model, every=3)
        for step in range(7):
            optimizer.zero_grad()
            for _ in range(3):
                scaler.scale(loss := loss_of(model)).backward()
            scaler.unscale_(optimizer)
            weight, before = model[3].weight.detach().clone(), joined(model[3].parameters())
            gradient = model[3].weight.grad.clone()
            norm = joined(one.grad for one in model[3].parameters()).norm()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            update = joined(model[3].parameters()) - before
            expected[step] = [18, before.norm().item(), norm.item(), update.norm().item(), True]
            ctx.report({"loss": loss}, step=step)

    found = norms()
    assert list(found) == [0, 3, 6]
    for step, layers in found.items():
        assert list(layers) == ["0", "3"]
        assert list(layers["3"].values()) == pytest.approx(expected[step], rel=1e-5)
    bins = histograms(step=6)
    tensors = {"weight": weight, "gradient": gradient, "update": model[3].weight - weight}
    assert set(bins) == {f"layers/{what}/{at}.weight" for what in tensors for at in (0, 3)}
    for what, tensor in tensors.items():
        own = bins[f"layers/{what}/3.weight"]
        assert sum(own["counts"]) == 16
        assert [own["min"], own["max"]] == pytest.approx([one.item() for one in tensor.aminmax()])
    assert [row["name"] for row in frameworks.table("summary")] == ["loss"]
    assert frameworks.story() == ("finished", 1, 6)


def test_training_keeps_its_bits_and_the_model_its_pickle(monkeypatch):
    monkeypatch.setattr(passes, "CACHED_VALUES", 0)

    def job(watch):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        model = nn.Sequential(nn.Linear(4, 4), layer, nn.ReLU(inplace=True), nn.Linear(4, 1))
        pickled, optimizer, seen = pickle.dumps(model).count(b"otel"), sgd(model), []
        watch(model)
        for step in range(20):
            batch = torch.randn(2, 3, 4, requires_grad=True)
            out = (
                checkpoint(model, batch, use_reentrant=step % 2 == 0) if step % 3 else model(batch)
            )
            torch.save(out, io.BytesIO())
            out.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():  # This takes torch's fast path, which a hook would turn off.
                seen.append(model.eval()(batch).tolist())
            model.train()
        assert pickle.dumps(model).count(b"otel") == pickled
        with torch.inference_mode(), torch.enable_grad():
            seen.append(model[0].requires_grad_(False)(torch.ones(4)).tolist())
        seen.append(copy.deepcopy(model).eval()(batch).tolist())
        seen.append(
            torch.func.vmap(torch.func.grad(lambda x: model[0](x).sum()))(batch[0]).tolist()
        )
        seen.append(str(torch.fx.symbolic_trace(model[0]).graph))
        return seen, [sorted(vars(one)) for one in model.modules()], torch.rand(1).item()

    bare = job(id)
    with otel_ml.init(strict=True) as ctx, warnings.catch_warnings():
        warnings.simplefilter("error")
        assert job(lambda model: ctx.watch_layers(model, every=2)) == bare
    assert list(norms()) == list(range(0, 20, 2))


@pytest.mark.parametrize("capture", ["", "phases"])
@pytest.mark.parametrize(
    ("first", "report_every", "moment", "expected"),
    [
        (0, 1, "after", [0, 5, 10]),
        (1, 1, "after", [1, 5, 10]),
        (1, 1, "before backward", [1, 5, 10]),
        (0, 1, "before the step", [0, 5, 10]),
        (537, 1, "after", [537, 540, 545]),
        (0, 4, "after", [0, 5, 10]),
    ],
)
def test_steps_are_numbered_as_the_script_does(first, report_every, moment, expected, capture):
    model, weights = net(), {}
    optimizer = sgd(model)
    with otel_ml.init(strict=True, capture=capture) as ctx:
        ctx.watch_layers(model, every=5)
        for step in range(first, first + 12):
            weights[step] = joined(model[0].parameters()).norm().item()
            loss = loss_of(model)
            work = {"before backward": loss.backward, "before the step": optimizer.step}
            for name, do in (work | {"after": optimizer.zero_grad}).items():
                if name == moment and step % report_every == 0:
                    ctx.report({"loss": loss}, step=step)
                do()

    found = {step: layers["0"]["weight"] for step, layers in norms().items()}
    assert found == pytest.approx({step: weights[step] for step in expected}, rel=1e-6)


def test_a_script_that_counts_tokens_gets_a_sample_every_so_many_optimizer_steps():
    model = net()
    optimizer = sgd(model)
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model, every=5)
        for step in range(12):
            ctx.report({"loss": train_step(model, optimizer)}, step=1000 * step)

    assert list(norms()) == [0, 4001, 9001]


def test_frozen_and_tied_parameters_and_two_optimizers():
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(4)))
    model[0].requires_grad_(False)
    model[3].weight = model[1].weight
    first, second = (
        torch.optim.SGD([model[1].weight], 0.1),
        torch.optim.SGD([model[2].weight], 0.01),
    )
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model, every=2)
        for step in range(5):
            train_step(model, first)
            ctx.report({"loss": train_step(model, second)}, step=step)

    found = norms()
    assert list(found) == [0, 2, 4]
    for layers in found.values():
        rates = {name: one["update"] / one["gradient"] for name, one in layers.items()}
        assert rates == pytest.approx({"1": 0.1, "2": 0.01}, rel=1e-3)


def test_a_large_models_update_is_estimated_from_a_bounded_copy(monkeypatch):
    monkeypatch.setattr(samples, "OLD_VALUES", 20_000)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 256), nn.Linear(256, 256))
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model)
        train_step(model, sgd(model))

    small, large = norms()[0].values()
    assert (small["update_is_exact"], large["update_is_exact"]) == (True, False)
    assert large["update"] == pytest.approx(0.01 * large["gradient"], rel=0.1)


def test_the_model_and_its_outputs_are_not_kept_alive():
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model := net())
        train_step(model, sgd(model))
        output = weakref.ref(model(torch.randn(8, 4)))
        assert output() is None
        weight = weakref.ref(model[0].weight)
        del model
        gc.collect()
        assert weight() is None
    assert list(norms()) == [0]


def test_a_layer_that_the_script_keeps_does_not_keep_the_others_alive():
    model = nn.ModuleDict({"kept": nn.Linear(4, 4), "head": nn.Linear(4, 4)})
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model)
        kept, weight = model.kept, weakref.ref(model.head.weight)
        model.head(kept(torch.ones(4)))
        del model
        gc.collect()

        assert weight() is None


def test_watching_again_takes_over_after_all_layers_were_replaced():
    model = nn.Sequential(nn.Linear(4, 2))
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model, every=2)
        model[0] = nn.Linear(4, 2)
        ctx.watch_layers(model, every=2)
        optimizer = sgd(model)
        for step in range(5):
            ctx.report({"loss": train_step(model, optimizer)}, step=step)

    assert list(norms()) == [0, 2, 4]


def storages_given_to(layers):
    """Weak references to the memory of their inputs, from now on."""
    found = []
    for layer in layers:
        layer.register_forward_pre_hook(
            lambda _, given: found.append(StorageWeakRef(given[0].untyped_storage()))
        )
    return found


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_job_keeps_no_more_activations_than_it_would_unwatched(reentrant):
    def most_alive(watch):
        model = nn.Sequential(*(nn.Sequential(*net(), nn.Linear(2, 4)) for _ in range(4)))
        storages, counts = storages_given_to(block[3] for block in model), []
        for block in model:
            block[0].register_forward_hook(
                lambda *call: counts.append(sum(not one.expired() for one in storages))
            )
        watch(model)
        for _ in range(2):
            counts.clear()
            x = torch.randn(8, 4, requires_grad=True)
            for block in model:
                x = checkpoint(block, x, use_reentrant=reentrant)
            x.sum().backward()
        return counts

    with otel_ml.init(strict=True) as ctx:
        assert most_alive(ctx.watch_layers) == most_alive(id)


def test_a_calm_backward_pass_frees_the_larger_activations_as_it_goes():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 512), nn.GELU(), nn.Linear(512, 2))
    optimizer, storages, freed = sgd(model), storages_given_to([model[3]]), []
    model[0].weight.register_hook(lambda _: freed.append(storages[-1].expired()))
    batch = torch.randn(1100, 4)
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model)
        for factor in [1] * 10 + [math.nan]:
            optimizer.zero_grad()
            (model(batch).square().mean() * factor).backward()

    assert all(freed[4:10]) and not freed[10]


def test_a_tensor_that_is_given_to_a_layer_in_every_pass_gathers_no_hooks():
    model, learned = nn.Linear(4, 2), torch.randn(8, 4, requires_grad=True)
    kept, own_calls = learned[:4], []
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model)
        attach = passes.GradientSlots.attach
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                passes.GradientSlots, "attach", lambda *a: own_calls.append(a[1]) or attach(*a)
            )
            for _ in range(5):
                model(kept).sum().backward()

    assert own_calls.count(kept.grad_fn) == 1


def test_a_parameter_that_is_given_to_a_layer_can_be_swapped_between_passes():
    model, queries = nn.Linear(4, 2), nn.Parameter(torch.randn(8, 4))
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model)
        model(queries).sum().backward()
        torch.utils.swap_tensors(queries, nn.Parameter(torch.zeros(8, 4)))

    assert not queries.any()


def test_a_pass_that_starts_like_a_small_one_is_not_held_if_it_grows(monkeypatch):
    monkeypatch.setattr(passes, "HELD_VALUES", 20_000)
    model = nn.ModuleDict({"time": nn.Linear(1, 4), "image": nn.Linear(4, 4)})
    storages, freed = storages_given_to([model.image]), []
    model.time.weight.register_hook(lambda _: freed.append(storages[-1].expired()))
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model)
        for pixels in (8, 8, 10_000):
            model.image(torch.ones(pixels, 4) + model.time(torch.ones(1))).sum().backward()

    assert freed == [False, False, True]


@pytest.mark.parametrize(
    "name", ["_AutoDispatchBelowADInplaceOrView", "_DisableAutocast", "_FunctionBase", "_functorch"]
)
def test_a_torch_that_lacks_a_private_name_costs_one_warning(name, monkeypatch, caplog):
    monkeypatch.setattr(imports, "_left_out", set())
    model = net()
    optimizer = sgd(model)
    with otel_ml.init(strict=True) as ctx:
        with monkeypatch.context() as patch:
            patch.delattr(torch._C, name)
            ctx.watch_layers(model)
            ctx.watch_layers(model)
        ctx.report({"loss": train_step(model, optimizer)}, step=0)
    (warning,) = caplog.messages
    caplog.clear()

    assert "The layers of a watched model will not be recorded" in warning and name in warning
    assert (norms(), frameworks.steps("loss")) == ({}, [0])


@pytest.mark.parametrize(("width", "calls"), [(1, 200), (4096, 10)])
def test_what_is_held_is_bounded_when_backward_never_runs(width, calls, monkeypatch):
    monkeypatch.setattr(passes, "HELD_VALUES", 20_000)
    model = nn.ModuleDict({"score": nn.Linear(width, 1)})
    storages = storages_given_to([model.score])
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model)
        for _ in range(calls):
            model.score(torch.ones(width))

        assert all(one.expired() for one in storages)


def test_a_second_derivative_after_the_backward_pass_leaks_no_graph():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    storages = storages_given_to([model[2]])
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model)
        (loss := loss_of(model)).backward(retain_graph=True)
        torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        del loss

        assert [one.expired() for one in storages] == [True]


@pytest.mark.parametrize("limit", ["CACHED_VALUES", "HELD_VALUES"])
def test_a_vectorized_jacobian_does_not_end_the_watch(limit, monkeypatch):
    monkeypatch.setattr(passes, limit, 0)
    model = net()
    optimizer = sgd(model)
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model, every=2)
        for step in range(5):
            torch.autograd.functional.jacobian(model, torch.randn(2, 4), vectorize=True)
            ctx.report({"loss": train_step(model, optimizer)}, step=step)

    assert list(norms()) == [0, 2, 4]


def test_show_lists_the_scripts_own_rich_values_and_the_layers_in_one_line():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(10)))
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model)
        loss = train_step(model, sgd(model))
        ctx.report({"loss": loss, "rewards": otel_ml.Histogram([1.0, 2.0])}, step=0)

    shown = cli("show").stdout
    assert shown.index("rewards") < shown.index("layers/ has 31 names from step 0 to 0, ")
    assert "layers/weight" not in shown and "more name" not in shown


def test_watching_again_takes_over_and_a_fault_of_ours_costs_only_the_watch(monkeypatch, caplog):
    model = net()
    optimizer = sgd(model)
    with otel_ml.init() as ctx:
        ctx.watch_layers(model, every=1)
        ctx.watch_layers(model, every=2)
        for step in range(8):
            if step == 5:
                monkeypatch.setattr(torch, "flatten", None)
            ctx.report({"loss": train_step(model, optimizer)}, step=step)
        (error,) = ctx.stats()["errors"]
    caplog.clear()

    assert error.startswith("Watching the layers failed")
    assert (list(norms()), frameworks.steps("loss")) == ([0, 2, 4], list(range(8)))


@pytest.mark.parametrize(
    ("model", "every", "message"),
    [("gpt2", 1, "not a str"), (nn.ReLU(), 1, "no parameters"), (net(), 0, "1 or more")],
)
def test_a_bad_argument_is_refused(model, every, message):
    with otel_ml.init() as ctx, pytest.raises(otel_ml.ConfigError, match=message):
        ctx.watch_layers(model, every=every)


def test_under_lightning_steps_are_its_own():
    model = lightning_job.Model()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model, every=2)
        callbacks = [for_lightning.OtelMLCallback(ctx)]
        trainer = lightning.Trainer(
            max_steps=5, accumulate_grad_batches=2, callbacks=callbacks, accelerator="cpu", **quiet
        )
        trainer.fit(model, torch.utils.data.DataLoader(lightning_job.Rows(20)))

    found = norms()
    assert list(found) == frameworks.steps("time/step")[::2] == [0, 2, 4]
    for one in (layers["layer"] for layers in found.values()):
        assert one["update"] == pytest.approx(0.01 * one["gradient"], rel=1e-3)


def test_under_the_trainer_a_nan_that_it_filters_from_the_loss_is_found():
    def poison():
        trainer.model.bert.pooler.dense.weight.data[0, 0] = math.nan

    with otel_ml.init(strict=True) as ctx:
        trainer = huggingface_job.trainer(
            huggingface.OtelMLCallback(ctx),
            huggingface_job.AtStep(4, poison),
            count=16,
            gradient_accumulation_steps=2,
        )
        ctx.watch_layers(trainer.model, every=4)
        trainer.train()

    assert list(norms()) == [1, 4, 8]
    (finding,) = [one for one in frameworks.table("findings") if one["kind"] == "diverged"]
    assert "wrong was bert.pooler.dense: at step 5 its weights were NaN" in finding["evidence"]


def test_each_histogram_has_its_own_values_whatever_the_types_beside_it():
    kinds = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    model = nn.ModuleList(nn.Linear(at + 1, 3, dtype=kind) for at, kind in enumerate(kinds))
    model.append(nn.ParameterDict({"weight": nn.Parameter(torch.tensor(-2.0).half())}))
    before, optimizer = [one.weight.detach().clone() for one in model], sgd(model)
    with otel_ml.init(strict=True) as ctx, torch.autocast("cpu", torch.bfloat16):
        ctx.watch_layers(model)
        sum(one.sum() for one in model.parameters()).backward()
        optimizer.step()

    bins = histograms(step=0)
    for at, weight in enumerate(before):
        own = bins[f"layers/weight/{at}.weight"]
        assert [own["min"], own["max"]] == [one.item() for one in weight.aminmax()]
        assert sum(own["counts"]) == bins[f"layers/gradient/{at}.weight"]["sum"] == weight.numel()
    assert norms()[0]["4"]["weight"] == 2


def test_optimizers_that_share_weights_do_not_each_leave_a_copy_of_them(monkeypatch):
    alive, copy_of = weakref.WeakSet(), arrays.copy_of

    def counted(tensor):
        copy = copy_of(tensor)
        if tensor.numel() >= 64 * 64:
            alive.add(copy)
        return copy

    monkeypatch.setattr(arrays, "copy_of", counted)
    model = nn.Linear(64, 64)
    with otel_ml.init(strict=True) as ctx:
        ctx.watch_layers(model)
        for optimizer in [sgd(model) for _ in range(30)]:
            model(torch.randn(2, 64)).sum().backward()
            optimizer.step()

        assert len(alive) == 2


def test_on_a_gpu_nothing_waits(on_gpu):
    on_gpu(
        """
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with otel_ml.init(strict=True) as ctx:
    ctx.watch_layers(model, every=10)
    torch.cuda.set_sync_debug_mode("error")
    for step in range(30):
        if step == 23:
            model[1].weight.data.mul_(torch.nan)
        optimizer.zero_grad()
        (loss := model(torch.randn(8, 64, device="cuda")).square().mean()).backward()
        optimizer.step()
        ctx.report({"loss": loss}, step=step)
"""
    )

    assert list(norms()) == [0, 10, 20]
    for layer, row in norms()[20].items():
        for what in ("weight", "gradient", "update"):
            own = histograms(step=20)[f"layers/{what}/{layer}.weight"]
            assert sum(own["counts"]) == 4096 and 0 < own["sum_squares"] < row[what] ** 2
    assert "wrong was 1: at step 23" in frameworks.table("findings")[0]["evidence"]


def test_the_pages_example_says_what_the_page_does(capsys):
    page = ROOT / "docs/guides/layers.md"
    exec("\n".join(python_blocks(page)), {})

    (finding,) = [one for one in frameworks.table("findings") if one["kind"] == "diverged"]
    assert finding["evidence"] in " ".join(page.read_text().split())
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["0", "100", "200"]
