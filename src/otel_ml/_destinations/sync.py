"""Delivery of a folder's journals from outside the processes that write them."""

import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from otel_ml._base.errors import ConfigError
from otel_ml._base.health import Health, log
from otel_ml._base.timing import Deadline, yield_gil
from otel_ml._destinations import registry
from otel_ml._destinations.health_update import HealthUpdate
from otel_ml._destinations.latest import LatestValues
from otel_ml._ship.backlog import find_journals
from otel_ml._ship.delivery import Delivery
from otel_ml._ship.destination import Batch, Destination

LAST_SEND_S = 5.0
UPDATE_INTERVAL_S = 2.0


class SyncResult(NamedTuple):
    complete: bool
    status: dict[str, dict[str, Any]]


class _LatestFromDisk(Destination):
    name = "latest values"
    signals = ("logs",)
    remembers = False

    def __init__(self, latest: LatestValues) -> None:
        self._latest = latest

    def send(self, batch: Batch, timeout_s: float) -> None:
        for record in batch.records():
            self._latest.observe(record)
            yield_gil()


def start(directory: Path, targets: Sequence[Any], *, from_start: bool = False) -> Delivery:
    """Send in the background, following journals as they appear and grow. Raises ConfigError."""
    directory = directory.absolute()
    latest = LatestValues()
    destinations = registry.open_all(targets, latest)
    feeds = [_LatestFromDisk(latest)] if latest.wanted else []
    delivery = Delivery(directory, directory, destinations, Health(), feeds=feeds)
    if from_start:
        delivery.rewind()
    delivery.start()
    return delivery


def once(
    directory: Path, targets: Sequence[Any], *, patience_s: float, from_start: bool = False
) -> SyncResult:
    """Send what there is now, for as long as something is getting through."""
    if not os.access(directory, os.R_OK) or not find_journals(directory):
        raise ConfigError(
            f"There is no journal to read in {directory}. Give the `directory` of otel_ml.init()."
        )
    if any(str(target).startswith("prometheus://") for target in targets):
        raise ConfigError("prometheus:// serves values for as long as it runs: add --follow.")
    delivery = start(directory, targets, from_start=from_start)
    try:
        before = None
        while not (complete := delivery.flush(deadline := Deadline(patience_s))):
            sent = [state["sent_bytes"] for state in delivery.status().values()]
            if not deadline.passed or not any(sent) or sent == before:
                break
            before = sent
        if HealthUpdate(delivery).write() and not deadline.passed:
            delivery.flush(Deadline(patience_s))
    finally:
        delivery.close(Deadline(0))
    for line in delivery.rejections():
        log.warning("otel_ml: %s", line)
    status = delivery.status()
    return SyncResult(complete and not any(state["rejected"] for state in status.values()), status)


def follow(directory: Path, targets: Sequence[Any], *, from_start: bool = False) -> None:
    """Send until Ctrl-C or SIGTERM, then once more. Call it on the main thread."""
    delivery = start(directory, targets, from_start=from_start)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    print(f"Following {directory} to {', '.join(delivery.status())}.", file=sys.stderr)
    update = HealthUpdate(delivery)
    try:
        while True:
            time.sleep(UPDATE_INTERVAL_S)
            update.write(only_quiet=True)
    finally:
        deadline = Deadline(LAST_SEND_S)
        try:
            delivery.flush(deadline, spare_s=1.0)
            update.write(deadline=deadline)
        finally:
            delivery.close(deadline)
        for line in delivery.unsent():
            log.warning("otel_ml: %s", line)
