"""The process of `otel-ml run` itself: it starts the command, and records what no rank does."""

import contextlib
import dataclasses
import errno
import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from otel_ml._api.opening import OpenTrial, default_trial
from otel_ml._api.request import TrialRequest, resolve
from otel_ml._base import capture, settings
from otel_ml._base.health import log
from otel_ml._base.timing import Deadline
from otel_ml._collect.provenance.command import RUN_COMMAND
from otel_ml._destinations import registry
from otel_ml._destinations.latest import LatestValues
from otel_ml._helper import starting
from otel_ml._helper.collector import attendance
from otel_ml._model.process_exit import ExitStatus, ProcessExit
from otel_ml._record.session import is_disabled
from otel_ml._run import invocation as posts
from otel_ml._run import last_word, naming, programs, requests
from otel_ml._run.invocation import Invocation, TrialNames, task_of_this_process
from otel_ml._run.moving import move
from otel_ml._run.signals import SignalRelay, exit_like
from otel_ml._run.standby import Standby

LOOK_S = 0.25
# The command's own run samples the machine if no Python process has joined by then.
ALONE_AFTER_S = 5.0
# Beyond the ranks' own deadline, for the helper to learn how they ended.
SETTLE_S = 5.0
LAST_SEND_S = 2.0  # For our own records, if the ranks' have used up the time.
# A command that ends sooner is spared the diagnosis, unless it trained or its Python failed.
NOTHING_TO_FIND_S = 5.0
_OF_THE_COMMAND = frozenset({"console", "exits", "provenance", "diff"})


def run(command: Sequence[str], arguments: Mapping[str, Any]) -> NoReturn:
    """Takes `init`'s arguments, as text. Raises ConfigError before the command starts."""
    invocation = _prepare(command, arguments)
    record = None if is_disabled() else CommandRecord(invocation)
    relay, stops = SignalRelay(), None
    try:
        child = _start(command)
    except OSError as error:
        print(f"otel-ml: cannot run {command[0]!r}: {error.strerror}.", file=sys.stderr, flush=True)
        returncode = 127 if error.errno == errno.ENOENT else 126
    else:
        relay.listen_to_all()
        stops = last_word.StopRequests()
        returncode = _wait(child, relay, record)
    with contextlib.suppress(KeyboardInterrupt):
        relay.close()
        if record and stops:
            record.end_and_explain(returncode, is_urgent=stops.has_any)
        elif record:
            record.end(returncode)
    exit_like(returncode)


def _start(command: Sequence[str]) -> "subprocess.Popen[bytes]":
    """It gets the files that we were given. Our own are closed as it starts."""
    try:
        return subprocess.Popen(command, close_fds=False)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A shell runs a script that has no `#!` line by itself.
    return subprocess.Popen(["/bin/sh", "-c", 'exec "$@"', "sh", *command], close_fds=False)


def _wait(
    child: "subprocess.Popen[bytes]", relay: SignalRelay, record: "CommandRecord | None"
) -> int:
    while (returncode := child.poll()) is None:
        relay.pass_on(child, LOOK_S)
        if record:
            record.follow_script()
    if record:
        record.note_exit(child.pid, returncode)
    return returncode


def _prepare(command: Sequence[str], arguments: Mapping[str, Any]) -> Invocation:
    """Check the options, and put them in the environment, where the command's processes look."""
    chosen = capture.choose(arguments.get("capture"), capture.EVERYTHING)
    request = resolve({**arguments, "capture": None, "params": None, "modes": None})
    exported = {name: value for name, value in arguments.items() if value is not None}
    exported["capture"] = ",".join(sorted(chosen)) or "none"
    if "tags" in exported:
        exported["tags"] = json.dumps(request.info.tags)
    given = list(naming.names_in(arguments, request))
    options = request.options
    if "directory" in given:  # The command may change its working directory.
        exported["directory"] = options.directory
    if options.alarms:
        exported["alarms"] = os.path.abspath(os.path.expanduser(options.alarms))
    send_to = [one for one in options.send_to if not isinstance(one, settings.Inherited)]
    exported["send_to"] = ",".join(one for one in send_to if "," not in one)
    os.environ.update({f"OTEL_ML_{k.upper()}": str(v) for k, v in exported.items() if v != ""})
    _check(resolve({"send_to": send_to}))

    helper = None
    with contextlib.suppress(OSError):  # Each process says so, if it misses one.
        helper = None if is_disabled() else starting.start()
    trial = request.trial or default_trial(request.job.job)
    invocation = Invocation(
        id=os.urandom(8).hex(),
        pid=os.getpid(),
        names=TrialNames(str(options.directory), options.experiment, trial),
        given=given,
        send_to=send_to,
        task=task_of_this_process(),
        helper_path=helper and str(helper.path),
    )
    if not is_disabled():
        os.environ[RUN_COMMAND] = json.dumps(list(command))[:100_000]
        os.environ.pop(programs.ANCESTOR_VARIABLE, None)
        invocation.export()
    return invocation


