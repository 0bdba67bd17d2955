"""From an entry of `send_to` to a destination."""

import sys
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import SplitResult, parse_qs, urlsplit

from otel_ml._base.errors import ConfigError
from otel_ml._base.health import log
from otel_ml._base.secrets import scrub
from otel_ml._base.settings import Inherited
from otel_ml._destinations.custom import Custom
from otel_ml._destinations.latest import LatestValues
from otel_ml._ship.destination import Destination


# Each destination is imported when it is asked for, as their libraries are slow to load.
def _otlp(url: SplitResult, latest: LatestValues) -> Destination:
    from otel_ml._destinations.otlp.destination import connect

    return connect(url, latest)


def _prometheus(url: SplitResult, latest: LatestValues) -> Destination:
    from otel_ml._destinations.prometheus.destination import connect

    return connect(url, latest)


def _s3(url: SplitResult, latest: LatestValues) -> Destination:
    from otel_ml._destinations.s3 import connect

    return connect(url, latest)


def _cloudwatch(url: SplitResult, latest: LatestValues) -> Destination:
    from otel_ml._destinations.cloudwatch.destination import connect

    return connect(url, latest)


def _cloudwatch_otlp(url: SplitResult, latest: LatestValues) -> Destination:
    from otel_ml._destinations.cloudwatch_otlp.destination import connect

    return connect(url, latest)


def _katib(url: SplitResult, latest: LatestValues) -> Destination:
    from otel_ml._destinations.katib.destination import connect

    return connect(url, latest)


_CONNECT: dict[str, Callable[[SplitResult, LatestValues], Destination]] = {
    "http": _otlp,
    "https": _otlp,
    "grpc": _otlp,
    "grpcs": _otlp,
    "otlp": _otlp,
    "prometheus": _prometheus,
    "s3": _s3,
    "cloudwatch": _cloudwatch,
    "cloudwatch+otlp": _cloudwatch_otlp,
    "katib": _katib,
}


def taking_records(targets: Sequence[Any]) -> list[str]:
    """The addresses that take records as they are, so that any process may send them a journal.

    What the quota may delete is another matter: `Destination.keeps_history` says that.
    """
    return [one for one in targets if isinstance(one, str) and _takes_records(one.strip())]


def _takes_records(address: str) -> bool:
    connect = _CONNECT.get(address.partition("://")[0].lower())
    if connect is _cloudwatch_otlp:  # A crash's last lines are recorded after the job has gone.
        return "include" in parse_qs(address.partition("?")[2])
    return connect in (_otlp, _s3)


def open_all(
    targets: Sequence[Any], latest: LatestValues, *, already_open: int = 0, for_job: bool = False
) -> list[Destination]:
    """Leaves out the first `already_open` of the targets, and any that repeat them.

    `for_job` leaves to the helper what it can send to. Those have an `address`, and are not loaded.
    """
    opened: dict[str, Destination] = {}
    try:
        for number, target in enumerate(targets):
            if number < already_open or (isinstance(target, str) and target in targets[:number]):
                continue
            try:
                destination = open_one(target, latest, for_job=for_job)
            except ConfigError as error:
                if not isinstance(target, Inherited):
                    raise
                log.warning("otel_ml: %s Nothing is sent there. To choose, set send_to.", error)
                continue
            # Names are cursors: two destinations that shared one would each get half of the data.
            if destination.name in opened:
                destination.name += f"#{number + 1}"
            opened[destination.name] = destination
    except BaseException:
        for destination in opened.values():
            destination.close()
        raise
    return list(opened.values())


def open_one(target: Any, latest: LatestValues, *, for_job: bool = False) -> Destination:
    if not isinstance(target, str):
        return Custom(target)
    url = parse(target)
    destination = _CONNECT[url.scheme](url, latest)
    if for_job and destination.can_load_elsewhere() and not _has_own_network():
        destination.address = str(target)
    if not (destination.address and destination.is_sure_to_load()):
        destination.load()
    return destination


def _has_own_network() -> bool:
    """Whether the program has put its own sockets, DNS or certificates in, or replays requests."""
    for module, name in (("socket", "socket"), ("socket", "getaddrinfo"), ("ssl", "SSLContext")):
        if module in sys.modules and getattr(sys.modules[module], name).__module__ != module:
            return True
    return "vcr" in sys.modules


def parse(target: str) -> SplitResult:
    """Raises ConfigError unless the address has a scheme that can be sent to."""
    try:
        url = urlsplit(target.strip())
    except ValueError as error:
        raise ConfigError(f"Cannot send to {scrub(target)!r}: {error}.") from None
    if url.scheme not in _CONNECT or "://" not in target:
        choices = ", ".join(f"{scheme}://" for scheme in _CONNECT)
        raise ConfigError(
            f"Cannot send to {scrub(target).rpartition('@')[2]!r}. Start it with one of: {choices}."
        )
    return url
