"""`report()` with real torch and JAX values."""

import gc
import math
import weakref

import jax
import jax.numpy as jnp
import pytest
import torch

import otel_ml
from otel_ml._record import device
from support.frameworks import steps, table, values
from support.real_gpu import on_gpu  # noqa: F401


def recorded():
    return {point["name"]: point["value"] for point in table("metrics")}


def test_a_loss_is_stored_and_its_graph_is_let_go(recwarn):
    weight = torch.tensor(3.0, requires_grad=True)
    with otel_ml.init() as ctx:
        hidden = weight * 1
        loss, alive = hidden.square(), weakref.ref(hidden)
        ctx.report({"loss": loss})
        del loss, hidden
        gc.collect()
        assert alive() is None

    assert values("loss") == [9.0]
    assert not recwarn.list


def test_a_later_update_in_place_does_not_change_what_was_reported():
    total = torch.zeros(())
    with otel_ml.init() as ctx:
        for step in torch.arange(3):
            ctx.report({"total": total}, step=step * 10)
            total += 1

    assert (steps("total"), values("total")) == ([0, 10, 20], [0, 1, 2])


def test_every_real_type_is_exact_and_the_rest_is_skipped_with_one_warning(caplog):
    exact = {
        "bfloat16": torch.tensor(1.5, dtype=torch.bfloat16),
        "int64": torch.tensor([[2**53 - 1]]),
        "bool": torch.tensor(True),
        "parameter": torch.nn.Parameter(torch.tensor([0.25])),
        "jax bfloat16": jnp.array(1.5, jnp.bfloat16),
        "jax int": jnp.array([7]),
        "jax bool": jnp.array(False),
    }
    skipped = {
        "three": torch.ones(3),
        "none": torch.ones(0),
        "complex": torch.tensor(1j),
        "meta": torch.ones((), device="meta"),
        "jax three": jnp.ones(3),
        "jax key": jax.random.key(0),
    }
    with otel_ml.init() as ctx:
        ctx.report(exact | skipped)
        ctx.report(skipped)

    assert recorded() == {name: value.item() for name, value in exact.items()}
    assert ctx.stats()["dropped"] == {"bad_value": 2 * len(skipped)}
    assert all(caplog.text.count(f"Skipped {name!r}") == 1 for name in skipped)


def test_float_tensors_variables_and_masks_are_read_as_their_numbers(recwarn):
    import keras

    hidden = torch.masked.masked_tensor(torch.tensor([3.0]), torch.tensor([False]))
    shown = torch.masked.masked_tensor(torch.tensor([3.0, 5.0]), torch.tensor([False, True]))
    with otel_ml.init(strict=True) as ctx:
        ctx.report(
            {"x": keras.Variable(0.5)}, step=keras.Variable(4, dtype="int32", trainable=False)
        )
        ctx.report({"x": hidden}, step=torch.tensor(6.0))
        ctx.report({"x": shown.mean()}, step=jnp.array([8]))

    assert steps("x") == [4, 6, 8] and repr(values("x")) == "[0.5, nan, 5.0]"


def test_a_replicated_dtensor_is_recorded_and_a_part_is_refused_with_no_collective(script):
    source = """
        import sys, torch, otel_ml
        import torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh
        from otel_ml._record import device, scalars

        rank = int(sys.argv[1])
        dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
        mesh = init_device_mesh("cpu", (2,))
        torch.manual_seed(0)
        model = fully_shard(torch.nn.Linear(4, 4), mesh=mesh)
        model(torch.ones(4)).sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        norm = norm.redistribute(placements=[torch.distributed.tensor.Replicate()])
        part = DTensor.from_local(torch.tensor(1.0), mesh, [Partial()])
        shard = torch.distributed.tensor.distribute_tensor(torch.ones(1), mesh, [Shard(0)])
        if rank == 0:  # A collective would hang, or take the barrier's place.
            with otel_ml.init() as ctx:
                ctx.report({"norm": norm, "part": part, "shard": shard})
            # As on a GPU, where the value goes through the ring.
            print(device.Ring(torch, "float32", pinned=False).copy(scalars.unwrap(norm)).take())
        dist.barrier()
        dist.destroy_process_group()
    """
    first, second = (script(source, rank, env={"GLOO_SOCKET_IFNAME": "lo"}) for rank in (0, 1))
    output, errors = first.communicate(timeout=240)

    assert (first.returncode, second.wait()) == (0, 0), errors
    assert recorded() == {"norm": float(output)} and float(output) == pytest.approx(20**0.5)
    assert errors.count("full_tensor() on every rank") == 2


