"""Replaces a run by one under other names, without waiting for the old one's destinations."""

import threading

from otel_ml._api.opening import FIRST_WRITE_S, OpenTrial
from otel_ml._api.request import TrialRequest
from otel_ml._run import requests


def move(old: OpenTrial, request: TrialRequest, *, keeps_old: bool = False) -> OpenTrial:
    """Raises ConfigError. Unless it `keeps_old`, readers pass over the old run."""
    if not keeps_old:
        old.run.update(role="moved")
    old.context.__enter__()  # It need no longer watch for the process's exit.
    old.run.end("finished")
    old.session.wait_for_disk(FIRST_WRITE_S)
    targets = list(old.session.options.send_to)
    if requests.without_ports(targets) != targets:
        old.context.close()
    try:
        new = OpenTrial(request, start_ns=None if keeps_old else old.run.start_ns)
    finally:
        threading.Thread(target=old.context.close, name="otel_ml-closing", daemon=True).start()
    new.run.thread_id = old.run.thread_id
    return new
