"""Drops, errors and undelivered bytes, added up over writers."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any


def total_health(reports: Iterable[tuple[str, Mapping[str, Any]]]) -> dict[str, Any]:
    """Takes each health event's writer and body, oldest first: a later one includes the earlier."""
    dropped: collections.Counter[str] = collections.Counter()
    errors: list[str] = []
    destinations: dict[str, dict[str, Any]] = {}
    latest: dict[str, Mapping[str, Any]] = {}
    for writer, body in reports:
        latest.pop(writer, None)  # So that the error which is shown is the latest one.
        latest[writer] = body
    for body in latest.values():
        dropped.update(body.get("dropped") or {})
        errors += body.get("errors") or []
        for name, state in (body.get("destinations") or {}).items():
            blank = {"waiting_bytes": 0, "rejected": 0, "error": None}
            total = destinations.setdefault(name, blank)
            total["waiting_bytes"] += state.get("waiting_bytes") or 0
            total["rejected"] += state.get("rejected") or 0
            total["error"] = state.get("error") or total["error"]
    return {
        "dropped": dict(+dropped),
        "errors": list(dict.fromkeys(errors)),
        "destinations": destinations,
    }
