"""The spells of trouble that a model's watcher stored, and what they add to `diverged`."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_ml._analysis import checkpoints, first_layer
from otel_ml._analysis.evidence import Evidence
from otel_ml._analysis.finding import Finding, Inconclusive, count
from otel_ml._analysis.first_layer import Blame
from otel_ml._base.text import safe
from otel_ml._model.layers import LARGE_JUMP, LAYERS_CALM, LAYERS_TROUBLE, LAYERS_WATCHED, CloseLook

SEVERE = 100.0  # Times a layer's usual gradient.
# A gradient has exploded at so many times a layer's usual norm and the whole model's highest. It
# must also be large in itself: one that leaves a plateau grows as much, from almost nothing.
EXPLODED, OF_HIGHEST, LARGE = 1000.0, 100.0, 100.0
# Weights have exploded if they grow so many times, to this root mean square.
EXPLODED_GROWTH, LARGE_WEIGHT = 10.0, 0.5
FIRST_STEPS = 16  # In these, a small model's weights may well go all the way to their goal.
BUILD_UP_STEPS = 48  # Mild trouble so long before severe trouble may have led to it.
LASTING_STEPS = 10


class TimedLook(NamedTuple):
    time: float
    look: CloseLook


@dataclass(eq=False)
class TroubleSpell:
    rank: int
    looks: list[TimedLook] = field(default_factory=list)
    end: float = math.inf
    last_step: int | None = None  # None if it never ended.

    @property
    def is_severe(self) -> bool:
        return any(_is_severe(one.look) for one in self.looks)

    @property
    def onset(self) -> TimedLook:
        """Healthy training can be in mild trouble for long, and then meet a real fault."""
        return next((one for one in self.looks if _is_severe(one.look)), self.looks[0])

    @property
    def start(self) -> float:
        return self.onset.time

    @property
    def step(self) -> int:
        return self.onset.look.step


class Explosion(NamedTuple):
    said: str  # The start of a sentence.
    is_of_weights: bool = False


class LayerEvidence:
    """Of one attempt. A spell that has explained a loss is not reported again."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._spells = evidence, _spells(evidence)
        self.is_watched = bool(
            self._spells or evidence.recording.events(evidence.attempt.everyone, LAYERS_WATCHED)
        )

    def explain(self, start: float, end: float, *, shown: float) -> str:
        """Sentences about the layers between these times, for a loss that was wrong by `shown`."""
        near = [one for one in self._spells if one.end >= start and one.start <= end]
        self._spells = [one for one in self._spells if one not in near]
        causes = [one for one in near if one.is_severe and one.start <= shown]
        apart = [one for one in near if any(_is_apart(one, later) for later in causes)]
        for one in near:
            if not one.is_severe:
                one.looks = [look for look in one.looks if look.time >= start]
        near = sorted((one for one in near if one.looks), key=lambda one: one.start)
        if not near:
            return "No watched layer's weights or gradient jumped then, so none can be named."
        if earlier := [one for one in near if one in apart and one.is_severe]:
            return _two_troubles(earlier, [one for one in near if one not in apart], self._evidence)
        return _blame(near, self._evidence).sentence

    def unexplained(self) -> Iterator[Finding | Inconclusive]:
        """Clipping, Adam or a filter may keep an explosion out of the reported loss."""
        spells = [one for one in self._spells if _explosion(one)]
        doubts = []
        while spells:
            together = [one for one in spells if one is spells[0] or one.start <= spells[0].end]
            spells = spells[len(together) :]
            verdict = self._verdict(together)
            if isinstance(verdict, Finding):
                yield verdict
            else:
                doubts.append(verdict)
        if doubts:
            more = f" There were {count(len(doubts), 'such case')}." if len(doubts) > 1 else ""
            yield doubts[0]._replace(what=doubts[0].what + more)

    def _verdict(self, spells: Sequence[TroubleSpell]) -> Finding | Inconclusive:
        evidence, spell = self._evidence, spells[0]
        attempt, blame = evidence.attempt, _blame(spells, evidence)
        said, is_of_weights = _explosion(spell) or Explosion("")
        steps = checkpoints.step_times(evidence)
        last_step, end = spell.last_step, spell.end
        if last_step is None:
            last_step = max(spell.looks[-1].look.step, int(steps.step[-1]) if steps else spell.step)
            end = max(spell.looks[-1].time, float(steps.time[-1]) if steps else 0.0)
        is_broken = spell.last_step is None and _is_not_finite(spell.looks[-1].look)
        if is_of_weights:
            is_lasting = steps is not None and spell.step - int(steps.step[0]) > FIRST_STEPS
        else:
            is_lasting = is_broken or last_step - spell.step >= LASTING_STEPS
        if not is_lasting:
            return Inconclusive(
                f"{said}, and no reported loss shows harm from it. {blame.sentence}",
                "If the model learns less well from there on, start with that.",
            )
        if is_of_weights:
            said += "."
        elif spell.last_step is None:
            said += ", and it did not recover."
        else:
            said += f", and the trouble lasted until step {last_step:,}."
        advice = "Look at that step's batch, and at the code and learning rate of what is named."
        if spell.last_step is None:
            advice = f"{checkpoints.resume_advice(evidence, spell.step)} {advice}".strip()
        has_broken_off = attempt.status(evidence.recording.now) in ("failed", "lost", "stopped")
        return Finding(
            kind="diverged",
            start=spell.start,
            end=end,
            lost_s=end - spell.start,
            evidence=f"{said} {blame.sentence}",
            advice=advice,
            is_ending=is_broken and has_broken_off,
        )


