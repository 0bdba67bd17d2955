"""What a session runs beside its recorder. `_api/wiring.py` has the list of them."""

from otel_ml._base.timing import Deadline
from otel_ml._model.records import Record, RunKey


class Collector:
    """Makes records, on threads of its own. It is stopped before the runs end."""

    def start(self, subject: RunKey | None) -> None:
        """Return at once. `subject` is the run that its records are about."""
        raise NotImplementedError

    def stop(self, deadline: Deadline) -> None:
        raise NotImplementedError


class Listener:
    """Hears every record, even one that the quota keeps off the disk."""

    def start(self) -> None:
        """Called before the first record, unless recording is switched off."""

    def observe(self, record: Record) -> None:
        """Return at once: the recorder waits. Pass over kinds of record that you do not know."""
        raise NotImplementedError

    def stop(self, deadline: Deadline) -> None:
        """Called after the last report has been heard. It may still submit records."""


Extension = Collector | Listener
