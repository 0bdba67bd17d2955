"""Where an archive's files are."""

import importlib
import os
from pathlib import Path
from typing import NamedTuple, Protocol

from otel_ml._base.errors import ArchiveError
from otel_ml._base.health import log
from otel_ml._base.secrets import scrub
from otel_ml._format import layout


class Entry(NamedTuple):
    key: str  # Relative, with forward slashes.
    size: int
    version: str  # Changes whenever the content does.


class Source(Protocol):
    uri: str
    identity: str  # Names the cache: the same for the same files, wherever it is opened from.
    parallel: int  # How many files to fetch at once.

    def list(self, selection: layout.Selection) -> list[Entry]:
        """Every OTLP file that `selection` admits. Raises ArchiveError."""

    def read(self, key: str, offset: int) -> bytes:
        """The file from `offset` on. Raises OSError for this file, ArchiveError for them all."""


def open_source(uri: str | os.PathLike[str]) -> Source:
    text = os.fspath(uri)
    if text.startswith("s3://"):
        source: Source = importlib.import_module("otel_ml._read.s3").S3Source(text)
        return source
    if "://" in text:
        raise ArchiveError(f"Cannot read {scrub(text)}. Give a folder or s3://bucket/prefix.")
    return Folder(Path(text).expanduser())


class Folder:
    parallel = 1

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise ArchiveError(
                f"There is no archive at {path}. Give the `directory` of otel_ml.init(), or make "
                "one with `otel-ml demo`."
            )
        if path.is_file() and not layout.OTLP_FILE.search(path.name):
            raise ArchiveError(
                f"{path} is not named like an OTLP file (logs_*.binpb, traces_*.json.gz, ...). "
                "Give an archive's folder; for other training logs, use `otel-ml import`."
            )
        path = path.resolve()
        self.uri = self.identity = str(path)
        self._closed: set[str] = set()
        self._only = path.name if path.is_file() else None
        self._root = path.parent if self._only else path

    def list(self, selection: layout.Selection) -> list[Entry]:
        entries, prefixes, links = [], [""], {self.uri}
        while prefixes:
            prefix = prefixes.pop()
            for item in self._scan(prefix):
                if self._only not in (None, item.name):
                    continue
                try:
                    if layout.OTLP_FILE.search(item.name) and item.is_file():
                        stat = item.stat()
                        entries.append(
                            Entry(prefix + item.name, stat.st_size, str(stat.st_mtime_ns))
                        )
                    elif (
                        item.is_dir()
                        and layout.may_hold_records(item.name)
                        and selection.admits(item.name)
                    ):
                        if item.is_symlink():
                            if (target := os.path.realpath(item.path)) in links:
                                continue
                            links.add(target)
                        prefixes.append(f"{prefix}{item.name}/")
                except FileNotFoundError:
                    continue
        # `._logs_...` is what macOS leaves beside a file on other file systems.
        return [entry for entry in entries if "/._" not in f"/{entry.key}"]

    def read(self, key: str, offset: int) -> bytes:
        with open(self._root / key, "rb") as file:
            file.seek(offset)
            return file.read()

    def _scan(self, prefix: str) -> "tuple[os.DirEntry[str], ...]":
        try:
            with os.scandir(f"{self._root}/{prefix}") as listing:
                return tuple(listing)
        except FileNotFoundError:
            return ()
        except OSError as error:
            if prefix and isinstance(error, PermissionError):
                # Somebody else's folder must not close the whole archive.
                if prefix not in self._closed and not prefix.endswith("lost+found/"):
                    log.warning("otel_ml: %s is left out: %s.", error.filename, error.strerror)
                self._closed.add(prefix)
                return ()
            raise ArchiveError(f"Cannot list {error.filename}: {error.strerror}.") from None
