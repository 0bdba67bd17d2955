"""Brings a writer's last report of its health up to date, after `sync` has sent its journal."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from otel_ml._base.health import OVER, Health
from otel_ml._base.timing import Deadline
from otel_ml._format.decode import NewerFormat
from otel_ml._format.layout import SEGMENT
from otel_ml._model.life_cycle import HEARTBEAT_S, HealthReport
from otel_ml._model.params import clean
from otel_ml._model.records import HEALTH, Origin
from otel_ml._record.journal import Journal
from otel_ml._record.pipeline import Pipeline
from otel_ml._ship import trouble
from otel_ml._ship.backlog import SegmentFile, find_journals, payloads
from otel_ml._ship.cursor import Place
from otel_ml._ship.delivery import Delivery
from otel_ml._ship.destination import Batch

QUIET_S = HEARTBEAT_S + 2

_FOLDER_PREFIX = "sync-"
_UNNUMBERED = -1  # The writer may still be alive, and readers drop the second use of a number.


class HealthUpdate:
    """The new report has the writer's id, and lies in a folder of its own inside its journal."""

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._pending: set[Path] = set()

    def write(self, *, only_quiet: bool = False, deadline: Deadline | None = None) -> bool:
        """Look at the journals that were sent from, and return whether any report was added.

        `only_quiet` leaves those that are still being written to for a later call.
        """
        is_journal = functools.cache(_is_journal)  # Thousands of journals may share a folder.
        for shipper in self._delivery.own_shippers:
            while shipper.served:
                self._pending.add(_outermost(shipper.served.pop(), is_journal))
        deadline, added = deadline or Deadline(math.inf), False
        for journal in sorted(self._pending):
            # An archive that is read-only or damaged keeps the report that it has.
            with contextlib.suppress(OSError, DecodeError, NewerFormat):
                if only_quiet and not _is_quiet(journal):
                    continue
                added |= os.access(journal, os.W_OK) and self._update(journal, deadline)
            self._pending.remove(journal)
        return added

    def _update(self, journal: Path, deadline: Deadline) -> bool:
        journals = find_journals(journal)
        added = (f for path, f in journals.items() if path.name.startswith(_FOLDER_PREFIX))
        found = (_last_report(files, deadline) for files in [journals.get(journal, []), *added])
        last = max(filter(None, found), key=lambda report: report.time_ns, default=None)
        if last is None or deadline.passed:
            return False
        body = {"dropped": {}, "errors": [], "destinations": {}, **last.body}
        states, errors = dict(body["destinations"]), body["errors"]
        for shipper in self._delivery.own_shippers:
            name, now = shipper.destination.name, shipper.account.of(journals)
            before = states.get(name, {"sent_bytes": 0})
            if _has_trouble(before) or now["rejected"]:
                states[name] = state = before | now | {"error": shipper.trouble.error}
                errors = [OVER + e if trouble.is_over(e, name, state) else e for e in errors]
                if _has_trouble(state):
                    errors += [e for e in shipper.trouble.messages if e not in errors]
        if states == body["destinations"]:
            return False
        # The writer's clock may be ahead of ours, and the later report counts.
        time_ns = max(time.time_ns(), last.time_ns + 1)
        _record(journal, last.origin, time_ns, body | {"errors": errors, "destinations": states})
        return True


def _has_trouble(state: dict[str, Any]) -> bool:
    return any(state.get(key) for key in ("waiting_bytes", "rejected", "error"))


def _outermost(journal: Path, is_journal: Callable[[Path], bool]) -> Path:
    """A writer reports on its own journal together with those inside it."""
    while journal != journal.parent and is_journal(journal.parent):
        journal = journal.parent
    return journal


def _is_journal(folder: Path) -> bool:
    try:
        return any(map(SEGMENT.fullmatch, os.listdir(folder)))
    except OSError:
        return False


def _is_quiet(journal: Path) -> bool:
    files = find_journals(journal).get(journal, [])
    newest = {file.signal: file for file in files}.values()
    return all(abs(time.time() - os.stat(file.path).st_mtime) > QUIET_S for file in newest)


def _last_report(files: list[SegmentFile], deadline: Deadline) -> HealthReport | None:
    """An empty one if the writer made none, and None if it has no record at all."""
    blank = None
    for file in (file for file in reversed(files) if file.signal == "logs"):
        if deadline.passed:
            break
        members = [payload for payload, _ in payloads(file, Place(), 1, lambda *_: None)]
        for payload in reversed(members):
            if blank is None or HEALTH.encode() in payload:
                records = list(Batch("logs", payload).records())
                if reports := [one for one in records if isinstance(one, HealthReport)]:
                    return reports[-1]
                if records:
                    blank = HealthReport(records[0].origin, None, 0, HEALTH, {})
    return blank


def _record(journal: Path, origin: Origin, time_ns: int, body: dict[str, Any]) -> None:
    folder, health = journal / f"{_FOLDER_PREFIX}{os.urandom(4).hex()}", Health()
    pipeline = Pipeline(origin, Journal(folder, health), health, _UNNUMBERED)
    try:
        pipeline.write(HealthReport(origin, None, time_ns, HEALTH, clean(body)))
    finally:
        pipeline.close()
