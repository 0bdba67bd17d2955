"""`otel-ml cloudwatch policy`: the least that IAM must allow."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from otel_ml._base import settings
from otel_ml._base.errors import ConfigError
from otel_ml._cli import common, render
from otel_ml._cli.cloudwatch_address import tell

if TYPE_CHECKING:
    from otel_ml._alarms.language.actions import Action
    from otel_ml._destinations.iam import Policy


def command(
    send_to: common.SendToOption = None,
    checkpoints: Annotated[
        str | None,
        typer.Option(
            metavar="URI", help="Where the job saves checkpoints. Default: $OTEL_ML_CHECKPOINTS."
        ),
    ] = None,
    rules: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A TOML file of alarm rules, whose SNS topics are allowed. Default: "
            "$OTEL_ML_ALARMS.",
        ),
    ] = None,
    action: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ARN", help="The SNS topic of an alarm that is written in Python. Repeatable."
        ),
    ] = None,
    kms_key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ARN", help="The KMS key of an encrypted bucket or topic. Repeatable."
        ),
    ] = None,
    commands: Annotated[
        bool,
        typer.Option(
            "--commands", help="Also allow what `otel-ml cloudwatch alarms` and `dashboard` need."
        ),
    ] = False,
) -> None:
    """Print the smallest IAM policy that a job needs.

    Covers its destinations, checkpoints and alarm actions, and makes no call to AWS.

    Example: `otel-ml cloudwatch policy --send-to s3://bucket/runs`
    """
    from otel_ml._alarms.language import actions
    from otel_ml._alarms.language.rules import actions_of, load
    from otel_ml._destinations import registry
    from otel_ml._destinations.iam import Policy

    policy, urls = Policy(), [registry.parse(to) for to in settings.send_to(send_to or None)]
    for url in urls:
        policy.allow_sending(url)
    if store := settings.setting("checkpoints", checkpoints):
        policy.allow_checkpoints(store)
    planned = [actions.parse(text) for text in action or ()]
    if path := settings.setting("alarms", rules):
        planned += [one for alarm in load(path) for one in actions_of(alarm)]
    for one in planned:
        _allow_action(policy, one.resolved())
    if commands:
        if not (managed := [url for url in urls if url.scheme.startswith("cloudwatch")]):
            raise ConfigError("--commands needs a cloudwatch:// or cloudwatch+otlp:// address.")
        for url in managed:
            policy.allow_commands(url)
    for key in kms_key or ():
        policy.allow_key(key)
    for note in dict.fromkeys(policy.notes):
        tell(note)
    if policy.is_empty:
        raise ConfigError(
            "Nothing here calls AWS. Give an s3://, cloudwatch:// or cloudwatch+otlp:// address "
            "in --send-to, an s3:// address in --checkpoints, or --rules with an SNS topic."
        )
    render.print_json(policy.document())


def _allow_action(policy: Policy, action: Action) -> None:
    if action.kind == "sns":
        policy.allow_publishing(action.target)
    elif action.kind == "lambda":
        policy.notes.append(
            "CloudWatch calls a Lambda function itself, so the function's own policy must allow it."
        )
    elif action.kind in ("teardown_cluster", "command"):
        policy.notes.append(f"What {action} may need of AWS is not in this policy.")
