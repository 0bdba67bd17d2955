"""What a pickled context holds, and how another process records into its trial with that."""

import os
import threading
from pathlib import Path
from typing import Any, TypedDict

from otel_ml._base import process
from otel_ml._format.layout import Signal
from otel_ml._model.records import RunKey
from otel_ml._model.run_info import RunInfo
from otel_ml._record.run import ActiveRun
from otel_ml._record.session import Options, Session, has_closed, live_sessions
from otel_ml._record.steps import StepCounter
from otel_ml._ship.follower import describe_followers, followers_from


class Ticket(TypedDict):
    """Plain data, as it may be saved with a model and must load in any later release.

    The sender ships for it, so it holds the destinations' names and none of their secrets.
    """

    options: dict[str, Any]
    folder: str  # The sender's journal.
    subject: tuple[str, str, int]
    info: dict[str, Any]
    start_ns: int
    last_step: int | None
    stop_reason: str | None
    ended: bool
    followers: list[tuple[str, tuple[Signal, ...], bool]]


_SENT_OPTIONS = ("experiment", "close_timeout_s", "queue_size", "max_disk_mb")


def issue(session: Session, run: ActiveRun) -> Ticket:
    session.mark_close_for_workers()
    options = {name: getattr(session.options, name) for name in _SENT_OPTIONS}
    options.update(directory=str(session.options.directory), trace_id=session.writer.trace_id)
    return Ticket(
        options=options,
        folder=str(session.folder),
        subject=(run.subject.trial, run.subject.run, run.subject.rank),
        info=run.info.changed(params={}, from_child=True).body(),
        start_ns=run.start_ns,
        last_step=run.steps.last_step,
        stop_reason=run.stop_reason,
        ended=run.ended or session.writer.state in ("closed", "disabled"),
        followers=describe_followers(session.takers),
    )


_MAX_KEPT = 16
_sessions: dict[tuple[Path, bool], Session] = {}
_steps: dict[RunKey, StepCounter] = {}
_lock = threading.Lock()


def redeem(ticket: Ticket) -> tuple[Session, ActiveRun]:
    """Starts no thread and writes nothing, since a context may be no more than part of a model."""
    subject, info = RunKey(*ticket["subject"]), RunInfo.from_body(ticket["info"])
    folder, last_step = Path(ticket["folder"]), ticket["last_step"]
    ended = ticket["ended"] or has_closed(folder) or _is_over(subject, info)
    with _lock:
        if len(_sessions) > _MAX_KEPT:
            for key in [key for key, kept in _sessions.items() if kept.writer.state == "closed"]:
                del _sessions[key]
        if (session := _sessions.get((folder, ended))) is None:
            options = {**ticket["options"], "directory": Path(ticket["options"]["directory"])}
            session = _sessions[folder, ended] = Session(Options(**options), parent_folder=folder)
            session.takers += followers_from(ticket["followers"])
            if ended:
                session.writer.shut()
        steps = _steps.get(subject)
        if steps is None or _is_lower(steps.last_step, last_step):
            steps = _steps[subject] = StepCounter(last_step)
    run = ActiveRun(
        session.writer,
        subject,
        info,
        start_ns=ticket["start_ns"],
        parent_id=None,
        span_name="trial",
        release=lambda: False,  # Only the sender ends the trial.
    )
    run.steps, run.stop_reason = steps, ticket["stop_reason"]
    return session, run


def _is_over(subject: RunKey, info: RunInfo) -> bool:
    """A context that is loaded from a file later on must not add to the trial that saved it."""
    is_alive = process.is_alive(info.process)
    if is_alive and info.process["pid"] == os.getpid():
        return not any(session.writer.is_open(subject) for session in live_sessions())
    return is_alive is False


def _is_lower(step: int | None, other: int | None) -> bool:
    return other is not None and (step is None or step < other)


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
