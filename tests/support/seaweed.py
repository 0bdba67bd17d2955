"""A real S3 server on loopback: SeaweedFS, which checks signatures and checksums.

    with Seaweed(https=True) as store:         # or the fixture: from support.seaweed import seaweed
        subprocess.run(..., env={**os.environ, **store.env})
        store.client("s3").list_objects_v2(Bucket=store.bucket)

Each instance has its own ports and folder, so several can run at once. It takes about 16 s to
start, so the fixture keeps one for a test module, and empties it before each test.
"""

import contextlib
import http.client
import json
import pathlib
import shutil
import ssl
import tempfile
import urllib.request
from urllib.parse import quote, urlsplit

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from werkzeug import Request

from support import ROOT, free_port, need
from support.aws import REGION
from support.stack import _Server
from support.tls import self_signed

_SET_BY_THE_SERVER = ("Date", "Server", "Transfer-Encoding")


def seaweed_program():
    built = ROOT / "build" / "seaweedfs" / "bin" / "weed"
    return shutil.which(built) or need("weed", "run `make seaweedfs`")


class Seaweed:
    """Has the `env`, `url`, `bucket`, `client` and `keys` of `support.aws.Aws`."""

    bucket = "archive"

    def __init__(self, *, https=False):
        self._https = https

    def __enter__(self):
        program = seaweed_program()
        self._sockets = []
        # Not under pytest's folder: the path of a Unix socket has at most 107 bytes.
        self._folder = pathlib.Path(tempfile.mkdtemp(prefix="otel-ml-weed-"))
        try:
            self._start(program)
        except BaseException:
            self._remove_files()
            raise
        return self

    def __exit__(self, *_):
        self.server.kill()
        self._remove_files()

    def pass_on(self, environ, start_response):
        """A WSGI app. The headers stay as they are, so that SeaweedFS can check the signature."""
        request = Request(environ)
        headers = {k: v for k, v in request.headers if k not in ("Expect", "Transfer-Encoding")}
        trust = ssl.create_default_context(cafile=self.env["AWS_CA_BUNDLE"])
        connection = http.client.HTTPSConnection(urlsplit(self.url).netloc, context=trust)
        with contextlib.closing(connection):
            connection.request(request.method, environ["RAW_URI"], request.get_data(), headers)
            reply = connection.getresponse()
            kept = [pair for pair in reply.getheaders() if pair[0] not in _SET_BY_THE_SERVER]
            start_response(f"{reply.status} {reply.reason}", kept)
            return [reply.read()]

    def client(self, service="s3", **config):
        settings = Config(retries={"total_max_attempts": 1}, **config)
        trusted = self.env.get("AWS_CA_BUNDLE")
        return self._session.client(service, endpoint_url=self.url, verify=trusted, config=settings)

    def keys(self, prefix=""):
        pages = self.client().get_paginator("list_objects_v2")
        found = pages.paginate(Bucket=self.bucket, Prefix=prefix)
        return [item["Key"] for page in found for item in page.get("Contents", ())]

    def empty(self):
        """Through its file API: S3's leaves folders, and a new bucket takes seconds to warm up."""
        folder = f"{self._filer_url}/buckets/{self.bucket}/"
        listing = urllib.request.Request(folder, headers={"Accept": "application/json"})
        while entries := json.load(urllib.request.urlopen(listing))["Entries"]:
            for entry in entries:
                url = f"{self._filer_url}{quote(entry['FullPath'])}?recursive=true"
                urllib.request.urlopen(urllib.request.Request(url, method="DELETE")).close()

    def _remove_files(self):
        shutil.rmtree(self._folder)
        for path in self._sockets:
            path.unlink(missing_ok=True)

    def _start(self, program):
        folder, parts = self._folder, ("master", "volume", "filer", "s3")
        names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
        numbers = set()
        while len(numbers) < len(names):
            numbers.add(free_port())
        ports = dict(zip(names, numbers, strict=True))
        self._sockets = [  # No flag or variable moves these.
            pathlib.Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock")
            for part in parts
        ]
        keys = {"testing": "testing", "lab-key": "s"}  # The second is for tests of profiles.
        credentials = [{"accessKey": key, "secretKey": secret} for key, secret in keys.items()]
        user = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        flags = {
            **ports,
            "ip": "127.0.0.1",
            "dir": folder,
            "master.telemetry": "false",
            "master.peers": "none",  # Otherwise it waits for an election.
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,  # Each bucket takes seven. They start empty.
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "users.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        self.url = f"{'https' if self._https else 'http'}://127.0.0.1:{ports['s3.port']}"
        self._filer_url = f"http://127.0.0.1:{ports['filer.port']}"
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        if self._https:
            flags["s3.cert.file"], flags["s3.key.file"] = self_signed(folder)
            self.env["AWS_CA_BUNDLE"] = str(flags["s3.cert.file"])
        self._session = boto3.Session("testing", "testing", region_name=REGION)
        command = [program, "server", *(f"-{name}={value}" for name, value in flags.items())]
        self.server = _Weed(folder, command, self.client(), self.bucket).start()


class _Weed(_Server):
    def __init__(self, folder, command, client, bucket):
        super().__init__(folder, "weed", command, {"TMPDIR": str(folder)})
        self._client, self._bucket = client, bucket

    def _probe(self):
        """It answers some time before it can store anything."""
        s3, probe = self._client, {"Bucket": self._bucket, "Key": "probe"}
        try:
            if not s3.list_buckets().get("Buckets"):
                s3.create_bucket(Bucket=self._bucket)
            for _ in range(2):  # The first write starts a warm-up, which holds up the second.
                s3.put_object(Body=b"probe", **probe)
            s3.delete_object(**probe)
        except (BotoCoreError, ClientError) as error:
            raise OSError(error) from None


_RUNNING = {}


def seaweed_of_module(request, *, https):
    """An empty store, which stops after the module's last test."""
    if https in _RUNNING:
        _RUNNING[https].empty()
    else:
        _RUNNING[https] = Seaweed(https=https).__enter__()
        request.node.getparent(pytest.Module).addfinalizer(lambda: _RUNNING.pop(https).__exit__())
    return _RUNNING[https]


@pytest.fixture
def seaweed(request, monkeypatch):
    """A running `Seaweed` with an empty bucket, at which this process and its children are pointed.

    For HTTPS: `@pytest.mark.parametrize("seaweed", ["https"], indirect=True)`.
    """
    store = seaweed_of_module(request, https=getattr(request, "param", "http") == "https")
    for name, value in store.env.items():
        monkeypatch.setenv(name, value)
    return store
