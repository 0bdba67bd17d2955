"""The bucket, prefix and options in an `s3://` or `cloudwatch://` address."""

import math
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple
from urllib.parse import SplitResult, parse_qsl, urlencode

from otel_ml._base.errors import ConfigError

ACCOUNT = ("region", "profile")

_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,253}[A-Za-z0-9]")
# S3 allows 1,024 bytes in a key. Folders and file names of ours take up to 230.
_PREFIX_BYTES = 700


class S3Address(NamedTuple):
    name: str
    prefix: str  # Empty, or ends with a slash.
    options: dict[str, str]

    @property
    def uri(self) -> str:
        return f"s3://{self.name}/{self.prefix}".rstrip("/")


def bucket(url: SplitResult) -> S3Address:
    """Raises ConfigError."""
    if "@" in url.netloc:
        raise ConfigError("An s3:// address holds no credentials. Set AWS_PROFILE instead.")
    if not _BUCKET.fullmatch(url.netloc):
        raise ConfigError(
            f"{url.netloc!r} is not the name of a bucket. Write s3://bucket/prefix, and give "
            "another server's address in AWS_ENDPOINT_URL."
        )
    prefix = url.path.strip("/")
    if url.fragment or not prefix.isprintable() or len(prefix.encode()) > _PREFIX_BYTES:
        raise ConfigError(
            f"The prefix in s3://{url.netloc} must be printable, hold no '#' and take at most "
            f"{_PREFIX_BYTES} bytes."
        )
    return S3Address(url.netloc, f"{prefix}/" if prefix else "", options(url, ["interval_s"]))


def options(url: SplitResult, own: Collection[str]) -> dict[str, str]:
    """The query, which may name `own` options and the account's. Raises ConfigError."""
    found, known = dict(parse_qsl(url.query, keep_blank_values=True)), (*own, *ACCOUNT)
    for name, value in found.items():
        if name not in known:
            raise ConfigError(f"{url.scheme}:// has no option {name!r}. Use: {', '.join(known)}.")
        if not value:
            raise ConfigError(f"The option {name} of {url.scheme}:// needs a value: {name}=...")
    return found


def number(found: Mapping[str, str], name: str, default: float, least: float) -> float:
    try:
        value = float(found.get(name, default))
    except ValueError:
        value = math.nan
    if not least <= value <= 1e9:
        raise ConfigError(f"Cannot use {name}={found[name]!r}. Give a number from {least:g} up.")
    return value


def with_options(address: str, found: Mapping[str, str]) -> str:
    """A destination's name. How often it sends is left out, as it must not change the cursor."""
    kept = sorted(item for item in found.items() if item[0] != "interval_s")
    return f"{address}?{urlencode(kept, safe=',/*')}" if kept else address
