"""Set-up: strict, so that the loop can be forgiving."""

import collections
import dataclasses
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from otel_ml._api import unattended
from otel_ml._api.context import MetricsContext, Shared
from otel_ml._api.wiring import open_session
from otel_ml._base import capture as captures
from otel_ml._base import settings
from otel_ml._collect import launch
from otel_ml._model.params import check_name, check_params, encodable
from otel_ml._model.run_info import RunInfo
from otel_ml._ray import worker as ray_worker
from otel_ml._record import exits, last_start
from otel_ml._record.session import Options, Session

if TYPE_CHECKING:
    from otel_ml._alarms.language.rules import Alarm
    from otel_ml._checkpoints.manager import CheckpointManager
    from otel_ml._checkpoints.store import Checkpoints

FIRST_WRITE_S = 2.0

_unnamed_trials: collections.Counter[str] = collections.Counter()


def init(
    experiment: str | None = None,
    trial: str | None = None,
    params: Any = None,
    *,
    directory: str | os.PathLike[str] | None = None,
    send_to: Any = None,
    alarms: "Sequence[Alarm] | Alarm | str | os.PathLike[str] | None" = None,
    checkpoints: "Checkpoints | str | os.PathLike[str] | None" = None,
    modes: Mapping[str, Literal["min", "max"]] | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    sample_interval_s: float | None = None,
    close_timeout_s: float | None = None,
    queue_size: int | None = None,
    max_disk_mb: float | None = None,
    strict: bool | None = None,
    handle_sigterm: bool | None = None,
    capture: Sequence[str] | str | bool | None = None,
) -> MetricsContext:
    """Start a trial, or a new attempt of it. Raises ConfigError; afterwards nothing is raised.

    An argument that is left out is read from OTEL_ML_<ARGUMENT>. `docs/reference.md` has each
    one's meaning and default. The context closes at the end of `with`, or else at exit.
    """
    job, number, setting = launch.detect(), settings.number, settings.setting
    ray = (ray_worker.membership() if "ray" in sys.modules else None) or ray_worker.Membership()
    if ray.info.is_worker and experiment not in (None, ray.experiment):
        ray = ray_worker.Membership()
    elif ray.info.is_worker:
        # A worker inherits the driver's OTEL_ML_* variables, and the driver has acted on them.
        experiment, trial = ray.experiment, _first(trial, ray.trial)
        directory, alarms = _first(directory, ray.directory), _first(alarms, ())
    experiment = _first(setting("experiment", experiment), ray.experiment, "default")
    trial = _first(setting("trial", trial), ray.trial)
    if ray.experiment not in (None, experiment) or ray.trial not in (None, trial):
        ray = dataclasses.replace(ray, info=RunInfo(), trace_id=None, parent_id=None)
    on_node = {"local_rank": job.local_rank, "local_world_size": job.local_world_size}
    options = Options(
        experiment=check_name("experiment", experiment),
        directory=settings.directory(_first(setting("directory", directory), ray.directory)),
        send_to=settings.send_to(_first(send_to, ray.send_to)),
        close_timeout_s=number("close_timeout_s", close_timeout_s, Options.close_timeout_s),
        queue_size=number("queue_size", queue_size, Options.queue_size, least=1),
        max_disk_mb=number("max_disk_mb", max_disk_mb, Options.max_disk_mb, least=0.01),
        trace_id=ray.trace_id,
        capture=captures.choose(_first(capture, ray.capture), captures.UNOBTRUSIVE),
        sample_interval_s=number("sample_interval_s", sample_interval_s, 2.0),
        sampler=on_node | ray.sampler,
        checkpoints=setting("checkpoints", checkpoints),
        alarms=setting("alarms", alarms),
    )
    name = _default_trial(job.job) if trial is None else check_name("trial", trial)
    inherited = RunInfo(
        launch=job.key,
        world_size=number("world_size", world_size, ray.world_size or job.world_size, least=1),
        modes={encodable(str(k)): mode for k, mode in settings.modes(modes).items()},
    )
    info = ray.info.changed(
        launch=ray.info.launch or inherited.launch,
        world_size=inherited.world_size,
        modes=inherited.modes,
        params=check_params(settings.mapping("params", params)),
        unnamed=trial is None,
    )
    rank = number("rank", rank, _first(ray.rank, job.rank), below=2**63)
    strict = settings.flag("strict", strict)
    handle_sigterm = settings.flag("handle_sigterm", handle_sigterm)

    identity = unattended.Identity(options.directory, options.experiment, trial, rank)
    unattended.close_replaced(identity)
    session = open_session(options)
    shared = Shared(session, inherited, strict, _checkpoint_manager(session))
    try:
        if handle_sigterm:
            shared.undo.append(exits.on_sigterm(lambda: _note_sigterm(session)))
    except BaseException:
        session.close(0)
        raise
    if trial is None and job.guessed and rank == 0:
        session.health.warn(
            "trial",
            "The launcher gives no job id, so every job with this MASTER_ADDR and MASTER_PORT is "
            f"recorded as an attempt of trial {name!r}. Set `trial` or OTEL_ML_TRIAL.",
        )
    may_exist = trial is not None or job.job is not None
    keeps_last_start = may_exist and rank == 0 and not info.is_worker and session.is_open
    before = last_start.read(session.folder.parent, name) if keeps_last_start else None
    run = session.writer.start_run(
        name,
        info.changed(follows=before.run if before else None),
        rank=rank,
        parent_id=ray.parent_id,
        span_name="worker" if info.is_worker else "trial",
    )
    if keeps_last_start:
        last_start.write(session.folder.parent, run.subject, info.params, before)
    context = MetricsContext(shared, run, root=True)
    close = context._close_unattended
    context._unattended = unattended.Unattended(identity, lambda: session.writer.reported, close)
    shared.undo.append(exits.call_at_exit(close))
    # The next call may keep the GIL for hours, and with it the recorder from running.
    session.wait_for_disk(FIRST_WRITE_S)
    session.collect(run.subject)
    return context


def _first(*choices: Any) -> Any:
    return next((choice for choice in choices if choice is not None), None)


def _checkpoint_manager(session: Session) -> "CheckpointManager | None":
    if session.options.checkpoints is None:
        return None
    from otel_ml._checkpoints.manager import CheckpointManager

    return next(one for one in session.extensions if isinstance(one, CheckpointManager))


def _default_trial(job: str | None) -> str:
    if job is None:
        return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"
    # Ranks make the same calls in the same order, so they agree on the count.
    _unnamed_trials[job] += 1
    return job if _unnamed_trials[job] == 1 else f"{job}-{_unnamed_trials[job]}"


def _note_sigterm(session: Session) -> None:
    for run in session.writer.runs:
        run.stop_reason = "SIGTERM"
