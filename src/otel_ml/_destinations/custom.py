"""A destination of the user's own: any object with `send(batch)`."""

import inspect
from typing import Any

from otel_ml._base.errors import ConfigError
from otel_ml._base.timing import yield_gil
from otel_ml._model.records import Block
from otel_ml._ship.destination import Batch, Destination, Retry


class CustomBatch:
    """`payload` is an OTLP protobuf export request for `signal`, "logs" or "traces"."""

    def __init__(self, batch: Batch) -> None:
        self.signal, self.payload, self._batch = batch.signal, batch.payload, batch

    def points(self) -> list[dict[str, Any]]:
        """The metric values in the batch: experiment, trial, rank, name, step, time_ns, value."""
        points = []
        for block in (record for record in self._batch.records() if isinstance(record, Block)):
            trial, _, rank = block.subject
            who = {"experiment": block.origin.experiment, "trial": trial, "rank": rank}
            for point in block.points():
                points.append({**who, **point._asdict()})
                yield_gil()
        return points


class Custom(Destination):
    def __init__(self, target: Any) -> None:
        self._send = getattr(target, "send", target)
        if not callable(self._send):
            raise ConfigError(
                f"Cannot send to a {type(target).__name__}. Give an address as text, a function "
                "of a batch, or an object with a send(batch) method."
            )
        if inspect.iscoroutinefunction(self._send):
            raise ConfigError("A destination runs on a thread of its own: use def, not async def.")
        self.name = getattr(target, "__name__", type(target).__name__)

    def send(self, batch: Batch, timeout_s: float) -> None:
        try:
            self._send(CustomBatch(batch))
        except (Exception, SystemExit) as error:
            raise Retry(f"{type(error).__name__}: {error}") from error
