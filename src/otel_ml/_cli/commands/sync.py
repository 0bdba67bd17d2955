"""`otel-ml sync`: deliver what journals still hold."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from otel_ml._base.errors import ConfigError, Error
from otel_ml._cli import common, render


def command(
    directory: Annotated[
        Path,
        typer.Argument(
            metavar="DIRECTORY", help="The folder that the job recorded into, such as otel-ml-data."
        ),
    ],
    send_to: common.SendToOption = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep sending new data until stopped.")
    ] = False,
    from_start: Annotated[
        bool,
        typer.Option(
            "--from-start", help="Send everything again, including what was delivered before."
        ),
    ] = False,
    timeout_s: Annotated[
        float,
        typer.Option(metavar="SECONDS", min=0, help="Give up after this long without progress."),
    ] = 30,
) -> None:
    """Send recorded data that a destination does not have yet.

    Use it after a crash, an outage or an offline run. It is safe while the job runs. Exits with 1
    if something could not be delivered.

    Example: `otel-ml sync otel-ml-data --send-to s3://bucket/runs`
    """
    from otel_ml._base import settings
    from otel_ml._destinations import sync
    from otel_ml._format import layout

    # As plain text, so that an unusable OTEL_EXPORTER_OTLP_ENDPOINT is an error here.
    if not (targets := [str(target) for target in settings.send_to(send_to or None)]):
        raise ConfigError("Say where to send, as in: --send-to http://localhost:4318")
    if any(directory.glob(f"*/{layout.PRUNED}")) or (directory / layout.PRUNED).exists():
        print(
            f"otel-ml: {render.safe(directory)} has been pruned, and only the OTLP that is left "
            "can be sent. To move all of it, copy the folder.",
            file=sys.stderr,
        )
    if follow:
        sync.follow(directory, targets, from_start=from_start)
        return
    outcome = sync.once(directory, targets, patience_s=timeout_s, from_start=from_start)
    for name, state in outcome.status.items():
        sent, waiting = (render.size(state[key]) for key in ("sent_bytes", "waiting_bytes"))
        print(f"{render.safe(name)}: sent {sent}, {waiting} waiting, {state['rejected']} rejected")
    if any(state["rejected"] for state in outcome.status.values()):
        raise Error("Not everything was delivered: see above for what can be sent again.")
    if not outcome.complete:
        raise Error("Not everything was delivered. Mend the cause above, and run this again.")
