"""The open context, for code that was not handed one."""

import contextlib
import functools
import multiprocessing
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from otel_ml._api.context import MetricsContext, Shared
from otel_ml._hooks import target
from otel_ml._model.run_info import RunInfo
from otel_ml._record.in_progress import run_in_progress
from otel_ml._record.run import ActiveRun
from otel_ml._record.session import Options, Session


def current() -> MetricsContext:
    """The open context, for code that was not handed one: `otel_ml.current().report(...)`.

    With none open, it returns a context that records nothing and is falsy. Call it each time you
    report, because the answer changes with the trial. Only the code that opened it should close it.
    """
    run = run_in_progress(_has_context)
    if target.on_training and _may_become_rank(run):
        target.note_training()
        run = run_in_progress(_has_context)
    return run.context if run else _idle()


def context_of_script() -> MetricsContext | None:
    """The open context, unless it was opened for a script that has not asked for one."""
    run = run_in_progress(_has_context)
    return run.context if run and not run.is_unasked else None


def _has_context(run: ActiveRun) -> bool:
    """A Ray driver's runs have none: they stand for other processes."""
    return run.context is not None


def _may_become_rank(run: ActiveRun | None) -> bool:
    """Under `otel-ml run`. Each worker of a pool would otherwise be a trial of its own."""
    is_waiting = run is None or (run.info.role == "candidate" and not run.info.from_child)
    return is_waiting and multiprocessing.parent_process() is None


class _IdleContext(MetricsContext):
    """Its session never opens, so most members do nothing as they are."""

    def __bool__(self) -> bool:
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return _idle, ()

    def report(
        self, values: Mapping[Any, Any], *, step: int | None = None, group: str | None = None
    ) -> None:
        """It does not even read them, which would copy from a GPU."""

    def trial(self, name: str, params: Any = None, **options: Any) -> MetricsContext:
        return self

    @contextlib.contextmanager
    def checkpoint(self, **options: Any) -> Iterator[Path]:
        health = self._session.health
        health.warn("checkpoint", "No trial is open, so checkpoint() keeps nothing. Call init().")
        health.announce()
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)

    def watch_layers(self, model: Any, **options: Any) -> None:
        """It does not even look at the model."""

    def latest_checkpoint(self) -> None:
        return None

    best_checkpoint = latest_checkpoint

    def _finish(self, cause: object) -> None:
        """Every caller shares it."""


@functools.cache
def _idle() -> MetricsContext:
    """Users' pickles name this function, so it stays here."""
    session = Session(Options(experiment="", directory=Path()), is_idle=True)
    shared = Shared(session, RunInfo(), strict=False, checkpoints=None)
    return _IdleContext(shared, session.writer.start_run(""), root=False)
