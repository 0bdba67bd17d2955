"""Where the hooks record to. They stay installed for good, and are idle while there is no run."""

from collections.abc import Callable
from typing import NamedTuple

from otel_ml._record.run import ActiveRun
from otel_ml._record.session import live_sessions


class RankPlace(NamedTuple):
    rank: int
    world_size: int


# Set by `otel-ml run`, where a process becomes a rank by showing that it trains.
on_training: list[Callable[[RankPlace | None], None]] = []


def current(capture: str) -> ActiveRun | None:
    """The newest open run that wants this capture. None in a forked child, such as a worker."""
    for session in reversed(live_sessions()):
        if capture in session.options.capture and (run := session.writer.newest):
            return run
    return None


def note_training(place: RankPlace | None = None) -> None:
    """Say that this process trains, before asking for `current`. Quick after the first time."""
    for notice in on_training:
        notice(place)
