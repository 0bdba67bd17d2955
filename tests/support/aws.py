"""AWS on loopback: a moto server behind a validator that refuses what AWS refuses.

    with Aws() as cloud:                       # or the fixture: from support.aws import aws
        subprocess.run(..., env={**os.environ, **cloud.env})
        cloud.client("s3").list_objects_v2(Bucket=cloud.bucket)

moto's state is global, so one process has one `Aws` at a time.

`Aws(quirk=...)` stands in for another S3 store, over HTTPS; see `QUIRKS`. `Aws(store=...)` gives
S3's requests to a `Seaweed`, after counting them and injecting faults. With TEST_S3 set to a quirk
or to `seaweedfs`, the fixture is that store, as in `make test-stores`.
"""

import base64
import contextlib
import dataclasses
import functools
import gzip
import hashlib
import io
import json
import os
import pathlib
import tempfile
import threading
from typing import Any, NamedTuple
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

import boto3
import pytest
from botocore.config import Config
from moto.moto_api._internal.models import moto_api_backend
from moto.moto_server import werkzeug_app
from moto.s3.models import s3_backends
from werkzeug.serving import make_server
from werkzeug.wsgi import get_input_stream

from support import aws_validator
from support.aws_validator import Refusal
from support.tls import self_signed

REGION = "us-east-1"
QUIRKS = (
    "keeps-framing",  # Answers 200, and stores `aws-chunked` frames as part of the object.
    "wants-md5",  # Refuses DeleteObjects without Content-MD5, as older MinIO does.
    "one-checksum",  # Refuses Content-MD5 beside another checksum, as R2 does.
)


class Request(NamedTuple):
    service: str  # As signed: s3, monitoring, sns.
    operation: str  # PutObject, GetObject, ListObjects, PutMetricData, Publish, ...
    path: str
    access_key: str
    body: Any  # CloudWatch's JSON, or the query or form of another service.
    region: str = REGION  # As signed.


@dataclasses.dataclass
class _Fault:
    refusal: Refusal
    operation: str | None
    access_key: str | None
    after: int
    times: float


@functools.cache
def _session():
    """One for all tests: a new one spends a tenth of a second on loading the services' models."""
    return boto3.Session("testing", "testing", region_name=REGION)


