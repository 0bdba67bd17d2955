"""What can be told of a process's AWS settings without importing botocore."""

import configparser
import importlib.util
import os
import re
import sys
from collections.abc import Mapping

from otel_ml._ship.destination import Destination

_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_REGION = re.compile(rf"(?!\d+$){_LABEL}")
_ENDPOINT = re.compile(
    rf"https?://{_LABEL}(\.{_LABEL}){{0,3}}(\.\w+){{0,4}}(:\d{{1,5}})?(/[\w./-]*)?"
)


class AwsDestination(Destination):
    options: Mapping[str, str]  # Of its address.

    def can_load_elsewhere(self) -> bool:
        return not (_is_mocked() or _asks_for_code(self.options.get("profile")))

    def is_sure_to_load(self) -> bool:
        """It never refuses a setting: botocore is asked about whatever looks unusual."""
        variables = os.environ
        regions = [self.options.get("region")]
        regions += [variables.get(name) for name in ("AWS_DEFAULT_REGION", "AWS_REGION")]
        profiles = [self.options.get("profile")]
        profiles += [variables.get(name) for name in ("AWS_PROFILE", "AWS_DEFAULT_PROFILE")]
        try:
            return (
                importlib.util.find_spec("boto3") is not None
                and all(_REGION.fullmatch(region) for region in regions if region)
                and all(map(_ENDPOINT.fullmatch, _endpoints()))
                and _known_profiles().keys() >= {one for one in profiles if one is not None}
            )
        except (ImportError, ValueError, configparser.Error):
            return False


def _endpoints() -> list[str]:
    return [os.environ[name] for name in os.environ if name.startswith("AWS_ENDPOINT_URL")]


def _asks_for_code(profile: str | None) -> bool:
    """Whether botocore will ask for an MFA code at the terminal, which a helper does not have."""
    try:
        profiles = _known_profiles()
    except (ValueError, configparser.Error):
        return False
    chosen = os.environ.get("AWS_DEFAULT_PROFILE") or os.environ.get("AWS_PROFILE") or "default"
    settings = profiles.pop(profile or chosen, {})
    while settings and "mfa_serial" not in settings:
        settings = profiles.pop(settings.get("source_profile", ""), {})
    return bool(settings)


def _known_profiles() -> dict[str, dict[str, str]]:
    """With their settings. Raises configparser.Error or ValueError if a file cannot be parsed."""
    profiles = {
        name.removeprefix("profile "): settings
        for name, settings in _sections("AWS_CONFIG_FILE", "~/.aws/config").items()
        if name == "default" or name.startswith("profile ")
    }
    for name, settings in _sections("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials").items():
        profiles.setdefault(name, {}).update(settings)
    return profiles


def _sections(variable: str, default: str) -> dict[str, dict[str, str]]:
    parser = configparser.RawConfigParser()
    parser.read(os.path.expanduser(os.path.expandvars(os.environ.get(variable, default))))
    return {name: dict(parser[name]) for name in parser.sections()}


def _is_mocked() -> bool:
    """Whether calls may be answered inside this process. From any other, they would reach AWS."""
    client = getattr(sys.modules.get("botocore.client"), "BaseClient", None)
    if client and getattr(client._make_api_call, "__module__", None) != "botocore.client":
        return True
    if "moto" not in sys.modules:
        return False
    # `mock_aws` may begin after `init`. It leaves calls to another endpoint alone.
    stubber = getattr(sys.modules.get("moto.core.models"), "botocore_stubber", None)
    return getattr(stubber, "enabled", False) or not os.environ.get("AWS_ENDPOINT_URL")
