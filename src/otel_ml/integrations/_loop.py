"""A framework's loop, seen through its hooks: what the adapters share."""

import atexit
import contextlib
import inspect
import numbers
import os
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import otel_ml
from otel_ml._api.context import declare_purpose
from otel_ml.integrations._calls import CallWatcher
from otel_ml.integrations._progress import ModelProgress, progress_of
from otel_ml.integrations._vote import Gather, StopVote

# Contexts that have a training loop's parameters, which an evaluation's must not replace.
_trained: "weakref.WeakSet[otel_ml.MetricsContext]" = weakref.WeakSet()


class _Abandoned(BaseException):
    """The loop never said that it ended. Being no `Exception`, it ends the trial as stopped."""


class Loop:
    """Records to `ctx`, or to a context of its own that lasts from `begin` to `end`.

    Outside those two it records nothing and can be pickled, unless it was given a context.
    Its methods take the framework's steps, and add `progress.offset`.
    """

    def __init__(self, ctx: "otel_ml.MetricsContext | None", options: dict[str, Any]) -> None:
        if ctx is not None and (options or not isinstance(ctx, otel_ml.MetricsContext)):
            raise otel_ml.ConfigError(
                "Give either the context from otel_ml.init(), or init's arguments by name, as in "
                'OtelMLCallback(experiment="resnet").'
            )
        try:
            inspect.signature(otel_ml.init).bind(**options)
        except TypeError as error:
            raise otel_ml.ConfigError(f"OtelMLCallback takes init's arguments: {error}.") from None
        self.ctx: otel_ml.MetricsContext | None = None
        self.is_training = False
        # These two are of the last `begin`, or of the checkpoint that was loaded since.
        self.progress = ModelProgress()
        self._trial: str | None = None
        self._own_trials: set[tuple[str, str]] = set()
        self._ends_with_call = False
        self.undo = contextlib.ExitStack()
        self._given, self._options = ctx, options
        self._spans: dict[str, contextlib.AbstractContextManager[None]] = {}
        self._seconds: dict[str, float] = {}
        self._phase: str | None = None
        self._since, self._pid = 0.0, 0
        self._vote = StopVote(None)

    def state(self) -> dict[str, Any]:
        """What a checkpoint needs to find its trial, and its place there."""
        return {"trial": self._trial, "offset": self.progress.offset}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._trial = state.get("trial")
        self.progress = ModelProgress(offset=state.get("offset", 0))

    def begin(
        self,
        params: Mapping[str, Any],
        *,
        model: object | None,
        trains: bool,
        continues: bool,
        restored: bool = False,
        calls: CallWatcher | None = None,
        rank: int = 0,
        world_size: int = 1,
        gather: Gather | None = None,
        broadcast: Callable[[str | None], str | None] = lambda name: name,
    ) -> None:
        """A trial that has no name takes the one that this callback recorded `model` in.

        Failing that, with `continues`, it takes the last loop's or the loaded checkpoint's.
        `restored` says that a checkpoint has replaced whatever the model had learned.
        """
        self.end(_Abandoned())
        known = progress_of(model)
        own = [] if restored else [key[1] for key in known if key in self._own_trials]
        inherited = self._trial if continues else None
        ctx = self._given or self._init(own[-1] if own else inherited, rank, world_size, broadcast)
        if ctx is not self._given:
            declare_purpose(ctx, "training" if trains else "evaluation")
        if trains or ctx not in _trained:
            ctx.set_params(params)
            ctx.set_params(self._options.get("params"))  # The user's own come first.
        if trains:
            _trained.add(ctx)

        key, is_inherited = (ctx.experiment, ctx.name), ctx.name == inherited
        if key in known and not restored:
            self.progress = known[key]
        else:
            self.progress = ModelProgress(offset=self.progress.offset if is_inherited else 0)
            # A model that is only evaluated in another's trial must not go on to train there.
            if trains or not (is_inherited or restored):
                known[key] = self.progress
        self._own_trials.add(key)

        self.ctx, self._trial, self._pid = ctx, ctx.name, os.getpid()
        self.is_training = trains
        self._vote = StopVote(gather if world_size > 1 else None)
        self._ends_with_call = calls is not None and calls.tell_at_end(self.end)
        atexit.register(self._at_exit)

    def finish(self) -> None:
        """The framework says that the loop is over, but the call that ran it may yet raise."""
        self.is_training = False
        if not self._ends_with_call:
            self.end()

    def end(self, error: BaseException | None = None) -> None:
        self.undo.close()
        if (ctx := self.ctx) is None:
            return
        for name in reversed(list(self._spans)):
            self.close_span(name, error)
        self.ctx, self._phase, self._seconds, self._vote = None, None, {}, StopVote(None)
        self.is_training = False
        atexit.unregister(self._at_exit)
        if ctx is not self._given:
            ctx.__exit__(*_exception_info(error))

    def report(self, values: Mapping[str, Any], step: Any, group: str | None = None) -> None:
        if (ctx := self.ctx) is None or not values:
            return
        if isinstance(step, numbers.Integral):  # A logger may be given anything.
            step = int(step) + self.progress.offset
            if self.is_training and step > self.progress.highest_step:
                self.progress.highest_step = step
        ctx.report(values, step=step, group=group)

    def report_evaluation(self, values: Mapping[str, Any], stored_step: int) -> None:
        self.report(values, stored_step - self.progress.offset)

    def should_stop(self) -> bool:
        """The same answer on every rank. Each must ask once a step."""
        return self.ctx is not None and self._vote.cast(self.ctx.should_stop)

    def clock(self, phase: str | None) -> None:
        """Count the time from now on towards `phase`, or towards none."""
        now = time.perf_counter()
        if self._phase:
            self._seconds[self._phase] = self._seconds.get(self._phase, 0.0) + now - self._since
        self._phase, self._since = phase, now

    def restart_clock(self, phase: str | None) -> None:
        """Like `clock`, but the time since the last change counts towards nothing."""
        self._phase, self._since = phase, time.perf_counter()

    def report_clock(self, step: int, then: str | None) -> None:
        # Not `ctx.timer`, which finds its step from the last report: frameworks log few steps.
        self.clock(then)
        seconds, self._seconds = self._seconds, {}
        self.report(seconds, step, group="time")

    def open_span(self, name: str, **attributes: Any) -> None:
        if self.ctx and name not in self._spans:
            self._spans[name] = span = self.ctx.span(name, attributes)
            span.__enter__()

    def is_open(self, span: str) -> bool:
        return span in self._spans

    def close_span(self, name: str, error: BaseException | None = None) -> None:
        if span := self._spans.pop(name, None):
            span.__exit__(*_exception_info(error))

    def save(self, step: int, path: object, write: Callable[[], Any]) -> Any:
        """Record the framework's own saving, which is no part of a step."""
        if self.ctx is None:
            return write()
        phase = self._phase
        self.clock(None)
        attributes = {"step": step + self.progress.offset, "path": str(path)}
        with self.ctx.span("checkpoint.save", attributes):
            result = write()
        self.saved(step, path)
        self.clock(phase)
        return result

    def saved(self, step: int, path: object) -> None:
        """Note a checkpoint that the framework has finished writing."""
        if self.ctx and self.ctx.rank == 0:
            self._mark("checkpoint.commit", step, path=str(path), **_size(Path(str(path))))

    def resumed(self, step: int, **attributes: Any) -> None:
        self._mark("checkpoint.restore", step, **attributes)

    def wrap(self, owner: object, method: str, wrapper: Callable[..., Any]) -> None:
        """Until `end`, have one object's method call `wrapper(original, ...)`."""
        own, original = vars(owner), getattr(owner, method)
        if method in own:
            self.undo.callback(own.__setitem__, method, original)
        else:
            self.undo.callback(own.pop, method, None)
        own[method] = lambda *args, **kwargs: wrapper(original, *args, **kwargs)

    def _init(
        self,
        trial: str | None,
        rank: int,
        world_size: int,
        broadcast: Callable[[str | None], str | None],
    ) -> "otel_ml.MetricsContext":
        # Alone, a framework may not know of a launcher that `init` does.
        place = {"rank": rank, "world_size": world_size} if world_size > 1 else {}
        options: dict[str, Any] = place | self._options
        if options.get("trial") is None and not _is_named_from_outside():
            options["trial"] = trial
        if rank != 0:
            options["trial"] = broadcast(options.get("trial"))
        ctx = otel_ml.init(**options).__enter__()
        if rank == 0:
            broadcast(ctx.name)
        return ctx

    def _mark(self, name: str, step: int, **attributes: Any) -> None:
        self.open_span(name, step=step + self.progress.offset, **attributes)
        self.close_span(name)

    def _at_exit(self) -> None:
        """For a loop that raised outside any watched call, such as a subclass's own `train`."""
        if os.getpid() == self._pid:
            self.end(getattr(sys, "last_value", None) or _Abandoned())


def _is_named_from_outside() -> bool:
    # Under Ray a trial may resume from another's checkpoint, and keeps its own name.
    under_ray = "ray.tune" in sys.modules or "ray.train" in sys.modules
    return under_ray or bool(os.environ.get("OTEL_ML_TRIAL"))


def _exception_info(error: BaseException | None) -> tuple[Any, Any, Any]:
    return (None, None, None) if error is None else (type(error), error, error.__traceback__)


def _size(path: Path) -> dict[str, int]:
    """Nothing for a checkpoint that is remote, or still being written by another thread."""
    try:
        files = (file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
        return {"bytes": sum(file.stat().st_size for file in files)}
    except OSError:
        return {}