def _check(request: TrialRequest) -> None:
    """A rank cannot refuse a setting: that would cost the job."""
    options = request.options
    kept = registry.taking_records(options.send_to)  # These are opened in a moment.
    others = [one for one in options.send_to if one not in kept]
    if request.rank != 0:
        others = requests.without_ports(others)
    for destination in registry.open_all(others, LatestValues(), for_job=True):
        destination.close()
    if options.alarms:
        from otel_ml._alarms.language import rules

        rules.gather(options.alarms)


class CommandRecord:
    """The command's own run. Readers take it for rank 0 only if no Python process is one."""

    def __init__(self, invocation: Invocation) -> None:
        self._invocation, self._began = invocation, time.monotonic()
        self._has_followed = False
        self._trial = OpenTrial(self._request(invocation.names))
        self._standby = self._stand_by()

    def follow_script(self) -> None:
        """The launcher's lines belong with the trial, under whatever names its script chose."""
        if self._has_followed or not (names := naming.announced_names(self._invocation)):
            return
        self._has_followed = True
        with self._trial.session.health.guard("Following the script's names"):
            self._standby.stop()
            self._trial = move(self._trial, self._request(names))
            self._standby = self._stand_by()

    def note_exit(self, pid: int, returncode: int) -> None:
        if folder := self._invocation.helper:
            folder.note_exit(pid, returncode)

    def end_and_explain(self, returncode: int, *, is_urgent: bool) -> None:
        # Asked first, because the helper's folder goes when the run is closed.
        has_trained = self._invocation.posted(posts.TRAINING) is not None
        has_failed = ExitStatus.of(returncode).ending()[0] == "failed" and self._has_company()
        is_brief = time.monotonic() - self._began < NOTHING_TO_FIND_S
        deadline = Deadline(0 if is_urgent else self._trial.session.options.close_timeout_s)
        self.end(returncode)
        if has_trained or has_failed or not is_brief:
            options = self._trial.session.options
            last_word.say_findings(
                str(options.directory),
                options.experiment,
                self._invocation.id,
                deadline.remaining_s,
            )

    def end(self, returncode: int) -> None:
        ended_ns, status = time.time_ns(), ExitStatus.of(returncode)
        with self._trial.session.health.guard("Ending the command's run"):
            self.follow_script()
            self._standby.stop()
            run, session = self._trial.run, self._trial.session
            if "exits" in session.options.capture:
                session.writer.submit(
                    ProcessExit.of(run.writer.origin, run.subject, ended_ns, status)
                )
            ending, error = status.ending()
            run.end(ending, error, reason=str(status) if returncode else None, time_ns=ended_ns)
            options = session.options
            deadline = Deadline(options.close_timeout_s)
            try:
                self._wait_for_ranks(options.close_timeout_s + SETTLE_S)
                self._trial.wiring.helper.stop(Deadline(options.close_timeout_s))
            finally:
                left_s = max(deadline.remaining_s, min(LAST_SEND_S, options.close_timeout_s))
                session.set_options(dataclasses.replace(options, close_timeout_s=left_s))
                self._trial.context.close()

    def _wait_for_ranks(self, timeout_s: float) -> None:
        link = attendance().link
        reply = link.ask("settle", timeout_s) if link else None
        for line in reply["unsent"] if reply else ():
            log.warning("otel_ml: %s", line)
        failure = self._invocation.posted(posts.FAILURES)
        if failure and not self._has_company():
            log.warning(
                "otel_ml: only the command's console and exit were recorded, because its Python "
                "cannot import otel_ml (%s). Install otel-ml there.",
                failure,
            )

    def _has_company(self) -> bool:
        posted = map(self._invocation.posted, (posts.CANDIDATE, posts.TRAINING))
        return any(text is not None for text in posted)

    def _request(self, names: TrialNames) -> TrialRequest:
        request = requests.automatic(self._invocation, names, None, "command")
        return request.changed(handle_sigterm=False).with_options(
            capture=request.options.capture & _OF_THE_COMMAND, sample_interval_s=0
        )

    def _stand_by(self) -> Standby:
        return Standby(self._trial, resolve({}).options.sample_interval_s, self._is_alone)

    def _is_alone(self) -> bool:
        return time.monotonic() - self._began > ALONE_AFTER_S and not self._has_company()