class Aws:
    """`requests` were passed on to moto, `invalid` were refused by the validator."""

    bucket = "archive"
    room_bytes = None  # A quota on the objects and the parts of unfinished uploads, as in Ceph.

    def __init__(self, port=0, *, quirk=None, store=None):
        assert quirk is None or quirk in QUIRKS, f"{quirk} is not one of {QUIRKS}"
        self._quirk, self._store, self._folder = quirk, store, None
        self.requests, self.invalid, self.turned_away = [], [], 0
        self._port, self._on, self._faults, self._lock = port, True, [], threading.Lock()
        self._moto = werkzeug_app.DomainDispatcherApplication(werkzeug_app.create_backend_app)

    def __enter__(self):
        cloud = self

        class Handler(werkzeug_app.MotoRequestHandler):
            def handle(self):
                if cloud._on:
                    super().handle()
                else:
                    cloud.turned_away += 1

            def log(self, *args):
                pass

        moto_api_backend.reset()
        tls = None
        if self._quirk or self._store:  # boto3 frames uploads only over HTTPS.
            self._folder = tempfile.TemporaryDirectory(prefix="otel-ml-tls-")
            tls = tuple(map(str, self_signed(pathlib.Path(self._folder.name))))
        self._server = make_server(
            "127.0.0.1",
            self._port,
            self._serve,
            threaded=True,
            request_handler=Handler,
            ssl_context=tls,
        )
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.port}"
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            **({"AWS_CA_BUNDLE": tls[0]} if tls else {}),
        }
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        self._session = _session()
        if not self._store:
            self.client("s3").create_bucket(Bucket=self.bucket)
        self.requests.clear()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        if self._folder:
            self._folder.cleanup()

    def client(self, service, **config):
        if self._quirk:  # What a test puts there itself must arrive whole.
            config.setdefault("request_checksum_calculation", "when_required")
        settings = Config(retries={"total_max_attempts": 1}, **config)
        trusted = self.env.get("AWS_CA_BUNDLE")
        return self._session.client(service, endpoint_url=self.url, verify=trusted, config=settings)

    def off(self):
        """Hang up on every connection until `on()`. The port and the stored data are kept."""
        self._on = False

    def on(self):
        """Answer again, and forget every `fail`."""
        self._on, self._faults = True, []

    @contextlib.contextmanager
    def outage(self):
        self.off()
        try:
            yield
        finally:
            self.on()

    def fail(
        self, code, status=400, *, operation=None, access_key=None, after=0, times=None, message=""
    ):
        """Let `after` matching requests through, then refuse `times` of them, or all."""
        refusal = Refusal(code, message or f"{code} was asked for by the test", status)
        times = float("inf") if times is None else times
        self._faults.append(_Fault(refusal, operation, access_key, after, times))

    def calls(self, operation):
        return [request for request in self.requests if request.operation == operation]

    def keys(self, prefix=""):
        pages = self.client("s3").get_paginator("list_objects_v2")
        found = pages.paginate(Bucket=self.bucket, Prefix=prefix)
        return [item["Key"] for page in found for item in page.get("Contents", ())]

    def datums(self, name=None, /, **dimensions):
        """What PutMetricData accepted. As on AWS, and not on moto, dimensions match exactly."""
        every = [datum for put in self.calls("PutMetricData") for datum in put.body["MetricData"]]
        wanted = name, frozenset(dimensions.items())
        return every if name is None else [d for d in every if series_of(d) == wanted]

    def series(self):
        return {series_of(datum) for datum in self.datums()}

    def _serve(self, environ, start_response):
        data = get_input_stream(environ).read()
        environ.update({"wsgi.input": io.BytesIO(data), "CONTENT_LENGTH": str(len(data))})
        try:
            request = _parse(environ, data)
            self._inject(request)
        except Refusal as refusal:
            self.turned_away += 1
            return _refuse(environ, start_response, refusal)
        try:
            _validate(request, environ, data)
            _apply_quirk(self._quirk, request, environ, data)
        except Refusal as refusal:
            self.invalid.append(refusal)
            return _refuse(environ, start_response, refusal)
        self.requests.append(request)
        if self._store and request.service == "s3":
            return self._store.pass_on(environ, start_response)
        # moto's backends are not thread-safe: a listing can fail during an upload.
        with self._lock:
            has_quota = self.room_bytes is not None and request.operation == "PutObject"
            if has_quota and self._used_bytes() + len(data) > self.room_bytes:
                self.turned_away += 1
                return _refuse(environ, start_response, Refusal("QuotaExceeded", "No room", 403))
            return list(self._moto(environ, start_response))

    def _used_bytes(self):
        partition, account = s3_backends.bucket_accounts[self.bucket]
        bucket = s3_backends[account][partition].buckets[self.bucket]
        parts = [part for upload in bucket.multiparts.values() for part in upload.parts.values()]
        return sum(item.size for item in [*bucket.keys.values(), *parts])

    def _inject(self, request):
        with self._lock:
            for fault in self._faults:
                if fault.operation not in (None, request.operation):
                    continue
                if fault.access_key not in (None, request.access_key):
                    continue
                if fault.after:
                    fault.after -= 1
                elif fault.times:
                    fault.times -= 1
                    raise fault.refusal


def _open_store(request, kind):
    if kind == "seaweedfs":
        from support.seaweed import seaweed_of_module

        return Aws(store=seaweed_of_module(request, https=True))
    return Aws(quirk=kind)


@pytest.fixture
def aws(request, monkeypatch):
    """A running `Aws` with an empty bucket, at which this process and its children are pointed.

    An indirect parameter picks the store: `seaweedfs`, one of `QUIRKS`, or None for AWS itself.
    """
    kind = getattr(request, "param", os.environ.get("TEST_S3") or None)
    with _open_store(request, kind) as cloud:
        for name, value in cloud.env.items():
            monkeypatch.setenv(name, value)
        yield cloud


