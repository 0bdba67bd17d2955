"""A DDP job on a made-up clock that has stack samples, for runs too long or wide to be real."""

import itertools

import numpy as np

from otel_ml._model.stacks import CodeLine
from support.simulation_archive import gpu_attributes, process

MAIN = CodeLine("/job/train.py", 9, "<module>")


def own(line, function):
    return CodeLine("/job/train.py", line, function)


def library(path, function):
    return CodeLine(f"/venv/site-packages/torch/{path}", 1, function)


MODULE = library("nn/modules/module.py", "_call_impl")
STACKS = {
    "data": (MAIN, own(20, "train"), library("utils/data/dataloader.py", "x"), own(5, "decode")),
    "stream": (MAIN, own(20, "train"), own(7, "tokens")._replace(is_generator=True), own(3, "cut")),
    "forward": (
        *(MAIN, own(21, "train"), library("nn/parallel/distributed.py", "forward")),
        *(MODULE, own(12, "forward")),
    ),
    "backward": (MAIN, own(22, "train"), library("autograd/graph.py", "_engine_run_backward")),
    "log": (MAIN, own(23, "train"), own(30, "log_statistics")),
    "evaluate": (MAIN, own(24, "train"), own(35, "evaluate"), MODULE, own(12, "forward")),
    "save": (MAIN, own(25, "train"), library("serialization.py", "save")),
}
_ORDER = ("evaluate", "save", "log", "stream", "data", "forward", "backward")


def record(
    ranks=2, steps=1000, *, timers=True, use=None, pauses=None, placed=None, stacks=True, **extra
):
    """Each of `extra` gives a part's added seconds for a rank, as an array over the steps.

    `use` gives a rank's GPU utilisation, and `pauses` its seconds of garbage collection. If only
    the first pauses have a stack, `placed` lists their parts.
    """
    random, at = np.random.default_rng(0), np.arange(steps)
    usual = {"data": 0.002, "forward": 0.03, "backward": 0.06}
    parts = {
        name: usual.get(name, 0) * random.lognormal(0, 0.03, (ranks, steps))
        + [extra.get(name, lambda *_: 0)(rank, at) + 0 * at for rank in range(ranks)]
        for name in _ORDER
    }
    collected = np.array([pauses(rank, at) if pauses else 0 * at for rank in range(ranks)])
    parts["forward"] += collected
    busy = sum(parts.values())
    parts["backward"] += busy.max(axis=0) - busy
    for rank in range(ranks):
        ends = np.cumsum(np.stack([parts[name][rank] for name in _ORDER], axis=1))
        by_part = dict(zip(_ORDER, ends.reshape(steps, -1).T, strict=True))
        with process(".", "e", f"node-{rank // 8}") as writer:
            gpus = [{"uuid": f"GPU-{rank}", "index": "0"}] if use else []
            writer.start("t", 0, rank, launch="t", world_size=ranks, gpus=gpus)
            for name in ("data", "forward", "backward") if timers else ():
                writer.series(f"time/{name}", at, by_part[name], parts[name][rank])
            writer.series("loss", at, by_part["backward"] + 1e-6, 1 / (at + 1))
            paused = np.flatnonzero(collected[rank])
            places = ["forward"] * len(paused) if placed is None else placed
            ended = itertools.zip_longest(
                by_part["forward"][paused] - 0.01,
                collected[rank][paused],
                [STACKS[name] for name in places[: len(paused)]],
                fillvalue=(),
            )
            if stacks:
                writer.stacks(ends, [STACKS[name] for name in _ORDER] * steps, ended)
            if use:
                readings = {"hw.gpu.utilization": use(rank), "hw.power": 500}
                writer.samples(
                    np.arange(0, ends[-1], 2), readings, gpu_attributes(f"GPU-{rank}", 0)
                )
            writer.end(ends[-1] + 0.001)
