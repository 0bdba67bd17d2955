"""A store under an S3 prefix.

Not boto3's transfer manager: it needs `concurrent.futures`, which refuses work once the
interpreter has begun to exit, and that is when the last checkpoint is usually on its way.
"""

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from otel_ml._base.errors import ConfigError
from otel_ml._base.timing import Deadline
from otel_ml._checkpoints.manifest import MAX_BYTES, Damaged, File
from otel_ml._checkpoints.storage import CHUNK_BYTES, verify
from otel_ml._storage import aws

# One part is in memory at a time. Smaller ones mean more requests, and each takes the GIL.
PART_BYTES = 16 << 20
MAX_PARTS = 10_000
MAX_DELETES = 1_000
TIMEOUT_S = 30.0
PATIENCE_S = 60.0

T = TypeVar("T")


class S3Storage:
    def __init__(self, uri: str) -> None:
        self._bucket, _, prefix = uri.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self.uri = f"s3://{self._bucket}/{self._prefix}".rstrip("/")
        self._client = aws.client("s3", "Keeping checkpoints in S3", timeout_s=TIMEOUT_S)
        # If botocore adds a checksum to each part, the upload has to declare it.
        adds = self._client.meta.config.request_checksum_calculation == "when_supported"
        self._checksum = {"ChecksumAlgorithm": "CRC32"} if adds else {}

    def check(self) -> None:
        try:
            self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
        except aws.errors() as error:
            if not aws.is_transient(error):
                raise ConfigError(
                    f"Cannot keep checkpoints in {self.uri}: {aws.explain(error)}"
                ) from error

    def names(self, folder: str) -> list[str]:
        prefix = f"{self._prefix}{folder}/"
        objects = self._list("list_objects_v2", "Contents", Prefix=prefix, Delimiter="/")
        return [item["Key"].removeprefix(prefix) for item in objects]

    def read(self, key: str) -> bytes:
        def attempt() -> bytes:
            with self._open(key) as body:
                return bytes(body.read(MAX_BYTES) + body.read(1))  # The second notices a cut.

        return _patiently(attempt)

    def write(self, key: str, data: bytes) -> None:
        self._call("put_object", Key=self._prefix + key, Body=data)

    def upload(self, source: Path, key: str) -> tuple[int, str]:
        sha256, size = hashlib.sha256(), source.stat().st_size
        with source.open("rb") as stream:
            if size <= PART_BYTES:
                sha256.update(data := stream.read(size))
                self.write(key, data)
            else:
                self._upload_in_parts(stream, size, self._prefix + key, sha256.update)
            return stream.tell(), sha256.hexdigest()

    def local(self, folder: str, cache: Path) -> Path:
        return cache

    def fetch(self, folder: str, file: File, cache: Path) -> None:
        target = cache / file.path
        with contextlib.suppress(Damaged):
            return verify(target, file)
        cache.mkdir(parents=True, exist_ok=True)
        # The ranks of one machine restore into the same folder at the same time.
        draft = cache / f".{os.urandom(8).hex()}.part"
        try:
            _patiently(lambda: self._download(f"{folder}/{file.path}", file, draft))
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(target)
        except FileNotFoundError as error:
            if error.filename:  # Ours, on the local disk.
                raise
            raise Damaged(f"{file.path!r} is missing") from None
        finally:
            draft.unlink(missing_ok=True)

    def delete(self, folder: str, paths: Collection[str]) -> None:
        keys = [{"Key": f"{self._prefix}{folder}/{path}"} for path in paths]
        for start in range(0, len(keys), MAX_DELETES):
            batch = {"Objects": keys[start : start + MAX_DELETES], "Quiet": True}
            for refusal in self._call("delete_objects", Delete=batch).get("Errors", ()):
                raise OSError(
                    f"S3 did not delete {refusal['Key']} ({refusal['Code']}); "
                    "check that s3:DeleteObject is allowed"
                )

    def abort_uploads(self, folder: str, paths: Collection[str]) -> None:
        prefix = f"{self._prefix}{folder}/"
        for upload in self._list("list_multipart_uploads", "Uploads", Prefix=prefix):
            if upload["Key"].removeprefix(prefix) in paths:
                self._call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])

    def _upload_in_parts(
        self, stream: BinaryIO, size: int, key: str, seen: Callable[[bytes], None]
    ) -> None:
        """A failure leaves the parts for the next clean-up, as a kill would."""
        started = self._call("create_multipart_upload", Key=key, **self._checksum)
        upload = {"Key": key, "UploadId": started["UploadId"]}
        part_bytes, parts = max(PART_BYTES, -(-size // MAX_PARTS)), []
        for number in range(1, -(-size // part_bytes) + 1):
            seen(data := stream.read(part_bytes))
            reply = self._call(
                "upload_part", PartNumber=number, Body=data, **upload, **self._checksum
            )
            proofs = {name: reply[name] for name in ("ETag", "ChecksumCRC32") if name in reply}
            parts.append({"PartNumber": number, **proofs})
        self._call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)

    def _download(self, key: str, file: File, draft: Path) -> None:
        sha256 = hashlib.sha256()
        with self._open(key) as body, draft.open("wb") as stream:
            while stream.tell() <= file.size and (chunk := body.read(CHUNK_BYTES)):
                sha256.update(chunk)
                stream.write(chunk)
            if (stream.tell(), sha256.hexdigest()) != (file.size, file.sha256):
                raise Damaged(f"{file.path!r} fails its checksum")

    def _open(self, key: str) -> contextlib.closing[Any]:
        reply = self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)
        return contextlib.closing(reply["Body"])

    def _list(self, operation: str, field: str, **arguments: Any) -> list[dict[str, Any]]:
        pages = self._client.get_paginator(operation).paginate(Bucket=self._bucket, **arguments)
        return _patiently(lambda: [item for page in pages for item in page.get(field, ())])

    def _call(self, operation: str, **arguments: Any) -> Any:
        method = getattr(self._client, operation)
        return _patiently(functools.partial(method, Bucket=self._bucket, **arguments))


def _patiently(attempt: Callable[[], T]) -> T:
    """Outlast a short outage, and turn botocore's errors into OSError."""
    deadline, pause_s = None, 0.25
    while True:
        try:
            return attempt()
        except aws.errors() as error:
            if aws.code(error) == "NoSuchKey":
                raise FileNotFoundError("no such object") from error
            deadline = deadline or Deadline(PATIENCE_S)
            if deadline.passed or not aws.is_transient(error):
                raise OSError(aws.explain(error)) from error
        time.sleep(min(pause_s, deadline.remaining_s))
        pause_s = min(2 * pause_s, 5.0)
