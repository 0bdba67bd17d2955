"""A store in a local or shared folder."""

import contextlib
import errno
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from otel_ml._base.errors import ConfigError
from otel_ml._checkpoints.manifest import MAX_BYTES, Damaged, File
from otel_ml._checkpoints.storage import UNFINISHED, digest, verify


class FolderStorage:
    def __init__(self, uri: str) -> None:
        self._root = Path(uri).expanduser().absolute()
        self.uri = str(self._root)

    def check(self) -> None:
        try:
            _make_folder(self._root)
        except OSError as error:
            raise ConfigError(
                f"Cannot keep checkpoints in {self.uri}: {error.strerror}. "
                "Give a folder that you can write to."
            ) from error

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(self._root / folder)
        except FileNotFoundError:
            self._root.stat()  # A share that has gone is not a trial without checkpoints.
            return []

    def read(self, key: str) -> bytes:
        path = self._root / key
        if not path.is_file():
            raise FileNotFoundError(errno.ENOENT, "Not a file", str(path))
        with path.open("rb") as stream:
            return stream.read(min(path.stat().st_size, MAX_BYTES))

    def write(self, key: str, data: bytes) -> None:
        path, draft = self._root / key, self._root / (key + UNFINISHED)
        _make_folder(path.parent)
        draft.unlink(missing_ok=True)
        with draft.open("xb") as stream:
            stream.write(data)
        _sync(draft)
        draft.replace(path)
        _sync(path.parent)

    def upload(self, source: Path, key: str) -> tuple[int, str]:
        target = self._root / key
        _make_folder(target.parent)
        if not _link(source, target):
            shutil.copy(source, target)
        _sync(target)
        _sync(target.parent)
        return digest(source)

    def local(self, folder: str, cache: Path) -> Path:
        return self._root / folder

    def fetch(self, folder: str, file: File, cache: Path) -> None:
        if not self._is_inside(folder, file.path):
            raise Damaged(f"{file.path!r} is behind a link")
        verify(self._root / folder / file.path, file)

    def delete(self, folder: str, paths: Collection[str]) -> None:
        base = self._root / folder
        folders: set[Path] = set()
        for path in (path for path in paths if self._is_inside(folder, path)):
            folders.update(base / part for part in (Path(path), *Path(path).parents))
            if not (base / path).is_dir():
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    (base / path).unlink()
        for emptied in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):
                emptied.rmdir()
        with contextlib.suppress(FileNotFoundError):
            _sync(base)

    def abort_uploads(self, folder: str, paths: Collection[str]) -> None:
        """A partial copy is a file like any other."""

    def _is_inside(self, folder: str, path: str) -> bool:
        """A user may move a trial's folder and link to it. Links below that are not followed."""
        experiment, trial, *rest = folder.split("/")
        parent = Path(os.path.realpath(self._root / experiment / trial), *rest, path).parent
        return os.path.realpath(parent) == str(parent)


def _link(source: Path, target: Path) -> bool:
    """On one file system nothing needs to be copied."""
    # A file with another name could be rewritten through it after the commit.
    if source.stat().st_nlink == 1:
        with contextlib.suppress(OSError):
            os.link(source, target)
            return True
    return False


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        if path.parent != path:
            _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync(path.parent)


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows and some network file systems cannot sync a folder.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP, errno.EACCES)):
            raise
