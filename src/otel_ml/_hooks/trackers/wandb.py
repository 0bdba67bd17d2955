"""Weights & Biases.

`wandb.log` is a method that was bound at `wandb.init`, perhaps before our hooks were there. The
private `Run._log` is looked up at each call.
"""

import collections
import sys
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from otel_ml._base import limits
from otel_ml._hooks.trackers import copier
from otel_ml._hooks.trackers.calls import TrackerHooks
from otel_ml._hooks.trackers.curves import Logged
from otel_ml._hooks.trackers.media import GivenMedia
from otel_ml._hooks.trackers.scalars import is_scalar
from otel_ml._hooks.trackers.source import TrackerRun
from otel_ml._hooks.trackers.wandb_media import media_of
from otel_ml._model.nesting import flatten
from otel_ml._model.params import clean
from otel_ml._record.copies import TrackerCopy
from otel_ml._record.steps import whole_step
from otel_ml._record.values import READY
from otel_ml._record.wandb_history import RowCounter, StepMetrics

_OWN_KEYS = ("_step", "_timestamp", "_runtime")
_ABSENT = object()

_hooks = TrackerHooks("What is logged to W&B")
# Of the call of `log` that is under way, as they were before it: W&B changes some that it is given.
_media: ContextVar[dict[str, GivenMedia] | None] = ContextVar("otel_ml.wandb", default=None)
# By the run object, and by its config and its summary, which do not lead back to it.
_followed: "weakref.WeakKeyDictionary[Any, _FollowedRun]" = weakref.WeakKeyDictionary()
# By project and id, so that a run which this process resumes goes on with its curves.
_sources: "weakref.WeakValueDictionary[tuple[str, str], TrackerRun]" = weakref.WeakValueDictionary()


def install() -> None:
    _hooks.when_imported("wandb", _install)


def _install(wandb: Any) -> None:
    run_type = sys.modules["wandb.sdk.wandb_run"].Run
    _hooks.after(run_type, "_on_start", _on_start)
    _hooks.after(run_type, "_log", _on_log)
    _hooks.during(run_type, "_log", _media, _media_in_call)
    for name in ("tags", "notes"):
        _hooks.after_setting(run_type, name, _on_label)
    _hooks.after(run_type, "_define_metric", _on_define_metric)
    _hooks.after(sys.modules["wandb.sdk.wandb_summary"].Summary, "_update", _on_summary)
    _hooks.before(run_type, "_finish", _on_finish)
    for method in ("__setitem__", "__setattr__", "update", "setdefaults"):
        _hooks.after(sys.modules["wandb.sdk.wandb_config"].Config, method, _on_config)

    if disabled_type := getattr(sys.modules.get("wandb.sdk.lib.noop_run"), "NoopRun", None):
        _hooks.after(disabled_type, "__init__", _on_start)
        _hooks.after(disabled_type, "log", _on_log)
        _hooks.during(disabled_type, "log", _media, _media_in_call)
        _hooks.after(disabled_type, "define_metric", _on_define_metric)
        if isinstance(wandb.run, disabled_type):
            wandb.log, wandb.define_metric = wandb.run.log, wandb.run.define_metric
    if isinstance(wandb.run, run_type):
        _follow(wandb.run)


