"""AWS clients that are quick to make and to fail, and their errors in words that name the fix."""

import contextlib
import contextvars
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from otel_ml._base.errors import ConfigError, Error
from otel_ml._base.extras import require
from otel_ml._base.secrets import scrub
from otel_ml._storage import permissions
from otel_ml._storage.address import ACCOUNT_OPTIONS

CONNECT_TIMEOUT_S = 3.0
CREDENTIAL_LOOKUPS = 3
LOOKUP_PAUSE_S = 0.2
NOT_AWS = "The reply is not from an AWS service. Check AWS_ENDPOINT_URL."

_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}
_BAD_KEY = {
    *("InvalidAccessKeyId", "InvalidClientTokenId", "InvalidToken", "SignatureDoesNotMatch"),
    *("InvalidSignatureException", "UnrecognizedClientException"),
}
_DENIED = {
    *("AccessDenied", "AccessDeniedException", "AuthorizationError", "Forbidden", "403"),
    *("KMS.AccessDeniedException", "KMSAccessDenied"),
}
_WRONG_REGION = {
    *("PermanentRedirect", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException"),
    "301",
}
_SKEW = {"RequestTimeTooSkewed", "RequestExpired"}
_THROTTLED = {
    *("Throttling", "ThrottlingException", "Throttled", "SlowDown", "RequestLimitExceeded"),
    "KMS.ThrottlingException",
}
_TRANSIENT = {"RequestTimeout", "ConditionalRequestConflict", "OperationAborted"}
NO_REGION = "No AWS region is set. Set AWS_DEFAULT_REGION, as in AWS_DEFAULT_REGION=us-east-1."

# Where new clients look for AWS_ACCESS_KEY_ID and its kin, in a process that serves several jobs.
key_variables = contextvars.ContextVar[Mapping[str, str]]("key_variables", default=os.environ)


class NoRegion(ConfigError):
    """The service needs a region, and none is set."""


class AwsError(Error, OSError):
    """A request failed. The message says what is wrong, and what to change."""

    code = ""  # From AWS's reply, if there was one.
    is_transient = False  # Whether the same request may succeed later with nobody's help.

    @property
    def is_denied(self) -> bool:
        return self.code in _DENIED


def account(options: Mapping[str, str]) -> dict[str, Any]:
    """Those of an address's options that are arguments of `client`."""
    return {name: options.get(name) for name in ACCOUNT_OPTIONS}


def client(
    service: str,
    purpose: str,
    *,
    region: str | None = None,
    profile: str | None = None,
    timeout_s: float = 10.0,
    attempts: int = 1,
    **config: Any,
) -> Any:
    """A boto3 client that honours AWS_ENDPOINT_URL and profiles. Raises ConfigError.

    Does no network I/O: credentials are looked up by the first request, on its thread.
    """
    boto3 = require("boto3", extra="aws", purpose=purpose)
    import botocore.config
    import botocore.exceptions
    import botocore.session

    settings = botocore.config.Config(
        connect_timeout=min(timeout_s, CONNECT_TIMEOUT_S),
        read_timeout=timeout_s,
        retries={"mode": "standard", "total_max_attempts": attempts},
        defaults_mode="legacy",  # `auto` asks the instance metadata service where it is.
        **config,
    )
    # botocore alone among the AWS SDKs overlooks AWS_REGION.
    region = region or os.environ.get("AWS_DEFAULT_REGION") or os.environ.get("AWS_REGION") or None
    try:
        core = botocore.session.Session(profile=profile)
        if region:
            # A role is assumed in the session's region. With none, that is at the global endpoint,
            # which does not know the accounts of GovCloud or China.
            core.set_config_variable("region", region)
        core.register("after-call", _name_the_service)
        resolver = core.get_component("credential_provider")
        for provider in resolver.providers:
            if provider.METHOD == "env":
                provider.environ = key_variables.get()
        credentials = _LateCredentials(resolver.load_credentials)
        core.register_component("credential_provider", credentials)
        made = boto3.Session(botocore_session=core).client(service, region, config=settings)
    except botocore.exceptions.NoRegionError:
        raise NoRegion(f"{purpose}: {NO_REGION}") from None
    except botocore.exceptions.BotoCoreError as error:
        raise ConfigError(f"{purpose}: {_explain(error)}") from None
    except ValueError as error:
        raise ConfigError(
            f"{purpose}: {scrub(str(error))}. Give AWS_ENDPOINT_URL as http(s)://host:port."
        ) from None
    made.meta.events.register("after-call", credentials.forget_if_refused)
    return made


def _name_the_service(parsed: dict[str, Any], model: Any, **_: Any) -> None:
    """botocore's errors name only the operation."""
    if "Error" in parsed:
        parsed["Error"]["Service"] = model.service_model.service_name


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn whatever a client's calls raise into AwsError."""
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.parsers import ResponseParserError
    from urllib3.exceptions import HTTPError

    try:
        yield
    except (BotoCoreError, ClientError, HTTPError, ResponseParserError) as error:
        failure = AwsError(_explain(error))
        failure.code, failure.is_transient = _code(error), _is_transient(error)
        raise failure from None


def _code(error: BaseException) -> str:
    return str(_reply(error).get("Error", {}).get("Code") or "")


def _is_transient(error: BaseException) -> bool:
    from botocore import exceptions
    from botocore.parsers import ResponseParserError
    from urllib3.exceptions import HTTPError

    if isinstance(error, exceptions.ClientError):
        has_transient_code = _code(error) in _EXPIRED | _THROTTLED | _TRANSIENT
        return has_transient_code or is_transient_status(_status(error))
    transient = (
        exceptions.ConnectionError,
        exceptions.CredentialRetrievalError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        HTTPError,
        ResponseParserError,
    )
    return isinstance(error, transient)


def is_transient_status(http_status: int) -> bool:
    return http_status >= 500 or http_status in (408, 429)


def _explain(error: BaseException) -> str:
    """One or two sentences: what is wrong, and what to change."""
    from botocore import exceptions
    from botocore.parsers import ResponseParserError

    said = scrub(" ".join(str(error).split()))[:400].rstrip(".")
    if isinstance(error, exceptions.ClientError):
        return _explain_reply(error)
    if isinstance(error, exceptions.NoRegionError):
        return NO_REGION
    if isinstance(error, exceptions.NoCredentialsError):
        return (
            "No AWS credentials were found. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or give the machine a role. If it has one, its metadata "
            "service did not answer in time: raise AWS_METADATA_SERVICE_TIMEOUT."
        )
    if isinstance(error, exceptions.ProfileNotFound):
        return f"{said}. `aws configure list-profiles` lists the ones there are."
    if isinstance(error, exceptions.SSOError | exceptions.TokenRetrievalError):
        return f"{said}. Run `aws sso login`."
    if isinstance(error, exceptions.CredentialRetrievalError | exceptions.PartialCredentialsError):
        return f"{said}. Check the credentials with `aws sts get-caller-identity`."
    if isinstance(error, exceptions.SSLError):
        return f"{said}. Check AWS_ENDPOINT_URL, or name your certificates in AWS_CA_BUNDLE."
    if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        url = urlsplit(str(getattr(error, "kwargs", {}).get("endpoint_url") or ""))
        where = f"{url.scheme}://{url.netloc.rpartition('@')[2]}" if url.netloc else "AWS"
        return f"{where} does not answer. Check the network, the region and AWS_ENDPOINT_URL."
    if isinstance(error, ResponseParserError):
        return NOT_AWS
    return f"{said}."


def _explain_reply(error: Any) -> str:
    details, name, operation = _reply(error).get("Error", {}), _code(error), error.operation_name
    whole_message = " ".join(str(details.get("Message") or "").split())
    message = scrub(whole_message)[:400].rstrip(".")
    if name == "NoSuchBucket":
        bucket = details.get("BucketName") or "NAME"
        return f"The bucket does not exist. Check its name, or run `aws s3 mb s3://{bucket}`."
    if name in _DENIED:
        if operation.startswith(("AssumeRole", "GetRoleCredentials")):
            return f"The role cannot be assumed ({message}). Check its trust policy."
        advice = permissions.advice(details.get("Service", ""), operation, whole_message)
        return f"Access was denied ({message or name}). {advice}"
    if name in _EXPIRED:
        return "The AWS credentials have expired. Renew them, as with `aws sso login`."
    if name in _BAD_KEY:
        return (
            f"AWS does not accept the credentials ({name}). "
            "Check them with `aws sts get-caller-identity`."
        )
    if name in _WRONG_REGION:
        return f"The region is wrong ({message or name}). Set AWS_DEFAULT_REGION to the bucket's."
    if name in _SKEW:
        return "This machine's clock is too far from AWS's. Set it, as with NTP."
    if name in _THROTTLED:
        return f"AWS is throttling {operation}. Send less often, or ask for a higher quota."
    if not name or name.isdecimal():
        return f"{operation} got HTTP {_status(error)}. If it lasts, check AWS_ENDPOINT_URL."
    return f"{operation} failed with {name}: {message or 'no reason was given'}."


def _reply(error: BaseException) -> dict[str, Any]:
    reply = getattr(error, "response", None)
    return reply if isinstance(reply, dict) else {}


def _status(error: BaseException) -> int:
    return int(_reply(error).get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


class _LateCredentials:
    """Stands in for both botocore's credential resolver and its result.

    botocore resolves credentials when a client is made, which can mean seconds of waiting for a
    metadata service or a helper program, and it keeps a failure or an expired key for good.
    """

    method = "deferred"

    def __init__(self, find: Callable[[], Any]) -> None:
        self._find, self._lock = find, threading.Lock()
        self._found: Any = None

    def load_credentials(self) -> "_LateCredentials":
        return self

    def get_frozen_credentials(self) -> Any:
        from botocore.exceptions import CredentialRetrievalError, NoCredentialsError

        try:
            with self._lock:
                found = self._found = self._found or self._look_up()
            if found is None:
                raise NoCredentialsError
            return found.get_frozen_credentials()
        # A helper program that is missing or prints nonsense, or a refresh that stays expired.
        except (OSError, ValueError, RuntimeError) as error:
            raise CredentialRetrievalError(provider="the profile", error_msg=error) from None

    def _look_up(self) -> Any:
        """botocore takes one slow or throttled answer of the metadata service for "no role"."""
        for _ in range(CREDENTIAL_LOOKUPS - 1):
            if found := self._find():
                return found
            time.sleep(LOOKUP_PAUSE_S)
        return self._find()

    def get_deferred_property(self, name: str) -> Callable[[], Any]:
        return lambda: getattr(self._found, name, None)

    def forget_if_refused(self, parsed: dict[str, Any], **_: Any) -> None:
        """Whoever renews a key writes it to a file that has to be read again."""
        if parsed.get("Error", {}).get("Code") in _EXPIRED | _BAD_KEY:
            self._found = None
