"""The top findings of a command's own trials, on standard error once it has ended."""

import contextlib
import os
import shlex
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from otel_ml._api.inquiry import Inquiry, Question
from otel_ml._base.stops import deferred_stops
from otel_ml._base.text import safe
from otel_ml._base.timing import Deadline

MAX_SHOWN = 3
# The diagnosis has what closing has left of `close_timeout_s`, within these bounds.
LEAST_S, MOST_S = 3.0, 30.0
LOOK_S = 0.02
WRITE_S = 1.0


class StopRequests:
    """Notes whether anyone has asked the job to stop. The signals' handlers go on as they were."""

    def __init__(self) -> None:
        self.has_any = False
        for number in (signal.SIGINT, signal.SIGTERM):
            self._listen(number)

    def _listen(self, number: int) -> None:
        before = signal.getsignal(number)

        def note(number: int, frame: Any) -> None:
            self.has_any = True
            if callable(before):
                before(number, frame)

        signal.signal(number, note)


def say_findings(directory: str, experiment: str, invocation_id: str, left_s: float) -> None:
    """Prints nothing if there is none, or none in time. Raises only KeyboardInterrupt."""
    if sys.stderr is None:  # It was closed, and its number may now be another file's.
        return
    with contextlib.suppress(Exception):
        timeout_s = min(max(left_s, LEAST_S), MOST_S)
        question = Question(
            directory, experiment, invocation=invocation_id, most_per_trial=MAX_SHOWN
        )
        if findings := _ask(question, timeout_s):
            text = "".join(f"{safe(line)}\n" for line in _lines(findings, question))
            data = text.encode(sys.stderr.encoding, "replace")
            # A pipe that nobody reads would hold us for ever.
            writer = threading.Thread(target=_write, args=[data], name="otel_ml-say", daemon=True)
            writer.start()
            writer.join(WRITE_S)


def _ask(question: Question, timeout_s: float) -> list[dict[str, Any]]:
    # An interrupt that is raised while the child starts would leave it running, with no owner.
    with deferred_stops() as stops:
        inquiry, deadline = Inquiry(question, timeout_s), Deadline(timeout_s)
        try:
            while not (stops or deadline.passed or inquiry.wait(LOOK_S)):
                pass
        finally:
            findings = inquiry.finish()
    return [] if stops else findings


def _lines(findings: Sequence[Mapping[str, Any]], question: Question) -> list[str]:
    lines = []
    for number, finding in enumerate(findings[:MAX_SHOWN], 1):
        headline, *paragraph = finding["lines"]
        lines += [f"{number}. {headline}", *(f"   {line}" for line in paragraph)]
    words = ["otel-ml", "why", question.archive, "-e", question.experiment]
    if len({finding["trial"] for finding in findings}) == 1:
        words += ["-t", findings[0]["trial"]]
    return [f"otel-ml: {line}" for line in (*lines, f"To see more: {shlex.join(words)}")]


def _write(data: bytes) -> None:
    """Not through `sys.stderr`: what that cannot flush at exit changes the exit code."""
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(2, data) :]
