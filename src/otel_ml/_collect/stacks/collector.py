"""The thread that samples stacks."""

from collections.abc import Callable

from otel_ml._base.timing import Deadline
from otel_ml._model.records import RunKey
from otel_ml._record.extensions import Collector
from otel_ml._record.session import Session


class StackCollector(Collector):
    """`on_stall` is called after each dump, and has the stacks of the rank's workers taken."""

    def __init__(self, session: Session, on_stall: Callable[[], None]) -> None:
        self._session, self._on_stall = session, on_stall

    def start(self, subject: RunKey | None) -> None:
        pass

    def stop(self, deadline: Deadline) -> None:
        pass
