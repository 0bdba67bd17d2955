"""`s3://bucket/prefix`: the journal as immutable objects, one folder for each trial."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult

from otel_ml._base.health import log
from otel_ml._base.timing import yield_gil
from otel_ml._destinations import aws, aws_settings
from otel_ml._destinations.latest import LatestValues
from otel_ml._format import decode, layout, segment, wire
from otel_ml._format.attributes import unwrap
from otel_ml._model.records import HEALTH
from otel_ml._ship.destination import Batch, Blocked, Destination
from otel_ml._storage import address
from otel_ml._storage.aws import AwsError
from otel_ml._storage.interface import FileTooLarge
from otel_ml._storage.s3 import S3Storage

INTERVAL_S = 30.0
# Always the same, so that checks which may not delete it leave only one object behind.
CHECK_KEY = "otel-ml-check"
CHECK_ATTEMPTS = 3

_CHECK_DATA = b"Written by otel-ml doctor, and safe to delete.\n" + bytes(range(256))
_HEALTH_SAMPLES = ("otel_ml.dropped", "otel_ml.errors")


def connect(url: SplitResult, latest: LatestValues) -> Destination:
    return S3(address.parse_s3_archive(url))


class S3(aws_settings.AwsDestination):
    """An object is named after its content, so sending it again changes nothing."""

    keeps_history = True

    def __init__(self, location: address.S3Address) -> None:
        self.name = address.with_options(location.uri, location.options)
        self.interval_s = address.number(location.options, "interval_s", INTERVAL_S, 0.1)
        self.options, self._location = location.options, location
        self._storage: S3Storage | None = None
        # Of a batch that failed part-way. Without it, one with many trials might never finish.
        self._uploaded: set[str] = set()
        self._sole_trials: dict[str, str | None] = {}  # None for a writer that has several.

    def load(self) -> None:
        self._storage = aws.s3_storage(self._location, self.name, aws.TIMEOUT_S)

    def send(self, batch: Batch, timeout_s: float) -> None:
        for name, data in _objects(batch, self._sole_trials):
            if name not in self._uploaded:
                with aws.retry_or_block():
                    self._put(name, segment.gzipped(data, to_keep=True))
                self._uploaded.add(name)
        self._uploaded.clear()

    def check(self, timeout_s: float) -> None:
        storage = aws.s3_storage(self._location, self.name, timeout_s)
        with aws.retry_or_block(), contextlib.closing(storage):
            _check_round_trip(storage)

    def close(self) -> None:
        if self._storage:
            self._storage.close()

    def _put(self, key: str, data: bytes) -> None:
        assert self._storage
        self._storage.write(key, data, content_type="application/gzip")


def _check_round_trip(storage: S3Storage) -> None:
    """A store may answer 200 and keep other bytes. Raises Blocked or AwsError."""
    for _ in range(CHECK_ATTEMPTS):
        storage.write(CHECK_KEY, _CHECK_DATA)
        try:
            is_intact = storage.read(CHECK_KEY, max_bytes=len(_CHECK_DATA)) == _CHECK_DATA
        except FileTooLarge:
            is_intact = False
        except FileNotFoundError:  # A check on another node may have just deleted it.
            continue
        except AwsError as error:
            if not error.is_denied:
                raise
            # Sending needs no right to read.
            log.warning(
                "otel_ml: %s takes uploads, but they could not be checked. %s", storage.uri, error
            )
            return
        finally:
            with contextlib.suppress(OSError):
                storage.delete("", [CHECK_KEY])
        if is_intact:
            return
        raise Blocked(
            "The store gave back other bytes than it was sent, so uploads would be unreadable. "
            "Check AWS_ENDPOINT_URL, and any proxy in between."
        )
    raise Blocked("The store takes an upload, and then does not have it. Check AWS_ENDPOINT_URL.")


@dataclass
class _Object:
    first_seq: int
    frames: list[bytes] = field(default_factory=list)


def _objects(batch: Batch, sole_trials: dict[str, str | None]) -> Iterator[tuple[str, bytes]]:
    """The key under the prefix, and the OTLP request, for each trial in `batch`."""
    objects: dict[tuple[str, str, str | None], _Object] = {}
    signal = batch.signal
    for start, end in segment.frames(batch.payload):
        frame = batch.payload[start:end]
        (group,) = decode.groups_of(signal, decode.REQUESTS[signal].FromString(frame))
        resource = _wanted(group.resource.attributes, wire.EXPERIMENT, wire.WRITER, wire.FORMAT)
        if resource.get(wire.FORMAT, wire.VERSION) != wire.VERSION:
            raise Blocked("the journal was written by a later otel_ml. Upgrade otel_ml")
        experiment, writer = resource.get(wire.EXPERIMENT, "unknown"), resource.get(wire.WRITER, "")
        labels, trials = [], []
        for item in decode.items_of(signal, group):
            labels.append(_wanted(item.attributes, wire.TRIAL, wire.SEQ))
            trial = labels[-1].get(wire.TRIAL)
            if trial is not None and sole_trials.setdefault(writer, trial) != trial:
                sole_trials[writer] = None
            # Whoever opens a trial fetches all that lies directly under its experiment, which
            # must not include something from every process of a sweep.
            if trial is None and signal == "logs" and _is_health(item):
                trial = sole_trials.get(writer)
            trials.append(trial)
            yield_gil()
        for trial in dict.fromkeys(trials):
            first_seq = labels[trials.index(trial)].get(wire.SEQ, 0)
            into = objects.setdefault((experiment, writer, trial), _Object(first_seq))
            keep = [other == trial for other in trials]
            into.frames.append(frame if all(keep) else Batch(signal, frame).only(keep).payload)
            yield_gil()
    for (experiment, writer, trial), found in objects.items():
        data = b"".join(found.frames)
        folders = [layout.folder("experiment", experiment)]
        folders += [] if trial is None else [layout.folder("trial", trial)]
        # Readers take files in the order of their names, which is then each writer's own order.
        writer = writer if writer.isalnum() and len(writer) <= 32 else _digest(writer.encode())
        name = f"{signal}_{writer}_{found.first_seq:010d}_{_digest(data)}.binpb.gz"
        yield "/".join([*folders, name]), data


def _is_health(record: Any) -> bool:
    if record.event_name != wire.SAMPLES:
        return bool(record.event_name == HEALTH)
    samples = wire.parse_samples(record.body)
    return all(sample.name in _HEALTH_SAMPLES for sample in samples)


def _wanted(attributes: Any, *keys: str) -> dict[str, Any]:
    return {pair.key: unwrap(pair.value) for pair in attributes if pair.key in keys}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
