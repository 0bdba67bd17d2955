"""Which metrics a command shows when there is no room for all."""

import fnmatch
import shlex
from collections.abc import Collection, Sequence
from typing import Annotated

import typer

from otel_ml._base.text import listing, natural
from otel_ml._cli.common import unknown
from otel_ml._model import names

MetricOption = Annotated[
    list[str] | None,
    typer.Option(
        "--metric",
        "-m",
        metavar="NAME",
        help="Only this metric, or those that match, as in `'val/*'`. Repeatable. Default: all.",
    ),
]


def choose(known: Collection[str], patterns: Sequence[str] | None) -> list[str]:
    """The names that `patterns` ask for, in their order; without any, all, results first."""
    if not patterns:
        return sorted(known, key=_interest)
    return matching("metric", known, patterns)


def matching(kind: str, known: Collection[str], patterns: Sequence[str]) -> list[str]:
    """Raises ConfigError for a pattern that matches nothing."""
    chosen: list[str] = []
    for pattern in patterns:
        # A name as typed comes first: `acc[0]` is a metric before it is a pattern.
        matches = [pattern] if pattern in known else fnmatch.filter(sorted(known), pattern)
        if not matches:
            raise unknown(kind, pattern, known)
        chosen += matches
    return list(dict.fromkeys(chosen))


def without_best(shown: Sequence[str], *, has_option: bool) -> list[str]:
    """Say how to give a direction to these metrics, which have none. A counter needs none."""
    if not (unsure := [name for name in shown if not names.is_counter(name)]):
        return []
    ways = [f"--mode {shlex.quote(f'{unsure[0]}=max')}"] if has_option else []
    ways.append(f"init(modes={{{unsure[0]!r}: 'max'}})")
    return [f"No best for {listing(unsure, 3)}.", f"Say min or max: {', or '.join(ways)}"]


def _interest(name: str) -> tuple[bool, bool, bool, bool, str]:
    return (
        names.is_timer(name),
        names.is_counter(name),
        not names.is_result(name),
        not names.is_held_out(name),
        natural(name),
    )
