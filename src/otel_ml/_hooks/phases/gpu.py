"""The GPU's own time for each phase, from CUDA events.

Every CUDA call is made on the thread that trains, and none waits. None is made while that thread
captures a graph: a query would end the capture with an error, and a record would become part of it.
"""

import collections
from collections.abc import Hashable, Iterator
from typing import Any

from otel_ml._base.health import log
from otel_ml._model.names import PHASES
from otel_ml._record.device import has_gpu_failed, never_free

# Past either, steps go without GPU times until there is room again.
MAX_EVENTS_IN_STEP = 2048
MAX_EVENTS_WAITING = 4096

# Once the GPU has failed, each event that is freed prints a warning below the job's traceback.
_made: collections.deque[Any] = collections.deque(maxlen=2 * MAX_EVENTS_WAITING)
never_free(_made)


class GpuLap:
    """The events of one step, and for each phase the pairs of them that it lay between."""

    __slots__ = ("events", "is_whole", "pairs")

    def __init__(self) -> None:
        self.events: list[Any] = []
        self.pairs: dict[Hashable, list[tuple[Any, Any]]] = {}
        self.is_whole = True


class GpuTimer:
    """`cuda` is `torch.cuda`, which the job has initialised by putting its model on `device`."""

    def __init__(self, cuda: Any, device: Any) -> None:
        self.device, self.lap = device, GpuLap()
        self._cuda = cuda
        self._pool: list[Any] = []
        self._again: collections.deque[Any] = collections.deque()
        self._waiting: collections.deque[tuple[int, GpuLap]] = collections.deque()
        self._events_waiting = 0
        self._has_failed = False

    def mark(self, ended: Hashable | None) -> None:
        """The time since the last mark counts towards `ended`."""
        lap = self.lap
        if not lap.is_whole:
            return
        if (event := self._again.popleft() if self._again else self._record()) is None:
            lap.is_whole = False
            return
        if ended is not None and lap.events:
            lap.pairs.setdefault(ended, []).append((lap.events[-1], event))
        lap.events.append(event)

    def rewind(self) -> None:
        """The lap's marks, which counted towards nothing, will be made again with their events."""
        if self.lap.is_whole:
            self._again.extend(self.take().events)

    def _record(self) -> Any:
        count = len(self.lap.events)
        is_full = count >= MAX_EVENTS_IN_STEP or self._events_waiting > MAX_EVENTS_WAITING
        try:
            if is_full or self._has_failed or self._cuda.is_current_stream_capturing():
                return None
            event = self._pool.pop() if self._pool else self._new_event()
            # Not the current device's stream, which may be a GPU that the job has never touched.
            event.record(self._cuda.current_stream(self.device))
        except Exception as error:
            self._give_up(error)
            return None
        return event

    def _new_event(self) -> Any:
        _made.append(event := self._cuda.Event(enable_timing=True))
        return event

    def take(self) -> GpuLap:
        lap, self.lap = self.lap, GpuLap()
        return lap

    def submit(self, step: int, lap: GpuLap) -> None:
        """Makes no CUDA call."""
        if lap.is_whole and lap.pairs:
            self._waiting.append((step, lap))
            self._events_waiting += len(lap.events)
        else:
            self._pool += lap.events

    def collect(self, *, all_or_none: bool = False) -> Iterator[tuple[int, dict[str, float]]]:
        """The submitted steps that the GPU has been through, each with its seconds by phase."""
        waiting = self._waiting
        try:
            if not waiting or self._has_failed or self._cuda.is_current_stream_capturing():
                return
            if all_or_none and not _is_done(waiting[-1][1]):
                return
            while waiting and _is_done(waiting[0][1]):
                step, lap = waiting.popleft()
                seconds = {name: _seconds(lap.pairs[name]) for name in PHASES if name in lap.pairs}
                self._pool += lap.events
                self._events_waiting -= len(lap.events)
                yield step, seconds
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._has_failed, self.lap.is_whole = True, False
        if not has_gpu_failed(self._cuda, self.device):  # Or the job is about to raise it itself.
            log.warning("otel_ml: The GPU's time for each phase is no longer recorded: %s", error)


def _is_done(lap: GpuLap) -> bool:
    # Not only the last one, as a phase may have run on another stream.
    return all(event.query() for event in reversed(lap.events))


def _seconds(pairs: list[tuple[Any, Any]]) -> float:
    return float(sum(max(0.0, start.elapsed_time(end)) for start, end in pairs)) / 1000
