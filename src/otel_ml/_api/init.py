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
    """Start recording a trial (one training run), and return the context to report to.

    >>> with otel_ml.init(experiment="resnet", params={"lr": 3e-4}) as ctx:
    ...     ctx.report({"loss": 0.5}, step=0)

    The context closes at the end of `with`, or else at exit. A bad argument raises ConfigError.
    After that, a telemetry fault is logged and counted, and raised only under `strict`.
    An argument that is left out is read from OTEL_ML_<ARGUMENT>, or else has the default below.

    Args:
        experiment: The group that the trial belongs to. Default: "default".
        trial: Its name. Using a name again adds an attempt to that trial. Default: the launcher's
            job id, or the time and a random suffix.
        params: Hyperparameters, as a dict or a config object.
        directory: The folder to record into. Default: "otel-ml-data".
        send_to: One or more destinations, such as "s3://bucket/runs" or "http://localhost:4318".
            Default: OTEL_EXPORTER_OTLP_ENDPOINT, if it is set.
        alarms: One or more `Alarm`s, or the path of a TOML file of rules.
        checkpoints: Where `ctx.checkpoint` saves: a `Checkpoints`, a folder or an s3:// address.
        modes: Whether a metric is best at its "min" or its "max". Default: known from its name.
        rank: The rank of this process. Default: from the launcher, or else 0.
        world_size: The number of ranks. Default: from the launcher, or else 1.
        sample_interval_s: Time between GPU and host readings, or 0 for none. Default: 2.
        close_timeout_s: How long `close` may take to write and send what is left. Default: 10.
        queue_size: How many values may wait in memory to be written. Default: 2,000,000.
        max_disk_mb: Disk space for this process's records. Default: 10,000.
        strict: Make `flush` and `close` raise TelemetryError if anything failed or was dropped.
        handle_sigterm: On SIGTERM, set `should_stop`, then call your handler or raise SystemExit.
        capture: What to record automatically, as in "default,console". Default: stacks, gc and
            provenance. The others are diff, console, exits, phases and trackers.
        traceparent: A W3C header of the trace to join, or False to start a new one. Default:
            OTel's current span, or else TRACEPARENT.
        tags: One or more tags for the trial.
        notes: Free text to store with the trial.

    `docs/reference/recording.md` has the details.
    """
    arguments = dict(locals())
    if under_run and not ray_worker.is_worker():
        return under_run[0](arguments)
    return OpenTrial(resolve(arguments, is_init=True)).context
