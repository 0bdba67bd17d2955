"""`otel-ml watch`: alarms from outside the job."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from otel_ml._base.errors import ConfigError
from otel_ml._cli import common, render
from otel_ml._cli.common import ArchiveArgument, ExperimentOption, JsonOption

if TYPE_CHECKING:
    from otel_ml._alarms.actions.actor import ActionResult, Firing
    from otel_ml._alarms.engine.monitor import Change
    from otel_ml._alarms.language.actions import Action, Notice
    from otel_ml._alarms.language.rules import Alarm
    from otel_ml._model.records import Record


def command(
    archive: ArchiveArgument = common.DEFAULT_ARCHIVE,
    *,
    rules: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML file of alarm rules.")
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Also record the status of the Ray cluster with this head node. `auto` means "
            "$RAY_ADDRESS, or the cluster on this machine.",
        ),
    ] = None,
    experiment: ExperimentOption = None,
    replay: Annotated[
        bool,
        typer.Option(
            "--replay",
            help="Print when the rules would have fired in the past, and exit. Runs no action.",
        ),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Record the alarms that fire, but run no action.")
    ] = False,
    delay_s: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            min=0,
            max=86_400,
            help="How long to wait for late records before checking the rules. Default: 2 for a "
            "folder, 75 for S3.",
        ),
    ] = None,
    prometheus: Annotated[
        bool,
        typer.Option(
            "--prometheus", help="Print the rules as Prometheus alerting rules, and exit."
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check alarm rules from outside the job, which also catches hangs and kills.

    Follows the recorded data until stopped, and runs the actions of each alarm that fires. Give
    `--rules`, `--ray` or both.

    Example: `otel-ml watch s3://bucket/runs --rules rules.toml`
    """
    from otel_ml._alarms.language.rules import load

    if ray is not None and (replay or prometheus):
        raise ConfigError("--ray records a running cluster. Leave out --replay and --prometheus.")
    if rules is None and ray is None:
        raise ConfigError("Give the alarms with --rules FILE, a cluster with --ray, or both.")
    if prometheus and (replay or dry_run or as_json or experiment):
        raise ConfigError("--prometheus only translates the rules: give it nothing but --rules.")
    if delay_s is not None and not delay_s >= 0:
        raise ConfigError("--delay-s must be a number of seconds.")
    alarms = [] if rules is None else load(rules)
    if prometheus:
        _translate(alarms)
    elif replay:
        _replay(archive, alarms, experiment, as_json)
    else:
        _follow(archive, alarms, experiment, delay_s, dry_run, as_json, ray)


def _translate(alarms: list[Alarm]) -> None:
    from otel_ml._alarms.translators.prometheus import translate

    text, refused = translate(alarms)
    if len(refused) < len(alarms):
        sys.stdout.buffer.write(text.encode())  # YAML is UTF-8, whatever the terminal is.
    if refused:
        raise ConfigError("\n".join(refused))


def _replay(archive: str, alarms: list[Alarm], experiment: str | None, as_json: bool) -> None:
    from otel_ml._alarms.actions import notice
    from otel_ml._alarms.engine.player import ArchivePlayer
    from otel_ml._read.source import open_source

    source = open_source(archive)
    timeline = ArchivePlayer(source, alarms, experiment, is_hidden=_hidden(archive, experiment))
    changes = sorted(timeline.changes(time.time_ns()), key=lambda change: change.time_ns)
    if experiment is not None and not timeline.experiments:
        common.select_trials(common.open_archive(archive), experiment)
    for line in timeline.feed.problems + timeline.evaluator.unseen():
        print(render.safe(line), file=sys.stderr)
    rows = [_row(change, notice.describe(change, [source.uri])) for change in changes]
    if as_json:
        render.print_json(rows)
    elif not rows:
        print("No alarm would have fired.")
    else:
        header = ("time", "alarm", "state", "experiment", "trial", "step", "values", "would do")
        body = [
            [
                render.moment(row["time"]),
                row["alarm"],
                render.text(row["reason"] or "firing", "green" if row["reason"] else "red"),
                *(render.ABSENT if row[key] is None else str(row[key]) for key in header[3:6]),
                "" if row["reason"] else notice.list_values(row["values"]),
                ", ".join(row["actions"]),
            ]
            for row in rows
        ]
        render.console().print(render.grid(header, body, right=[5]), soft_wrap=True)


