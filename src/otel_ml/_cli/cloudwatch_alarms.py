"""`otel-ml cloudwatch alarms`: rules as CloudWatch's own alarms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from otel_ml._base.errors import ConfigError, Error
from otel_ml._cli import common, render
from otel_ml._cli.cloudwatch_address import SendTo, nothing_published, route_of, tell

if TYPE_CHECKING:
    from otel_ml._alarms.language.actions import Action
    from otel_ml._alarms.language.rules import Alarm
    from otel_ml._destinations.cloudwatch.account import CloudWatchApi
    from otel_ml._destinations.cloudwatch.series import CloudWatchSeries, Scheme

_Request = dict[str, Any]


def command(
    rules: Annotated[Path, typer.Option(metavar="FILE", help="A TOML file of alarm rules.")],
    experiment: common.ExperimentOption = None,
    trial: Annotated[
        list[str] | None,
        typer.Option(
            "--trial",
            "-t",
            metavar="NAME",
            help="With cloudwatch://, only this trial, which need not have started. Repeatable. "
            "Default: all that CloudWatch lists.",
        ),
    ] = None,
    send_to: SendTo = None,
    notify: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ARN",
            help="An SNS topic or Lambda function to add to every alarm. It replaces actions that "
            "CloudWatch cannot run. Repeatable.",
        ),
    ] = None,
    apply: Annotated[
        bool,
        typer.Option("--apply", help="Create or replace the alarms, instead of printing them."),
    ] = False,
    remove: Annotated[
        bool, typer.Option("--remove", help="Delete these rules' alarms from CloudWatch.")
    ] = False,
) -> None:
    """Turn alarm rules into alarms that CloudWatch evaluates.

    Prints the requests that would create them. A rule that CloudWatch cannot express is refused
    with the reason, and the exit code is then 1.

    Example: `otel-ml cloudwatch alarms --rules rules.toml -e resnet --apply`
    """
    from otel_ml._alarms.language import actions
    from otel_ml._alarms.language.rules import load
    from otel_ml._alarms.translators import cloudwatch_promql
    from otel_ml._alarms.translators.cloudwatch_request import lambda_reminders
    from otel_ml._alarms.translators.errors import NotTranslatable
    from otel_ml._destinations.cloudwatch.account import CloudWatchApi
    from otel_ml._destinations.cloudwatch.series import Scheme

    if apply and remove:
        raise ConfigError("Give --apply or --remove, not both.")
    loaded, route, trials = load(rules), route_of(send_to), trial or []
    if trials and not isinstance(route, Scheme):
        raise ConfigError("Over OTLP, one alarm covers all trials. Leave out --trial.")
    api = CloudWatchApi(route.options)
    if remove:
        namespace = route.namespace if isinstance(route, Scheme) else cloudwatch_promql.NAMESPACE
        _remove(api, namespace, [rule.name for rule in loaded], experiment, trials)
        return
    if not all(arn.startswith("arn:") for arn in notify or ()):
        raise ConfigError("--notify takes the ARN of an SNS topic or a Lambda function.")
    extra = [actions.parse(arn) for arn in notify or ()]
    if isinstance(route, Scheme):
        translate = _classic_translator(route, experiment, trials, extra)
    else:

        def translate(rule: Alarm) -> list[_Request]:
            return [cloudwatch_promql.request(rule, route, experiment, api.region, extra)]

    requests, refused = [], 0
    for rule in loaded:
        try:
            requests += translate(rule)
        except NotTranslatable as reason:
            refused += 1
            tell(f"Refused {rule.name!r}: {reason}.")
    for reminder in lambda_reminders(requests):
        tell(reminder)
    if not apply:
        render.print_json(requests)
    for request in requests if apply else ():
        api.put_alarm(request)
        print(f"Put {request['AlarmName']}{'' if request['AlarmActions'] else ' (no actions)'}")
    if refused:
        raise Error(
            f"{refused} of {render.count(len(loaded), 'rule')} cannot be translated faithfully. "
            "`otel-ml watch` runs any rule."
        )


def _classic_translator(
    scheme: Scheme, experiment: str | None, trials: Sequence[str], notify: Sequence[Action]
) -> Callable[[Alarm], list[_Request]]:
    """It gives an alarm for each trial, and asks CloudWatch nothing until a rule needs it."""
    from otel_ml._alarms.translators import cloudwatch
    from otel_ml._destinations.cloudwatch.account import CloudWatchAccount
    from otel_ml._storage.aws import AwsError

    account = CloudWatchAccount(scheme)
    published = functools.cache(lambda: account.published(experiment))

    def periods_with_data(series: CloudWatchSeries, period_s: int) -> list[float]:
        try:
            return account.periods_with_data(series, period_s) if series in published() else []
        except AwsError:  # A role that may only make alarms can still do so, with a warning.
            return []

    def translate(rule: Alarm) -> list[_Request]:
        template = cloudwatch.Template(rule, scheme, account.region, notify)
        if not (found := cloudwatch.trials_by_experiment(published(), experiment, trials)):
            raise Error(nothing_published(scheme, experiment))
        places: list[tuple[str, str | None]] = [(name, None) for name in found]
        if template.per_trial:
            places = [(name, one) for name, known in found.items() for one in known]
        if not places:
            raise Error(
                f"Alarm {rule.name!r} is about each trial, and CloudWatch lists none. "
                "Name them with --experiment and --trial."
            )
        wanted = [series for place in places for series in template.series(*place)]
        warnings = template.check_windows(places, periods_with_data)
        for warning in cloudwatch.coverage_warnings(template, wanted, published()) + warnings:
            tell(warning)
        return [template.request(*place) for place in places]

    return translate


def _remove(
    api: CloudWatchApi,
    namespace: str,
    rules: Sequence[str],
    experiment: str | None,
    trials: Sequence[str],
) -> None:
    from otel_ml._alarms.translators.cloudwatch_request import is_within, name_of

    if trials and experiment is None:
        raise ConfigError("To remove a trial's alarms, give its --experiment too.")
    below = [[]] if experiment is None else [[experiment, t] for t in trials] or [[experiment]]
    names = [
        name
        for name in api.alarm_names(f"{name_of(namespace)}/")
        if any(is_within(name, namespace, rule, *rest) for rule in rules for rest in below)
    ]
    api.delete_alarms(names)
    print(f"Removed {render.count(len(names), 'alarm')}.")