def series_of(metric):
    """The name and dimensions that identify a CloudWatch metric."""
    pairs = ((item["Name"], item["Value"]) for item in metric.get("Dimensions", ()))
    return metric["MetricName"], frozenset(pairs)


def _parse(environ, data):
    scope = environ.get("HTTP_AUTHORIZATION", "").partition("Credential=")[2].partition(",")[0]
    if scope.count("/") != 4:
        raise Refusal("MissingAuthenticationToken", "The request is not signed", 403)
    access_key, _, region, service, _ = scope.split("/")
    path, query = environ["PATH_INFO"], dict(parse_qsl(environ["QUERY_STRING"], True))
    if target := environ.get("HTTP_X_AMZ_TARGET"):
        body = json.loads(_inflated(environ, data))
        return Request(service, target.rpartition(".")[2], path, access_key, body, region)
    if service != "s3":
        form = dict(parse_qsl(data.decode(errors="replace")))
        return Request(service, form.get("Action", ""), path, access_key, form, region)
    operation = environ["REQUEST_METHOD"].title()
    operation += "Object" if "/" in path.strip("/") else "Bucket"
    operation = "ListObjects" if "list-type" in query else operation
    return Request(service, operation, path, access_key, query, region)


def _inflated(environ, data):
    return gzip.decompress(data) if environ.get("HTTP_CONTENT_ENCODING") == "gzip" else data


def _validate(request, environ, data):
    if request.service == "monitoring":
        if "HTTP_X_AMZ_TARGET" not in environ:
            raise Refusal("InvalidAction", "Only the JSON protocol is validated")
        aws_validator.check(request.operation, request.body, len(_inflated(environ, data)))
    elif request.operation == "PutObject":
        bucket, _, key = request.path.lstrip("/").partition("/")
        if len(key.encode("latin-1")) > 1024:
            raise Refusal("KeyTooLongError", "Your key is too long")
        digest = _md5_of(data)
        # S3 finds the bucket before it takes the body.
        exists = bucket in s3_backends.bucket_accounts
        if exists and environ.get("HTTP_CONTENT_MD5", digest) != digest:
            raise Refusal("BadDigest", "The Content-MD5 does not match the body")


def _apply_quirk(quirk, request, environ, data):
    md5 = environ.get("HTTP_CONTENT_MD5")
    has_crc = environ.keys() & {"HTTP_X_AMZ_CHECKSUM_CRC32", "HTTP_X_AMZ_TRAILER"}
    is_delete = request.operation == "PostBucket" and "delete" in request.body
    if quirk == "keeps-framing":
        # These are how moto knows to take the frames off, and to keep a checksum.
        for name in ("CONTENT_SHA256", "TRAILER", "SDK_CHECKSUM_ALGORITHM"):
            environ.pop(f"HTTP_X_AMZ_{name}", None)
        if environ.get("HTTP_CONTENT_ENCODING") == "aws-chunked":
            del environ["HTTP_CONTENT_ENCODING"]
    elif quirk == "wants-md5" and is_delete and md5 != _md5_of(data):
        raise Refusal("MissingContentMD5", "Missing required header: Content-Md5")
    elif quirk == "one-checksum" and md5 and has_crc:
        raise Refusal("InvalidRequest", "You can only specify one non-default checksum")


def _md5_of(data):
    return base64.b64encode(hashlib.md5(data).digest()).decode()


def _refuse(environ, start_response, refusal):
    code, message = refusal.code, refusal.message
    if "HTTP_X_AMZ_TARGET" in environ:
        body = json.dumps({"__type": code, "message": message})
        headers = [("x-amzn-query-error", f"{code};Sender")]
    else:
        body = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
        if "/s3/" not in environ.get("HTTP_AUTHORIZATION", "/s3/"):
            body = f"<ErrorResponse>{body}</ErrorResponse>"
        headers = []
    headers += [("x-amz-request-id", "refused"), ("Content-Length", str(len(body)))]
    start_response(f"{refusal.status} Refused", headers)
    return [body.encode()]
