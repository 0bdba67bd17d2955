"""The list of a checkpoint's files: the only thing that says what to restore or delete."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from otel_ml._base.errors import CheckpointError

FORMAT = 1
MAX_BYTES = 256 << 20
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

# Backslashes and drive letters leave the folder on Windows; S3 cannot list control characters.
_UNSAFE = re.compile(r"[\x00-\x1f\\\ud800-\udfff]|(^|/)[A-Za-z]:")


class Damaged(Exception):
    """A checkpoint is not what its manifest says. A store that cannot be reached is OSError."""


class Deleted(Damaged):
    """Another process has cleaned a checkpoint up since it was listed."""


class File(NamedTuple):
    path: str
    size: int
    sha256: str = ""  # Empty until the file has been stored.


@dataclass(frozen=True)
class Manifest:
    id: str
    step: int
    metrics: Mapping[str, float]
    time_ns: int
    files: Sequence[File]
    empty_folders: Sequence[str]
    ranks: int = 1  # How many saved into it.
    writers: Sequence[Mapping[str, Any]] = ()  # Their processes, until it is committed.

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def body(self) -> dict[str, Any]:
        # JSON has no NaN or infinity, so those are written as text.
        metrics = {k: v if math.isfinite(v) else str(v) for k, v in self.metrics.items()}
        body = {
            "format": FORMAT,
            "step": self.step,
            "metrics": metrics,
            "time_ns": self.time_ns,
            "files": [file._asdict() for file in self.files],
            "empty_folders": self.empty_folders,
        }
        if self.ranks > 1:
            body["ranks"] = self.ranks
        if self.writers:
            body["writers"] = self.writers
        return body

    def encode(self) -> bytes:
        return json.dumps(self.body()).encode()


def is_safe(path: str) -> bool:
    """Whether a relative path stays inside its folder, in any store."""
    return not _UNSAFE.search(path) and {"", ".", ".."}.isdisjoint(path.split("/"))


def decode(id: str, data: bytes) -> Manifest:
    """Raises Damaged, or CheckpointError for the format of a later version."""
    try:
        manifest = from_body(id, json.loads(data))
        if not manifest.files:
            raise ValueError("it lists no file")
        return manifest
    except MALFORMED as e:
        raise Damaged(f"its manifest cannot be used ({type(e).__name__}: {e!s:.200})") from None


def from_body(id: str, body: Any) -> Manifest:
    """Raises one of MALFORMED, or CheckpointError for the format of a later version."""
    if _typed(body["format"], int) > FORMAT:
        raise CheckpointError(f"Checkpoint {id} was written by a newer otel_ml. Upgrade it.")
    return Manifest(
        id=id,
        step=_typed(body["step"], int),
        metrics={name: float(value) for name, value in body["metrics"].items()},
        time_ns=_typed(body["time_ns"], int),
        files=[
            File(_path(file["path"]), _typed(file["size"], int), _typed(file["sha256"], str))
            for file in body["files"]
        ],
        empty_folders=[_path(folder) for folder in _typed(body["empty_folders"], list)],
        ranks=_typed(body.get("ranks", 1), int),
        writers=[_typed(writer, dict) for writer in body.get("writers", ())],
    )


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind or (isinstance(value, int) and abs(value) > 2**63):
        raise TypeError(f"{value!r:.60} is no {kind.__name__}")
    return value


def _path(path: str) -> str:
    if not is_safe(path):
        raise ValueError(f"{path!r:.100} is outside the checkpoint")
    return path
