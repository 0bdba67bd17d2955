"""Has the helper watch a session's process: its console, a held GIL, and its end."""

import contextlib
import faulthandler
import itertools
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from otel_ml._base.timing import Deadline
from otel_ml._helper import shipping, starting, workers
from otel_ml._helper.link import HelperLink, dump_file
from otel_ml._helper.messages import Message
from otel_ml._model.records import RunKey
from otel_ml._record.extensions import Collector
from otel_ml._record.run import ActiveRun
from otel_ml._record.session import Session
from otel_ml._ship.follower import describe_followers

if TYPE_CHECKING:
    from otel_ml._helper.redirect import Redirect

MAX_OPEN_RUNS, MAX_ERROR_CHARS = 100, 500
# What a destination or a writer reads, and the script may have set after the helper began.
_VARIABLES = ("AWS_", "OTEL_", "SSL_CERT_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


class HelperCollector(Collector):
    def __init__(self, session: Session) -> None:
        self.session = session
        self.run: ActiveRun | None = None  # The newest that is open, or else the last.
        self.told_open: Sequence[ActiveRun] = ()  # Those that the helper last heard of.

    def start(self, subject: RunKey | None) -> None:
        if subject:
            self.session.writer.on_change = self.refresh
            with attendance().lock:
                attendance().add(self)

    def refresh(self) -> None:
        with self.session.health.guard("Telling the helper process"), attendance().lock:
            attendance().update(self)

    def dump_workers(self) -> None:
        if link := attendance().link:
            link.send("stalled")

    def stop(self, deadline: Deadline) -> None:
        with attendance().lock:
            attendance().remove(self, deadline)

    def describe_journal(self) -> Message:
        options = self.session.options
        return {
            "experiment": options.experiment,
            "directory": str(options.directory),
            "folder": str(self.session.folder),
            "max_disk_mb": options.max_disk_mb,
            "trace_id": self.session.writer.trace_id,
            "timeout_s": options.close_timeout_s,
            "send_to": shipping.describe(self.session.takers),
            "followers": describe_followers(self.session.takers),
            "environment": described_environment(),
        }


def described_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name.upper().startswith(_VARIABLES) and not name.startswith("OTEL_ML_")
    }


def _brief(status: str, error: Mapping[str, str] | None) -> Message:
    """Enough of a run's end to tell its own error from the echo of another rank's."""
    kept = {key: text for key, text in (error or {}).items() if key != "exception.stacktrace"}
    brief = {key: text[:MAX_ERROR_CHARS] for key, text in kept.items()}
    return {"status": status, "error": brief or None}


