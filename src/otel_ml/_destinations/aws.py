"""What the AWS destinations share: a client that pauses for training, and its failures."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from otel_ml._base.timing import yield_gil
from otel_ml._ship.destination import Blocked, Retry
from otel_ml._storage import aws
from otel_ml._storage.address import S3Address
from otel_ml._storage.s3 import S3Storage

TIMEOUT_S = 10.0

# The stages of a botocore call. Together they are milliseconds of pure Python.
_STAGES = (
    *("before-parameter-build", "before-endpoint-resolution", "before-call", "request-created"),
    *("before-sign", "before-send", "before-parse", "after-call"),
)
# Headers of AWS, and of other stores that speak S3.
_SIGNS_OF_AWS = ("x-amz", "x-goog-", "etag")


def client(service: str, name: str, options: Mapping[str, str], timeout_s: float) -> Any:
    """Raises ConfigError. It makes one attempt at each request: the shipper does the repeating."""
    made = aws.client(
        service,
        f"Sending to {name}",
        timeout_s=timeout_s,
        parameter_validation=False,
        **aws.account(options),
    )
    _add_hooks(made)
    return made


def s3_storage(location: S3Address, name: str, timeout_s: float) -> S3Storage:
    """Storage whose client is like those of `client`. Raises ConfigError."""
    storage = S3Storage(
        location, f"Sending to {name}", timeout_s=timeout_s, parameter_validation=False
    )
    _add_hooks(storage.client)
    return storage


def _add_hooks(client: Any) -> None:
    from otel_ml._destinations import timely

    for stage in _STAGES:
        client.meta.events.register(stage, lambda **_: yield_gil())
    client.meta.events.register("before-parse", _insist_on_aws)
    client.meta.events.register("before-send", _send_body_at_once)
    # botocore has no setting for this. If it moves its pools, replies are only timed less strictly.
    with contextlib.suppress(AttributeError):
        timely.limit_replies(client._endpoint.http_session._pool_classes_by_scheme)


def _send_body_at_once(request: Any, **_: Any) -> None:
    """botocore would read the answer to `Expect` itself, past the time limit. Bodies are small."""
    request.headers.pop("Expect", None)


def _insist_on_aws(response_dict: dict[str, Any], **_: Any) -> None:
    """botocore takes any web server's 200 for success, after which the cursor would move on."""
    if not any(name.lower().startswith(_SIGNS_OF_AWS) for name in response_dict["headers"]):
        status = response_dict["status_code"]
        # A proxy's own errors may be temporary.
        failure = Retry if aws.is_transient_status(status) else Blocked
        raise failure(f"HTTP {status}. {aws.NOT_AWS}")


@contextlib.contextmanager
def retry_or_block() -> Iterator[None]:
    """Turn a failed call into Retry, or into Blocked if someone has to act."""
    try:
        yield
    except aws.AwsError as error:
        raise (Retry if error.is_transient else Blocked)(str(error)) from None