def _spells(evidence: Evidence) -> list[TroubleSpell]:
    found: list[TroubleSpell] = []
    for rank, part in evidence.attempt.ranks.items():
        events = [
            (event, name)
            for name in (LAYERS_TROUBLE, LAYERS_CALM)
            for event in evidence.recording.events(part.runs, name)
        ]
        open_by_watcher: dict[str, TroubleSpell] = {}
        for (time, body), name in sorted(events, key=lambda one: one[0].time):
            watcher = str(body.get("watcher"))
            if name == LAYERS_CALM:
                if isinstance(step := body.get("step"), int) and watcher in open_by_watcher:
                    spell = open_by_watcher.pop(watcher)
                    spell.end, spell.last_step = time, step
            elif look := CloseLook.of_body(body):
                if watcher not in open_by_watcher:
                    found.append(open_by_watcher.setdefault(watcher, TroubleSpell(rank)))
                open_by_watcher[watcher].looks.append(TimedLook(time, look))
    return sorted(found, key=lambda one: one.start)


def _is_apart(earlier: TroubleSpell, later: TroubleSpell) -> bool:
    """Whether calm passes lie between them, and they are not two stages of one rise."""
    first = later.looks[0].look
    has_ended = earlier.last_step is not None and earlier.last_step < first.step
    has_nan = _is_not_finite(earlier.onset.look) or _is_not_finite(first)
    return has_ended and has_nan and earlier.start < later.start  # Steps may go back.


def _two_troubles(
    earlier: Sequence[TroubleSpell], later: Sequence[TroubleSpell], evidence: Evidence
) -> str:
    """The first may leave large weights or a spoiled buffer, but calm passes break no weight."""
    first, second = _blame(earlier, evidence), _blame(later, evidence)
    step, onset = earlier[0].step, next(one for one in later if one.is_severe).onset.look
    if any(one.has_broken_weights for one in onset.layers):
        return f"{second.sentence} There was other trouble at step {step:,}, with calm after it."
    places = [
        f"in {safe(one.layer)}" if one.layer else "in no one layer" for one in (first, second)
    ]
    return (
        "Trouble came twice, and the data cannot tell whether the first led to the second. At step "
        f"{step:,} it began {places[0]}, and at step {onset.step:,} {places[1]}."
    )


def _blame(spells: Sequence[TroubleSpell], evidence: Evidence) -> Blame:
    """Ranks share their gradients, so all are in trouble at once, and one of them shows why."""
    first = next((one for one in spells if one.is_severe), spells[0])
    peers = [one for one in spells if one.step == first.step and one is not first]
    found = [(one.rank, _blame_within(one)) for one in (first, *peers)]
    located = [(rank, blame) for rank, blame in found if blame.is_located] or found[:1]
    # Another model of the same rank, such as a GAN's second, is only given the first one's NaN.
    rank, blame = next((one for one in located if one[1].layer), located[0])
    named = list(dict.fromkeys(other.layer for _, other in located if other.layer))
    if len(named) > 1:
        listed = ", ".join(map(safe, named))
        return Blame(f"At step {first.step:,} several layers went wrong at once: {listed}.")
    ranks = evidence.attempt.runs[0].info.world_size or 1
    if ranks > 1 and not blame.is_located and len(found) < ranks:
        return blame._replace(sentence=f"{blame.sentence} Watch the layers on every rank.")
    if len({one for one, _ in found}) > 1 and len(located) == 1 and blame.is_located:
        return blame._replace(sentence=f"{blame.sentence} That was on rank {rank}.")
    return blame


def _blame_within(spell: TroubleSpell) -> Blame:
    """A fault that grows is clearer later, for as long as it has not changed the forward pass."""
    onset, looks = spell.onset.look, [one.look for one in spell.looks]
    at = next(at for at, one in enumerate(looks) if one is onset)
    before = [one for one in looks[:at] if onset.step - one.step <= BUILD_UP_STEPS]
    after = [] if _is_not_finite(onset) else looks[at + 1 :]
    after = list(itertools.takewhile(first_layer.is_undisturbed, after))
    in_order = [onset, *after, *before] if first_layer.is_undisturbed(onset) else [*before, onset]
    found = list(map(first_layer.blame, in_order))
    return next((one for one in found if one.is_located), first_layer.blame(onset))


def _is_severe(look: CloseLook) -> bool:
    growth = max(one.growth for one in look.layers)
    return first_layer.level(look) >= SEVERE or growth >= LARGE_JUMP or _is_not_finite(look)


def _is_not_finite(look: CloseLook) -> bool:
    return (
        first_layer.level(look) == math.inf
        or any(one.has_broken_weights for one in look.layers)
        or any(math.isnan(look.tensors[call.output].value) for call in look.calls)
    )


def _explosion(spell: TroubleSpell) -> Explosion | None:
    for _, look in spell.looks:
        total = math.hypot(*(one.gradient for one in look.layers))
        is_large = total >= max(LARGE, OF_HIGHEST * look.highest_total)
        if _is_not_finite(look):
            return Explosion(f"The model had NaN or infinity in it at step {look.step:,}")
        if is_large and first_layer.level(look) >= EXPLODED:
            usual = math.hypot(*(one.usual_gradient for one in look.layers))
            said = f"The gradient's norm rose from its usual {usual:.3g} to {total:.3g}"
            return Explosion(f"{said} at step {look.step:,}")
    before_jump: dict[str, float] = {}
    for _, look in spell.looks:
        for one in look.layers:
            if one.growth > 1 and one.size:
                earlier = before_jump.setdefault(one.name, one.weight / one.growth)
                is_large = one.weight >= LARGE_WEIGHT * math.sqrt(one.size)
                if is_large and one.weight >= EXPLODED_GROWTH * earlier:
                    said = f"Weights had grown {one.weight / earlier:,.0f} times"
                    return Explosion(f"{said} by step {look.step:,}", is_of_weights=True)
    return None
