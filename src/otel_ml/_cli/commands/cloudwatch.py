"""`otel-ml cloudwatch`: the bill, alarms, a dashboard and the IAM policy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from otel_ml._base.errors import ConfigError, Error
from otel_ml._cli import cloudwatch_alarms, cloudwatch_policy, common, metric_names, render
from otel_ml._cli.cloudwatch_address import SendTo, nothing_published, route_of, tell

if TYPE_CHECKING:
    from otel_ml._destinations.cloudwatch.series import Scheme
    from otel_ml._destinations.cloudwatch_otlp.route import OtlpRoute

app = typer.Typer(
    help="Set up AWS: estimate the bill, make alarms and a dashboard, print an IAM policy.",
    no_args_is_help=True,
)


@app.command()
def cost(
    archive: common.ArchiveArgument = common.DEFAULT_ARCHIVE,
    experiment: common.ExperimentOption = None,
    send_to: SendTo = None,
    as_json: common.JsonOption = False,
) -> None:
    """Estimate what the recorded runs would cost in CloudWatch.

    Sends nothing. With no CloudWatch address, it prices cloudwatch:// with the default options.

    Example: `otel-ml cloudwatch cost -e resnet --send-to cloudwatch+otlp://`
    """
    from otel_ml._destinations.cloudwatch import cost as by_series
    from otel_ml._destinations.cloudwatch.series import Scheme
    from otel_ml._destinations.cloudwatch_otlp import cost as by_volume
    from otel_ml._format.layout import Selection
    from otel_ml._read.feed import Feed
    from otel_ml._read.source import open_source

    to, feed = route_of(send_to, default="cloudwatch://Estimate"), Feed(open_source(archive))
    entries = feed.changes(Selection(experiment)).entries
    every = feed.read(entries, common.progress_bar())
    records = (record for record in every if experiment in (None, record.origin.experiment))
    if isinstance(to, Scheme):
        rows = by_series.estimate(records, to)
    else:
        rows = by_volume.estimate(records, to)
    for problem in feed.problems:
        tell(problem)
    if not rows and experiment is not None:
        common.select_trials(common.open_archive(archive), experiment)
    if as_json:
        render.print_json(rows)
    elif isinstance(to, Scheme):
        counts = {"series": "series", "series-hours": "series_hours", "requests": "requests"}
        _print_bill(rows, counts)
        if folded := [row["experiment"] for row in rows if row["folded"]]:
            names = render.safe(common.listing(folded))
            print(f"To stay within max_series={to.max_series}, trials are folded in {names}.")
    else:
        sizes = {"metrics": "metrics_bytes", "logs": "logs_bytes", "spans": "spans_bytes"}
        _print_bill(rows, {"series": "series", **sizes})


app.command("alarms")(cloudwatch_alarms.command)


@app.command()
def dashboard(
    experiment: Annotated[
        str | None,
        typer.Option(
            "--experiment",
            "-e",
            metavar="NAME",
            help="The experiment to draw. Needed if CloudWatch has several.",
        ),
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            "--metric",
            "-m",
            metavar="NAME",
            help="Draw this metric, or those that match, as in `'val/*'`. Repeatable. Default: up "
            "to 24.",
        ),
    ] = None,
    send_to: SendTo = None,
    apply: Annotated[
        bool,
        typer.Option("--apply", help="Create or replace the dashboard, instead of printing it."),
    ] = False,
) -> None:
    """Make a CloudWatch dashboard of an experiment's metrics, GPUs and cluster.

    Asks CloudWatch which series the job has sent, and prints the dashboard as JSON.

    Example: `otel-ml cloudwatch dashboard -e resnet --apply`
    """
    from otel_ml._destinations.cloudwatch.account import CloudWatchApi
    from otel_ml._destinations.cloudwatch.series import Scheme

    if isinstance(to := route_of(send_to), Scheme):
        name, body = _classic_dashboard(to, experiment, metric)
    else:
        name, body = _promql_dashboard(to, experiment, metric)
    if not apply:
        render.print_json(body)
        return
    for remark in CloudWatchApi(to.options).put_dashboard(name, body):
        tell(remark)
    print(f"Put the dashboard {name}.")


app.command("policy")(cloudwatch_policy.command)


def _classic_dashboard(
    scheme: Scheme, experiment: str | None, patterns: Sequence[str] | None
) -> tuple[str, dict[str, Any]]:
    from otel_ml._destinations.cloudwatch import dashboard as board
    from otel_ml._destinations.cloudwatch.account import CloudWatchAccount

    account = CloudWatchAccount(scheme)
    published = account.published(experiment)
    experiments = sorted({dict(series.dimensions)["experiment"] for series in published})
    chosen = _only(experiments, nothing_published(scheme, experiment))
    metrics = _metrics_to_draw(board.model_names(published), patterns)
    body = board.body(scheme, account.region, published, metrics)
    return board.name_for(scheme.namespace, chosen), body


def _promql_dashboard(
    route: OtlpRoute, experiment: str | None, patterns: Sequence[str] | None
) -> tuple[str, dict[str, Any]]:
    from otel_ml._destinations.cloudwatch_otlp import dashboard as board
    from otel_ml._destinations.cloudwatch_otlp.catalog import LISTED_DAYS, OtlpCatalog

    catalog = OtlpCatalog(route)
    what = "nothing" if experiment is None else f"nothing of {experiment!r}"
    chosen = _only(
        catalog.experiments(experiment),
        f"CloudWatch has had {what} over OTLP in {catalog.region} for {LISTED_DAYS} days. "
        "Check the region, and that the job has started.",
    )
    metrics = _metrics_to_draw(catalog.metrics(chosen), patterns)
    return board.name_for(chosen), board.body(route, catalog.region, chosen, metrics)


def _only(experiments: Sequence[str], if_none: str) -> str:
    if not experiments:
        raise Error(if_none)
    if len(experiments) > 1:
        raise ConfigError(f"Choose with --experiment: {common.listing(experiments)}.")
    return experiments[0]


def _metrics_to_draw(known: Sequence[str], patterns: Sequence[str] | None) -> list[str]:
    from otel_ml._destinations.cloudwatch.dashboard import MAX_MODEL_PANELS

    metrics = metric_names.choose(known, patterns)
    if len(metrics) > MAX_MODEL_PANELS:
        tell(f"{MAX_MODEL_PANELS} of {len(metrics):,} metrics fit. Choose with --metric.")
    return metrics[:MAX_MODEL_PANELS]


def _print_bill(rows: Sequence[dict[str, Any]], columns: dict[str, str]) -> None:
    def figure(row: dict[str, Any], key: str) -> str:
        return render.size(row[key]) if key.endswith("_bytes") else f"{row[key]:,}"

    header = ("experiment", *columns, "cost", "a month of it")
    body = [
        (
            row["experiment"],
            *(figure(row, key) for key in columns.values()),
            *(_dollars(row[key]) for key in ("usd", "usd_per_month")),
        )
        for row in rows
    ]
    render.console().print(render.grid(header, body, right=range(1, len(header))), soft_wrap=True)
    print("\nAt list prices in us-east-1, before the free tier and volume discounts.")


def _dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.01 else "<$0.01"
