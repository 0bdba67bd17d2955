"""Which checkpoints are the best, and which may go. Lists come and go best or newest first."""

import math
from collections.abc import Mapping, Sequence

from otel_ml._checkpoints.manifest import Manifest
from otel_ml._checkpoints.store import Checkpoints, given_mode
from otel_ml._model.names import is_like_a_loss


class Retention:
    """`modes` are those of `init`."""

    def __init__(self, store: Checkpoints, modes: Mapping[str, str]) -> None:
        self.by, self.keep = store.by, store.keep
        said = given_mode(store) or modes.get(store.by or "")
        self._mode = said or store.mode
        # The default takes the highest value for the best, and the name says otherwise.
        self.is_in_doubt = said is None and is_like_a_loss(store.by or "")

    def score(self, manifest: Manifest) -> float:
        return manifest.metrics.get(self.by, math.nan) if self.by else math.nan

    def ranked(self, newest_first: Sequence[Manifest], mode: str | None = None) -> list[Manifest]:
        """Ties go to the newer one, and those without a score come last."""
        scored = [m for m in newest_first if not math.isnan(self.score(m))]
        scored.sort(key=self.score, reverse=(mode or self._mode) == "max")
        return scored + [m for m in newest_first if math.isnan(self.score(m))]

    def surplus(self, newest_first: Sequence[Manifest], damaged: set[str]) -> list[Manifest]:
        """One that is known to be damaged must not take the place of a sound one."""

        def sound_first(manifests: Sequence[Manifest]) -> list[str]:
            return sorted((m.id for m in manifests), key=lambda id: id in damaged)

        kept = set(sound_first(newest_first)[:1])
        for mode in ("min", "max") if self.is_in_doubt else (self._mode,):
            kept.update(sound_first(self.ranked(newest_first, mode))[: self.keep])
        return [m for m in newest_first if m.id not in kept]
