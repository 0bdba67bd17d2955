"""The Ray Tune callback."""

import collections
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from ray import tune

from otel_ml._api.wiring import open_session
from otel_ml._base.errors import ConfigError
from otel_ml._base.health import Health
from otel_ml._ray import internals, results
from otel_ml._ray.driver import Driver
from otel_ml._ray.tune_trial import TrialLife
from otel_ml.integrations.ray import _capture, _options

# A trial that an alarm stops has this long to report once more, and so to end in good order.
GRACE_S = 15.0


class TuneCallback(tune.Callback):  # type: ignore[misc]
    """Records a Tune experiment: results, attempts, checkpoints, nodes and the cluster.

    Raises ConfigError when it is made, or for alarms before the first trial; nothing afterwards.
    An argument that is left out is read from OTEL_ML_<ARGUMENT>. See `docs/guides/ray.md`.
    """

    def __init__(
        self,
        experiment: str | None = None,
        directory: str | os.PathLike[str] | None = None,
        send_to: Any = (),
        *,
        alarms: Any = None,
        sample_interval_s: float | None = None,
        status_interval_s: float | None = None,
        close_timeout_s: float | None = None,
        max_disk_mb: float | None = None,
        capture: Sequence[str] | str | bool | None = None,
    ) -> None:
        limits = (sample_interval_s, status_interval_s, close_timeout_s, max_disk_mb)
        self._settings = _options.check(experiment, directory, send_to, alarms, *limits, capture)
        self._sweep: _Sweep | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sweep": None}

    def setup(self, *args: Any, **info: Any) -> None:
        self._do(_Sweep.close)  # A `fit()` that was interrupted twice has no end hook.
        self._sweep = _Sweep(self._settings)
        try:
            self._sweep.set_up()
        except Exception as error:
            if isinstance(error, ConfigError) and self._settings.alarms:
                raise
            self._sweep.give_up(error)

    def on_step_end(self, iteration: int, trials: Sequence[Any], **info: Any) -> None:
        self._do(_Sweep.poll, trials)

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._tell(trial, TrialLife.start)
        self._do(_Sweep.start_capture, trial)

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        self._do(_Sweep.result, trial, result)

    def on_checkpoint(
        self, iteration: int, trials: Any, trial: Any, checkpoint: Any, **info: Any
    ) -> None:
        self._tell(trial, lambda life: life.checkpoint(checkpoint))

    def on_trial_save(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._tell(trial, TrialLife.saved)

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._tell(trial, lambda life: life.fail(final=False))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._tell(trial, lambda life: life.fail(final=True))

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._tell(trial, TrialLife.complete)

    def on_experiment_end(self, trials: Any, **info: Any) -> None:
        self._do(_Sweep.close)
        self._sweep = None

    def _tell(self, trial: Any, action: Callable[[TrialLife], None]) -> None:
        self._do(_Sweep.tell, trial, action)

    def _do(self, action: Callable[..., None], *args: Any) -> None:
        if (sweep := self._sweep) is not None and not sweep.broken:
            with sweep.health.guard("The Tune callback"):
                action(sweep, *args)


class _Sweep:
    """One `fit()`. Holds only the trials that have not ended. It is also the alarms' controls."""

    def __init__(self, settings: _options.Settings) -> None:
        self.health, self.broken = Health(), False
        self._settings = settings
        self._driver: Driver | None = None
        self._lives: dict[str, TrialLife] = {}
        self._seen = 0
        self._stops: collections.deque[tuple[str | None, str]] = collections.deque()
        self._stop_by: dict[str, float] = {}
        self._stop_all: str | None = None

    def set_up(self) -> None:
        self._tune = internals.TuneRun()
        if self._tune.storage:
            self._open(self._tune.storage)

    def give_up(self, error: Exception) -> None:
        self.broken = True
        self.health.fail("ray:setup", f"This experiment is not recorded: {error}", bug=error)

    def stop_trial(self, trial: str, reason: str) -> None:
        self._stops.append((trial, reason))

    def stop_experiment(self, reason: str) -> None:
        self._stops.append((None, reason))

    def tell(self, trial: Any, action: Callable[[TrialLife], None]) -> None:
        if (life := self._life(trial)) is None:
            return
        try:
            action(life)
        finally:
            if life.ended:
                self._lives.pop(trial.trial_id, None)
                self._stop_by.pop(trial.trial_id, None)

    def start_capture(self, trial: Any) -> None:
        if self._settings.capture:
            internals.in_trainable(trial, _capture.start)

    def result(self, trial: Any, result: dict[str, Any]) -> None:
        if life := self._life(trial):
            life.result(result)
            if result.get("done"):
                life.cut_short = self._tune.cut_short(trial, result)

    def poll(self, trials: Sequence[Any]) -> None:
        if len(trials) != self._seen:
            self._seen = len(trials)
            for trial in (trial for trial in trials if not trial.is_finished()):
                self._life(trial)
        for life in list(self._lives.values()):
            if life.trial.status != "RUNNING" or life.unsettled:
                with self.health.guard("Following a trial"):
                    self.tell(life.trial, TrialLife.poll)
        if self._stops or self._stop_by or self._stop_all:
            self._carry_out_stops()

    def close(self) -> None:
        if self._driver:
            self._driver.close()

    def _open(self, storage: internals.RayStorage) -> None:
        self._driver = Driver(
            self._settings, storage, controls=self, open_session=open_session, is_users_script=True
        )
        self._driver.at_close.append(self._end_trials)
        self._driver.at_poll.append(self._sample_checkpoint_ages)
        self._driver.count_trials = lambda: len(self._lives)
        self.health = self._driver.writer.health

    def _life(self, trial: Any) -> TrialLife | None:
        if (life := self._lives.get(trial.trial_id)) is not None:
            return life
        if self._driver is None and not self.broken:
            try:
                self._open(internals.storage_of(trial.storage))
            except Exception as error:
                self.give_up(error)
        if self._driver is not None:
            life = self._lives[trial.trial_id] = TrialLife(self._driver, trial, self._tune.modes)
        return life

    def _carry_out_stops(self) -> None:
        while self._stops:
            name, reason = self._stops.popleft()
            if name is None:
                self._stop_all = reason
                self._tune.stop_experiment()
            elif name in self._lives:
                self._ask_to_stop(self._lives[name], reason)
        for life in self._lives.values() if self._stop_all else ():
            self._ask_to_stop(life, str(self._stop_all))
        for name, by in list(self._stop_by.items()):
            if time.monotonic() >= by:
                del self._stop_by[name]
                self._tune.stop_now(self._lives[name].trial)

    def _ask_to_stop(self, life: TrialLife, reason: str) -> None:
        if life.stop_reason is None:
            life.stop_reason = reason
            # A new dict: trials share the one that the user gave.
            life.trial.stopping_criterion = {"training_iteration": 0}
            self._stop_by[life.trial.trial_id] = time.monotonic() + GRACE_S

    def _sample_checkpoint_ages(self) -> None:
        for life in list(self._lives.values()):
            if run := life.run:
                life.checkpoints.sample_age(run)

    def _end_trials(self) -> None:
        error = sys.exc_info()[1]
        culprit = internals.trial_that_raised(error)
        lives, self._lives = self._lives, {}
        for life in lives.values():
            if life.trial is culprit:
                life.fail(results.parse_error(str(error)), final=True)
            elif life.trial.status == "ERROR":
                life.fail(final=True)
            else:
                life.end("stopped", life.stop_reason or "the experiment was interrupted")
