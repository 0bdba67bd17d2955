"""What the AWS destinations share: a client that pauses for training, and its failures."""

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from otel_ml._base.timing import yield_gil
from otel_ml._ship.destination import Blocked, Retry
from otel_ml._storage import aws

# The stages of a botocore call. Together they are milliseconds of pure Python.
_STAGES = (
    *("before-parameter-build", "before-endpoint-resolution", "before-call", "request-created"),
    *("before-sign", "before-send", "before-parse", "after-call"),
)
# Headers of AWS, and of other stores that speak S3.
_SIGNS_OF_AWS = ("x-amz", "x-goog-", "etag")


def client(service: str, name: str, options: Mapping[str, str], timeout_s: float = 10.0) -> Any:
    """Raises ConfigError. It makes one attempt at each request: the shipper does the repeating."""
    made = aws.client(
        service,
        f"Sending to {name}",
        region=options.get("region"),
        profile=options.get("profile"),
        timeout_s=timeout_s,
        parameter_validation=False,
    )
    for stage in _STAGES:
        made.meta.events.register(stage, lambda **_: yield_gil())
    made.meta.events.register("before-parse", _insist_on_aws)
    return made


def rehearse(client: Any, call: Callable[[], object]) -> None:
    """Make a call up to where it would be signed and sent, and no further.

    The first one reads models and endpoint rules, for milliseconds at a time with the GIL held.
    """

    def answer(**_: Any) -> tuple[Any, dict[str, Any]]:
        return types.SimpleNamespace(status_code=200), {"ResponseMetadata": {"HTTPStatusCode": 200}}

    client.meta.events.register_last("before-call", answer)
    try:
        with contextlib.suppress(Exception):  # The first real call reports it.
            call()
    finally:  # Left in place, it would pass every upload off as done.
        client.meta.events.unregister("before-call", answer)


def _insist_on_aws(response_dict: dict[str, Any], **_: Any) -> None:
    """botocore takes any web server's 200 for success, after which the cursor would move on."""
    if not any(name.lower().startswith(_SIGNS_OF_AWS) for name in response_dict["headers"]):
        status = response_dict["status_code"]
        # A proxy's own complaints may pass.
        obstacle = Retry if status >= 500 or status in (408, 429) else Blocked
        raise obstacle(f"HTTP {status}. {aws.NOT_AWS}")


@contextlib.contextmanager
def obstacles() -> Iterator[None]:
    """Turn a failed call into Retry, or into Blocked if someone has to act."""
    try:
        yield
    except aws.errors() as error:
        raise (Retry if aws.is_transient(error) else Blocked)(aws.explain(error)) from None
