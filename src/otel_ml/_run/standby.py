"""Follows a run that may turn out to be no rank, so that it samples only while no other does."""

import dataclasses
import sys
import threading
from collections.abc import Callable

from otel_ml._api.opening import OpenTrial

LOOK_S = 1.0


class Standby:
    """`is_alone` and `on_training` are called from its thread."""

    def __init__(
        self,
        trial: OpenTrial,
        interval_s: float,
        is_alone: Callable[[], bool],
        on_training: Callable[[], None] = lambda: None,
    ) -> None:
        self._trial, self._interval_s = trial, interval_s
        self._is_alone, self._on_training = is_alone, on_training
        self._stopped, self._looking = threading.Event(), threading.Lock()
        threading.Thread(target=self._run, name="otel_ml-standby", daemon=True).start()

    def stop(self) -> None:
        with self._looking:
            self._stopped.set()

    def _run(self) -> None:
        session = self._trial.session
        while not self._stopped.wait(LOOK_S) and session.is_open:
            with self._looking, session.health.guard("Following the job's processes"):
                if not self._stopped.is_set():
                    interval_s = self._interval_s if self._is_alone() else 0
                    # This also notices a script that has set CUDA_VISIBLE_DEVICES.
                    options = dataclasses.replace(session.options, sample_interval_s=interval_s)
                    self._trial.wiring.change(options)
            if _jax_computes():
                self._on_training()


def _jax_computes() -> bool:
    """JAX has no optimizer to hook."""
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))
