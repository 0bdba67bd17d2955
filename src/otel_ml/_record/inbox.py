"""The queue between callers and the recorder."""

import collections
from typing import Any, TypeAlias

from otel_ml._model.records import Record, RunKey
from otel_ml._record.device import Pending

# Subject, time, step, group, values. A plain tuple is the cheapest thing that a caller can make.
Report: TypeAlias = tuple[RunKey, int, Any, Any, dict[Any, Any]]
DeviceReport: TypeAlias = tuple[RunKey, int, Any, Any, dict[str, Pending]]

# The room that a span, an event or a set of samples takes, in values.
RECORD_WEIGHT = 10


class Inbox:
    """Has no lock: deques are atomic, and the GIL does not change hands inside `+=` on an int.

    It is full when `entered` would pass `limit`. Callers raise the one and the recorder the
    other. A limit of -1 sends every caller down the slow path, as after close or a fork.
    """

    __slots__ = ("capacity", "entered", "items", "limit", "on_device")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.reset()

    def reset(self) -> None:
        self.items: collections.deque[Report | Record] = collections.deque()
        self.on_device: collections.deque[DeviceReport] = collections.deque()
        self.entered = 0
        self.limit = -1
