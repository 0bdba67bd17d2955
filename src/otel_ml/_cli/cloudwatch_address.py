"""What the `otel-ml cloudwatch` commands share: the job's address, and what is said of it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from otel_ml._base import settings
from otel_ml._base.errors import ConfigError
from otel_ml._cli import render

if TYPE_CHECKING:
    from otel_ml._destinations.cloudwatch.series import Scheme
    from otel_ml._destinations.cloudwatch_otlp.route import OtlpRoute

SendTo = Annotated[
    str | None,
    typer.Option(
        "--send-to",
        metavar="URI",
        help="The job's cloudwatch:// or cloudwatch+otlp:// address, with its options. "
        "Default: the first one in $OTEL_ML_SEND_TO.",
    ),
]


def scheme_of(given: str | None, default: str | None = None) -> Scheme:
    from otel_ml._destinations.cloudwatch.series import Scheme

    targets = settings.send_to(given) + ([default] if default and not given else [])
    if address := next((one for one in targets if one.startswith("cloudwatch://")), None):
        try:
            url = urlsplit(address)
        except ValueError as error:
            raise ConfigError(f"Write cloudwatch://Namespace ({error}).") from None
        return Scheme(url)
    raise ConfigError("Give the address that the job sends to: --send-to cloudwatch://Namespace")


def route_of(given: str | None, default: str | None = None) -> Scheme | OtlpRoute:
    """The first CloudWatch address, of either kind."""
    from otel_ml._destinations import registry
    from otel_ml._destinations.cloudwatch_otlp.route import SCHEME, OtlpRoute

    for target in settings.send_to(given):
        if target.startswith(f"{SCHEME}://"):
            return OtlpRoute(registry.parse(target))
        if target.startswith("cloudwatch://"):
            return scheme_of(target)
    if default and not given:
        return scheme_of(default)
    raise ConfigError(
        "Give the address that the job sends to: --send-to cloudwatch://Namespace or "
        f"{SCHEME}://. The second also stands for what a Collector sends."
    )


def nothing_published(scheme: Scheme, experiment: str | None) -> str:
    what = "nothing" if experiment is None else f"nothing of {experiment!r}"
    return (
        f"CloudWatch lists {what} in {scheme.namespace} for the last two weeks. Check the "
        "namespace and the region; a new series takes up to 15 minutes to be listed."
    )


def tell(message: str) -> None:
    print(f"otel-ml: {render.safe(message)}", file=sys.stderr)
