"""Follows a run that may turn out to be no rank, so that it samples only while no other does."""

import dataclasses
import os
import threading
from collections.abc import Callable

from otel_ml._api.opening import OpenTrial

LOOK_S = 0.2


class Standby:
    """`is_alone` and `each_look` are called from its thread, which ends if that says False."""

    def __init__(
        self,
        trial: OpenTrial,
        interval_s: float,
        is_alone: Callable[[], bool],
        each_look: Callable[[], bool] = lambda: True,
    ) -> None:
        self._trial, self._interval_s = trial, interval_s
        self._is_alone, self._each_look = is_alone, each_look
        self._visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._stopped, self._changing = threading.Event(), threading.Lock()
        threading.Thread(target=self._run, name="otel_ml-standby", daemon=True).start()

    def stop(self) -> None:
        with self._changing:
            self._stopped.set()

    def _run(self) -> None:
        trial = self._trial
        while not self._stopped.wait(LOOK_S) and not trial.run.ended:
            with trial.session.health.guard("Following the job's processes"):
                self._match_samples()
                if not self._each_look():
                    return

    def _match_samples(self) -> None:
        """A script may set CUDA_VISIBLE_DEVICES, and the sampler then starts again."""
        interval_s = self._interval_s if self._is_alone() else 0
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        with self._changing:
            options = self._trial.session.options
            is_same = (interval_s, visible) == (options.sample_interval_s, self._visible)
            if not (is_same or self._stopped.is_set()):
                self._visible = visible
                self._trial.wiring.change(
                    dataclasses.replace(options, sample_interval_s=interval_s)
                )
