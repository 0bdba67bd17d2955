"""Waits for Xid errors, through NVML's events."""

import contextlib
import ctypes
import math
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pynvml

from otel_ml._collect.devices import Device

# A wait cannot be interrupted, so it must be well within the time that `close` gives us.
_WAIT_MS = 100
_LAST_WAIT_MS = 1
_MOST_AT_STOP = 1_000
# One fault is often reported for each of the GPU's channels or multiprocessors.
_REPEAT_S = 10.0


class Xid(NamedTuple):
    gpu: str  # The card's UUID.
    number: str  # The card's number in `nvidia-smi`.
    code: int


class XidListener:
    """The driver keeps errors for it from the moment that it is made."""

    def __init__(self, devices: Sequence[Device]) -> None:
        # Noted now, because a GPU that has fallen off the bus no longer gives its name.
        self._cards: dict[int | None, tuple[str, str]] = {}
        self._events: Any = None
        # Windows, WSL and some virtual GPUs have no events.
        with contextlib.suppress(pynvml.NVMLError):
            self._events = pynvml.nvmlEventSetCreate()
            for number, card in {device.index: device.card for device in devices}.items():
                self._register(number, card)
            if not self._cards:
                pynvml.nvmlEventSetFree(self._events)

    def _register(self, number: str, card: Any) -> None:
        with contextlib.suppress(pynvml.NVMLError):
            uuid = pynvml.nvmlDeviceGetUUID(card)
            kind = pynvml.nvmlEventTypeXidCriticalError
            pynvml.nvmlDeviceRegisterEvents(card, kind, self._events)
            self._cards[_address(card)] = uuid, number

    @property
    def is_supported(self) -> bool:
        return bool(self._cards)

    def errors(self, stopping: threading.Event) -> Iterator[Xid]:
        """Blocks. Ends once `stopping` is set and the errors from before that have been given."""
        given_at: dict[Xid, float] = {}
        for event in self._wait(stopping):
            if card := self._cards.get(_address(event.device)):
                xid, now = Xid(*card, code=event.eventData), time.monotonic()
                if now - given_at.get(xid, -math.inf) >= _REPEAT_S:
                    given_at[xid] = now
                    yield xid
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlEventSetFree(self._events)

    def _wait(self, stopping: threading.Event) -> Iterator[Any]:
        while not stopping.is_set():
            try:
                yield pynvml.nvmlEventSetWait(self._events, _WAIT_MS)
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_TIMEOUT:  # A lost GPU fails it at once.
                    stopping.wait(_WAIT_MS / 1000)
        with contextlib.suppress(pynvml.NVMLError):
            for _ in range(_MOST_AT_STOP):
                yield pynvml.nvmlEventSetWait(self._events, _LAST_WAIT_MS)


def _address(handle: Any) -> int | None:
    """Two ctypes pointers to one device are not equal."""
    return ctypes.cast(handle, ctypes.c_void_p).value
