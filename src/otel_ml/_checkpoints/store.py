"""What a user says about checkpoints, and what they get back."""

import math
import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from otel_ml._base.errors import ConfigError
from otel_ml._base.health import log
from otel_ml._base.secrets import scrub
from otel_ml._model.names import is_like_a_loss
from otel_ml._storage import address

Mode = Literal["min", "max"]


class _DefaultMode(str):
    """Equal to "max", but shows that `mode` was left out, even in a copy or a pickle."""


_LEFT_OUT = cast(Mode, _DefaultMode("max"))


@dataclass(frozen=True)
class Checkpoints:
    """A folder or `s3://bucket/prefix` for checkpoints, and which of a trial's to keep.

    Clean-up keeps the best `keep` by the metric `by`, and always the newest. Without `by` it keeps
    the newest `keep`, and without `keep` it deletes nothing. If `mode` is left out, `modes`
    of `init` decides. A sharded checkpoint waits `rank_timeout_s` for a rank that is missing.
    Raises ConfigError.
    """

    uri: str | os.PathLike[str]
    keep: int | None = None
    by: str | None = None
    mode: Mode = _LEFT_OUT
    rank_timeout_s: float = 300.0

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
        timeout_s: object = self.rank_timeout_s
        if not (isinstance(timeout_s, numbers.Real) and 0 < float(timeout_s) < math.inf):
            raise ConfigError(f"rank_timeout_s must be seconds above 0, not {timeout_s!r:.60}.")
        if given_mode(self) == "max" and is_like_a_loss(self.by or ""):
            log.warning(
                'otel_ml: With mode="max", checkpoints with the lowest %r will be ranked last. '
                'If lower is better, give Checkpoints mode="min".',
                self.by,
            )


def given_mode(store: Checkpoints) -> Mode | None:
    return None if isinstance(store.mode, _DefaultMode) else store.mode


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint. `path` is a local folder whose files have passed their checksums."""

    step: int
    metrics: Mapping[str, float]
    path: Path
