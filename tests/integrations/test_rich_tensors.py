"""Histograms, tables and images of real torch and JAX values."""

import contextlib
import gc
import math
import pickle
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import otel_ml
from otel_ml import Histogram, Image, Table, Text
from otel_ml._record import device
from otel_ml._record.media import arrays, reductions
from support import wait_for
from support.real_gpu import on_gpu  # noqa: F401
from support.rich_values import assert_counts, noise, stored, through_report


def tensors():
    torch.manual_seed(0)
    largest = torch.finfo(torch.float64).max
    return {
        "normal": torch.randn(70, 1000).T,
        "spoilt": torch.tensor([math.nan] * 1500 + [1, math.inf, -math.inf, -3]),
        "on the edges": torch.linspace(0.1, 0.7, 65, dtype=torch.float64),
        "bfloat16": torch.randn(3000).bfloat16() * 1e30,
        "float16": torch.tensor([-65504, 1, 65504, math.inf]).half(),
        "float8": torch.randn(50).to(torch.float8_e4m3fn),
        "int64": torch.tensor([2**53, 2**53 - 1, 2**53 - 99]),
        "uint8": torch.arange(256).to(torch.uint8),
        "bool": torch.tensor([True, False, True]),
        "empty": torch.zeros(0, 2),
        "no finite": torch.tensor([math.nan, math.inf]),
        "zeros": torch.zeros(5),
        "one": torch.tensor(2.0),
        "huge range": torch.tensor([-largest, 1, largest], dtype=torch.float64),
        "parameter": torch.nn.Parameter(torch.randn(4, 4)),
    }


class OnGpu(torch.Tensor):
    """Stands for a CUDA tensor: copies to the host land at `synchronize`, and waiting fails."""

    is_cuda = True
    queued, threads = [], set()

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        cls.threads.add(threading.current_thread())
        assert name not in ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__array__")
        if name != "copy_" and not (name == "to" and "cpu" in args[1:]):
            return super().__torch_function__(function, types, args, kwargs)
        assert kwargs["non_blocking"]
        with torch._C.DisableTorchFunctionSubclass():
            source = args[name == "copy_"].as_subclass(torch.Tensor).clone()
        target = args[0] if name == "copy_" else torch.zeros_like(source)
        cls.queued.append(lambda: target.copy_(source))
        return target

    @classmethod
    def synchronize(cls):
        while cls.queued:
            cls.queued.pop(0)()


@pytest.fixture
def gpu(monkeypatch):
    ring = device.Ring(torch, "float32", pinned=False)
    monkeypatch.setattr(arrays, "_ring", lambda torch: ring)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(reductions, "DEVICE_PIECE", 1000)
    monkeypatch.setattr(OnGpu, "queued", [])
    monkeypatch.setattr(OnGpu, "threads", set())
    return lambda tensor: tensor.as_subclass(OnGpu)


def test_every_type_is_counted_exactly_and_alike_on_the_cpu_and_a_device(gpu, recwarn):
    values = {
        "cpu": {name: Histogram(tensor) for name, tensor in tensors().items()},
        "gpu": {name: Histogram(gpu(tensor)) for name, tensor in tensors().items()},
    }
    OnGpu.synchronize()

    found = through_report(values)

    assert not recwarn.list
    for name, tensor in tensors().items():
        for where in values:
            assert_counts(found[f"{where}/{name}"], tensor.detach().double())
        assert found[f"cpu/{name}"]["edges"] == found[f"gpu/{name}"]["edges"]


def test_a_list_of_large_tensors_is_counted_without_joining_them():
    tensors = [torch.randn(300, 400).T, torch.zeros(0), torch.randn(5).half()]

    with torch.profiler.profile() as profile:
        value = otel_ml.Histogram(tensors)

    assert not [event for event in profile.events() if event.name == "aten::cat"]
    values = torch.cat([tensor.reshape(-1) for tensor in tensors])
    assert_counts(through_report({"all": value})["all"], values)
    as_on_a_device = reductions.with_torch(*tensors[::2]).numpy()
    assert_counts(reductions.bins_of(as_on_a_device, len(values))._asdict(), values)


def test_counts_past_the_precision_of_float32_are_exact(gpu, monkeypatch):
    monkeypatch.setattr(reductions, "DEVICE_PIECE", 1 << 21)
    ones = torch.ones(2**24 + 1, dtype=torch.bool)
    values = {"gpu": Histogram(gpu(ones)), "jax": Histogram(jnp.asarray(ones.numpy()))}
    OnGpu.synchronize()

    assert [one["counts"] for one in through_report(values).values()] == [[2**24 + 1]] * 2


