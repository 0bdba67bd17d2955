"""Committing, cleaning up and restoring for one run, with the telemetry of each."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from otel_ml._base.errors import CheckpointError
from otel_ml._base.health import log
from otel_ml._checkpoints import retention, staging
from otel_ml._checkpoints.manifest import Damaged, Manifest
from otel_ml._checkpoints.staging import Saved
from otel_ml._checkpoints.store import Checkpoint, Checkpoints
from otel_ml._checkpoints.trial_store import TrialStore
from otel_ml._model.params import describe_error
from otel_ml._model.records import CHECKPOINT_COMMITTED, CHECKPOINT_DELETED, Sample
from otel_ml._record import exits
from otel_ml._record.run import ActiveRun

AGE = "otel_ml.checkpoint.age"


class TrialCheckpoints:
    """`home` is the trial's folder on the local disk. Everything here blocks."""

    def __init__(self, run: ActiveRun, store: Checkpoints, stored: TrialStore, home: Path) -> None:
        self.run, self.stored, self.home = run, stored, home
        self._store = store
        self._committed_ns: int | None = None

    def commit(self, saved: Saved, step: int, metrics: Mapping[str, float]) -> None:
        """Raises CheckpointError, and then leaves the saved files on the local disk."""
        try:
            with self.span("commit", step=step, bytes=saved.size) as attributes:
                manifest = self.stored.commit(saved, step, metrics)
                attributes["path"] = self.stored.address(manifest.id)
        except Exception as error:
            raise self.failure(saved, step, error) from error
        self._announce(CHECKPOINT_COMMITTED, manifest)
        self._committed_ns = manifest.time_ns
        self.sample_age()
        saved.discard()
        health = self.run.writer.health
        with health.guard("Cleaning up checkpoints"):
            try:
                self._clean_up(manifest)
            except (OSError, CheckpointError) as error:
                health.fail(
                    "checkpoint clean-up",
                    f"Cannot clean up {self.stored.address()}: {_phrase(error)}. The new "
                    "checkpoint is safe, and clean-up runs again after the next.",
                )

    def failure(self, saved: Saved, step: int, cause: Exception) -> CheckpointError:
        kept = saved.set_aside(step)
        return CheckpointError(
            f"The checkpoint of step {step} was not committed to {self.stored.address()}: "
            f"{_phrase(cause)}." + (f" Its files are in {kept}." if kept else "")
        )

    def restore(self, *, best: bool) -> Checkpoint | None:
        """Raises CheckpointError if the store fails: None would start the training again."""
        try:
            ids = self.stored.committed()
            staging.trim_cache(self.home, ids)
            manifests = self._readable(ids)
            for manifest in retention.ranked(list(manifests), self._store) if best else manifests:
                with self._passing_over(manifest.id):
                    return self._fetch(manifest, best=best)
        except OSError as error:
            raise CheckpointError(
                f"Cannot restore from {self.stored.address()}: {_phrase(error)}."
            ) from error
        return None

    def sample_age(self) -> None:
        if self._committed_ns is not None:
            age_s = max(0.0, (time.time_ns() - self._committed_ns) / 1e9)
            self.run.writer.sample([Sample(AGE, age_s)], self.run.subject)

    @contextlib.contextmanager
    def span(self, name: str, **attributes: Any) -> Iterator[dict[str, Any]]:
        start_ns, error = time.time_ns(), None
        try:
            yield attributes
        except BaseException as raised:
            error = None if exits.is_stop(raised) else describe_error(raised)
            raise
        finally:
            times = (start_ns, time.time_ns())
            self.run.writer.span(
                f"checkpoint.{name}", self.run.subject, *times, attributes, error=error
            )

    def _fetch(self, manifest: Manifest, *, best: bool) -> Checkpoint:
        with self.span("restore", **self._describe(manifest)):
            path = self.stored.restore(manifest, staging.cache(self.home, manifest.id))
        if not best:
            self._committed_ns = manifest.time_ns
            self.sample_age()
        elif math.isnan(retention.score(manifest, self._store)):
            log.warning("otel_ml: No checkpoint has a %r: the newest is used.", self._store.by)
        return Checkpoint(manifest.step, dict(manifest.metrics), path)

    def _clean_up(self, newest: Manifest) -> None:
        if self._store.keep:
            ids = self.stored.committed()
            manifests = list(self._readable(ids))
            for manifest in retention.surplus(manifests, self._store, self.stored.damaged):
                if manifest.id != newest.id:
                    with self.span("delete", **self._describe(manifest)):
                        self.stored.delete(manifest)
                    self._announce(CHECKPOINT_DELETED, manifest)
                    ids.remove(manifest.id)
            staging.trim_cache(self.home, ids)
        self.stored.clear_abandoned(newest)

    def _readable(self, ids: list[str]) -> Iterator[Manifest]:
        for id in ids:
            with self._passing_over(id):
                yield self.stored.manifest(id)

    @contextlib.contextmanager
    def _passing_over(self, id: str) -> Iterator[None]:
        try:
            yield
        except Damaged as damage:
            self.stored.damaged.add(id)
            message = f"Passed over the damaged checkpoint {self.stored.address(id)}: {damage}."
            self.run.writer.health.fail(f"checkpoint:{id}", message)

    def _describe(self, manifest: Manifest) -> dict[str, Any]:
        path = self.stored.address(manifest.id)
        return {"step": manifest.step, "bytes": manifest.size, "path": path}

    def _announce(self, name: str, manifest: Manifest) -> None:
        body = {"id": manifest.id, **self._describe(manifest), "metrics": manifest.metrics}
        self.run.writer.event(name, body, self.run.subject)


def _phrase(error: Exception) -> str:
    return (str(error) or type(error).__name__).rstrip(".")
