"""One call of Keras's `fit`: its batches and epochs, as steps."""

import math
import time
from collections.abc import Mapping
from typing import Any

from otel_ml.integrations import _keras_steps as steps
from otel_ml.integrations._in_order import StepSorter
from otel_ml.integrations._loop import Loop

# How long a `fit` that raised waits for the results of its last batches.
_LAST_RESULTS_S = 1.0


class Fit:
    """`end_batch` may be called from any thread. Steps here are without `progress.offset`."""

    def __init__(self, loop: Loop, model: Any, steps_per_epoch: int | None) -> None:
        self._loop, self._model, self._steps_per_epoch = loop, model, steps_per_epoch or 0
        self._steps_per_execution = getattr(model, "steps_per_execution", None) or 1
        self._epoch: int | None = None
        self._first = 0  # The step of this epoch's batch 0.
        self._begun = self._done = -1  # The latest step that has begun, and that has results.
        self._has_batches = False
        self._results = StepSorter(self._report_batch)
        self._reported: dict[str, Any] = {}  # At the latest step.
        self._epoch_logs: Mapping[str, Any] = {}

    def begin_epoch(self, epoch: int) -> None:
        self.report_added_values()
        if self._epoch is None:  # Only now has BackupAndRestore loaded the optimizer.
            self._place(epoch)
        self._epoch, self._first, self._epoch_logs = epoch, self._done + 1, {}
        self._loop.open_span("epoch", number=epoch)

    def begin_batch(self, batch: int) -> None:
        if self._epoch is None:  # A loop of the user's own need not have epochs.
            self.begin_epoch(0)
        self._loop.report_clock(self._begun, then="step")
        self._begun = self._step_of(batch)
        self._loop.begin_step(self._begun)
        self._results.expect(self._begun)

    def end_batch(self, batch: int, logs: Mapping[str, Any]) -> None:
        self._results.put(dict(logs), self._step_of(batch))

    def end_epoch(self, epoch: int, logs: Mapping[str, Any]) -> None:
        if self._epoch is None:
            self.begin_epoch(epoch)
        self._results.flush()
        if not self._has_batches:  # Nor need it have batches. Then each epoch is a step.
            self._done, self._reported = self._done + 1, {}
        if self._begun > self._done:  # It began a batch only to find that the data had ended.
            self._loop.reset_clock()
        self._loop.report_clock(self._done, then=None)
        self._begun, self._epoch_logs = self._done, logs
        self._reported.pop("epoch", None)
        self._report_news({"epoch": epoch, **logs})
        self._mark(self._done)
        self._loop.close_span("epoch")

    def report_added_values(self) -> None:
        """Callbacks that are listed later add to an epoch's logs, as schedulers add the rate."""
        self._report_news(self._epoch_logs)

    def save(self, save: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        step = max(self._begun, -self._loop.progress.offset)
        result = self._loop.save(step, filepath, lambda: save(filepath, *args, **kwargs))
        self._mark(self._begun)
        return result

    def end(self) -> None:
        # When `fit` raises, Keras's other threads may still be reading its last batches.
        until = time.monotonic() + _LAST_RESULTS_S
        while self._results.is_waiting and time.monotonic() < until:
            time.sleep(0.01)
        self._results.flush()
        self.report_added_values()
        self._mark(self._done)

    def _place(self, epoch: int) -> None:
        progress, count = self._loop.progress, steps.count_of(self._model)
        first = steps.first_step(progress, count, epoch, self._steps_per_epoch)
        is_resumed = first != progress.highest_step + 1
        progress.offset, progress.highest_step = first - count, first - 1
        self._begun = self._done = count - 1
        if is_resumed:
            self._loop.resumed(count)

    def _step_of(self, batch: int) -> int:
        """The last of the batches that are run together. Keras's number may lie past the data."""
        begin = batch - batch % self._steps_per_execution
        end = begin + self._steps_per_execution
        if begin < self._steps_per_epoch:
            end = min(end, self._steps_per_epoch)
        return self._first + end - 1

    def _report_batch(self, values: Mapping[str, Any], step: int) -> None:
        self._loop.report(values, step)
        self._has_batches = True
        self._done, self._reported = max(self._done, step), dict(values)

    def _report_news(self, logs: Mapping[str, Any]) -> None:
        """The last batch's values are already the epoch's, unless `train_step` gives its own."""
        known = self._reported
        news = {n: v for n, v in logs.items() if n not in known or _differ(v, known[n])}
        known.update(news)
        self._loop.report(news, max(self._done, -self._loop.progress.offset))

    def _mark(self, step: int) -> None:
        if self._epoch is not None:
            progress = self._loop.progress
            steps_done = step + progress.offset + 1
            steps.mark(progress, steps.count_of(self._model), steps_done, self._epoch)


def _differ(value: Any, other: Any) -> bool:
    if not (isinstance(value, float) and isinstance(other, float)):
        return False
    return value != other and not (math.isnan(value) and math.isnan(other))
