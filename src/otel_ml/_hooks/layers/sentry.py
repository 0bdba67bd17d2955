"""Compares each pass with the usual ones, and stores a close look at those that are in trouble."""

import collections
import math
import operator
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from otel_ml._hooks.layers.passes import TensorTap, TracedCall
from otel_ml._hooks.layers.readings import PassReading, Vector
from otel_ml._model import layers
from otel_ml._model.layers import CloseLook, LayerCall, LayerState, TensorState
from otel_ml._model.records import Event
from otel_ml._record.run import ActiveRun

WINDOW = 16  # Calm passes between two looks at the weights.
SAMPLE_PASSES = 128  # The layers' inputs and outputs cost more to look at, and change slowly.
HISTORY = 32
WARM_UP = 8  # Passes before anything is usual.
# A layer's gradient is in trouble at this many times its own usual norm, and the whole model's.
OF_OWN, OF_TOTAL = 10.0, 2.0
WORSE = 10.0  # Trouble is stored again each time that it is this much worse.
CALM_PASSES = 4
# Trouble below this level still counts towards what is usual: healthy gradients can grow so much.
MILD = 100.0
# Looks that may be stored in a row, how many are kept for severe trouble, and how they come back.
BURST, RESERVE, PASSES_PER_LOOK = 48, 32, 100

_NO_LIMIT = float(np.finfo(float).max)

_Key = tuple[int, int]  # A layer, and the place of an input, or -1 for its output.


@dataclass
class _Spell:
    """Passes in trouble, with few calm ones between them."""

    last_step: int
    calm_passes: int = 0
    stored_level: float = 0.0


