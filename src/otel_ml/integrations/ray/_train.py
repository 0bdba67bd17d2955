"""The Ray Train callback. It runs in Train's controller actor, not in the driver."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray

from otel_ml._api.wiring import open_session
from otel_ml._base.health import Health
from otel_ml._model.life_cycle import Ending
from otel_ml._model.params import check_name, clean, describe_error
from otel_ml._model.records import RunKey
from otel_ml._model.run_info import RunInfo
from otel_ml._ray import internals, results, storage
from otel_ml._ray import worker as ray_worker
from otel_ml._ray.driver import Driver
from otel_ml._record.intake import new_span_id
from otel_ml._record.run import ActiveRun
from otel_ml._record.session import Options
from otel_ml.integrations.ray import _capture, _options

# How long a worker group's start may be held up while its workers begin to capture.
CAPTURE_START_S = 30.0


class TrainCallback(*internals.train_hooks()):  # type: ignore[misc]
    """Records a Train run as one trial: each rank's reports, failures, checkpoints and the cluster.

    Takes the arguments of TuneCallback, and `trial`. Made inside a Tune trial that is being
    recorded, it joins the run's workers to that trial instead. See `docs/guides/ray.md`.
    """

    def __init__(
        self,
        experiment: str | None = None,
        directory: str | os.PathLike[str] | None = None,
        send_to: Any = (),
        *,
        trial: str | None = None,
        alarms: Any = None,
        sample_interval_s: float | None = None,
        status_interval_s: float | None = None,
        close_timeout_s: float | None = None,
        max_disk_mb: float | None = None,
        capture: Sequence[str] | str | bool | None = None,
    ) -> None:
        self._trial = None if trial is None else check_name("trial", trial)
        self._job: _Job | None = None
        self._health = Health()
        self._settings: _options.Settings | dict[str, Any] | None = ray_worker.plan_of_trial()
        if self._settings is None:
            limits = (sample_interval_s, status_interval_s, close_timeout_s, max_disk_mb)
            self._settings = _options.check(
                experiment, directory, send_to, alarms, *limits, capture
            )
        else:
            ray_worker.close_held()  # This process only waits, and Train's workers are the ranks.

    def __getstate__(self) -> dict[str, Any]:
        # Train also sends its callbacks to each worker, when this one is already at work.
        return {**vars(self), "_job": None, "_health": Health()}

    def after_controller_start(self, train_run_context: Any) -> None:
        with self._health.guard("Setting up the Train callback"):
            self._job = _Job(self._settings, self._trial, train_run_context)
            self._health = self._job.writer.health

    def after_worker_group_start(self, worker_group: Any) -> None:
        self._do(_Job.start, worker_group)

    def after_report(self, training_report: Any, metrics: Sequence[Mapping[str, Any]]) -> None:
        self._do(_Job.report, metrics, training_report.checkpoint)

    def after_worker_group_poll_status(self, worker_group_status: Any) -> None:
        self._do(_Job.polled, worker_group_status)

    def before_worker_group_shutdown(self, worker_group: Any) -> None:
        self._do(_Job.end_attempt)

    def after_controller_finish(self, result: Any) -> None:
        self._do(_Job.finish, result.error)

    def before_controller_abort(self) -> None:
        self._do(_Job.close)

    def _do(self, action: Callable[..., None], *args: Any) -> None:
        if self._job:
            with self._health.guard("The Train callback"):
                action(self._job, *args)


class _Job:
    """One `fit()`. It is also the alarms' controls."""

    def __init__(self, settings: Any, trial: str | None, context: Any) -> None:
        self._storage = internals.train_storage(context)
        self._driver: Driver | None = None
        self._runs: dict[int, ActiveRun] = {}
        self._group: Any = None
        self._host: dict[str, Any] = {}  # The plan of the Tune trial that this run is part of.
        if isinstance(settings, dict):
            self._captures = bool(settings.get("capture"))
            self._host, spool = settings, ray_worker.own_spool(settings["session"])
            options = Options(settings["experiment"], spool, trace_id=settings["trace_id"])
            self._session = open_session(options)
        else:
            self._captures = bool(settings.capture)
            self._driver = Driver(settings, self._storage, controls=self, open_session=open_session)
            self._driver.at_close.append(self._end_trial)
            self._driver.at_poll.append(self._sample_checkpoint_age)
            self._session = self._driver.session
        self.writer = self._session.writer
        self._subject = RunKey(self._host.get("trial") or trial or self._storage.name, "", 0)
        self._span_id = self._host.get("span_id") or new_span_id()
        self._params = clean(context.train_loop_config)
        self._checkpoints = results.RayCheckpoints(self._later)
        self._deletes = bool(context.run_config.checkpoint_config.num_to_keep)
        self._kept: dict[str, int] = {}
        self._latest = internals.train_resumes_from()  # A checkpoint and its step.
        self._step = 0
        self._start_ns = self._queued_ns = time.time_ns()
        self._attempts = 0
        self._stop_reason: str | None = None
        self._ending: tuple[Ending, Mapping[str, str] | None] = ("stopped", None)

    def stop_trial(self, trial: str, reason: str) -> None:
        self.stop_experiment(reason)

    def stop_experiment(self, reason: str) -> None:
        """Train cannot be stopped from a callback: this sets `should_stop` in the workers."""
        self._stop_reason = reason
        if group := self._group:
            internals.on_train_workers(group, ray_worker.ask_to_stop, reason)

    def start(self, group: Any) -> None:
        self.end_attempt()
        self._record_wait()
        self._group, self._attempts = group, self._attempts + 1
        self._step = self._latest[1] if self._latest else 0
        workers = internals.train_workers(group)
        for rank, where in sorted(workers.items()):
            self._runs[rank] = run = self._start_run(rank, len(workers), where)
            if self._driver:
                self._driver.locate(run, where)
        if self._latest:
            self._checkpoints.restored(self._runs[0], *self._latest)
        parents = {str(rank): run.subject.run for rank, run in self._runs.items()}
        if self._driver and self._session.is_open:
            launch = workers[0]["launch"]
            self._driver.publish(trial=self._subject.trial, launch=launch, parents=parents)
        elif self._host:
            internals.put_plan(self._storage.path, {**self._host, "parents": parents})
        if self._captures and self._session.is_open:
            starts = internals.on_train_workers(group, _capture.start)
            ray.wait(starts, num_returns=len(starts), timeout=CAPTURE_START_S)

    def report(self, metrics: Sequence[Mapping[str, Any]], checkpoint: Any) -> None:
        self._step += 1
        values = [results.numbers_in(one) for one in metrics]
        # Inside Tune these reach the trial through TuneReportCallback, at Tune's own steps.
        for rank, run in self._runs.items() if self._driver else ():
            if rank < len(values):
                run.report(values[rank] | results.media_in(metrics[rank]), self._step)
        if checkpoint is not None and (first := self._runs.get(0)):
            self._checkpoints.saved(first, checkpoint, self._step, values[0], time.time_ns())
            self._latest = (checkpoint, self._step)
            if self._deletes:
                self._later(functools.partial(self._find_deleted, first, checkpoint, self._step))

    def polled(self, status: Any) -> None:
        if self._stop_reason:  # Again, for a worker that had not yet called `init`.
            self.stop_experiment(self._stop_reason)
        errors = status.errors
        for rank, error in errors.items():
            if run := self._runs.get(rank):
                run.end("failed", describe_error(error))
        if status.finished and not errors:
            for run in self._runs.values():
                run.end("stopped" if self._stop_reason else "finished", reason=self._stop_reason)

    def end_attempt(self) -> None:
        if (group := self._group) is None:
            return
        self._group, self._queued_ns = None, time.time_ns()
        runs, self._runs = self._runs, {}
        for run in runs.values():
            run.end("stopped", reason="Train ended the worker group")
        # Train kills its workers next.
        flushes = internals.on_train_workers(group, ray_worker.wind_up)
        ray.wait(flushes, num_returns=len(flushes), timeout=ray_worker.LAST_FLUSH_S)

    def finish(self, error: BaseException | None) -> None:
        if error is None:
            self._ending = ("stopped" if self._stop_reason else "finished", None)
        else:
            self._ending = ("failed", describe_error(error))
            if not getattr(error, "worker_failures", None):  # No worker's end has told of it.
                self._start_run(0, 1, {}).end(*self._ending)
        self.close()

    def close(self) -> None:
        self.end_attempt()
        if self._driver:
            self._driver.close()
        else:
            self._session.close()
            internals.put_plan(self._storage.path, None)

    def _start_run(self, rank: int, world_size: int, where: Mapping[str, Any]) -> ActiveRun:
        about = {"storage_path": storage.uri(self._storage.filesystem, self._storage.path)}
        if self._latest:
            about["restored_from"] = storage.uri(self._latest[0].filesystem, self._latest[0].path)
        info = RunInfo(
            params=self._params,
            attributes=clean(about),
            launch=where.get("launch"),
            world_size=world_size,
            host=where.get("host"),
            pid=where.get("pid"),
            purpose="training",
        )
        if self._host:
            info = info.changed(is_worker=True, launch=self._host["launch"], attributes={})
        elif self._driver:
            info = info.changed(**self._driver.labels)
        name = "worker" if self._host else "attempt"
        trial, parent_id = self._subject.trial, self._span_id
        return self.writer.start_run(trial, info, rank=rank, parent_id=parent_id, span_name=name)

    def _find_deleted(self, run: ActiveRun, newest: Any, step: int) -> None:
        """Train has applied `num_to_keep` by now, and says nothing of it."""
        filesystem, paths = newest.filesystem, list(self._kept)
        with contextlib.suppress(OSError):
            for path, info in zip(paths, filesystem.get_file_info(paths), strict=True):
                if info.type.name == "NotFound":
                    self._checkpoints.deleted(run, filesystem, path, self._kept.pop(path))
        self._kept[newest.path] = step

    def _later(self, chore: Callable[[], None]) -> None:
        if self._driver:
            self._driver.later(chore)
        else:
            chore()

    def _sample_checkpoint_age(self) -> None:
        if run := self._runs.get(0):
            self._checkpoints.sample_age(run)

    def _record_wait(self) -> None:
        times = (self._queued_ns, time.time_ns())
        self.writer.span("queued", self._subject, *times, parent_id=self._span_id)

    def _end_trial(self) -> None:
        assert self._driver is not None
        if not self._attempts:
            self._record_wait()
        (status, error), times = self._ending, (self._start_ns, time.time_ns())
        ids: dict[str, Any] = {"span_id": self._span_id, "parent_id": self._driver.span_id}
        about = {"otel_ml.status": status}
        self.writer.span("trial", self._subject, *times, about, error=error, **ids)
