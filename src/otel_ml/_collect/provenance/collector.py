"""Records what made a run."""

from otel_ml._base.timing import Deadline
from otel_ml._model.records import RunKey
from otel_ml._record.extensions import Collector
from otel_ml._record.session import Session


class ProvenanceCollector(Collector):
    def __init__(self, session: Session) -> None:
        self._session = session

    def start(self, subject: RunKey | None) -> None:
        pass

    def stop(self, deadline: Deadline) -> None:
        pass
