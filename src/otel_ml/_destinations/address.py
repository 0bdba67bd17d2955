"""The host and port of a destination's URL."""

from urllib.parse import SplitResult

from otel_ml._base.errors import ConfigError


def host_and_port(url: SplitResult, example: str) -> tuple[str, int | None]:
    try:
        if url.hostname and not any(c.isspace() for c in url.hostname):
            return url.hostname, url.port
    except ValueError:
        pass
    raise ConfigError(f"{without_secrets(url)} needs a host and a valid port, as in {example}.")


def without_secrets(url: SplitResult) -> str:
    """The URL without its user, password and query."""
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"
