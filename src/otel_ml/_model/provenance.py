"""What made a run. Each part is an event of its own, as some take longer to find than others.

`docs/reference/provenance.md` describes their bodies.
"""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from otel_ml._model.records import Event, Origin, RunKey

ProvenancePart = Literal["process", "machine", "gpus", "git", "packages", "diff"]

PROVENANCE_EVENTS = {part: f"otel_ml.provenance.{part}" for part in get_args(ProvenancePart)}


class Provenance(Event):
    """Has the time of its run's start, so that it is no sign of life."""

    __slots__ = ()

    @staticmethod
    def of(
        origin: Origin,
        subject: RunKey | None,
        time_ns: int,
        part: ProvenancePart,
        body: Mapping[str, Any],
    ) -> "Provenance":
        record_type = UncommittedDiff if part == "diff" else Provenance
        return record_type(origin, subject, time_ns, PROVENANCE_EVENTS[part], body)


class UncommittedDiff(Provenance):
    """The one part that is too large to be kept past the quota."""

    __slots__ = ()
