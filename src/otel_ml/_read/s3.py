"""An archive under an S3 prefix, written by `s3://` or by a Collector."""

import errno
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from otel_ml._base import limits
from otel_ml._base.errors import ArchiveError, ConfigError
from otel_ml._format import layout
from otel_ml._read.source import Entry
from otel_ml._storage import address, aws

ATTEMPTS = 4
# How far below the given prefix to look for experiments before listing all that is left.
SEARCH_DEPTH = 3

_Listing = tuple[list[Entry], list[str]]  # Files, and the folders still to be listed.


class S3Source:
    parallel = 16

    def __init__(self, uri: str) -> None:
        try:
            self._bucket = bucket = address.bucket(urlsplit(uri))
            self._client = aws.client(
                "s3",
                f"Reading {bucket.uri}",
                region=bucket.options.get("region"),
                profile=bucket.options.get("profile"),
                timeout_s=30,
                attempts=ATTEMPTS,
                max_pool_connections=self.parallel,
            )
        except (ConfigError, ValueError) as error:
            raise ArchiveError(str(error)) from None
        self.uri = bucket.uri
        endpoint = self._client.meta.endpoint_url
        # On AWS a bucket's name is the same in every region.
        self.identity = self.uri if endpoint.endswith(".amazonaws.com") else f"{endpoint} {uri}"

    def list(self, selection: layout.Selection) -> list[Entry]:
        entries, folders = [], [""]
        with ThreadPoolExecutor(self.parallel, "otel_ml-list") as pool:
            while folders:
                listings = [*pool.map(functools.partial(self._list, selection), folders)]
                entries += [entry for files, _ in listings for entry in files]
                folders = [folder for _, below in listings for folder in below]
        return entries

    def read(self, key: str, offset: int) -> bytes:
        where = {"Bucket": self._bucket.name, "Key": self._bucket.prefix + key}
        if offset:
            where["Range"] = f"bytes={offset}-"
        tries_left = ATTEMPTS
        while True:
            body = None
            try:
                reply = self._client.get_object(**where)
                body = reply["Body"]
                if reply.get("ContentLength", 0) > limits.DECOMPRESSED_BYTES:
                    raise OSError(f"it is larger than {limits.DECOMPRESSED_BYTES >> 20} MiB")
                data: bytes = body.read()
                return data
            except aws.errors() as error:
                if aws.code(error) == "InvalidRange":
                    return b""
                # botocore repeats a request, but not a download that breaks off.
                tries_left -= 1
                if body is None or not tries_left:
                    raise self._failure(error) from None
            finally:
                if body is not None:
                    body.close()

    def _list(self, selection: layout.Selection, folder: str) -> _Listing:
        root = self._bucket.prefix
        query = {"Bucket": self._bucket.name, "Prefix": root + folder}
        if _may_prune(selection, folder):
            query["Delimiter"] = "/"
        files, folders = [], []
        try:
            for page in self._client.get_paginator("list_objects_v2").paginate(**query):
                if "IsTruncated" not in page:
                    raise ArchiveError(f"Cannot read {self.uri}: {aws.NOT_AWS}")
                files += [_entry(item, root) for item in page.get("Contents", ())]
                folders += [item["Prefix"][len(root) :] for item in page.get("CommonPrefixes", ())]
        except aws.errors() as error:
            raise self._failure(error) from None
        return (
            [file for file in files if _is_telemetry(file.key) and selection.admits(file.key)],
            [below for below in folders if _may_hold_records(below) and selection.admits(below)],
        )

    def _failure(self, error: Exception) -> Exception:
        if aws.code(error) == "NoSuchKey":
            return FileNotFoundError(errno.ENOENT, "it was deleted")
        if aws.code(error) == "InvalidObjectState":
            return OSError("it is in an archive storage class: restore it first")
        return ArchiveError(f"Cannot read {self.uri}: {aws.explain(error)}")


def _may_prune(selection: layout.Selection, folder: str) -> bool:
    """Whether listing one level can rule out a subfolder.

    Otherwise one flat listing is best: level by level, a Collector's partitions take a request
    for each minute, and a sweep one for each trial.
    """
    parts = folder.split("/")[:-1]
    if not selection.folders:
        return False
    if parts and parts[-1].startswith("experiment="):
        return "trial" in selection.folders
    return "=" not in folder and len(parts) < SEARCH_DEPTH


def _entry(item: dict[str, Any], root: str) -> Entry:
    # Not the time of upload, which changes when the same object is sent again.
    version = item.get("ETag") or item.get("LastModified")
    return Entry(item["Key"][len(root) :], item["Size"], str(version))


def _is_telemetry(key: str) -> bool:
    return bool(layout.OTLP_FILE.search(key)) and _may_hold_records(key)


def _may_hold_records(path: str) -> bool:
    return all(map(layout.may_hold_records, path.split("/")))
