"""Keeps users' pickles loading after a module has moved.

A pickle names each class and function by its module. Ray Tune saves the callbacks, the trainable
and its config that way, so an experiment can name any module that a public object had.
"""

import importlib
import sys
import types
from typing import Any

# For each module of a release that is gone: the names that it had, and where they are now.
_MOVED = {
    "_alarms.expression": dict.fromkeys(
        ("Arithmetic", "Compare", "Logic", "Not", "Number", "Term", "Trials", "Unary"),
        "_base.moved:Discarded",
    ),
    "_alarms.notice": {"Notice": "_alarms.language.actions:Notice"},
    "_alarms.rules": {"Alarm": "_alarms.language.rules:Alarm"},
    "_cluster": {},
    "_cluster.snapshot": {"Snapshot": "_model.cluster:ClusterStatus"}
    | {n: f"_model.cluster:{n}" for n in ("Demand", "Failure", "Node", "PendingNode", "Usage")},
    "_context": {"MetricsContext": "_api.context:MetricsContext"},
    "_errors": {
        name: f"_base.errors:{name}"
        for name in ("ArchiveError", "CheckpointError", "ConfigError", "Error", "TelemetryError")
    },
    "_health": {"Health": "_base.health:Health"},
    "_init": {"init": "_api.init:init"},
    "_read.archive": {"Archive": "_api.archive:Archive", "read": "_api.archive:read"},
    "integrations.ray._status": {"cluster_status": "_ray.status:cluster_status"},
}


class Discarded:
    """Takes the place of an object that its owner makes again when it is loaded."""

    def __setstate__(self, state: object) -> None:
        pass


class _MovedModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        target = _MOVED[self.__name__.removeprefix("otel_ml.")].get(name)
        if target is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, new_name = target.partition(":")
        return getattr(importlib.import_module(f"otel_ml.{module}"), new_name)


def register_moved_modules() -> None:
    """Loads nothing: a stand-in imports its target when a pickle asks for it."""
    for old_name in _MOVED:
        sys.modules.setdefault(f"otel_ml.{old_name}", _MovedModule(f"otel_ml.{old_name}"))
