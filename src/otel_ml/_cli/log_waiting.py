"""How long `otel-ml logs --follow` waits: for the trial, between polls, and after the end."""

import os
import time

from otel_ml._base.errors import ArchiveError
from otel_ml._cli import common, log_printer
from otel_ml._cli.log_printer import LogPrinter, NoTrials, note
from otel_ml._cli.trial_choice import NoSuchTrial
from otel_ml._model.attempts import LOST_S
from otel_ml._storage import address

FOLDER_POLL_S, S3_POLL_S, LONGEST_POLL_S = 0.25, 2.0, 30.0
# A listing grows with the archive, so a pause is at least this many times as long as a poll.
IDLE_FACTOR = 10

# After a trial's end, how long nothing must come. Another process writes the lines.
LAST_LINES_S = 3.0
RESTART_S = 10.0  # Its launcher may say why it failed, or start it again.
UPLOAD_S = 35.0  # Each writer sends to S3 every 30 s, by default.


def wait_for_trial(
    uri: str, experiment: str | None, trial: str | None, rank: int | None
) -> LogPrinter:
    if "://" not in uri and not os.path.exists(path := os.path.expanduser(uri)):
        note(f"There is no archive at {uri}. Waiting for it.")
        while not os.path.exists(path):
            time.sleep(FOLDER_POLL_S)
    archive, has_said = common.open_archive(uri), False
    while True:
        began = time.monotonic()
        try:
            return log_printer.find(archive, experiment, trial, rank)
        except (NoSuchTrial, NoTrials) as missing:
            if not has_said:
                note(f"Waiting for the trial to begin. {missing}")
        _pause(uri, time.monotonic() - began if has_said else 0)
        has_said = True


def follow(printer: LogPrinter) -> bool:
    """Returns once the trial has ended and its last lines have had time to come.

    Returns False sooner if the trial is gone, as when a script under `run` gives it another name.
    """
    printer.print_new()
    age_s = (time.time_ns() - printer.state.last_record_ns) / 1e9
    if _has_ended(printer) and age_s > _patience_s(printer):
        return True
    changed_at, idle_poll_s = time.monotonic(), 0.0
    is_failing = has_said = False
    while True:
        _pause(printer.archive.uri, idle_poll_s)
        began, before = time.monotonic(), printer.state
        try:
            has_news = printer.print_new() > 0 or printer.state != before
        except ArchiveError as error:
            if not is_failing:
                note(f"{error} Trying again.")
            is_failing = True
            continue
        if before.attempts and not printer.state.attempts:
            return False
        is_failing, patience_s = False, _patience_s(printer)
        if has_news or not _has_ended(printer):
            changed_at, has_said = time.monotonic(), False
        elif began - changed_at >= patience_s:
            return True
        elif began - changed_at >= LAST_LINES_S and not has_said:
            note(f"The trial has ended. Waiting up to {patience_s:.0f} s for more lines.")
            has_said = True
        if not has_news:  # Or the time would include that of a slow pipe.
            idle_poll_s = time.monotonic() - began


def _has_ended(printer: LogPrinter) -> bool:
    if printer.state.attempts:
        return not printer.state.is_live
    # Only a launcher has spoken, and its ranks may take long to start.
    return time.time_ns() - printer.state.last_record_ns > LOST_S * 1e9


def _patience_s(printer: LogPrinter) -> float:
    state = printer.state
    is_unsettled = state.has_failed or state.lacks_ranks
    if not address.is_s3(printer.archive.uri):
        return RESTART_S if is_unsettled else LAST_LINES_S
    # A process's exit is recorded by the writer of its lines, so they arrive together.
    return LAST_LINES_S if state.have_all_exited and not is_unsettled else UPLOAD_S


def _pause(uri: str, poll_s: float) -> None:
    shortest_s = S3_POLL_S if address.is_s3(uri) else FOLDER_POLL_S
    time.sleep(min(LONGEST_POLL_S, max(shortest_s, IDLE_FACTOR * poll_s)))
