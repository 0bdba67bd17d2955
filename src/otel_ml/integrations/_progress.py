"""How far each model of this process has been trained, in each trial that it was part of.

A framework counts from 0 again with a new Trainer or optimizer. A reader would take those steps for
a restart, and hide the earlier ones. Here a "count" is the framework's own number of steps done,
and a "step" is what is stored.
"""

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_ml.integrations._opening import TrialOptions


class KerasPosition(NamedTuple):
    """How far training had come when Keras's optimizer had a certain count."""

    steps_done: int
    epoch: int


@dataclass
class ModelProgress:
    offset: int = 0  # Added to the framework's steps in the latest training loop.
    steps_done: int = 0
    highest_step: int = -1  # Of all that training reported. Some metrics have steps of their own.
    loaded_step: int | None = None  # Of a checkpoint that was loaded into the model to evaluate it.
    is_visitor: bool = False  # It was only evaluated, in a trial that another model trained in.
    run_name: str | None = None  # What the framework called the run.
    opened_with: TrialOptions | None = None  # None if the context was the user's own.
    # Keras's count is no count of steps, so it is looked up. See `_keras_steps.py`.
    marks: dict[int, KerasPosition] = field(default_factory=dict)
    last_count: int | None = None

    def start_training(self, count: int, first_step: int) -> None:
        """Put a loop after the earlier ones. A new count would first report at `first_step`."""
        if count == 0:
            self.offset = max(self.steps_done, self.highest_step + 1 - first_step)
        elif self.steps_done:
            self.offset = max(0, self.steps_done - count)
        self.advance_to(count)

    def advance_to(self, count: int) -> None:
        self.steps_done, self.loaded_step = count + self.offset, None

    def evaluation_step(self, count: int) -> int:
        """The count decides only for a model that was not seen training."""
        if self.loaded_step is not None:
            return self.loaded_step
        if self.steps_done or count == 0:
            return self.steps_done
        return count + self.offset


ByTrial = dict[tuple[str, str], ModelProgress]  # By experiment and trial, with the latest last.

# Not kept on the callback: each Trainer may have its own, and a callback must stay picklable.
# By `id`, because two models that are dataclasses may compare equal.
_models: dict[int, ByTrial] = {}


def progress_of(model: object | None) -> ByTrial:
    """What is put in the result is kept for as long as the model lives."""
    if model is None:
        return {}
    if id(model) not in _models:
        _models[id(model)] = {}
        weakref.finalize(model, _models.pop, id(model), None)
    return _models[id(model)]