def _follow(
    archive: str,
    alarms: list[Alarm],
    experiment: str | None,
    delay_s: float | None,
    dry_run: bool,
    as_json: bool,
    ray: str | None,
) -> None:
    from otel_ml._alarms.actions.actor import sentence
    from otel_ml._alarms.watcher import Watcher
    from otel_ml._api.inquiry import Inquiry, Question
    from otel_ml._ray.observer import ClusterObserver

    def say(row: common.Row, words: str) -> None:
        words = render.safe(words, lines=True).replace("\n", "\n    ")
        line = render.to_json(row) if as_json else f"{render.moment(row['time'])}  {words}"
        print(f"{line}\n", end="", flush=True)  # One write, since several threads print.

    def on_change(firing: Firing) -> None:
        say(_row(firing.change, firing.notice), firing.notice.text)

    def on_action(firing: Firing, action: Action, outcome: ActionResult) -> None:
        told = firing.notice
        row = {"state": "action", "time": datetime.now(timezone.utc), "alarm": told.alarm}
        about = {"experiment": told.experiment, "trial": told.trial, "action": str(action)}
        result = {**outcome._asdict(), "dry_run": firing.dry_run}
        say(row | about | result, sentence(firing, action, outcome))

    def inquire(name: str, trials: Sequence[str], timeout_s: float) -> Inquiry:
        return Inquiry(Question(watcher.uri, name, trials, needs_every_rank=False), timeout_s)

    cluster = None if ray is None else ClusterObserver(ray, experiment)
    if cluster and "://" not in archive:
        with contextlib.suppress(OSError):  # No job has run yet. The watcher says what is wrong.
            Path(archive).expanduser().mkdir(parents=True, exist_ok=True)
    watcher: Watcher = Watcher(
        archive,
        alarms,
        experiment=experiment,
        delay_s=delay_s,
        dry_run=dry_run,
        on_change=on_change,
        on_action=on_action,
        inquire=inquire,
        spy=cluster.recall if cluster else lambda record: None,
        has_work=lambda: cluster is not None and cluster.has_work(),
        head_started_ns=lambda: cluster.head_started_ns if cluster else None,
        is_hidden=_hidden(archive, experiment, spares_s3=True),
    )
    stop = threading.Event()
    # Between polls, so that no firing is recorded and then left without its actions.
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}

    def on_signal(number: int, frame: object) -> None:
        if stop.is_set() or not watcher.caught_up:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(0)
        threading.Thread(target=stop.set).start()  # `wait` may hold the event's lock just now.

    try:
        for number in before:
            signal.signal(number, on_signal)
        watcher.poll()
        if cluster:
            cluster.start(watcher.directory, watcher.uri)
            _note(f"Recording the Ray cluster at {cluster.address}.")
        alarms_in_words = render.count(len(alarms), "alarm")
        _note(f"Watching {watcher.uri} with {alarms_in_words}, {watcher.delay_s:g} s behind.")
        while not watcher.caught_up and not stop.wait(watcher.poll_s):
            watcher.poll()
        if watcher.passed_over:
            past = render.count(watcher.passed_over, "earlier firing")
            _note(f"No action is taken on {past}. --replay lists them.")
        while not stop.wait(watcher.poll_s):
            watcher.poll()
    finally:
        if cluster:
            cluster.close()
        watcher.close()
        for number, handler in before.items():
            signal.signal(number, handler)


def _hidden(
    archive: str, experiment: str | None, *, spares_s3: bool = False
) -> Callable[[Record], bool]:
    """To find out takes a reading of its own, which on S3 would fetch each object twice."""
    from otel_ml._read.reader import Reader

    reader = Reader(archive)
    if spares_s3 and not (reader.is_local or reader.shows_edits(experiment)):
        return lambda record: False
    return reader.hidden_records(experiment)


def _note(words: str) -> None:
    print(render.safe(words), file=sys.stderr, flush=True)


def _row(change: Change, told: Notice) -> common.Row:
    from otel_ml._alarms.language.rules import actions_of

    return {
        "state": "cleared" if change.cleared else "firing",
        "time": datetime.fromtimestamp(told.time, timezone.utc),
        **{key: getattr(told, key) for key in ("alarm", "experiment", "trial", "step", "values")},
        "reason": change.cleared,
        "actions": [] if change.cleared else [str(action) for action in actions_of(change.alarm)],
        "notice": told.text,
        "finding": told.finding,
    }
