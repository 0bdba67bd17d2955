"""`otel-ml cloudwatch`: the bill, alarms and a dashboard."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import typer

from otel_ml._base import settings
from otel_ml._base.errors import ConfigError, Error
from otel_ml._cli import common, metric_names, render

if TYPE_CHECKING:
    from otel_ml._alarms.translators.cloudwatch import Template
    from otel_ml._destinations.cloudwatch.account import CloudWatchAccount
    from otel_ml._destinations.cloudwatch.series import Scheme

app = typer.Typer(
    help="Estimate the CloudWatch bill, and make alarms and a dashboard there.",
    no_args_is_help=True,
)

_SendTo = Annotated[
    str | None,
    typer.Option(
        "--send-to",
        metavar="URI",
        help="The cloudwatch:// address of the job, options included. Or OTEL_ML_SEND_TO.",
    ),
]


@app.command()
def cost(
    archive: common.ArchiveArgument = common.DEFAULT_ARCHIVE,
    experiment: common.ExperimentOption = None,
    send_to: _SendTo = None,
    as_json: common.JsonOption = False,
) -> None:
    """Estimate what these runs cost in CloudWatch. Sends nothing."""
    from otel_ml._destinations.cloudwatch.cost import estimate
    from otel_ml._format.layout import Selection
    from otel_ml._read.feed import Feed
    from otel_ml._read.source import open_source

    scheme, feed = _scheme(send_to, default="cloudwatch://Estimate"), Feed(open_source(archive))
    entries = feed.changes(Selection(experiment)).entries
    records = feed.read(entries, common._progress_bar() if sys.stderr.isatty() else None)
    rows = estimate((r for r in records if experiment in (None, r.origin.experiment)), scheme)
    for problem in feed.problems:
        _tell(problem)
    if not rows and experiment is not None:
        common.select_trials(common.open_archive(archive), experiment)
    if as_json:
        render.print_json(rows)
        return
    header = ("experiment", "series", "series-hours", "requests", "cost", "a month of it")
    body = [
        (
            row["experiment"],
            *(f"{row[key]:,}" for key in ("series", "series_hours", "requests")),
            *(_dollars(row[key]) for key in ("usd", "usd_per_month")),
        )
        for row in rows
    ]
    render.console().print(render.grid(header, body, right=range(1, 6)), soft_wrap=True)
    print("\nAt list prices in us-east-1, before the free tier and volume discounts.")
    if folded := [row["experiment"] for row in rows if row["folded"]]:
        names = render.safe(common.listing(folded))
        print(f"To stay within max_series={scheme.max_series}, trials are folded in {names}.")


@app.command()
def alarms(
    rules: Annotated[Path, typer.Option(metavar="FILE", help="A TOML file of alarms.")],
    experiment: common.ExperimentOption = None,
    trial: Annotated[
        list[str] | None,
        typer.Option(
            "--trial",
            "-t",
            metavar="NAME",
            help="Only this trial, which need not have started. Repeatable.",
        ),
    ] = None,
    send_to: _SendTo = None,
    notify: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ARN",
            help="An SNS topic or Lambda function for every alarm. It stands in for the actions "
            "that CloudWatch cannot do. Repeatable.",
        ),
    ] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Create or replace them.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Delete them.")] = False,
) -> None:
    """Print rules as CloudWatch alarms, one for each trial. Refuses what would change meaning."""
    from otel_ml._alarms.language import actions
    from otel_ml._alarms.language.rules import load
    from otel_ml._alarms.translators.cloudwatch import Template
    from otel_ml._alarms.translators.errors import NotTranslatable
    from otel_ml._destinations.cloudwatch.account import CloudWatchAccount

    if apply and remove:
        raise ConfigError("Give --apply or --remove, not both.")
    loaded, scheme = load(rules), _scheme(send_to)
    account = CloudWatchAccount(scheme)
    if remove:
        _remove(account, scheme, [rule.name for rule in loaded], experiment, trial or [])
        return
    if not all(arn.startswith("arn:") for arn in notify or ()):
        raise ConfigError("--notify takes the ARN of an SNS topic or a Lambda function.")
    extra, templates = [actions.parse(arn) for arn in notify or ()], []
    for rule in loaded:
        try:
            templates.append(Template(rule, scheme, account.region, extra))
        except NotTranslatable as reason:
            _tell(f"Refused {rule.name!r}: {reason}.")
    requests = _requests(account, scheme, templates, experiment, trial or []) if templates else []
    if not apply:
        render.print_json(requests)
    for request in requests if apply else ():
        account.put_alarm(request)
        print(f"Put {request['AlarmName']}{'' if request['AlarmActions'] else ' (no actions)'}")
    if refused := len(loaded) - len(templates):
        raise Error(
            f"{refused} of {render.count(len(loaded), 'rule')} cannot be translated faithfully. "
            "`otel-ml watch` runs any rule."
        )


def _requests(
    account: CloudWatchAccount,
    scheme: Scheme,
    templates: Sequence[Template],
    experiment: str | None,
    trials: Sequence[str],
) -> list[dict[str, Any]]:
    from otel_ml._alarms.translators.cloudwatch import coverage_warnings, trials_by_experiment

    published, requests = account.published(experiment), []
    if not (found := trials_by_experiment(published, experiment, trials)):
        raise Error(_nothing_published(scheme, experiment))
    for template in templates:
        places: list[tuple[str, str | None]] = [(name, None) for name in found]
        if template.per_trial:
            places = [(name, one) for name, known in found.items() for one in known]
        if not places:
            raise Error(
                f"Alarm {template.rule.name!r} is about each trial, and CloudWatch lists none. "
                "Name them with --experiment and --trial."
            )
        wanted = [series for place in places for series in template.series(*place)]
        for warning in coverage_warnings(template, wanted, published):
            _tell(warning)
        requests += [template.request(*place) for place in places]
    return requests


def _remove(
    account: CloudWatchAccount,
    scheme: Scheme,
    rules: Sequence[str],
    experiment: str | None,
    trials: Sequence[str],
) -> None:
    from otel_ml._alarms.translators.cloudwatch import is_within, name_of

    if trials and experiment is None:
        raise ConfigError("To remove a trial's alarms, give its --experiment too.")
    below = [[]] if experiment is None else [[experiment, t] for t in trials] or [[experiment]]
    names = [
        name
        for name in account.alarm_names(f"{name_of(scheme)}/")
        if any(is_within(name, scheme, rule, *rest) for rule in rules for rest in below)
    ]
    account.delete_alarms(names)
    print(f"Removed {render.count(len(names), 'alarm')}.")


@app.command()
def dashboard(
    experiment: common.ExperimentOption = None,
    metric: metric_names.MetricOption = None,
    send_to: _SendTo = None,
    apply: Annotated[bool, typer.Option("--apply", help="Create or replace it.")] = False,
) -> None:
    """Print a dashboard of an experiment's model, GPU and cluster series."""
    from otel_ml._destinations.cloudwatch import dashboard as board
    from otel_ml._destinations.cloudwatch.account import CloudWatchAccount

    account = CloudWatchAccount(scheme := _scheme(send_to))
    published = account.published(experiment)
    experiments = sorted({dict(series.dimensions)["experiment"] for series in published})
    if not experiments:
        raise Error(_nothing_published(scheme, experiment))
    if len(experiments) > 1:
        raise ConfigError(f"Choose with --experiment: {common.listing(experiments)}.")
    metrics = metric_names.choose(board.model_names(published), metric)
    if len(metrics) > board.MAX_MODEL_PANELS:
        _tell(f"{board.MAX_MODEL_PANELS} of {len(metrics):,} metrics fit. Choose with --metric.")
    body = board.body(scheme, account.region, published, metrics)
    if not apply:
        render.print_json(body)
        return
    name = board.name_for(scheme, experiments[0])
    for remark in account.put_dashboard(name, body):
        _tell(remark)
    print(f"Put the dashboard {name}.")


def _scheme(given: str | None, default: str | None = None) -> Scheme:
    from otel_ml._destinations.cloudwatch.series import Scheme

    targets = settings.send_to(given) + ([default] if default and not given else [])
    if address := next((one for one in targets if one.startswith("cloudwatch://")), None):
        try:
            url = urlsplit(address)
        except ValueError as error:
            raise ConfigError(f"Write cloudwatch://Namespace ({error}).") from None
        return Scheme(url)
    raise ConfigError("Give the address that the job sends to: --send-to cloudwatch://Namespace")


def _nothing_published(scheme: Scheme, experiment: str | None) -> str:
    what = "nothing" if experiment is None else f"nothing of {experiment!r}"
    return (
        f"CloudWatch lists {what} in {scheme.namespace} for the last two weeks. Check the "
        "namespace and the region; a new series takes up to 15 minutes to be listed."
    )


def _dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.01 else "<$0.01"


def _tell(message: str) -> None:
    print(f"otel-ml: {render.safe(message)}", file=sys.stderr)
