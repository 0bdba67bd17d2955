"""Record ML training through OpenTelemetry: `init` starts recording, and `read` reads it back.

>>> with otel_ml.init(experiment="resnet") as ctx:
...     ctx.report({"loss": 0.5}, step=0)
>>> otel_ml.read("otel-ml-data").metrics("loss")
"""

import importlib
from typing import TYPE_CHECKING, Any

from otel_ml._base.errors import ArchiveError, CheckpointError, ConfigError, Error, TelemetryError
from otel_ml._base.moved import register_moved_modules as _register_moved_modules
from otel_ml._hooks.by_name import install as _register_our_name
from otel_ml._version import __version__

if TYPE_CHECKING:
    from otel_ml._alarms.language.rules import Alarm
    from otel_ml._api.archive import Archive, read
    from otel_ml._api.context import MetricsContext
    from otel_ml._api.current import current
    from otel_ml._api.init import init
    from otel_ml._checkpoints.store import Checkpoint, Checkpoints
    from otel_ml._record.media.classes import Histogram, Image, Table, Text

__all__ = [
    "Alarm",
    "Archive",
    "ArchiveError",
    "Checkpoint",
    "CheckpointError",
    "Checkpoints",
    "ConfigError",
    "Error",
    "Histogram",
    "Image",
    "MetricsContext",
    "Table",
    "TelemetryError",
    "Text",
    "__version__",
    "current",
    "init",
    "read",
]

_register_moved_modules()
_register_our_name()

# Loaded on first use: a training process needs no Arrow, and a reader no OTel SDK.
_HOMES = {
    "Alarm": "_alarms.language.rules",
    "Archive": "_api.archive",
    "Checkpoint": "_checkpoints.store",
    "Checkpoints": "_checkpoints.store",
    "Histogram": "_record.media.classes",
    "Image": "_record.media.classes",
    "MetricsContext": "_api.context",
    "Table": "_record.media.classes",
    "Text": "_record.media.classes",
    "current": "_api.current",
    "init": "_api.init",
    "read": "_api.archive",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'otel_ml' has no attribute {name!r}")
        return getattr(importlib.import_module(f"otel_ml.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
