"""What became of the values that a session was given, in numbers and in sentences."""

from collections.abc import Mapping
from typing import Any

from otel_ml._record.pulse import DestinationStates
from otel_ml._record.writer import Writer


def stats(
    writer: Writer, written: int, destinations: DestinationStates, *, gave_up: bool
) -> dict[str, Any]:
    """`gave_up` says that `close` could not wait for the disk."""
    reported, dropped = writer.reported, writer.health.dropped
    lost = sum(count for reason, count in dropped.items() if reason != "other_records")
    queued = max(0, reported - written - lost)
    # Not fixed counts: a disk that stalled may yet take them while the process lives.
    if writer.state == "closed" and (stuck := min(queued, writer.media.waiting)):
        dropped["media_close_timeout"] = dropped.get("media_close_timeout", 0) + stuck
        queued -= stuck
    if gave_up and queued:
        dropped["close_timeout"], queued = queued, 0
    return {
        "reported": reported,
        "written": written,
        "queued": queued,
        "dropped": dropped,
        "errors": writer.health.errors,
        "destinations": destinations,
    }


def drops_in_words(dropped: Mapping[str, int]) -> list[str]:
    counts = ", ".join(f"{count} ({reason})" for reason, count in dropped.items())
    return [f"Dropped: {counts}."] if dropped else []
