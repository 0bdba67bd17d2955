"""The account of what went wrong: every drop has a counter, every fault is logged once."""

import collections
import contextlib
import logging

from otel_ml._base.secrets import scrub
from otel_ml._base.text import safe

log = logging.getLogger("otel_ml")


def _escape_controls(record: logging.LogRecord) -> bool:
    """Messages quote names, paths and servers' replies, and most end up in a terminal."""
    record.msg, record.args = safe(record.getMessage(), lines=True), ()
    return True


log.addFilter(_escape_controls)

OVER = "Earlier, and over now: "

_MAX_MESSAGES = 200


class Health:
    """Takes no lock, so any thread may use it. Only `warn`, `drop` and `skip` are free of I/O."""

    def __init__(self) -> None:
        self._dropped: dict[str, int] = collections.defaultdict(int)
        self._errors: dict[str, str] = {}
        self._over: set[str] = set()
        self._warned: set[str] = set()
        self._unlogged: collections.deque[str] = collections.deque()
        self.error_count = 0

    @property
    def dropped(self) -> dict[str, int]:
        return dict(self._dropped)

    @property
    def errors(self) -> list[str]:
        errors = self._errors.copy().items()
        return [OVER + message if key in self._over else message for key, message in errors]

    @property
    def failures(self) -> dict[str, bool]:
        """The key of each failure so far, with whether it is over."""
        return {key: key in self._over for key in self._errors.copy()}

    def drop(self, reason: str, count: int = 1) -> None:
        if count:
            self._dropped[reason] += count

    def drop_records(self, reason: str, values: int, others: int) -> None:
        """Records that hold no value are counted together, whatever the reason."""
        self.drop(reason, values)
        self.drop("other_records", others)

    def skip(self, name: str, reason: str, why: str) -> None:
        """Count a reported value that cannot be recorded, and say why once for each name."""
        self.drop(reason)
        self.warn(f"value:{name:.200}", f"Skipped {name!r:.200}: {why}.")

    def warn(self, key: str, message: str) -> None:
        """Note, once per key, something the user should change. Logged by `announce`."""
        if key not in self._warned and len(self._warned) < _MAX_MESSAGES:
            self._warned.add(key)
            self._unlogged.append(message)

    def fail(self, key: str, message: str, *, bug: BaseException | None = None) -> None:
        """Record a background failure. A key is logged once, and keeps its latest message."""
        self.error_count += 1
        self._over.discard(key)
        is_new = key not in self._errors
        if is_new and len(self._errors) >= _MAX_MESSAGES:
            return
        self._errors[key] = message = scrub(message)
        if is_new:
            log.warning("otel_ml: %s", message, exc_info=bug)

    def mark_over(self, key: str) -> None:
        """Keep a failure on record, as one that has ended, until it happens again."""
        self._over.add(key)

    def announce(self) -> None:
        """Log the warnings noted so far. Logging locks and writes: keep it off the hot path."""
        while self._unlogged:
            with contextlib.suppress(IndexError):  # Another thread took the last one.
                log.warning("otel_ml: %s", self._unlogged.popleft())

    def guard(self, stage: str) -> "_StageGuard":
        """Turn an exception that nobody expected into a failure, logged with its traceback."""
        return _StageGuard(self, stage)

    def note_bug(self, stage: str, error: Exception) -> None:
        kind = type(error).__name__
        self.fail(f"{stage}:{kind}", f"{stage} failed: {kind}: {error}", bug=error)


class _StageGuard:
    """A class, since the recorder enters many at each tick, and a generator costs far more."""

    __slots__ = ("_health", "_stage")

    def __init__(self, health: Health, stage: str) -> None:
        self._health, self._stage = health, stage

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._health.note_bug(self._stage, error)
        return True