class OnlyQueuedWork(TorchDispatchMode):
    """Refuses what torch marks as needing a value on the host, and any tensor that is there."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not waits & set(operator.tags) and "histc" not in str(operator), operator
        result = operator(*args, **(kwargs or {}))
        assert all(one.is_meta for one in (result if isinstance(result, list) else [result]))
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_the_reduction_needs_no_value_and_copies_nothing_to_the_device(dtype):
    tensor = torch.empty(3000, 3000, dtype=dtype, device="meta").T
    with OnlyQueuedWork():
        assert reductions.with_torch(tensor).shape == (131,)
        with pytest.raises(AssertionError):
            tensor[tensor > 0]


def test_device_values_arrive_later_unchanged_and_hold_up_nothing(gpu):
    pixels = gpu(torch.from_numpy(noise(0)).permute(2, 0, 1) / 255)
    rewards = gpu(torch.tensor([0.5, 2.0], dtype=torch.bfloat16))
    with otel_ml.init(close_timeout_s=120) as ctx:
        values = {"image": Image(pixels), "all": Histogram(rewards), "list": Histogram([*rewards])}
        table = Table([{"reward": rewards[0], "both": rewards}])
        ctx.report({**values, "table": table, "text": Text("x"), "loss": 1}, step=0)
        pixels.zero_()
        rewards.zero_()
        wait_for(lambda: ctx.stats()["written"] == 2)
        assert ctx.stats()["queued"] == 4 and not ctx.flush(0.1)
        OnGpu.synchronize()
        ctx.report({"again": pickle.loads(pickle.dumps(values["all"]))}, step=0)

    found = stored()
    assert np.array_equal(found["image", 0], noise(0))
    assert found["table", 0]["rows"] == [[0.5, [0.5, 2]]]
    for name in ("all", "list", "again"):
        assert_counts(found[name, 0], [0.5, 2])
    assert OnGpu.threads == {threading.current_thread()}


def test_a_device_that_hangs_costs_only_its_own_values(gpu, monkeypatch):
    monkeypatch.setattr("otel_ml._record.session.DEVICE_WAIT_S", 0.1)
    with otel_ml.init(close_timeout_s=120) as ctx:
        ctx.report({"stuck": Histogram(gpu(torch.ones(2))), "text": Text("x")})

    assert ctx.stats()["dropped"] == {"device_behind": 1} and stored() == {("text", 0): "x"}


def test_during_graph_capture_nothing_is_queued_and_other_devices_are_refused(
    gpu, monkeypatch, said
):
    captured = gpu(torch.ones(8, 8))
    monkeypatch.setattr(OnGpu, "device", torch.device("cuda"), raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with otel_ml.init() as ctx:
        ctx.report({"h": Histogram(captured), "i": Image(captured), "t": Table([[captured]])})
        ctx.report({"meta": Histogram(torch.ones(2, device="meta"))})
        ctx.report({"sparse": Histogram(torch.eye(2).to_sparse())})

    assert ctx.stats()["dropped"] == {"graph_capture": 3, "bad_value": 2} and not OnGpu.queued
    assert said("pass tensor.cpu()") and said("pass its to_dense()")


def test_cpu_tensors_are_copied_and_their_graph_is_let_go():
    weight = (torch.from_numpy(noise(0)[:, :4]).permute(2, 0, 1) / 255).requires_grad_()
    hidden = weight * 1
    values = {"image": Image(hidden), "h": Histogram(hidden), "t": Table([[hidden[0, 0, :2] * 0]])}
    values["short"] = Image(torch.full((3, 2, 2), 0.5, dtype=torch.bfloat16))
    hidden.data.zero_()
    alive = weakref.ref(hidden)
    del hidden
    gc.collect()

    found = through_report(values)

    assert alive() is None and np.array_equal(found["image"], noise(0)[:, :4])
    assert found["t"]["rows"] == [[[0, 0]]] and (found["short"] == 128).all()
    assert_counts(found["h"], weight.detach())


def test_jax_arrays_are_counted_by_jax_and_survive_donation():
    given = {
        "normal": np.random.default_rng(0).normal(size=(50, 40)).astype("f4"),
        "spoilt": np.array([np.nan, np.inf, -3e38, 3e38, 1], "f4"),
        "bfloat16": np.array([1.5, -2, 300], jnp.bfloat16),
        "int": np.arange(100, dtype="i4"),
        "bool": np.array([True, True]),
        "empty": np.zeros(0, "f4"),
    }
    placed = {name: jnp.array(array) for name, array in given.items()}
    pixels = jnp.array(noise(0) / 255)
    with jax.transfer_guard_device_to_host("disallow"):
        values = {name: Histogram(array) for name, array in placed.items()}
        values |= {"image": Image(pixels), "table": Table([[placed["bfloat16"]]])}
    for array in [pixels, *placed.values()]:
        array.delete()

    found = through_report(values)

    for name, array in given.items():
        assert_counts(found[name], array)
    assert np.array_equal(found["image"], noise(0)) and found["table"]["rows"] == [[[1.5, -2, 300]]]


def test_a_traced_jax_array_is_skipped(said):
    constant = jnp.arange(3.0)
    with otel_ml.init() as ctx:
        jax.jit(lambda x: ctx.report({"x": Histogram(x), "constant": Histogram(constant)}))(
            constant
        )

    assert list(stored()) == [("constant", 0)] and said("report outside jax.jit")


@pytest.mark.parametrize("deterministic", [False, True])
def test_on_a_real_gpu_nothing_waits_and_graph_capture_survives(on_gpu, deterministic):  # noqa: F811
    on_gpu(
        f"""
torch.use_deterministic_algorithms({deterministic})
weights, graph = torch.arange(3e6, device="cuda"), torch.cuda.CUDAGraph()
pixels = torch.zeros(3, 8, 8, dtype=torch.uint8, device="cuda")
with otel_ml.init() as ctx:
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(20):
        torch.cuda._sleep(10_000_000)
        ctx.report(dict(h=otel_ml.Histogram(weights), i=otel_ml.Image(pixels)))
        weights += 1
        pixels += 1
    torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        weights += 1
        ctx.report(dict(h=otel_ml.Histogram(weights)))
        assert ctx.flush(60)
    graph.replay()
assert ctx.stats()["dropped"] == dict(graph_capture=1)
"""
    )

    found = stored()
    for step in range(20):
        assert_counts(found["h", step], np.arange(3e6) + step)
        assert (found["i", step] == step).all()
