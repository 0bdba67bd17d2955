"""What both callbacks are told, checked where the user wrote it."""

import os
from typing import Any

from otel_ml._base import capture as captures
from otel_ml._base import settings
from otel_ml._base.errors import ConfigError
from otel_ml._destinations import registry
from otel_ml._destinations.latest import LatestValues
from otel_ml._model.labels import check_notes, check_tags
from otel_ml._model.params import check_name
from otel_ml._ray.settings import Settings

__all__ = ["Settings", "check"]  # Saved Tune experiments look for Settings here.


def check(
    experiment: str | None,
    directory: str | os.PathLike[str] | None,
    send_to: Any,
    alarms: Any,
    sample_interval_s: float | None,
    status_interval_s: float | None,
    close_timeout_s: float | None,
    max_disk_mb: float | None,
    capture: Any,
) -> Settings:
    """An argument that is left out is read from its OTEL_ML_* variable. Raises ConfigError."""
    experiment = settings.setting("experiment", experiment)
    directory = settings.setting("directory", directory)
    targets = settings.send_to(None if isinstance(send_to, tuple) and not send_to else send_to)
    if any(str(target).startswith("katib://") for target in targets):
        raise ConfigError("katib:// reports one trial. Give it to otel_ml.init(), not to Ray.")
    for destination in registry.open_all(targets, LatestValues(), for_job=True):
        destination.close()
    if alarms := settings.setting("alarms", alarms):
        from otel_ml._alarms.language import rules

        alarms = rules.gather(alarms)
    has_chosen = settings.setting("capture", capture) is not None
    return Settings(
        None if experiment is None else check_name("experiment", experiment),
        None if directory is None else settings.directory(directory),
        targets,
        alarms or [],
        settings.number("sample_interval_s", sample_interval_s, 5.0),
        settings.number("status_interval_s", status_interval_s, 30.0),
        settings.number("close_timeout_s", close_timeout_s, 30.0),
        settings.number("max_disk_mb", max_disk_mb, 100_000.0, least=0.01),
        captures.choose(capture, captures.UNOBTRUSIVE) if has_chosen else None,
        settings.compact_interval_s(),
        check_tags(settings.tags(None)),
        check_notes(settings.setting("notes", None)),
    )
