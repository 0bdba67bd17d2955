"""Which metrics a command shows when there is no room for all."""

import fnmatch
from collections.abc import Collection, Sequence
from typing import Annotated

import typer

from otel_ml._base.text import natural
from otel_ml._cli.common import unknown
from otel_ml._model import names

MetricOption = Annotated[
    list[str] | None,
    typer.Option(
        "--metric", "-m", metavar="NAME", help="Only this metric. Takes wildcards; repeatable."
    ),
]


def choose(known: Collection[str], patterns: Sequence[str] | None) -> list[str]:
    """The names that `patterns` ask for, in their order; without any, all, results first."""
    if not patterns:
        return sorted(known, key=_interest)
    chosen: list[str] = []
    for pattern in patterns:
        # A name as typed comes first: `acc[0]` is a metric before it is a pattern.
        matches = [pattern] if pattern in known else fnmatch.filter(sorted(known), pattern)
        if not matches:
            raise unknown("metric", pattern, known)
        chosen += matches
    return list(dict.fromkeys(chosen))


def _interest(name: str) -> tuple[bool, bool, bool, str]:
    return (
        names.is_timer(name),
        not names.is_result(name),
        not names.is_held_out(name),
        natural(name),
    )
