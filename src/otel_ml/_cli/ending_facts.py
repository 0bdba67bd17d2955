"""How one trial's processes ended, and the errors that its GPUs reported."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING

from otel_ml._cli.common import Row, rows
from otel_ml._model.life_cycle import HEARTBEAT_S
from otel_ml._model.process_exit import PROCESS_EXIT, ExitStatus
from otel_ml._model.xid import GPU_XID

if TYPE_CHECKING:
    from otel_ml._model.trials import Trial
    from otel_ml._read.query import Query


def exits(query: Query) -> list[Row]:
    """A row for each rank of each attempt whose end was seen, with the first to end first."""
    found: dict[tuple[int | None, int | None], Row] = {}
    for event in rows(query.events([PROCESS_EXIT]), decode=["body"]):
        status, key = ExitStatus.from_body(event["body"]), (event["attempt"], event["rank"])
        # An evaluation that ended well has the number of the attempt before it.
        if key not in found or ExitStatus.from_body(found[key]) == ExitStatus():
            found[key] = _whose(event) | status._asdict()
    return sorted(found.values(), key=lambda row: row["attempt"] or 0)


def xids(query: Query) -> list[Row]:
    """By time. One of a Ray node, or of another trial, counts if this one had the GPU then."""
    (trial,) = query.all_trials
    found = []
    for event in rows(query.whole_experiment(trial.experiment).events([GPU_XID]), decode=["body"]):
        what = {key: event["body"].get(key) for key in ("gpu", "index", "code", "meaning")}
        if event["trial"] == trial.name:
            found.append(_whose(event) | what)
        elif holder := _holder(trial, what["gpu"], event["time"]):
            found.append(_whose(event) | holder | what)
    return found


def _whose(event: Row) -> Row:
    return {key: event[key] for key in ("attempt", "rank", "host", "time")}


def _holder(trial: Trial, gpu: str, at: datetime) -> Row | None:
    for attempt in reversed(trial.attempts):
        # A rank that was killed has lived for up to one heartbeat after its last.
        end_s = attempt.seen_ns / 1e9 + (HEARTBEAT_S if attempt.is_open else 0)
        if attempt.start_ns / 1e9 <= at.timestamp() <= end_s:
            for rank, part in attempt.ranks.items():
                if any(one.get("uuid") == gpu for one in part.gpus):
                    return {"attempt": attempt.number, "rank": rank}
    return None