class _FollowedRun:
    def __init__(self, run: Any, *, saw_start: bool) -> None:
        self._settings = settings = run._settings
        key = (settings.project, settings.run_id)
        self.source = _sources.setdefault(key, TrackerRun("W&B", str(settings.run_id)))
        self.rows, self.step_metrics = RowCounter(), StepMetrics(saw_start=saw_start)
        self._is_disabled, self._is_shared = settings._noop, getattr(settings, "_shared", False)
        continues = any(
            getattr(settings, name, None) for name in ("resumed", "resume_from", "fork_from")
        )
        has_history = continues or not saw_start
        self._must_ask_step = has_history and not (self._is_disabled or self._is_shared)
        self._name: object = _ABSENT
        self._config: dict[str, Any] = {}

    def copy_name(self) -> None:
        settings = self._settings
        if (name := settings.run_name) == self._name:
            return
        self._name, names = name, {"wandb_run": name, "wandb_project": settings.project}
        # These stand in for what the script has not named.
        made_up = (None, "", "uncategorized", "dummy", f"dummy-{settings.run_id}")
        self.source.names = clean({k: v for k, v in names.items() if v not in made_up})
        self.source.label = self.source.names.get("wandb_run", self.source.label)
        copier.copy_config(self.source, {})

    def copy_labels(self) -> None:
        self.source.tags = list(self._settings.run_tags or ())
        self.source.notes = self._settings.run_notes
        copier.copy_config(self.source, {})

    def copy_config(self, config: Any) -> None:
        known, self._config = self._config, dict(config.items())
        changes = {k: v for k, v in self._config.items() if known.get(k, _ABSENT) is not v}
        copier.copy_config(self.source, changes)

    def copy_log(self, run: Any, data: Mapping[str, Any], step: Any, commit: bool | None) -> None:
        number = None if step is None else self._read_step(step)
        # W&B may number the rows as they come in from all sides. The script's step says more.
        ignores_step = self._is_shared or sys.modules["wandb"].patched["tensorboard"]
        if (own_row := self._place(run, None if ignores_step else number, commit)) is None:
            return
        values = _values_of(data)
        self.step_metrics.see(own_row, values, self._read_step)
        self._copy(copier.copy_values, values, own_row, number)
        if media := _media.get():
            self._copy(copier.copy_media, media, own_row, number)

    def _copy(
        self,
        copy_logged: Callable[[Logged], TrackerCopy | None],
        values: Mapping[str, Any],
        own_row: int,
        number: int | None,
    ) -> None:
        """Each value at the step where W&B draws it. `number` is the script's `step`."""
        row, step_metrics = own_row if number is None else number, self.step_metrics
        by_metric: dict[str | None, dict[str, Any]] = collections.defaultdict(dict)
        for name, value in values.items():
            by_metric[step_metrics.metric_of(name)][name] = value
        for metric, some in by_metric.items():
            logged = Logged(self.source, some, row, row=(id(self), own_row))
            if metric is None:
                logged.step_is_made_up = number is None
                copy_logged(logged)
                continue
            # A resumed job would seem to start again, if its first values went by the rows.
            steps = (step_metrics.latest(metric), copier.known_step(from_copies=False), row)
            logged.step = next(one for one in steps if one is not None)
            is_open = self.rows.next == own_row
            logged.step_may_change = is_open and not step_metrics.is_in_row(metric)
            if (copy := copy_logged(logged)) and logged.step_may_change:
                step_metrics.await_step(metric, copy)

    def _place(self, run: Any, step: int | None, commit: bool | None) -> int | None:
        if not self._must_ask_step:
            return self.rows.place(step, commit)
        # Only W&B's local service knows where an earlier history ends. It says 0 before any log.
        self._must_ask_step = False
        return self.rows.place_before(run.step, step, commit)

    def _read_step(self, value: Any) -> int | None:
        """None if it is no whole number."""
        step = whole_step(value)
        if step is None and not self._is_disabled and is_scalar(value):
            # It may be on a device. W&B has just read it, so there is nothing left to wait for.
            step = whole_step(value.item()) if hasattr(value, "item") else None
        return step if step is not None and step in limits.STEP_RANGE else None


def _values_of(data: Mapping[str, Any]) -> dict[str, Any]:
    flat = flatten(data)
    # In a nested dict, W&B has by now replaced an image with a dict of its type, width and so on.
    media = tuple(name.removesuffix("_type") for name in flat if name.endswith("/_type"))
    return {k: v for k, v in flat.items() if k not in _OWN_KEYS and not k.startswith(media)}


def _media_in_call(
    run: Any = None, /, data: Any = None, *args: Any, **kwargs: Any
) -> dict[str, GivenMedia]:
    if not isinstance(data, Mapping) or READY.issuperset(map(type, data.values())):
        return {}
    return {name: found for name, value in _values_of(data).items() if (found := media_of(value))}


def _follow(run: Any, *, saw_start: bool = False) -> _FollowedRun:
    if (followed := _followed.get(run)) is None:
        followed = _followed[run] = _FollowedRun(run, saw_start=saw_start)
        _followed[run.config] = followed
        if not isinstance(run.summary, dict):  # A disabled run's is one, and is not followed.
            _followed[run.summary] = followed
        followed.copy_name()
        followed.copy_labels()
        followed.copy_config(run.config)
    return followed


def _on_start(_: None, run: Any, /, *args: Any, **kwargs: Any) -> None:
    _follow(run, saw_start=True)


def _on_log(
    _: None, run: Any, /, data: Any, step: Any = None, commit: Any = None, *args: Any, **kwargs: Any
) -> None:
    if isinstance(data, Mapping):  # A disabled run takes more than that.
        followed = _follow(run)
        followed.copy_name()
        followed.copy_log(run, data, step, commit)


def _on_finish(run: Any, /, *args: Any, **kwargs: Any) -> None:
    if followed := _followed.get(run):
        copier.hurry(followed.source)


def _on_label(_: None, run: Any, /, *args: Any) -> None:
    _follow(run).copy_labels()


def _on_define_metric(
    _: Any, run: Any, /, name: Any = None, step_metric: Any = None, *args: Any, **kwargs: Any
) -> None:
    metric = getattr(step_metric, "name", step_metric)
    if isinstance(name, str) and isinstance(metric, str) and metric:
        _follow(run).step_metrics.define(name, metric)


def _on_config(_: None, config: Any, /, *args: Any, **kwargs: Any) -> None:
    if followed := _followed.get(config):
        followed.copy_config(config)


def _on_summary(_: None, summary: Any, /, record: Any) -> None:
    """An item's key is its path, as that of `summary["test"]["f1"] = ...` is."""
    if followed := _followed.get(summary):
        step = copier.known_step(from_copies=True) or 0
        values = _values_of({"/".join(map(str, one.key)): one.value for one in record.update})
        copier.copy_values(
            Logged(followed.source, values, step, row=("summary", step), is_summary=True)
        )
