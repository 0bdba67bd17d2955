"""What a bare `init()` inside a Ray Tune trainable or a Ray Train worker joins."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from otel_ml._base.health import log
from otel_ml._base.settings import DEFAULT_DIRECTORY
from otel_ml._model.run_info import RunInfo
from otel_ml._ray import internals
from otel_ml._record.session import live_sessions
from otel_ml._ship.follower import Follower

LAST_FLUSH_S = 3.0
DRIVER_CURSOR = "driver"

# Closes the context that a callback has opened here on the user's behalf.
_held: list[Callable[[], None]] = []


@dataclass(frozen=True)
class Membership:
    """Defaults for `init`. Its arguments come first, and outside a worker so do the variables."""

    experiment: str | None = None
    trial: str | None = None
    rank: int | None = None
    world_size: int | None = None
    directory: str | None = None
    send_to: Sequence[Any] | None = None
    capture: Sequence[str] | None = None
    trace_id: str | None = None
    parent_id: str | None = None
    info: RunInfo = field(default_factory=RunInfo)
    sampler: dict[str, Any] = field(default_factory=dict)  # Arguments of the Sampler.


def membership() -> Membership | None:
    """None outside Tune and Train. Asks Ray one bounded question, and never raises."""
    try:
        worker = internals.worker_context()
        return _join(worker) if worker else None
    except Exception as error:
        log.warning("otel_ml: cannot join the Ray trial, so this records on its own: %r", error)
        return None


def is_worker() -> bool:
    """Whether this is a Tune trainable or a Train worker. Unlike `membership`, it only looks."""
    with contextlib.suppress(Exception):
        return "ray" in sys.modules and internals.worker_context() is not None
    return False


def plan_of_trial() -> dict[str, Any] | None:
    """Inside a Tune trial that is being recorded: a plan by which other processes join it."""
    with contextlib.suppress(Exception):
        if (worker := internals.worker_context()) and (
            plan := internals.get_plan(worker.storage.path)
        ):
            span_id = worker.notes.get("parent_id") or plan["span_id"]
            return {
                **plan,
                "trial": worker.trial,
                "launch": worker.notes["launch"],
                "span_id": span_id,
            }
    return None


def spool(session: str) -> Path:
    """Where this node's workers leave their journals for its agent, in a folder per process."""
    node = sys.modules["ray"].get_runtime_context().get_node_id()
    return Path(internals.session_folder(), "otel-ml", session, node)


def own_spool(session: str) -> Path:
    return spool(session) / str(os.getpid())


def takers_of(directory: Path) -> list[Follower]:
    """The driver, if `directory` is this process's spool: what it has fetched can be deleted."""
    is_spool = directory.name == str(os.getpid()) and directory.parts[-4:-3] == ("otel-ml",)
    return [Follower(DRIVER_CURSOR)] if is_spool else []


def needs_context() -> bool:
    """Whether this worker's attempt is being recorded, and `init` has not been called for it."""
    worker = internals.worker_context()
    if worker is None or (plan := internals.get_plan(worker.storage.path)) is None:
        return False
    launch = plan.get("launch") or worker.notes["launch"]
    return not any(run.info.launch == launch for one in live_sessions() for run in one.writer.runs)


def hold_until_replaced(close: Callable[[], None]) -> None:
    """`close` is called when `init` is next called here, or when Ray is done with this worker."""
    _held.append(close)


def close_held() -> None:
    while _held:
        _held.pop()()


def wind_up() -> None:
    """For a process that Ray is about to end without warning."""
    close_held()
    for session in live_sessions():
        session.flush(LAST_FLUSH_S)


def ask_to_stop(reason: str) -> None:
    for session in live_sessions():
        session.writer.ask_to_stop(reason)


def _join(worker: internals.WorkerContext) -> Membership:
    context = sys.modules["ray"].get_runtime_context()
    plan: Mapping[str, Any] = internals.get_plan(worker.storage.path) or {}
    launch = plan.get("launch") or worker.notes["launch"]
    close_held()
    _close_earlier_attempts(launch)
    internals.around_cleanup(wind_up)

    info = RunInfo(launch=launch, under_ray=True, attributes={"node_id": context.get_node_id()})
    # Train may show a worker all of its node's GPUs, and not only those that it was given.
    sampler: dict[str, Any] = {"gpu_ids": context.get_accelerator_ids().get("GPU", [])}
    who = (plan.get("trial") or worker.trial, worker.rank, worker.world_size)
    if not plan:
        local = worker.storage.filesystem.type_name == "local"
        directory = f"{worker.storage.path}/{DEFAULT_DIRECTORY}" if local else None
        return Membership(worker.storage.name, *who, directory, info=info, sampler=sampler)
    return Membership(
        plan["experiment"],
        *who,
        directory=str(own_spool(plan["session"])),
        send_to=(),
        capture=plan.get("capture"),
        trace_id=plan["trace_id"],
        parent_id=worker.notes.get("parent_id")
        or plan.get("parents", {}).get(str(worker.rank), plan["span_id"]),
        info=info.changed(is_worker=True),
        sampler={**sampler, "scope": "process"},
    )


def _close_earlier_attempts(launch: str) -> None:
    """A reused actor would otherwise keep the threads of every context that was not closed."""
    for session in live_sessions():
        if any(run.info.under_ray and run.info.launch != launch for run in session.writer.runs):
            session.close(LAST_FLUSH_S)
