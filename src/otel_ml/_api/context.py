"""What a training script holds."""

import contextlib
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from otel_ml._api import tickets
from otel_ml._api.unattended import Unattended
from otel_ml._base.errors import CheckpointError, ConfigError, Error, TelemetryError
from otel_ml._base.health import log
from otel_ml._model.params import check_name, check_params, copy_params
from otel_ml._model.run_info import Purpose, RunInfo
from otel_ml._record import exits, in_progress
from otel_ml._record.exits import Cause
from otel_ml._record.run import ActiveRun
from otel_ml._record.scopes import SpanScope, TimerScope
from otel_ml._record.session import Session
from otel_ml._record.values import READY

if TYPE_CHECKING:
    from otel_ml._checkpoints.manager import CheckpointManager
    from otel_ml._checkpoints.store import Checkpoint

_now_ns = time.time_ns
# Steps near the ends of int64 take the general path, which checks them.
_LOWEST_STEP, _HIGHEST_STEP = -(2**62), 2**62


@dataclass
class Shared:
    """What the trials under one `init()` have in common."""

    session: Session
    info: RunInfo  # What a trial that is started with `ctx.trial()` inherits.
    strict: bool
    checkpoints: "CheckpointManager | None"
    undo: list[Callable[[], None]] = field(default_factory=list)
    is_sent: bool = False  # Whether it came from another process, as a pickle.


# By run id, so that a context which is unpickled where it was made is itself again.
_pickled: "weakref.WeakValueDictionary[str, MetricsContext]" = weakref.WeakValueDictionary()


