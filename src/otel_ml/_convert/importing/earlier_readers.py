"""Finds a log's values among those that an earlier version of the readers made of it.

That version may have given them other steps or names, or taken a setting or a total for a value.
What it stored cannot be taken back, and must not be stored a second time.
"""

import collections
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from otel_ml._convert.importing.points import IGNORED_FOR_RESTARTS, NO_TIME, ZONE_NS, Points, Series


class _Match(NamedTuple):
    lacking: list[int]  # Places among the new values.
    spare: list[int]  # Places among the stored ones.
    is_sound: bool  # No value took another's place.


def lacking(held: Mapping[str, Series], points: Points) -> list[int] | None:
    """Which of `points` are not in `held`, or None if the file itself has changed."""
    places = collections.defaultdict(list)
    for at, name in enumerate(points.names):
        places[name].append(at)
    fresh = [at for name in places.keys() - held.keys() for at in places[name]]
    spare: dict[tuple[int, str], list[str]] = collections.defaultdict(list)
    agreed = set()
    for name, series in held.items():
        match = _match_series(series, points, places[name])
        if not match.is_sound:
            return None
        if len(match.lacking) < len(places[name]):
            agreed.add(name)
        fresh += [places[name][at] for at in match.lacking]
        for at in match.spare:
            spare[series.steps[at], repr(series.values[at])].append(name)
    if not agreed & (held.keys() - IGNORED_FOR_RESTARTS or held.keys()):
        return None

    def was_renamed(at: int) -> bool:
        names = spare.get((points.steps[at], repr(points.values[at])), ())
        return any(name in points.names[at] and name != points.names[at] for name in names)

    return sorted(at for at in fresh if not was_renamed(at))


def _match_series(series: Series, points: Points, places: list[int]) -> _Match:
    is_timed = all(points.times[at] != NO_TIME for at in places)

    def key(value: float, time_ns: int) -> Hashable:
        return repr(value), is_timed and time_ns % ZONE_NS

    old = list(map(key, series.values, series.times))
    new = [key(points.values[at], points.times[at]) for at in places]
    steps = [points.steps[at] for at in places]
    by_step = _match([*zip(series.steps, old, strict=True)], [*zip(steps, new, strict=True)])
    by_value = _match(old, new)
    # Only steps tell a setting from a curve that keeps its value. Steps that moved leave many over.
    has_moved = len(by_step.spare) > 1 and not by_value.spare
    return by_step if by_step.is_sound and not has_moved else by_value


def _match(old: Sequence[Hashable], new: Sequence[Hashable]) -> _Match:
    unmatched = collections.defaultdict(list)
    for at, key in enumerate(old):
        unmatched[key].append(at)
    missing = []
    for at, key in enumerate(new):
        if unmatched[key]:
            unmatched[key].pop()
        else:
            missing.append(at)
    spare = sorted(at for places in unmatched.values() for at in places)
    has_only_grown = missing and missing[0] == len(new) - len(missing) and missing[0] > 0
    is_sound = not (spare and missing) or bool(has_only_grown and spare[-1] < len(old) - 1)
    return _Match(missing, spare, is_sound)
