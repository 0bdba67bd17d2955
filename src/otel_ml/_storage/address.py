"""The bucket, prefix and options in an `s3://` or `cloudwatch://` address."""

import math
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple
from urllib.parse import SplitResult, parse_qsl, urlencode

from otel_ml._base.errors import ConfigError

ACCOUNT_OPTIONS = ("region", "profile")

_BUCKET = re.compile(r"[\w.-]+")
_ARCHIVE_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,253}[A-Za-z0-9]")
# S3 allows 1,024 bytes in a key. An archive's folders and file names take up to 230.
_ARCHIVE_PREFIX_BYTES = 700


class S3Address(NamedTuple):
    bucket: str
    prefix: str  # Empty, or ends with a slash.
    options: dict[str, str]

    @property
    def uri(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")


def is_s3(text: str) -> bool:
    return text.startswith("s3://")


def parse_s3(text: str) -> S3Address:
    """`s3://bucket/prefix?option=value`, with the prefix as it is written. Raises ConfigError."""
    rest, _, fragment = text.removeprefix("s3://").partition("#")
    rest, _, query = rest.partition("?")
    bucket, _, prefix = rest.partition("/")
    if "@" in bucket:
        raise ConfigError("An s3:// address holds no credentials. Set AWS_PROFILE instead.")
    if not _BUCKET.fullmatch(bucket):
        raise _bad_bucket(bucket)
    if fragment or "\n" in prefix:
        raise _bad_prefix(bucket)
    prefix = prefix.strip("/")
    return S3Address(bucket, f"{prefix}/" if prefix else "", options("s3", query, ["interval_s"]))


def parse_s3_archive(url: SplitResult) -> S3Address:
    """`parse_s3`, with the limits that an archive's keys need. Raises ConfigError."""
    found = parse_s3(f"s3://{url.netloc}{url.path}?{url.query}#{url.fragment}")
    if not _ARCHIVE_BUCKET.fullmatch(found.bucket):
        raise _bad_bucket(found.bucket)
    prefix = found.prefix.rstrip("/")
    if not prefix.isprintable() or len(prefix.encode()) > _ARCHIVE_PREFIX_BYTES:
        raise _bad_prefix(found.bucket)
    return found


def _bad_bucket(bucket: str) -> ConfigError:
    return ConfigError(
        f"{bucket!r} is not the name of a bucket. Write s3://bucket/prefix, and give "
        "another server's address in AWS_ENDPOINT_URL."
    )


def _bad_prefix(bucket: str) -> ConfigError:
    return ConfigError(
        f"The prefix in s3://{bucket} must be printable, hold no '#' and take at most "
        f"{_ARCHIVE_PREFIX_BYTES} bytes."
    )


def options(scheme: str, query: str, own: Collection[str]) -> dict[str, str]:
    """The query, which may name `own` options and the account's. Raises ConfigError."""
    found, known = dict(parse_qsl(query, keep_blank_values=True)), (*own, *ACCOUNT_OPTIONS)
    for name, value in found.items():
        if name not in known:
            raise ConfigError(f"{scheme}:// has no option {name!r}. Use: {', '.join(known)}.")
        if not value:
            raise ConfigError(f"The option {name} of {scheme}:// needs a value: {name}=...")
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
    """Without `interval_s`: this names a destination's cursor, which must not depend on it."""
    kept = sorted(item for item in found.items() if item[0] != "interval_s")
    return f"{address}?{urlencode(kept, safe=',/*')}" if kept else address
