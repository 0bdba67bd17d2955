"""Which parameters changed a sweep's result. `docs/guides/ui-sweep.md` gives the rules.

Where trials differ in one parameter only, as in a grid, those are compared. Elsewhere parameters
are added to a model of the results' ranks one at a time, and one is named only if no other could
stand in for it.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from otel_ml._analysis.significance import Residual, chance_of_gain, fit, span
from otel_ml._analysis.sweep_parameters import numbered
from otel_ml._read.arrow import Array

CHANCE = 0.01  # Of naming any parameter, in a sweep where none matters.
_LEAST_SHARE = 0.01
_RANK_VARIANCE = 0.5  # A few ranks fit perfectly far more often than a few measurements do.
_TIED = 0.9  # The share of one parameter's variance that another accounts for.
_MAX_LEVELS, _MAX_NUMERIC_LEVELS, _MAX_STEPS, _MAX_STAND_INS = 32, 5, 12, 3
_FENCE = 3.0  # In interquartile ranges.

Levels = Mapping[str, Sequence[Hashable]]


class Effect(NamedTuple):
    """With `share`, the parameter matters. `rivals` could stand in for it."""

    share: float | None = None
    rivals: tuple[str, ...] = ()
    is_testable: bool = True


def effects(settings: Levels, seeds: Levels, results: Array) -> dict[str, Effect]:
    """Each parameter has a level for each result. A result may be infinite, but not NaN."""
    if (finite := np.isfinite(results)).all():
        return _effects(settings, seeds, results, CHANCE)

    def of_finite(levels: Levels) -> Levels:
        return {name: list(itertools.compress(own, finite)) for name, own in levels.items()}

    # Divergence may be the effect. Or one seed of the best setting diverged, and hides an effect.
    found = _effects(settings, seeds, results, CHANCE / 2)
    others = _effects(of_finite(settings), of_finite(seeds), results[finite], CHANCE / 2)
    return {n: others[n] if others[n].share and not one.share else one for n, one in found.items()}


def _effects(settings: Levels, seeds: Levels, results: Array, chance: float) -> dict[str, Effect]:
    varied = {name: own for name, own in settings.items() if len(set(own)) > 1}
    found = dict.fromkeys(settings, Effect(is_testable=False))
    if not varied:
        return found
    codes = {name: numbered(own) for name, own in varied.items()}
    cells = _combined(list(codes.values()), len(results))
    first = np.unique(cells, return_index=True)[1]
    # Seeds repeat whatever a model misses about their setting, so a setting counts once.
    by_cell = {name: [own[at] for at in first] for name, own in varied.items()}
    parents = [numbered(own) for own in by_cell.values() if None not in own]
    parents = [own for own in parents if own.max() < _MAX_LEVELS]
    made = {name: _columns(own, parents) for name, own in by_cell.items()}
    columns = {name: span(own - own.mean(axis=0)) for name, own in made.items() if own is not None}
    ranks, limit = _ranks(results), chance / len(varied)
    cell_ranks = _ranks(np.bincount(cells, ranks) / np.bincount(cells))
    modelled = _modelled(cell_ranks, columns, limit / 2)
    for name in varied:
        strata = _combined([own for other, own in codes.items() if other != name], len(cells))
        is_matched = strata.max() < cells.max()
        own = columns[name][cells] if name in columns else None
        share = _matched(results, ranks, own, cells, strata, limit / 2) if is_matched else None
        if tied := [seed for seed in seeds if _decides(numbered(seeds[seed]), codes[name])]:
            found[name] = Effect(rivals=tuple(tied))
        elif share is not None:
            found[name] = Effect(share)
        elif name in modelled:
            found[name] = modelled[name]
        elif not is_matched and (tied := _always_with(name, columns, codes)):
            found[name] = Effect(rivals=tuple(tied))
        else:
            found[name] = Effect(is_testable=name in columns)
    return found


def _combined(codes: Sequence[Array], size: int) -> Array:
    """0, 1, … for each combination."""
    found = np.zeros(size, int)
    for own in codes:
        if found.max() < size - 1:
            found = np.unique(found * size + own, return_inverse=True)[1]
    return found


def _matched(
    results: Array, ranks: Array, own: Array | None, cells: Array, strata: Array, limit: float
) -> float | None:
    """Among trials that are alike in all else. Returns the share, if the parameter matters."""
    without, within = fit(ranks, [], strata), fit(ranks, [], cells)
    total, models = fit(ranks, []).squares, []
    if own is not None:
        including = fit(ranks, [own], strata)
        models.append((including, chance_of_gain(without, including, _RANK_VARIANCE)))
    values = _fenced(results)
    if (gaps := np.diff(np.unique(values))).size:
        # Results in coarse steps, such as an accuracy, are often equal by chance.
        least = float(gaps.min()) ** 2 / 4
        before = fit(values, [], strata)
        repeated = np.bincount(cells)[cells] > 1
        if repeated.mean() > 0.5:  # This also finds an effect whose sign depends on the rest.
            models.append((within, chance_of_gain(before, fit(values, [], cells), least)))
    passed = [model for model, chance in models if chance < limit / len(models)]
    share = max((_share(without, model, total) for model in passed), default=0.0)
    return share if share >= _LEAST_SHARE else None


def _modelled(ranks: Array, columns: Mapping[str, Array], limit: float) -> dict[str, Effect]:
    known: dict[frozenset[str], Residual] = {}

    def model(names: Sequence[str]) -> Residual:
        if (key := frozenset(names)) not in known:
            known[key] = fit(ranks, [columns[name] for name in names])
        return known[key]

    def chance(name: str, given: Sequence[str]) -> float:
        return chance_of_gain(model(given), model([*given, name]), _RANK_VARIANCE)

    def share(name: str, given: Sequence[str]) -> float:
        return _share(model(given), model([*given, name]), model([]).squares)

    def adds(name: str, given: Sequence[str], most: float) -> bool:
        return chance(name, given) < most and share(name, given) >= _LEAST_SHARE

    chosen: list[str] = []
    while len(chosen) < _MAX_STEPS:
        useful = [name for name in columns if name not in chosen and adds(name, chosen, limit)]
        if not useful:
            break
        chosen.append(max(useful, key=lambda name: share(name, chosen)))

    rivals = {}
    for name in chosen:
        rest = [other for other in chosen if other != name]
        rivals[name] = [
            other
            for other in columns
            if other not in chosen
            and share(other, rest) > share(name, rest) / 2
            and not adds(name, [*rest, other], CHANCE)
        ]
    found = {}
    for name in chosen:
        rest = [other for other in chosen if other != name]
        if not adds(name, rest, CHANCE):
            continue  # Those that were added after it explain what it seemed to.
        # A product of two parameters fits better than either, and is no better than both.
        gains = {other: share(other, rest) for other in columns if other not in chosen}
        likeliest = sorted(gains, key=lambda other: -gains[other])[:_MAX_STAND_INS]
        stand_ins = [other for other in likeliest if gains[other] > share(name, rest) / 5]
        if not rivals[name] and not adds(name, [*rest, *stand_ins], CHANCE):
            rivals[name] = stand_ins
        if not rivals[name]:
            found[name] = Effect(share(name, rest))
            continue
        together = [name, *rivals[name]]
        for one in together:
            found.setdefault(one, Effect(rivals=tuple(o for o in together if o != one)))
    return found


def _share(without: Residual, including: Residual, total: float) -> float:
    """Of the variance, less what as many meaningless columns would explain."""
    variance = including.squares / max(1, including.freedom)
    gain = without.squares - including.squares - (without.freedom - including.freedom) * variance
    return max(0.0, gain / total) if total else 0.0


def _columns(own: Sequence[Hashable], parents: Sequence[Array]) -> Array | None:
    """A curve through the order of its numbers, and a mean for each other value.

    None if its values hardly repeat and have no order.
    """
    is_number = np.array([isinstance(one, int | float) for one in own])
    numbers = sorted({one for one in own if isinstance(one, int | float)})
    is_curve = len(numbers) > _MAX_NUMERIC_LEVELS
    is_absent = np.array([one is None for one in own])
    codes = numbered("number" if is_curve and isinstance(one, int | float) else one for one in own)
    if codes.max() >= _MAX_LEVELS or (len(own) > _MAX_NUMERIC_LEVELS and not _repeats(codes)):
        return None
    found = np.eye(codes.max() + 1)[codes]
    if is_curve:
        spread = np.linspace(-1, 1, len(numbers))
        places: dict[Hashable, float] = dict(zip(numbers, spread, strict=True))
        x = np.array([places.get(one, 0.0) for one in own])
        degree = 2 if len(numbers) < 30 else 4 if len(numbers) < 200 else 8
        curve = np.polynomial.legendre.legvander(x, degree)[:, 1:] * is_number[:, None]
        found = np.column_stack([found, curve])
    # That only SGD has a momentum is a fact about the optimiser.
    if is_absent.any() and any(_decides(one, is_absent) for one in parents):
        found = np.where(is_absent[:, None], 0, found - found[~is_absent].mean(axis=0))
    return found


def _repeats(codes: Array) -> bool:
    return bool(codes.max() + 1 < len(codes))


def _decides(codes: Array, other: Array) -> bool:
    """Whether the first tells the second, other than by being different in nearly every trial."""
    pairs = len(np.unique(codes * len(codes) + other))
    return bool(pairs == codes.max() + 1 <= len(codes) / 2)


def _always_with(name: str, columns: Mapping[str, Array], codes: Mapping[str, Array]) -> list[str]:
    """The parameters that it cannot be told from, whatever the results are."""
    if (own := columns.get(name)) is None:
        return []
    has_few_levels = codes[name].max() < _MAX_NUMERIC_LEVELS
    return [
        other
        for other, theirs in columns.items()
        if other != name
        and (
            ((theirs.T @ own) ** 2).sum() > _TIED * own.shape[1]
            or (has_few_levels and _decides(codes[name], codes[other]))
        )
    ]


def _ranks(values: Array) -> Array:
    """Equal values share their mean rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Array = (np.cumsum(counts) - (counts - 1) / 2)[inverse]
    return ranks


def _fenced(results: Array) -> Array:
    """About 1 in size, with trials that diverged brought in to where they drown no others."""
    finite = results[np.isfinite(results)]
    if not finite.size:
        return np.sign(results)
    low, high = np.quantile(finite, [0.25, 0.75], method="nearest")
    size = high - low or np.abs(finite - low).max() or 1.0
    with np.errstate(over="ignore"):
        fenced: Array = np.clip((results - low) / size, -_FENCE, 1 + _FENCE)
    return fenced
