"""Runs the demo's trials side by side, in the processes that they need."""

import itertools
import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import otel_ml
from otel_ml._base import settings
from otel_ml._cli.demo.training import DemoTrial, RankGroup, train
from otel_ml._format import layout

# The first rate is far too high: its weights overflow, and an alarm stops it.
_SWEEP = (
    DemoTrial("reckless", lr=2.0, width=48),
    DemoTrial("slow", lr=0.003, width=32),
    DemoTrial("narrow", lr=0.05, width=8),
    DemoTrial("wide", lr=0.05, width=48),
)
_PARALLEL = DemoTrial("parallel", lr=0.08, width=32, ranks=4, step_s=0.004, saves=True)
_UNLUCKY = DemoTrial("unlucky", lr=0.03, width=32, step_s=0.006, saves=True, killed=True)


def run(directory: str) -> str:
    """Record the trials in `directory` as a new experiment, send it nowhere, return its name.

    Raises Error if they cannot be run.
    """
    folder = settings.directory(directory).absolute()
    experiment, processes = _free_name(folder), multiprocessing.get_context("spawn")
    children: list[BaseProcess] = []

    def start(*arguments: Any) -> BaseProcess:
        child = processes.Process(target=_child, args=(folder, experiment, *arguments), daemon=True)
        child.start()
        children.append(child)
        return child

    def restart(first: BaseProcess) -> BaseProcess | None:
        first.join()
        return None if ended else start(_UNLUCKY)

    ended = False
    with ThreadPoolExecutor(1, "otel_ml-demo") as supervisor:
        try:
            # A folder that cannot be written fails here, once, and not in every child.
            train(folder, experiment, _SWEEP[0])
            try:
                group = RankGroup(processes, _PARALLEL)
            except OSError as error:
                raise otel_ml.Error(f"The demo's processes cannot share memory: {error}.") from None
            ranks = [start(_PARALLEL, rank, group) for rank in range(_PARALLEL.ranks)]
            second = supervisor.submit(restart, start(_UNLUCKY))
            for trial in _SWEEP[1:]:
                train(folder, experiment, trial)
            for child in filter(None, (*ranks, second.result())):
                child.join()
                if child.exitcode:
                    raise otel_ml.Error(f"A process of the demo ended with code {child.exitcode}.")
        finally:
            ended = True
            for child in children:
                child.terminate()
    return experiment


def _child(
    folder: Path, experiment: str, trial: DemoTrial, rank: int = 0, group: RankGroup | None = None
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    try:
        train(folder, experiment, trial, rank, group)
    except BaseException:
        if group:
            group.barrier.abort()
        raise


def _free_name(folder: Path) -> str:
    taken = set()
    if folder.is_dir():
        taken = set(otel_ml.read(folder).trials()["experiment"].to_pylist())
    names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
    # Checkpoints that outlive their experiment's records must not be resumed by a new demo.
    kept = folder / "checkpoints"
    return next(
        name
        for name in names
        if name not in taken and not (kept / layout.folder("experiment", name)).exists()
    )