def test_a_traced_jax_value_is_skipped(caplog):
    constant = jnp.array(2.0)
    with otel_ml.init() as ctx:

        @jax.jit
        def step(x):
            ctx.report({"inside": x.sum(), "constant": constant})
            return x.sum()

        ctx.report({"outside": step(jnp.ones(4))})

    assert recorded() == {"constant": 2, "outside": 4}
    assert "report outside jax.jit" in caplog.text


def test_a_jax_value_that_is_donated_to_the_next_step_is_kept():
    advance = jax.jit(lambda total: total + 1, donate_argnums=0)
    total = jnp.zeros(())
    with otel_ml.init() as ctx:
        for _ in range(50):
            total = advance(total)
            ctx.report({"total": total})
        total.delete()
        ctx.report({"total": total})

    assert values("total") == list(range(1, 51))
    assert ctx.stats()["dropped"] == {"bad_value": 1}


def test_forked_loader_workers_report_for_themselves_and_repeat_nothing(script):
    job = script(
        """
        import torch, otel_ml

        def collate(items):
            ctx.report({"loaded": torch.tensor(items[0])}, step=items[0])
            return items[0]

        with otel_ml.init() as ctx:
            ctx.report({"before": 1}, step=0)
            options = {"num_workers": 2, "multiprocessing_context": "fork"}
            for item in torch.utils.data.DataLoader(range(6), collate_fn=collate, **options):
                ctx.report({"seen": item}, step=item)
        """
    )
    _, errors = job.communicate(timeout=240)

    assert job.returncode == 0, errors
    assert values("before") == [1]
    assert values("loaded") == values("seen") == list(range(6))
    assert [(a["attempt"], a["status"]) for a in table("attempts")] == [(1, "finished")]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_ring_copies_now_and_keeps_nan_and_infinity(dtype):
    with torch.inference_mode():
        ring = device.Ring(torch, dtype, pinned=False)
    source, slots = torch.zeros(1, 1, requires_grad=True), []
    for number in (0.5, math.nan, -math.inf):
        source.data.fill_(number)
        slots.append(ring.copy(source))
    slots += [ring.copy(torch.tensor(2.5, dtype=torch.bfloat16)), ring.copy(torch.tensor(True))]

    assert [str(slot.take()) for slot in slots] == ["0.5", "nan", "-inf", "2.5", "1.0"]


def test_the_ring_keeps_large_integers_and_refuses_when_it_is_full(monkeypatch):
    monkeypatch.setattr(device, "RING_SLOTS", 2)
    ring = device.Ring(torch, "float64", pinned=False)
    first, second = (ring.copy(torch.tensor(2**53 - n)) for n in (1, 2))
    with pytest.raises(device.Refused, match="too many"):
        ring.copy(torch.tensor(3))

    assert first.take() == 2**53 - 1
    assert (ring.copy(torch.tensor(3)).take(), second.take()) == (3, 2**53 - 2)


def test_gpu_values_are_right_under_updates_in_place_and_never_wait(on_gpu):  # noqa: F811
    on_gpu(
        """
total, count = torch.zeros((), device="cuda"), torch.tensor(2**40, device="cuda")
with otel_ml.init() as ctx:
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(500):
        torch.cuda._sleep(1_000_000)
        total += 1
        count += 1
        ctx.report({"total": total, "count": count})
"""
    )

    assert values("total") == list(range(1, 501))
    assert values("count") == [2**40 + n for n in range(1, 501)]


def test_graph_capture_survives_the_recorder_and_skips_its_own_report(on_gpu):  # noqa: F811
    on_gpu(
        """
total, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
with otel_ml.init() as ctx:
    ctx.report({"total": total})
    with torch.cuda.graph(graph):
        total += 1
        ctx.report({"total": total})
        assert ctx.flush(60)
    for _ in range(3):
        graph.replay()
        ctx.report({"total": total})
assert ctx.stats()["dropped"] == {"graph_capture": 1}
"""
    )

    assert values("total") == [0, 1, 2, 3]
