"""What a user says about checkpoints, and what they get back."""

import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from otel_ml._base.errors import ConfigError
from otel_ml._base.health import log
from otel_ml._base.secrets import scrub
from otel_ml._storage import address

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # As in val_loss, valLoss and CTCLoss.
_BEST_WHEN_LOW = frozenset({"loss", "error", "err", "perplexity", "ppl", "mse", "mae", "wer"})


@dataclass(frozen=True)
class Checkpoints:
    """A folder or `s3://bucket/prefix` for checkpoints, and which of a trial's to keep.

    Clean-up keeps the best `keep` by the metric `by`, and always the newest. Without `by` it keeps
    the newest `keep`, and without `keep` it deletes nothing. Raises ConfigError.
    """

    uri: str | os.PathLike[str]
    keep: int | None = None
    by: str | None = None
    mode: Literal["min", "max"] = "max"

    def __post_init__(self) -> None:
        uri = os.fspath(self.uri) if isinstance(self.uri, os.PathLike) else self.uri
        if not isinstance(uri, str) or not uri.strip() or "\0" in uri:
            raise ConfigError(f"Checkpoints go to a folder or s3://bucket/prefix, not {uri!r:.60}.")
        if address.is_s3(uri):
            try:
                address.parse_s3(uri)
            except ConfigError as error:
                raise ConfigError(f"Cannot keep checkpoints in {scrub(uri)!r}. {error}") from None
        # Path("s3://bucket") has lost a slash, and would name a folder called "s3:".
        elif re.match(r"\s*\w{2,}:/", uri):
            raise ConfigError(
                f"Cannot keep checkpoints in {scrub(uri)!r}. Give a folder, or s3://bucket/prefix "
                "as text."
            )
        whole = isinstance(self.keep, numbers.Integral) and not isinstance(self.keep, bool)
        if self.keep is not None and not (whole and self.keep >= 1):
            raise ConfigError(f"keep must be 1 or more, or None to keep all, not {self.keep!r}.")
        if self.by is not None and not (isinstance(self.by, str) and self.by):
            raise ConfigError(f'by must be the name of a metric, like "val/acc", not {self.by!r}.')
        if self.mode not in ("min", "max"):
            raise ConfigError(f'mode must be "min" or "max", not {self.mode!r}.')
        words = {word.lower() for word in _WORD.findall(self.by or "")}
        if self.mode == "max" and words & _BEST_WHEN_LOW:
            log.warning(
                'otel_ml: With mode="max", checkpoints with the lowest %r will be ranked last. '
                'If lower is better, give Checkpoints mode="min".',
                self.by,
            )


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint. `path` is a local folder whose files have passed their checksums."""

    step: int
    metrics: Mapping[str, float]
    path: Path
