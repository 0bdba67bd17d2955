"""Where things go in an archive: `experiment=KEY/WRITER/SIGNAL_NUMBER.binpb.gz`."""

import hashlib
import re
from typing import Literal

Signal = Literal["logs", "traces"]
SIGNALS: tuple[Signal, ...] = ("logs", "traces")

OTLP_FILE = re.compile(r"(logs|traces?|metrics|events)(?:_[^/]*)?\.(binpb|jsonl?)(\.gz|\.zst)?$")
SEGMENT = re.compile(r"(logs|traces)_(\d{8})\.binpb\.gz")
CURSORS = "cursors"
CLOSED = ".closed"  # In a journal whose context was pickled, once its writer has closed.
LAST_STARTS = ".trials"

_CHECKPOINT = re.compile(r"[0-9]{6,}-step-?[0-9]+-[0-9a-f]{8}")
_SAFE = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")


def folder(kind: Literal["experiment", "trial"], name: str) -> str:
    """One path component for `name`, safe on any file system and in S3, and unique to it."""
    if _SAFE.fullmatch(name):
        return f"{kind}={name}"
    # The dot cannot occur in a name that is kept as it is, so the two forms never meet.
    hint = re.sub(r"[^a-z0-9_-]+", "-", name.lower()).strip("-")[:40]
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:16]
    return f"{kind}={hint}.{digest}"


def may_hold_records(name: str) -> bool:
    """False for hidden folders, cursors and checkpoints, where `metrics.json` is not OTLP."""
    return not (name.startswith(".") or name == CURSORS or _CHECKPOINT.fullmatch(name))


def segment_name(signal: Signal, number: int) -> str:
    return f"{signal}_{number:08d}.binpb.gz"


class Selection:
    """Tells from its path alone that a file or folder belongs to another experiment or trial."""

    def __init__(self, experiment: str | None = None, trial: str | None = None) -> None:
        self.folders: dict[str, str] = {}
        if experiment is not None:
            self.folders["experiment"] = folder("experiment", experiment)
        if trial is not None:
            self.folders["trial"] = folder("trial", trial)

    def admits(self, path: str) -> bool:
        for part in path.split("/") if self.folders else ():
            kind, equals, _ = part.partition("=")
            if equals and self.folders.get(kind, part) != part:
                return False
        return True
