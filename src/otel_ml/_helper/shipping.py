"""In the helper: sends the journals of a process that hangs or has ended."""

import os
from collections.abc import Sequence
from pathlib import Path

from otel_ml._base.errors import ConfigError
from otel_ml._base.health import Health
from otel_ml._base.timing import Deadline
from otel_ml._destinations import registry
from otel_ml._destinations.latest import LatestValues
from otel_ml._helper.messages import Message
from otel_ml._ship.delivery import Delivery


def ship(journals: Sequence[Message]) -> list[str]:
    """Within the process's own deadline. Returns what was not sent, in sentences."""
    deadline = Deadline(max((one["timeout_s"] for one in journals), default=0))
    return [line for one in reversed(journals) for line in _ship_one(one, deadline)]


def _ship_one(described: Message, deadline: Deadline) -> list[str]:
    if not described["send_to"]:
        return []
    os.environ.update(described["environment"])
    try:
        destinations = registry.open_all(described["send_to"], LatestValues())
    except ConfigError as error:
        return [str(error)]
    folder, directory = Path(described["folder"]), Path(described["directory"])
    delivery = Delivery(folder, directory, destinations, Health(), in_job=False)
    delivery.start()
    delivery.close(deadline)
    return delivery.unsent()
