"""From an entry of `send_to` to a destination."""

import importlib
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from otel_ml._base.errors import ConfigError
from otel_ml._base.secrets import scrub
from otel_ml._destinations.custom import Custom
from otel_ml._destinations.latest import LatestValues
from otel_ml._ship.destination import Destination

# Each module has `connect(url: SplitResult, latest: Latest) -> Destination`.
_MODULES = {
    "http": "otlp.destination",
    "https": "otlp.destination",
    "grpc": "otlp.destination",
    "grpcs": "otlp.destination",
    "otlp": "otlp.destination",
    "prometheus": "prometheus",
    "s3": "s3",
    "cloudwatch": "cloudwatch.destination",
    "katib": "katib.destination",
}


def open_all(targets: Sequence[Any], latest: LatestValues) -> list[Destination]:
    opened: dict[str, Destination] = {}
    try:
        for number, target in enumerate(targets):
            if isinstance(target, str) and target in targets[:number]:
                continue
            destination = open_one(target, latest)
            # Names are cursors: two destinations that shared one would each get half of the data.
            if destination.name in opened:
                destination.name += f"#{number + 1}"
            opened[destination.name] = destination
    except BaseException:
        for destination in opened.values():
            destination.close()
        raise
    return list(opened.values())


def open_one(target: Any, latest: LatestValues) -> Destination:
    if not isinstance(target, str):
        return Custom(target)
    try:
        url = urlsplit(target.strip())
    except ValueError as error:
        raise ConfigError(f"Cannot send to {scrub(target)!r}: {error}.") from None
    if url.scheme not in _MODULES or "://" not in target:
        choices = ", ".join(f"{scheme}://" for scheme in _MODULES)
        raise ConfigError(
            f"Cannot send to {scrub(target).rpartition('@')[2]!r}. Start it with one of: {choices}."
        )
    module = importlib.import_module(f"otel_ml._destinations.{_MODULES[url.scheme]}")
    destination: Destination = module.connect(url, latest)
    return destination
