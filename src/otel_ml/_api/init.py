"""Set-up: strict, so that the loop can be forgiving."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from otel_ml._api.context import MetricsContext
from otel_ml._api.opening import OpenTrial
from otel_ml._api.request import resolve
from otel_ml._ray import worker as ray_worker

if TYPE_CHECKING:
    from otel_ml._alarms.language.rules import Alarm
    from otel_ml._checkpoints.store import Checkpoints

# Set in each process under `otel-ml run`, which may have a trial open already.
under_run: list[Callable[[Mapping[str, Any]], MetricsContext]] = []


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
    traceparent: str | bool | None = None,
    tags: Sequence[str] | str | None = None,
    notes: str | None = None,
) -> MetricsContext:
    """Start a trial, or a new attempt of it. Raises ConfigError; afterwards nothing is raised.

    An argument that is left out is read from OTEL_ML_<ARGUMENT>. `docs/reference/recording.md` has
    each one's meaning and default. The context closes at the end of `with`, or else at exit.
    """
    arguments = dict(locals())
    if under_run and not ray_worker.is_worker():
        return under_run[0](arguments)
    return OpenTrial(resolve(arguments, is_init=True)).context
