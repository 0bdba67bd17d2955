"""MLflow. Its functions and `MlflowClient` all end in one call of `TrackingServiceClient`."""

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from otel_ml._hooks.trackers import copier
from otel_ml._hooks.trackers.calls import TrackerHooks
from otel_ml._hooks.trackers.curves import Logged
from otel_ml._hooks.trackers.source import TrackerRun
from otel_ml._model.params import clean, from_text

_NAME_TAG = "mlflow.runName"
_NOTES_TAG = "mlflow.note.content"
_DELETED = object()

_hooks = TrackerHooks("What is logged to MLflow")
# MLflow's samples of the machine have steps of their own, and go on while training hangs.
_is_sampling: ContextVar[bool | None] = ContextVar("otel_ml.mlflow", default=False)
# All by id. Asking MLflow for a name would be a request to its server.
_sources: dict[str, TrackerRun] = {}
_run_names: dict[str, tuple[str, str]] = {}  # With the id of its experiment.
_experiment_names: dict[str, str] = {}
_tags: dict[str, dict[str, str]] = {}


def install() -> None:
    _hooks.when_imported("mlflow.tracking._tracking_service.client", _install)
    _hooks.when_imported("mlflow.system_metrics.system_metrics_monitor", _install_in_monitor)


def _install(module: Any) -> None:
    after = functools.partial(_hooks.after, module.TrackingServiceClient)
    after("log_metric", _on_metric)
    after("log_param", _on_param)
    after("log_batch", _on_batch)
    after("set_tag", _on_tag)
    after("delete_tag", _on_tag)
    after("update_run", _on_update)
    after("set_terminated", _on_end)
    after("create_run", _on_start)
    after("get_run", _on_run)
    after("create_experiment", _on_new_experiment)
    after("get_experiment", _on_experiment)
    after("get_experiment_by_name", _on_experiment)
    if run := _active_run():  # It began before the hooks were there.
        _on_start(run)


def _install_in_monitor(module: Any) -> None:
    for method in ("publish_metrics", "finish"):
        _hooks.during(module.SystemMetricsMonitor, method, _is_sampling, lambda *_, **__: True)


def _active_run() -> Any:
    find = getattr(sys.modules.get("mlflow.tracking.fluent"), "active_run", None)
    return find() if find else None


def _on_metric(
    _: Any,
    client: Any,
    /,
    run_id: str,
    key: str,
    value: Any,
    timestamp: Any = None,
    step: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    _copy_metrics(run_id, {key: value}, step, timestamp)


def _on_param(
    _: Any, client: Any, /, run_id: str, key: str, value: Any, *args: Any, **kwargs: Any
) -> None:
    copier.copy_config(_source_of(run_id), {key: from_text(str(value))})


def _on_batch(
    _: Any,
    client: Any,
    /,
    run_id: str,
    metrics: Iterable[Any] = (),
    params: Iterable[Any] = (),
    tags: Iterable[Any] = (),
    *args: Any,
    **kwargs: Any,
) -> None:
    for tag in tags:
        _on_tag(None, client, run_id, tag.key, tag.value)
    if config := {param.key: from_text(str(param.value)) for param in params}:
        copier.copy_config(_source_of(run_id), config)
    for (step, time_ms), some in itertools.groupby(metrics, lambda one: (one.step, one.timestamp)):
        values: dict[str, Any] = {}
        for metric in some:
            # The very same value comes once for each model that it is about.
            if values.get(metric.key, metric.value) is not metric.value:
                _copy_metrics(run_id, values, step, time_ms)
                values = {}
            values[metric.key] = metric.value
        _copy_metrics(run_id, values, step, time_ms)


def _on_tag(
    _: Any, client: Any, /, run_id: str, key: str, value: Any = _DELETED, *args: Any, **kwargs: Any
) -> None:
    if key == _NAME_TAG and value is not _DELETED:
        _rename(run_id, str(value))
    elif _is_the_users(key):
        tags = _tags.setdefault(run_id, {})
        if value is _DELETED:
            tags.pop(key, None)
        else:
            tags[key] = str(value)
        _copy_tags(run_id)


def _is_the_users(key: str) -> bool:
    return key == _NOTES_TAG or not str(key).startswith("mlflow.")


def _copy_tags(run_id: str) -> None:
    _set_labels(run_id, source := _source_of(run_id))
    copier.copy_config(source, {})


def _set_labels(run_id: str, source: TrackerRun) -> None:
    tags = clean(_tags.get(run_id, {}))
    source.notes = tags.pop(_NOTES_TAG, None)
    source.tags = [f"{key}={value}" if value else key for key, value in tags.items()]


def _on_update(
    _: Any, client: Any, /, run_id: str, status: Any = None, name: Any = None, **kwargs: Any
) -> None:
    if name:
        _rename(run_id, str(name))


def _on_run(run: Any, /, *args: Any, **kwargs: Any) -> None:
    """The script may only be looking at this run, so nothing is copied yet."""
    _run_names[run.info.run_id] = (run.info.run_name, run.info.experiment_id)
    if run.info.run_id not in _sources:  # Otherwise a tag that was set may be on its way.
        _tags[run.info.run_id] = {k: v for k, v in run.data.tags.items() if _is_the_users(k)}


def _on_start(run: Any, /, *args: Any, **kwargs: Any) -> None:
    _on_run(run)
    if _tags.get(run.info.run_id):
        _copy_tags(run.info.run_id)


def _on_end(_: Any, client: Any, /, run_id: str, *args: Any, **kwargs: Any) -> None:
    copier.hurry(_sources.get(run_id))


def _on_new_experiment(
    experiment_id: str, client: Any, /, name: str, *args: Any, **kwargs: Any
) -> None:
    _experiment_names[experiment_id] = name


def _on_experiment(experiment: Any, /, *args: Any, **kwargs: Any) -> None:
    if experiment is not None:
        _experiment_names[experiment.experiment_id] = experiment.name


def _source_of(run_id: str) -> TrackerRun:
    if (source := _sources.get(run_id)) is None:
        source = _sources[run_id] = TrackerRun("MLflow", str(run_id)[:8])
        _set_names(run_id, source)
        _set_labels(run_id, source)
    return source


def _rename(run_id: str, name: str) -> None:
    _run_names[run_id] = (name, _run_names.get(run_id, ("", ""))[1])
    if source := _sources.get(run_id):
        _set_names(run_id, source)
        copier.copy_config(source, {})


def _set_names(run_id: str, source: TrackerRun) -> None:
    name, experiment_id = _run_names.get(run_id, ("", ""))
    names = {"mlflow_run": name, "mlflow_experiment": _experiment_names.get(experiment_id)}
    source.names = clean({key: value for key, value in names.items() if value})
    source.label = source.names.get("mlflow_run", source.label)


def _copy_metrics(run_id: str, values: dict[str, Any], step: Any, time_ms: Any) -> None:
    if _is_sampling.get():
        return
    try:
        whole_step, time_ns = math.floor(step or 0), int(time_ms or 0) * 1_000_000
    except (TypeError, ValueError, OverflowError):
        return  # An asynchronous call is refused only later.
    for name, value in values.items():
        if isinstance(value, str):  # MLflow reads a number from text.
            with contextlib.suppress(ValueError):
                values[name] = float(value)
    source = _source_of(run_id)
    copier.copy_values(Logged(source, values, whole_step, time_ns, step_is_made_up=not step))
