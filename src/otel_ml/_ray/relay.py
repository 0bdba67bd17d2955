"""The driver's copy of the nodes' journals."""

from otel_ml._format import decode
from otel_ml._format.layout import Signal
from otel_ml._record.journal import Journal, RecordCounts
from otel_ml._record.session import Session

FOLDER = "nodes"


class Relay:
    """Keeps batches as they came, in one journal under the session's, whose shippers send it too.

    The session's listeners hear the nodes as well.
    """

    def __init__(self, session: Session) -> None:
        self._session, quota = session, session.options.max_disk_mb * 1e6
        self._journal = Journal(session.folder / FOLDER, session.health, quota)

    def receive(self, signal: Signal, payload: bytes) -> None:
        if self._journal.has_room():
            self._journal.append(signal, payload, RecordCounts(0, 1))
        else:
            self._session.health.drop("other_records")
        if self._session.listeners:
            for record in decode.Decoder().parse(signal, payload):
                self._session.tell(record)

    def tend(self) -> None:
        self._journal.notice_deletion()
        self._journal.catch_up()

    def close(self) -> None:
        self._journal.close()
