"""What a bare `init()` inside a Ray Tune trainable or a Ray Train worker joins."""

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from otel_ml._base.health import log
from otel_ml._base.settings import DEFAULT_DIRECTORY
from otel_ml._ray import internals
from otel_ml._record.writer import live_writers

LAST_FLUSH_S = 3.0


@dataclass(frozen=True)
class Membership:
    """Defaults for `init`. Its arguments come first; so do the variables, unless it is a guest."""

    experiment: str | None = None
    trial: str | None = None
    rank: int | None = None
    world_size: int | None = None
    directory: str | None = None
    send_to: Sequence[Any] | None = None
    trace_id: str | None = None
    parent_id: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)  # Added to the run's start event.
    sampler: dict[str, Any] = field(default_factory=dict)  # Arguments of the Sampler.


def membership() -> Membership | None:
    """None outside Tune and Train. Asks Ray one bounded question, and never raises."""
    try:
        seat = internals.seat()
        return _join(seat) if seat else None
    except Exception as error:
        log.warning("otel_ml: cannot join the Ray trial, so this records on its own: %r", error)
        return None


def plan_of_trial() -> dict[str, Any] | None:
    """Inside a Tune trial that is being recorded: a plan by which other processes join it."""
    with contextlib.suppress(Exception):
        if (seat := internals.seat()) and (plan := internals.get_plan(seat.storage.path)):
            span_id = seat.notes.get("parent_id") or plan["span_id"]
            return {**plan, "trial": seat.trial, "launch": seat.notes["launch"], "span_id": span_id}
    return None


def spool(session: str) -> Path:
    """Where this node's workers leave their journals for its agent, in a folder per process."""
    node = sys.modules["ray"].get_runtime_context().get_node_id()
    return Path(internals.session_folder(), "otel-ml", session, node)


def own_spool(session: str) -> Path:
    return spool(session) / str(os.getpid())


def flush_writers() -> None:
    """For a process that Ray is about to end without warning."""
    for writer in live_writers():
        writer.flush(LAST_FLUSH_S)


def ask_to_stop(reason: str) -> None:
    for writer in live_writers():
        for run in list(writer.runs.values()):
            run.stop_reason = reason


def _join(seat: internals.WorkerContext) -> Membership:
    context = sys.modules["ray"].get_runtime_context()
    plan: Mapping[str, Any] = internals.get_plan(seat.storage.path) or {}
    launch = plan.get("launch") or seat.notes["launch"]
    _close_earlier_attempts(launch)
    internals.around_cleanup(flush_writers)

    facts = {"launch": launch, "ray": True, "attributes": {"node_id": context.get_node_id()}}
    # Train may show a worker all of its node's GPUs, and not only those that it was given.
    sampler: dict[str, Any] = {"gpu_ids": context.get_accelerator_ids().get("GPU", [])}
    who = (plan.get("trial") or seat.trial, seat.rank, seat.world_size)
    if not plan:
        local = seat.storage.filesystem.type_name == "local"
        directory = f"{seat.storage.path}/{DEFAULT_DIRECTORY}" if local else None
        return Membership(seat.storage.name, *who, directory, facts=facts, sampler=sampler)
    return Membership(
        plan["experiment"],
        *who,
        directory=str(own_spool(plan["session"])),
        send_to=(),
        trace_id=plan["trace_id"],
        parent_id=seat.notes.get("parent_id")
        or plan.get("parents", {}).get(str(seat.rank), plan["span_id"]),
        facts={**facts, "guest": True},
        sampler={**sampler, "scope": "process"},
    )


def _close_earlier_attempts(launch: str) -> None:
    """A reused actor would otherwise keep the threads of every context that was not closed."""
    for writer in live_writers():
        facts = [run.facts for run in list(writer.runs.values())]
        if any(one.get("ray") and one["launch"] != launch for one in facts):
            writer.close(LAST_FLUSH_S)
