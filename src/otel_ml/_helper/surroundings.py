"""The environment and working directory in which a destination was given."""

import contextlib
import functools
import os
from collections.abc import Mapping
from typing import NamedTuple

from otel_ml._base.secrets import is_secret

# botocore reads these at its first request and after a refusal, so a script may set them late.
KEY_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"),
    *("AWS_CREDENTIAL_EXPIRATION", "AWS_ACCOUNT_ID"),
)
_PREFIXES = ("AWS_", "BOTO", "OTEL_EXPORTER_", "SSL", "GRPC_", "OTEL_METRIC_EXPORT_")
_SUFFIXES = ("_PROXY", "_CA_BUNDLE", "_EXPORTER")


class Surroundings(NamedTuple):
    """`settings` decide where and as whom data is sent. Ranks differ in the `others`."""

    directory: str
    settings: dict[str, str]
    others: dict[str, str]

    @classmethod
    def now(cls) -> "Surroundings":
        directory, variables = "/", os.environ.copy()
        with contextlib.suppress(OSError):
            directory = os.getcwd()
        settings = {name: variables.pop(name) for name in list(variables) if _is_setting(name)}
        return cls(directory, settings, variables)

    def is_like(self, other: "Surroundings") -> bool:
        """Whether one process can send for both."""
        return (self.directory, self.settings) == (other.directory, other.settings)

    def leads_elsewhere_than(self, other: "Surroundings") -> bool:
        """Whether an address may mean another server or account there."""
        route = _route(self.settings)
        paths = (os.path.join(self.directory, v) for v in route.values() if not os.path.isabs(v))
        has_lost_a_file = self.directory != other.directory and any(map(os.path.isfile, paths))
        return route != _route(other.settings) or has_lost_a_file

    def enter(self) -> None:
        """Make them this process's own."""
        os.environ.clear()
        os.environ.update(self.settings | self.others)
        try:
            os.chdir(self.directory)
        except OSError:
            os.chdir("/")

    def join(self) -> None:
        """In a process that has entered their like. A `credential_process` may read anything."""
        for name, value in self.others.items():
            os.environ.setdefault(name, value)


def current_keys() -> dict[str, str]:
    return {name: value for name in KEY_VARIABLES if (value := os.environ.get(name)) is not None}


def _is_route(name: str) -> bool:
    return name == "HOME" or name.upper().startswith(_PREFIXES) or name.upper().endswith(_SUFFIXES)


@functools.lru_cache(maxsize=4096)
def _is_setting(name: str) -> bool:
    return _is_route(name) or is_secret(name)


def _route(settings: Mapping[str, str]) -> dict[str, str]:
    return {k: v for k, v in settings.items() if _is_route(k) and k not in KEY_VARIABLES}