class Sentry:
    """Takes readings in order, once they have arrived."""

    def __init__(self, run: ActiveRun, names: Sequence[str], watcher: str) -> None:
        self._run, self._names, self._watcher = run, names, watcher
        zeros = np.zeros(len(names))
        self._passes = 0
        # Squares of a window's highest gradients. Those of accumulated batches grow within a step.
        self._highest = [0.0] * len(names)
        self._history: collections.deque[Vector] = collections.deque(maxlen=HISTORY)
        self._usual = zeros
        self._limits = [_NO_LIMIT] * len(names)  # Of squares.
        self._highest_total = 0.0
        self._weights = self._sizes = self._drift = zeros  # As at the last look at the weights.
        self._samples: dict[_Key, collections.deque[tuple[float, float]]] = {}
        self._masked: set[_Key] = set()  # Those that were infinite in a sound pass.
        self._had_numbers: set[_Key] = set()  # Those that were not NaN in one.
        self._spell: _Spell | None = None
        self._allowance = float(BURST)

    @property
    def wants_values(self) -> bool:
        """Whether the next pass's inputs and outputs are wanted, however calm it seems."""
        return bool(self._spell) or _is_sampled(self._passes + 1)

    def follow(self, names: Sequence[str], places: Sequence[int | None]) -> None:
        """Go on with these layers, which had those places. Of a new one, nothing is usual yet."""
        order = [-1 if place is None else place for place in places]
        now_at = {place: layer for layer, place in enumerate(places)}

        def moved(values: Vector | list[float], of_new: float = 0.0) -> Vector:
            return np.append(values, of_new)[order]

        def moved_keys(keys: Iterable[_Key]) -> dict[_Key, _Key]:
            return {(now_at[key[0]], key[1]): key for key in keys if key[0] in now_at}

        self._names = names
        self._highest = moved(self._highest).tolist()
        self._limits = moved(self._limits, _NO_LIMIT).tolist()
        self._history = collections.deque(map(moved, self._history), maxlen=HISTORY)
        self._usual, self._weights = moved(self._usual), moved(self._weights)
        self._sizes, self._drift = moved(self._sizes), moved(self._drift)
        self._samples = {new: self._samples[old] for new, old in moved_keys(self._samples).items()}
        self._masked = set(moved_keys(self._masked))
        self._had_numbers = set(moved_keys(self._had_numbers))

    def judge(self, reading: PassReading, *, is_last: bool = False) -> None:
        self._passes += 1
        self._allowance = min(BURST, self._allowance + 1 / PASSES_PER_LOOK)
        squares = reading.gradient_squares()
        is_calm = all(map(operator.le, squares, self._limits))
        if is_calm and not (is_last or self._spell or _is_due(self._passes)):
            self._keep_highest(squares)
            return
        with np.errstate(all="ignore"):
            is_calm = is_calm and not (is_last and _has_nan_output(reading))
            self._judge_closely(reading, squares, is_calm=is_calm, is_last=is_last)

    def _keep_highest(self, squares: list[float]) -> None:
        self._highest = list(map(max, self._highest, squares))

    def _judge_closely(
        self, reading: PassReading, squares: list[float], *, is_calm: bool, is_last: bool
    ) -> None:
        gradients, is_due = np.sqrt(squares), _is_due(self._passes)
        level = 0.0 if is_calm else self._level(gradients)
        if level == math.inf and (reading.scale or 0) >= 1 and not _has_nan_output(reading):
            # A GradScaler overflows on purpose. Real trouble soon takes its scale below 1.
            self._look_at_weights(reading, np.zeros_like(gradients), has_gradients=False)
            return
        has_stored = False
        if not is_calm:
            has_stored = self._note_gradients(reading, gradients, level)
        elif not is_last:
            self._note_calm(reading)
        if (is_due or is_last) and level < math.inf and not has_stored:
            self._look_at_weights(reading, gradients)
        if level < MILD:
            self._keep_highest(squares)
            if is_due and not is_last:
                self._learn(reading)

    def _level(self, gradients: Vector) -> float:
        is_high = ~(gradients <= np.sqrt(self._limits))
        pairs = zip(gradients[is_high].tolist(), self._usual[is_high].tolist(), strict=True)
        return max((layers.excess(*pair) for pair in pairs), default=math.inf)

    def _note_gradients(self, reading: PassReading, gradients: Vector, level: float) -> bool:
        """Returns whether a look was stored."""
        spell = self._note_trouble(reading)
        is_worse = level >= WORSE * spell.stored_level and spell.stored_level < math.inf
        if not (is_worse and self._may_store(is_severe=level >= MILD)):
            return False
        self._store(reading, self._close_look(reading, gradients))
        spell.stored_level = level
        return True

    def _note_trouble(self, reading: PassReading) -> _Spell:
        spell = self._spell = self._spell or _Spell(reading.step)
        spell.last_step, spell.calm_passes = reading.step, min(0, spell.calm_passes)
        return spell

    def _note_calm(self, reading: PassReading) -> None:
        if (spell := self._spell) is None:
            return
        spell.calm_passes += 1
        if spell.calm_passes >= CALM_PASSES:
            self._spell = None
            if spell.stored_level:
                self._submit(layers.LAYERS_CALM, reading, {"step": spell.last_step})

    def _look_at_weights(
        self, reading: PassReading, gradients: Vector, *, has_gradients: bool = True
    ) -> None:
        weights = reading.weights()
        earlier = self._earlier_weights(weights, reading.sizes)
        is_suspect = (~(weights <= layers.JUMP * earlier) & np.isfinite(earlier)).any()
        drift = np.nan_to_num(np.abs(weights - earlier))
        if is_suspect:
            look = self._close_look(reading, gradients, has_gradients=has_gradients)
            is_broken = any(one.has_broken_weights for one in look.layers)
            growth = np.array([one.growth for one in look.layers])
            is_severe = is_broken or growth.max() >= layers.LARGE_JUMP
            if (is_broken or growth.max() > 1) and self._may_store(is_severe=is_severe):
                self._store(reading, look)
                spell = self._note_trouble(reading)
                # It lasts until the next look, which shows whether they go on growing.
                spell.stored_level, spell.calm_passes = max(spell.stored_level, 1.0), -WINDOW
            if self._passes > WINDOW:
                drift = np.where(growth > 1, self._drift, drift)
        self._weights, self._sizes, self._drift = weights, reading.sizes, drift

    def _earlier_weights(self, weights: Vector, sizes: Vector) -> Vector:
        """A layer that is new, or has just been unfrozen, has not jumped from nothing."""
        return np.where(sizes <= self._sizes, self._weights, np.nan_to_num(weights, posinf=np.inf))

    def _learn(self, reading: PassReading) -> None:
        if self._passes <= WINDOW:  # The first, short windows are only for want of better.
            self._history.clear()
        self._history.append(np.sqrt(self._highest))
        self._highest = [0.0] * len(self._names)
        # The median of the windows in which a layer had a gradient: an expert may have few.
        ordered = np.sort(np.array(self._history), axis=0)
        middle = len(ordered) - 1 - (np.maximum((ordered > 0).sum(axis=0), 1) - 1) // 2
        self._usual = ordered[middle, np.arange(len(middle))]
        total = math.hypot(*self._usual.tolist())
        self._highest_total = max(self._highest_total, total)
        if self._passes >= WARM_UP:
            limits = np.maximum(OF_OWN * self._usual, OF_TOTAL * total)
            self._limits = np.where(self._usual > 0, limits**2, _NO_LIMIT).tolist()

        if _is_sampled(self._passes):
            reading.read_calls()
            for key, norms in _highest_by_place(reading).items():
                own = self._samples.setdefault(key, collections.deque(maxlen=5))
                own.append(norms)
                if norms[0] == math.inf:
                    self._masked.add(key)
            self._had_numbers.update(key for key, tap in _taps(reading) if not math.isnan(tap.norm))

    def _close_look(
        self, reading: PassReading, gradients: Vector, *, has_gradients: bool = True
    ) -> CloseLook:
        weights = reading.weights()
        reading.read_calls()
        earlier, sizes = self._earlier_weights(weights, reading.sizes), reading.sizes
        columns = np.stack([weights, earlier, self._drift, gradients, self._usual], axis=1)
        states = [
            LayerState(name, int(sizes[layer]), reading.tied_to.get(layer, []), *norms)
            for layer, (name, norms) in enumerate(zip(self._names, columns.tolist(), strict=True))
        ]
        places: dict[TensorTap, int] = {}
        tensors = []
        for key, tap in _taps(reading):
            if tap not in places:
                places[tap] = len(places)
                tensors.append(self._state_of(tap, key, reading, has_gradients))
        calls = [
            LayerCall(call.layer, [places[tap] for tap in self._inputs(call)], places[call.output])
            for call in reading.calls
        ]
        return CloseLook(reading.step, self._highest_total, states, tensors, calls)

    def _inputs(self, call: TracedCall) -> Iterator[TensorTap]:
        """Without a further one that has NaN in every pass, as labels with gaps do."""
        for place, tap in enumerate(call.inputs):
            key = (call.layer, place)
            if not place or key in self._had_numbers or key not in self._samples:
                yield tap

    def _state_of(
        self, tap: TensorTap, key: _Key, reading: PassReading, has_gradients: bool
    ) -> TensorState:
        samples = self._samples.get(key) or [(0.0, 0.0)]
        gradient = tap.gradient if has_gradients else None
        usual = statistics.median_high(value for value, _ in samples)
        is_mask = key in self._masked and tap.norm == math.inf
        return TensorState(
            value=tap.norm,
            usual_value=math.inf if is_mask else usual,
            is_overwritten=tap.is_overwritten,
            gradient=reading.unscaled(gradient.value) if gradient else 0.0,
            usual_gradient=statistics.median_high(gradient for _, gradient in samples),
            order=tap.order if gradient else 0,
        )

    def _may_store(self, *, is_severe: bool) -> bool:
        return self._allowance >= (1 if is_severe else RESERVE)

    def _store(self, reading: PassReading, look: CloseLook) -> None:
        self._allowance -= 1
        self._submit(layers.LAYERS_TROUBLE, reading, look.body())

    def _submit(self, name: str, reading: PassReading, body: dict[str, Any]) -> None:
        writer, body = self._run.writer, {"watcher": self._watcher, **body}
        writer.submit(Event(writer.origin, self._run.subject, reading.time_ns, name, body))


def _is_due(passes: int) -> bool:
    """Whether a window ends with this pass."""
    return passes % WINDOW == 0 or passes in (1, 2, 4, 8)


def _is_sampled(passes: int) -> bool:
    """Whether it adds to what is usual of the inputs and outputs. Each such pass ends a window."""
    return passes % SAMPLE_PASSES == 0 or passes in (1, 2, 4, 8, 16, 32, 64)


def _taps(reading: PassReading) -> Iterator[tuple[_Key, TensorTap]]:
    for call in reading.calls:
        yield from (((call.layer, place), tap) for place, tap in enumerate(call.inputs))
        yield (call.layer, -1), call.output


def _highest_by_place(reading: PassReading) -> dict[_Key, tuple[float, float]]:
    """A layer may be called many times in a pass."""
    found: dict[_Key, tuple[float, float]] = {}
    for key, tap in _taps(reading):
        value, gradient = found.get(key, (0.0, 0.0))
        own = reading.unscaled(tap.gradient.value) if tap.gradient else 0.0
        found[key] = max(value, tap.norm), max(gradient, own)
    return found


def _has_nan_output(reading: PassReading) -> bool:
    reading.read_calls()
    return any(math.isnan(call.output.norm) for call in reading.calls)