class Attendance:
    """This process's one link. What is seen belongs to the session that started last."""

    def __init__(self) -> None:
        self.link: HelperLink | None = None
        self.lock = threading.RLock()  # Held to add, update or remove.
        # Set under `otel-ml run`, where the watch outlasts the sessions, as a traceback does.
        self.until_exit = False
        self._collectors: list[HelperCollector] = []
        self._redirects: list[Redirect] | None = None
        self._state: Message = {}
        self._handles_crashes = False
        self._versions = itertools.count()

    def add(self, collector: HelperCollector) -> None:
        self._collectors = [*self._collectors, collector]
        is_asked_for = bool(collector.session.options.capture & {"console", "exits"})
        if not (self.link and self.link.is_open):
            try:
                self._connect(is_asked_for)
            except OSError as error:
                # A plain `init` on another system has asked for nothing that it would miss much.
                if is_asked_for:
                    collector.session.health.warn(
                        "helper",
                        "The console and the exit code are not recorded, because the helper "
                        f"process cannot start: {error}.",
                    )
        self.update(collector)

    def update(self, collector: HelperCollector) -> None:
        if (link := self.link) is None or collector not in self._collectors[-1:]:
            return
        session = collector.session
        run = collector.run = session.writer.newest or collector.run
        if run is None:
            return
        for redirect in self._redirects or ():
            redirect.wait_until_taken()
        capture = session.options.capture
        were_open, collector.told_open = collector.told_open, session.writer.runs[-MAX_OPEN_RUNS:]
        self._tell(
            since_ns=time.time_ns(),
            subject=run.subject,
            open=[one.subject for one in collector.told_open],
            endings={one.subject.run: _brief(*one.ending) for one in were_open if one.ending},
            finished_at_exit=[],
            capture=sorted(capture),
            journal=collector.describe_journal(),
            has_moved=run.info.role == "moved",
        )
        if "console" in capture and self._redirects is None and link.is_open:
            from otel_ml._helper.redirect import redirect_console

            self._redirects = redirect_console(link)
        if "exits" in capture:
            self._prepare_for_end(link)

    def _prepare_for_end(self, link: HelperLink) -> None:
        with contextlib.suppress(OSError):
            link.folder.exit_note(os.getpid()).touch()
        # The user's own handler stays, and what it prints is on the console.
        if not faulthandler.is_enabled() and (dumps := dump_file(link.folder)):
            faulthandler.enable(dumps[0], all_threads=True)
            self._handles_crashes = True

    def stop_handling_crashes(self) -> None:
        if self._handles_crashes:
            self._handles_crashes = False
            faulthandler.disable()

    def remove(self, collector: HelperCollector, deadline: Deadline) -> None:
        self._collectors = [one for one in self._collectors if one is not collector]
        if self._collectors:
            self.update(self._collectors[-1])
        elif self.link and self.until_exit:
            self._tell(open=[])
        elif link := self.link:
            if self._redirects is not None:
                self._release_console(deadline.remaining_s / 4)
                link.ask("flush", deadline.remaining_s / 2)
            self.link, self._redirects = None, None
            link.close()
            self.stop_handling_crashes()

    def note_exit(self, finished: RunKey | None, timeout_s: float) -> None:
        """At exit. `finished` is a run that ended so only because nothing said otherwise."""
        if self.link:
            self._tell(finished_at_exit=[finished] if finished else [])
            self.link.send("exiting")
            self._release_console(timeout_s)

    def _release_console(self, timeout_s: float) -> None:
        """First all is passed on, or what is printed next would overtake it."""
        if self.link and self._redirects:
            from otel_ml._helper.redirect import flush_streams

            flush_streams()
            self.link.ask("drain", timeout_s)
            redirects, self._redirects = self._redirects or [], []
            for redirect in redirects:
                redirect.undo()

    def _tell(self, **changes: object) -> None:
        self._state = {**self._state, **changes, "version": next(self._versions)}
        if self.link:
            self.link.send("state", state=self._state)

    def _connect(self, is_asked_for: bool) -> None:
        self.link, self._redirects, self._state = None, None, {}
        for folder in reversed(starting.known):
            try:
                self.link = HelperLink(folder, self._beat, self._on_message)
                break
            except OSError:
                continue
        if self.link is None and not is_asked_for and starting.adopts_orphans():
            return
        self.link = self.link or HelperLink(starting.start(), self._beat, self._on_message)
        self.link.start()
        self.link.offer_dumps()

    def _beat(self) -> Message:
        """The state comes again each time, in case the helper was too far behind to take it."""
        run = next((one.run for one in reversed(self._collectors)), None)
        beat: Message = {"threads": workers.describe_threads()}
        if run:
            beat |= {"step": run.steps.current, "training": run.thread_id}
        return beat | ({"state": self._state} if self._state else {})

    def _on_message(self, message: Message | None) -> None:
        if message is None:
            redirects, self._redirects = self._redirects or [], []
            for redirect in redirects:
                redirect.replace_helper()
            for collector in self._collectors:
                if collector.session.options.capture & {"console", "exits"}:
                    collector.session.health.fail(
                        "helper",
                        "The helper process has died, so the console and the exit code "
                        "are no longer recorded. The job goes on.",
                    )
        elif message["kind"] == "broken":
            for redirect in self._redirects or ():
                if redirect.stream == message["stream"]:
                    redirect.undo()


_attendance = Attendance()


def attendance() -> Attendance:
    return _attendance


def _after_fork() -> None:
    global _attendance
    parents, _attendance = _attendance, Attendance()
    parents.stop_handling_crashes()  # A child's crash would pass for its parent's.
    if parents.link and parents.link.is_open and workers.is_forked_by_dataloader():
        workers.link(parents.link.folder)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
