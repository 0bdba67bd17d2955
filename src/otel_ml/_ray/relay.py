"""The driver's copy of the nodes' journals."""

import threading

from otel_ml._format import decode
from otel_ml._format.layout import Signal
from otel_ml._model.records import Record
from otel_ml._record.journal import Journal, RecordCounts
from otel_ml._record.writer import Writer

FOLDER = "nodes"


class Relay:
    """Keeps batches as they came, in one journal under the writer's, whose shippers send it too.

    Make it once the writer has all its listeners: alarms and latest values hear the nodes as well.
    """

    def __init__(self, writer: Writer) -> None:
        self._health = writer.health
        quota = writer.options.max_disk_mb * 1e6
        self._journal = Journal(writer.folder / FOLDER, writer.health, quota)
        self._listeners, self._lock = list(writer.listeners), threading.Lock()
        if self._listeners:
            # Listeners expect one thread at a time.
            writer.listeners[:] = [self._tell]

    def receive(self, signal: Signal, payload: bytes) -> None:
        if self._journal.has_room():
            self._journal.append(signal, payload, RecordCounts(0, 1))
        else:
            self._health.drop("other_records")
        for record in decode.Decoder().parse(signal, payload) if self._listeners else ():
            self._tell(record)

    def tend(self) -> None:
        self._journal.notice_deletion()
        self._journal.catch_up()

    def close(self) -> None:
        self._journal.close()

    def _tell(self, record: Record) -> None:
        with self._lock:
            for listener in self._listeners:
                with self._health.guard("A listener"):
                    listener(record)
