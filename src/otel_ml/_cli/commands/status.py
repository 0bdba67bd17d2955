"""`otel-ml status`: a Ray cluster now, or as an archive recorded it."""

from __future__ import annotations

import re
import sys
import time
from datetime import datetime, timedelta, timezone
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from otel_ml._base.errors import ArchiveError, ConfigError, Error
from otel_ml._base.text import brief_duration
from otel_ml._cli import common, render

if TYPE_CHECKING:
    from collections.abc import Callable

    from otel_ml._api.archive import Archive
    from otel_ml._model.cluster import ClusterStatus
    from otel_ml._read.query import Query

WATCH_S = 2.0

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


class _DatedStatus(NamedTuple):
    status: ClusterStatus
    read_at: float  # When the cluster was last seen to be so.
    age_s: float = 0  # How long that was before the moment that is asked about.

    @property
    def is_stale(self) -> bool:
        from otel_ml._alarms.engine.terms import SAMPLES_FRESH_S

        return self.age_s > SAMPLES_FRESH_S


def command(
    archive: Annotated[
        str | None,
        typer.Argument(
            metavar="ARCHIVE",
            help="The recorded data: a folder, or s3://bucket/prefix. Default: ask the running "
            "cluster.",
        ),
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Show the status as recorded at this time: 2026-03-01T14:05, 14:05, or 10m for "
            "ten minutes ago. Default: the latest.",
        ),
    ] = None,
    experiment: Annotated[
        str | None,
        typer.Option(
            "--experiment",
            "-e",
            metavar="NAME",
            help="Show the status that was recorded with this experiment.",
        ),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="The running cluster's head node. Default: $RAY_ADDRESS, or the cluster on this "
            "machine.",
        ),
    ] = None,
    watch: Annotated[
        bool,
        typer.Option("--watch", help="Print the status again whenever it changes, until stopped."),
    ] = False,
    as_json: common.JsonOption = False,
) -> None:
    """Show a Ray cluster's nodes, failures, and resources used and requested.

    Asks the running cluster. With ARCHIVE, `--at` or `--experiment`, shows what was recorded
    instead.

    Example: `otel-ml status otel-ml-data --at 10m`
    """
    recorded = archive is not None or at is not None or experiment is not None
    if recorded and address is not None:
        raise ConfigError("--address asks a live cluster. Leave it out to read an archive.")
    if watch and at is not None:
        raise ConfigError("--at shows one moment, which does not change. Leave out --watch.")
    if recorded:
        moment = None if at is None else _moment(at)
        opened = common.open_archive(archive or common.default_archive())
        _show(lambda: _recorded(opened, experiment, moment), watch, as_json)
    else:
        from otel_ml.integrations.ray import cluster_status

        _show(lambda: _DatedStatus(now := cluster_status(address), now.time), watch, as_json)


def _show(ask: Callable[[], _DatedStatus], watch: bool, as_json: bool) -> None:
    _print(shown := ask(), as_json, watch)
    trouble = None
    while watch:
        time.sleep(WATCH_S)
        try:
            now = ask()
        except Error as error:  # A head that restarts must not end the watch.
            if str(error) != trouble:
                print(render.safe(trouble := str(error)), file=sys.stderr, flush=True)
            continue
        if (now.status, now.is_stale) != (shown.status, shown.is_stale) or trouble:
            _print(shown := now, as_json, watch)
        trouble = None


def _print(reading: _DatedStatus, as_json: bool, watch: bool) -> None:
    snapshot = reading.status
    if as_json:
        indent = 2 if sys.stdout.isatty() and not watch else None
        whole = {**snapshot.to_dict(), "read_at": reading.read_at, "stale": reading.is_stale}
        print(render.to_json(whole, indent=indent), flush=True)
        return
    if watch:
        render.console().clear()  # Does nothing unless this is a terminal.
    if reading.is_stale:
        print(
            f"Out of date: the cluster had not been read for {brief_duration(reading.age_s)}. "
            "Between jobs, `otel-ml watch --ray` reads it."
        )
    when = render.moment(datetime.fromtimestamp(reading.read_at, timezone.utc))
    scaler = f", autoscaler {render.safe(snapshot.autoscaler)}" if snapshot.autoscaler else ""
    print(f"Ray cluster at {when}{scaler}\n{snapshot}", end="\n\n" if watch else "\n", flush=True)


def _recorded(archive: Archive, experiment: str | None, moment: datetime | None) -> _DatedStatus:
    import json

    from otel_ml._model.cluster import STATUS_EVENT, ClusterStatus

    events = archive.events(STATUS_EVENT, experiment=experiment)
    if not (times := common.values(events["time"])):
        if experiment is not None:
            common.select_trials(archive, experiment)
        raise ArchiveError(
            f"{archive.uri} holds no cluster status. TuneCallback, TrainCallback and "
            "`otel-ml watch --ray` record it."
        )
    if not (count := sum(moment is None or time <= moment for time in times)):
        raise ConfigError(
            f"The first cluster status is from {render.moment(times[0] + timedelta(seconds=1))}. "
            "Give --at that time or a later one."
        )
    until = time.time() if moment is None else moment.timestamp()
    sampled = archive._query(experiment, None, lambda query: _last_samples(query, until))
    # A writer records the status only when it changes, and samples at every reading. So the
    # current status is the last of whoever read the cluster last, which need not be the newest.
    rows = {writer: row for row, writer in enumerate(common.values(events["writer"])[:count])}
    read_at, row = max(
        (max(times[row].timestamp(), sampled.get(writer, 0)), row) for writer, row in rows.items()
    )
    status = ClusterStatus.from_dict(json.loads(events["body"][row].as_py()))
    return _DatedStatus(status, read_at, until - read_at)


def _last_samples(query: Query, until: float) -> dict[str, float]:
    """The time of each writer's last reading of the cluster, up to `until`."""
    series = query.sample_series(["cluster.nodes.active"])
    before = {one.stream.writer: one.time[one.time <= until] for one in series}
    return {writer: float(times[-1]) for writer, times in before.items() if len(times)}


def _moment(text: str) -> datetime:
    """A time without a zone is the reader's own, as printed; one without a date is the latest."""
    now, text = datetime.now().astimezone(), text.strip()
    try:
        if ago := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])(?: ago)?", text):
            return now - timedelta(seconds=float(ago[1]) * _UNITS_S[ago[2]])
        if re.fullmatch(r"\d{9,}(\.\d+)?", text):
            return datetime.fromtimestamp(float(text), timezone.utc)
        if re.fullmatch(r"\d\d:\d\d(:\d\d)?", text):
            today = datetime.fromisoformat(f"{now.date()}T{text}").astimezone()
            return today if today <= now else today - timedelta(days=1)
        return datetime.fromisoformat(text.replace("Z", "+00:00")).astimezone()
    except (ValueError, OverflowError, OSError):
        raise ConfigError(
            f"--at must be a time such as 2026-03-01T14:05, 14:05, 10m (ago) or Unix seconds, "
            f"not {text!r:.60}."
        ) from None