class MetricsContext:
    """Records one trial. Made by `otel_ml.init()` and `trial()`, and usable from any thread.

    A copy is the same context. One that is pickled to another process records into the same trial.
    """

    def __init__(self, shared: Shared, run: ActiveRun, *, root: bool) -> None:
        self._shared, self._session, self._run, self._root = shared, shared.session, run, root
        self._inbox, self._subject = run.writer.inbox, run.subject
        self._closed = False
        self._unattended: Unattended | None = None
        self._ambient = (sys.exc_info()[1], exits.uncaught())

    @property
    def experiment(self) -> str:
        """The experiment's name."""
        return self._session.writer.origin.experiment

    @property
    def name(self) -> str:
        """The trial's name."""
        return self._subject.trial

    @property
    def rank(self) -> int:
        """The rank of this process in a distributed job, and otherwise 0."""
        return self._subject.rank

    @property
    def should_stop(self) -> bool:
        """Whether an alarm, or SIGTERM under `handle_sigterm`, has asked this trial to stop."""
        return self._run.stop_reason is not None

    def report(
        self, values: Mapping[Any, Any], *, step: int | None = None, group: str | None = None
    ) -> None:
        """Queue one step's values. Never raises, and never waits for a disk, network or GPU.

        `values` maps names to numbers, one-element tensors, or a `Histogram`, `Text`, `Table` or
        `Image`. `step` defaults to the one after the last reported, skipping any that these names
        already have. `group="val"` stores "acc" as "val/acc".
        """
        run, inbox = self._run, self._inbox
        if type(values) is dict and (group is None or type(group) is str):
            copy = values.copy()
            usual = float  # A local name is quicker to look up.
            # A plain loop is quicker here than any of the built-ins that would say the same.
            for value in copy.values():
                if type(value) is not usual and type(value) not in READY:
                    break
            else:
                count, steps = len(copy), run.steps
                if inbox.entered + count <= inbox.limit and not run.ended:
                    # The interpreter compares small integers more quickly.
                    if type(step) is int and (
                        (step >= 0 and step < 10**9) or _LOWEST_STEP < step < _HIGHEST_STEP
                    ):
                        inbox.entered += count
                        if step < steps.last[2]:
                            steps.go_back(step, group, copy)
                        steps.last = item = (self._subject, _now_ns(), step, group, copy)
                        inbox.items.append(item)
                        return
                    if step is None:
                        inbox.entered += count
                        inbox.items.append(steps.stamp(self._subject, _now_ns(), group, copy))
                        return
        run.report(values, step, group)

    def timer(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Time a `with` block, in seconds, as the metric `time/NAME`.

        It counts towards the step after the last one reported, so report at the end of each step.
        """
        return TimerScope(self._run, name)

    def span(
        self, name: str, attributes: Mapping[str, Any] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Record a `with` block as a span, with any exception that it raises.

        Spans that start inside the block, OTel's own included, become its children.
        """
        return SpanScope(self._run, name, attributes, connects=True)

    def watch_layers(self, model: Any, *, every: int = 100, activations: bool = True) -> None:
        """Watch a torch module, so that `otel-ml why` can name the first layer to go wrong.

        Each step is checked, and the layers' norms and histograms are stored once in `every` steps.
        It lasts until the trial ends, changes nothing in the model, and waits for a GPU only when
        CUDA first loads a kernel. `activations=False` leaves out the layers' inputs and outputs,
        whose checks slow a GPU's step by a seventh or more. Raises ConfigError.
        """
        from otel_ml._hooks.layers.install import watch

        watch(self._run, model, every=every, activations=activations)

    def trial(self, name: str, params: Any = None) -> "MetricsContext":
        """Start another trial of this experiment, such as a fold or a point of a sweep."""
        info = self._shared.info.changed(params=check_params(params))
        run = self._session.writer.start_run(
            check_name("trial", name), info, rank=self.rank, parent_id=self._subject.run
        )
        if not self._run.info.has_trials:
            self._run.update(has_trials=True)
        return make_current(MetricsContext(self._shared, run, root=False))

    def set_params(self, params: Any) -> None:
        """Add to this attempt's parameters, for those that are known only after `init`."""
        writer = self._session.writer
        writer.leave_parent()
        if self._run.ended or writer.state == "closed":
            writer.health.drop("other_records")
            writer.warn_late("closed:params", "set_params() came after close(), and is ignored.")
            return
        added = copy_params(params, lambda message: writer.health.warn(message, message))
        self._run.update(params={**self._run.info.params, **added})

    def checkpoint(
        self,
        *,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        wait: bool = False,
        sharded: bool = False,
    ) -> contextlib.AbstractContextManager[Path]:
        """Use as `with ctx.checkpoint(step=step) as folder:`, and save your files into `folder`.

        When the block ends, they are committed to the store of `init(checkpoints=...)`, in the
        background unless `wait`. `metrics` are what the store ranks its checkpoints by.
        Raises CheckpointError for an earlier commit that failed, or with `wait` for this one.
        Only rank 0 saves, unless `sharded`: then every rank calls this with the same step, and the
        checkpoint commits once all have. Every rank can restore.
        """
        return self._checkpoints().checkpoint(
            self._run, step=step, metrics=metrics, wait=wait, sharded=sharded
        )

    def latest_checkpoint(self) -> "Checkpoint | None":
        """The trial's newest intact checkpoint, in a local folder, or None if it has none."""
        return self._checkpoints().latest(self._run)

    def best_checkpoint(self) -> "Checkpoint | None":
        """Like `latest_checkpoint`, but the best by the metric `by` of the `Checkpoints` store."""
        return self._checkpoints().best(self._run)

    def flush(self, timeout_s: float = 5.0) -> bool:
        """Wait up to `timeout_s` for all reports to be written and sent. True if they were."""
        done = self._session.flush(timeout_s)
        self._raise_if_strict([] if done else [f"flush() did not finish in {timeout_s:g} s."])
        return done

    def stats(self) -> dict[str, Any]:
        """Counts of values `reported`, `written`, `queued` and `dropped` (by reason), background
        `errors`, and the state of the `destinations`, for this whole process."""
        return self._session.stats()

    def close(self) -> None:
        """End the trial. The context that `init` returned also delivers what is left, within
        `close_timeout_s`. Called in an `except` or `finally` block, it records that exception."""
        self._finish(self._cause_of(sys.exc_info()[1]))

    def __enter__(self) -> "MetricsContext":
        self._stop_watching()
        if self._run.context is self:
            in_progress.enter(self._run)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._finish(exits.cause_of(error))

    def __copy__(self) -> "MetricsContext":
        return self

    def __deepcopy__(self, memo: object) -> "MetricsContext":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._shared.is_sent:
            _pickled[self._subject.run] = self
        return _unpickle, (tickets.issue(self._session, self._run),)

    def _cause_of(self, error: BaseException | None) -> Cause | None:
        """An error that was being handled when the trial began is not the trial's."""
        return None if error in self._ambient else exits.cause_of(error)

    def _stop_watching(self) -> None:
        if self._unattended:
            self._unattended.stop()
            self._unattended = None

    def _close_unattended(self) -> None:
        cause = self._cause_of(exits.uncaught() or sys.exc_info()[1])
        try:
            self._finish(cause or (self._unattended.cause() if self._unattended else None))
        except Error as failure:  # Nobody is left to catch it.
            log.warning("otel_ml: %s", failure)

    def _finish(self, cause: Cause | None) -> None:
        if self._closed:
            return
        self._closed = True
        self._stop_watching()
        try:
            if self._shared.checkpoints:
                self._shared.checkpoints.finish(None if self._root else self._run)
        except BaseException as failure:
            self._end(cause or exits.cause_of(failure))
            if cause is None or not isinstance(failure, CheckpointError):
                raise
            log.warning("otel_ml: %s", failure)  # The loop's own exception must not be replaced.
        else:
            self._end(cause)
            if self._root and cause is None:
                self._raise_if_strict([])

    def _end(self, cause: Cause | None) -> None:
        session = self._session
        others = [run for run in session.writer.runs if run is not self._run]
        for run in [*others, self._run] if self._root else [self._run]:
            if cause:
                run.end(cause.status, cause.error)
            else:
                run.end("stopped" if run.stop_reason else "finished")
        if self._root:
            try:
                session.close()  # First, so that `handle_sigterm` covers it.
            finally:
                for undo in self._shared.undo:
                    undo()
        elif session.is_child:
            # A pool kills its workers as soon as it has their results.
            session.flush(2)

    def _checkpoints(self) -> "CheckpointManager":
        if self._shared.is_sent:
            raise ConfigError("Use checkpoints in the process that called init(), not in a worker.")
        if self._shared.checkpoints is None:
            raise ConfigError('Name a store first: init(checkpoints=otel_ml.Checkpoints("ckpt")).')
        return self._shared.checkpoints

    def _raise_if_strict(self, more: list[str]) -> None:
        if self._shared.strict and (trouble := self._session.trouble() + more):
            raise TelemetryError(" ".join(trouble))


def _unpickle(ticket: tickets.Ticket) -> MetricsContext:
    """Users' pickles name this function, so it stays here."""
    if (original := _pickled.get(ticket["subject"][1])) is not None:
        return original
    session, run = tickets.redeem(ticket)
    inherited = RunInfo(
        launch=run.info.launch, world_size=run.info.world_size, modes=run.info.modes
    )
    inherited = inherited.changed(tags=run.info.tags, notes=run.info.notes)
    shared = Shared(session, inherited, strict=False, checkpoints=None, is_sent=True)
    return MetricsContext(shared, run, root=False)


def make_current(ctx: MetricsContext) -> MetricsContext:
    """For one whose trial has just started. One that came as a pickle is never `current()`."""
    ctx._run.context = ctx
    in_progress.enter(ctx._run)
    return ctx


def declare_purpose(ctx: MetricsContext, purpose: Purpose) -> None:
    """For the framework adapters, which know whether a loop trains before its reports show it."""
    ctx._run.update(purpose=purpose)
