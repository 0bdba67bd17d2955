"""One of CloudWatch's OTLP endpoints: requests signed with SigV4, and AWS's refusals in words."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

from otel_ml._base.timing import yield_gil
from otel_ml._destinations import aws
from otel_ml._destinations.cloudwatch_otlp.route import OtlpRoute
from otel_ml._destinations.cloudwatch_otlp.streams import NoLogStream
from otel_ml._destinations.otlp.endpoints import Endpoint
from otel_ml._destinations.otlp.http_transport import HttpReply, HttpTransport
from otel_ml._ship.destination import Blocked, Busy
from otel_ml._storage import permissions
from otel_ml._storage.aws import NOT_AWS, explained


class AwsService(NamedTuple):
    client_name: str  # In boto3, which knows the host for each region and partition.
    signing_name: str
    actions: tuple[str, ...]  # What IAM must allow for an export.


SERVICES = {
    "metrics": AwsService("cloudwatch", "monitoring", ("cloudwatch:PutMetricData",)),
    "logs": AwsService("logs", "logs", ("logs:PutLogEvents",)),
    # IAM lists the second for OTLP, and the policy that AWS recommends for it has the first.
    "traces": AwsService("xray", "xray", ("xray:PutTraceSegments", "xray:PutSpans")),
}
LIST_ACTION = "cloudwatch:ListMetrics"

_LISTING_BYTES = 32 << 20
# These endpoints have no error codes to go by, only a status and a sentence.
_THROTTLED = re.compile("throttl|rate exceeded", re.IGNORECASE)
_CLOCK = re.compile("signature (expired|not yet current)", re.IGNORECASE)
_BAD_KEY = re.compile(r"security token|\bsignature ", re.IGNORECASE)
_NO_STREAM = re.compile("log (group|stream).* not exist", re.IGNORECASE)
_NO_SEARCH = re.compile("trace ?segment ?destination|transaction search", re.IGNORECASE)


class SignedTransport(HttpTransport):
    """Raises ConfigError, and does no network I/O until it is used."""

    address_hint = "Check the network, AWS_ENDPOINT_URL, and that the region takes OTLP"
    slow_hint = "Check the network"
    tls_hint = "Check AWS_ENDPOINT_URL, or name your certificates in AWS_CA_BUNDLE"

    def __init__(self, signal: str, route: OtlpRoute, timeout_s: float = aws.TIMEOUT_S) -> None:
        self._service = SERVICES[signal]
        self.client = aws.client(self._service.client_name, route.name, route.options, timeout_s)
        self.region = str(self.client.meta.region_name)
        self._base = str(self.client.meta.endpoint_url).rstrip("/")
        # boto3 gets a client's credentials in the same way. There is no public call for it.
        self._credentials = self.client._get_credentials()
        endpoint = Endpoint(
            signal=signal,
            url=urlsplit(f"{self._base}/v1/{signal}"),
            headers={},
            compress=True,
            timeout_s=None,
            certificate=_certificates(route.options.get("profile")),
            client_certificate=None,
            client_key=None,
        )
        super().__init__(endpoint)

    def label_values(self, label: str, query: Mapping[str, object]) -> list[str]:
        """From the metrics endpoint's Prometheus API. Raises Retry."""
        url = f"{self._base}/api/v1/label/{label}/values?{urlencode(query, quote_via=quote)}"
        reply = self._request("GET", url, None, {}, aws.TIMEOUT_S, _LISTING_BYTES)
        self._raise_for_aws(reply, LIST_ACTION)
        if reply.status != 200:
            raise Blocked(f"HTTP {reply.status} ({reply.said}). {self.address_hint}")
        try:
            return [str(value) for value in json.loads(reply.body)["data"] or ()]
        except (ValueError, LookupError, TypeError):
            raise Blocked(NOT_AWS.rstrip(".")) from None

    def close(self) -> None:
        super().close()
        self.client.close()

    def _authorized(
        self, method: str, url: str, body: bytes | None, headers: dict[str, str]
    ) -> dict[str, str]:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        with aws.retry_or_block(), explained():
            key = self._credentials.get_frozen_credentials()
        yield_gil()
        request = AWSRequest(method, url, headers, body)
        SigV4Auth(key, self._service.signing_name, self.region).add_auth(request)
        yield_gil()
        return dict(request.headers)

    def _interpret(self, reply: HttpReply) -> Any:
        self._raise_for_aws(reply, self._service.actions[0])
        return super()._interpret(reply)

    def _raise_for_aws(self, reply: HttpReply, action: str) -> None:
        """For the refusals that would otherwise be taken as final, or blamed on OTel's settings."""
        status, said = reply.status, reply.said
        if status < 400:
            return
        answer = f"HTTP {status} ({said})" if said else f"HTTP {status}"
        if status == 500 or (status == 400 and _THROTTLED.search(said)):
            raise Busy(answer)
        if status in (401, 403):
            if _CLOCK.search(said):
                raise Blocked(f"{answer}. Set this machine's clock, as with NTP")
            if _BAD_KEY.search(said):
                self._credentials.forget_if_refused({"Error": {"Code": "ExpiredToken"}})
                raise Blocked(f"{answer}. Check the credentials with `aws sts get-caller-identity`")
            service, _, operation = action.partition(":")
            raise Blocked(f"{answer}. {permissions.advice(service, operation, reply.message)}")
        if _NO_STREAM.search(said):
            raise NoLogStream(answer)
        if _NO_SEARCH.search(said):
            raise Blocked(f"{answer}. Turn on Transaction Search in CloudWatch's settings")


def _certificates(profile: str | None) -> str:
    """The file of authorities that boto3 would trust."""
    import botocore.httpsession
    import botocore.session

    own = botocore.session.Session(profile=profile).get_config_variable("ca_bundle")
    return str(
        own or os.environ.get("REQUESTS_CA_BUNDLE") or botocore.httpsession.get_cert_path(True)
    )
