"""Where and how each signal is sent, from a URL and the standard OTEL_EXPORTER_OTLP_* variables."""

import base64
import functools
import os
import re
from dataclasses import dataclass
from urllib.parse import SplitResult, unquote, urlsplit

from otel_ml._base.errors import ConfigError
from otel_ml._base.health import log
from otel_ml._destinations.address import host_and_port

_SIGNALS = ("logs", "traces", "metrics")
_PREFIX = "OTEL_EXPORTER_OTLP_"
_SOCKET_FILE = re.compile(r"unix(-abstract)?:(?!\d+(/|$))", re.IGNORECASE)  # Not a host `unix`.
_HEADER_NAME = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]+")


@dataclass(frozen=True)
class Endpoint:
    signal: str
    url: SplitResult
    headers: dict[str, str]
    compress: bool
    timeout_s: float | None
    certificate: str | None
    client_certificate: str | None
    client_key: str | None


def endpoints(url: SplitResult) -> list[Endpoint]:
    """`otlp://` stands for whatever the variables say."""
    if "@" in url.path + url.query + url.fragment and "@" not in url.netloc:
        # The address is not shown: what looks like its host may be half of a password.
        raise ConfigError(
            "In an address, percent-encode / ? # in a password, and @ after the host."
        )
    if url.scheme != "otlp":
        return [_endpoint(signal, _with_path(url, signal)) for signal in _SIGNALS]
    urls = {signal: _from_variables(signal) for signal in _SIGNALS}
    if url.netloc or not any(urls.values()):
        raise ConfigError(
            f"otlp:// takes no address, and sends to {_PREFIX}ENDPOINT. Set that, or give an "
            "address such as http://localhost:4318 or grpc://localhost:4317."
        )
    return [_endpoint(signal, found) for signal, found in urls.items() if found]


def _variable(signal: str, name: str) -> str:
    specific = os.environ.get(f"{_PREFIX}{signal.upper()}_{name}")
    return (specific or os.environ.get(_PREFIX + name, "")).strip()


def _with_path(url: SplitResult, signal: str) -> SplitResult:
    base = re.sub(r"(/v1/(logs|traces|metrics))?/*$", "", url.path, count=1)
    return url._replace(path=f"{base}/v1/{signal}")


def _from_variables(signal: str) -> SplitResult | None:
    text = _variable(signal, "ENDPOINT")
    if not text or os.environ.get(f"OTEL_{signal.upper()}_EXPORTER") == "none":
        return None
    if _SOCKET_FILE.match(text):
        raise ConfigError(f"{_PREFIX}ENDPOINT names a Unix socket, and otel_ml needs a TCP port.")
    if "://" not in text:
        text = f"{'http' if _variable(signal, 'INSECURE').lower() == 'true' else 'https'}://{text}"
    try:
        url = urlsplit(text)
    except ValueError:
        url = urlsplit("")
    if url.scheme not in ("http", "https", "grpc", "grpcs"):
        raise ConfigError(f"{_PREFIX}ENDPOINT must be an address such as http://localhost:4318.")
    protocol = _variable(signal, "PROTOCOL")
    if protocol == "grpc" or (not protocol and url.netloc.endswith(":4317")):
        return url._replace(scheme=url.scheme.replace("http", "grpc"))
    exact = os.environ.get(f"{_PREFIX}{signal.upper()}_ENDPOINT")
    return url if exact else _with_path(url, signal)


def _endpoint(signal: str, url: SplitResult) -> Endpoint:
    host_and_port(url._replace(path=""), "http://localhost:4318 or grpc://localhost:4317")
    headers = _headers(_variable(signal, "HEADERS"))
    if url.username is not None:
        pair = unquote(f"{url.username}:{url.password or ''}")
        headers["authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    files = []
    for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"):
        path = _variable(signal, name)
        if path and not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise ConfigError(f"{_PREFIX}{name} must name a readable PEM file, not {path!r}.")
        files.append(os.path.abspath(path) if path else None)
    timeout = _variable(signal, "TIMEOUT")
    return Endpoint(
        signal,
        url._replace(netloc=url.netloc.rpartition("@")[2]),
        headers,
        _variable(signal, "COMPRESSION") != "none",
        _seconds(timeout),
        *files,
    )


@functools.cache  # Each signal asks, and one warning is enough.
def _seconds(text: str) -> float | None:
    """The specification says milliseconds, and OTel's Python exporters read seconds.

    Nobody means under a second or over a quarter of an hour, so the size tells which it is.
    """
    try:
        number = float(text or 0)
    except ValueError:
        log.warning("otel_ml: %sTIMEOUT is ignored: %.40r is not a number.", _PREFIX, text)
        return None
    return (number / 1e3 if number >= 1000 else number) if 0 < number < 1e9 else None


def _headers(text: str) -> dict[str, str]:
    headers = {}
    for number, entry in enumerate(filter(str.strip, text.split(",")), 1):
        name, equals, value = (unquote(part).strip() for part in entry.partition("="))
        name = name.lower()
        if not (
            equals and _HEADER_NAME.fullmatch(name) and value.isascii() and value.isprintable()
        ):
            # The entry is not shown: it may be a secret.
            raise ConfigError(f"Entry {number} of {_PREFIX}HEADERS must be name=value, in ASCII.")
        headers[name] = value
    return headers
