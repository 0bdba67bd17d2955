"""A destination's trouble in words: while it lasts, and once it is over."""

from collections.abc import Mapping
from typing import Any

from otel_ml._base.health import Health
from otel_ml._base.secrets import scrub
from otel_ml._ship.destination import Blocked, Retry


class Trouble:
    """Keeps a process's health up to date about one destination. Used by one thread."""

    def __init__(self, name: str, health: Health) -> None:
        self.error: str | None = None
        self._name, self._health = name, health

    @property
    def messages(self) -> list[str]:
        """Those that hold now."""
        beginnings = (_cannot_send(self._name), _rejected(self._name))
        return [message for message in self._health.errors if message.startswith(beginnings)]

    def cannot_send(self, obstacle: Retry, *, data_waits: bool) -> None:
        self.error = scrub(str(obstacle)).rstrip(".")
        message = f"{_cannot_send(self._name)}{self.error}."
        blocked = isinstance(obstacle, Blocked)
        self._health.mark_over(f"send:{not blocked}:{self._name}")
        self._health.fail(
            f"send:{blocked}:{self._name}",
            f"{message} The data waits on disk." if data_waits else message,
        )

    def can_send(self) -> None:
        if self.error is not None:
            self.error = None
            for blocked in (True, False):
                self._health.mark_over(f"send:{blocked}:{self._name}")

    def rejected(self, why: str) -> None:
        self._health.fail(
            f"rejected:{self._name}",
            f"{_rejected(self._name)}{why}. For as long as max_disk_mb lets it stay in the "
            "journal, `otel-ml sync --from-start` sends it again.",
        )

    def nothing_rejected(self) -> None:
        self._health.mark_over(f"rejected:{self._name}")


def is_over(message: str, name: str, state: Mapping[str, Any]) -> bool:
    """Whether a stored message tells of trouble that a destination in this state no longer has."""
    if message.startswith(_cannot_send(name)):
        return not (state["error"] and state["error"] in message)
    return message.startswith(_rejected(name)) and not state["rejected"]


def _cannot_send(name: str) -> str:
    return f"Cannot send to {name}: "


def _rejected(name: str) -> str:
    return f"{name} rejected data: "
