"""Where a Keras model is in its trial.

Keras has no count of steps. The nearest is the optimizer's, which is saved with the weights. But
that starts again at `compile`, skips the steps that loss scaling rejects, and runs at any rate or
stands still under a `train_step` of the user's own. So steps are counted by the callback, and the
optimizer's count only shows that other weights were loaded, and which.
"""

from typing import Any

import keras

from otel_ml.integrations._progress import KerasPosition, ModelProgress


def count_of(model: Any) -> int:
    """Waits for the device. 0 if there is no optimizer, or an error has destroyed its state."""
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    try:
        # The public one is divided by `gradient_accumulation_steps`.
        count = optimizer._iterations if hasattr(optimizer, "_iterations") else optimizer.iterations  # type: ignore[union-attr]
        return int(keras.ops.convert_to_numpy(count))
    except Exception:
        return 0


def mark(progress: ModelProgress, count: int, steps_done: int, epoch: int) -> None:
    progress.marks[count], progress.last_count = KerasPosition(steps_done, epoch), count


def first_step(progress: ModelProgress, count: int, epoch: int, steps_per_epoch: int) -> int:
    """Of a `fit` that begins at `epoch`."""
    known = progress.marks.get(count) if count else None
    if progress.last_count is None:  # The model was not seen training.
        # A file of weights may have no optimizer, and then only the epoch tells.
        guess = max(count + progress.offset, epoch * steps_per_epoch)
        return known.steps_done if known else guess
    if not _has_other_weights(progress, count):
        return progress.highest_step + 1
    # Only a resume takes steps back. To load the best weights and train on is to go forward.
    if known and 0 < epoch <= known.epoch + 1:
        return known.steps_done
    return max(progress.highest_step + 1, _steps_done(progress, count))


def last_step(progress: ModelProgress, count: int) -> int:
    """The step that made the model's weights."""
    if _has_other_weights(progress, count):
        return _steps_done(progress, count) - 1
    return max(0, progress.highest_step)


def _has_other_weights(progress: ModelProgress, count: int) -> bool:
    return count not in (0, progress.last_count)


def _steps_done(progress: ModelProgress, count: int) -> int:
    """Counts from the nearest mark, for a model that was trained or saved without the callback."""
    if below := [marked for marked in progress.marks if 0 < marked <= count]:
        nearest = max(below)
        return progress.marks[nearest].steps_done + count - nearest
    return count + progress.offset
