"""Files that are safe to share: written whole or not at all, or locked."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from otel_ml._base.forks import close_in_children

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def atomic_write(
    path: Path, *, durable: bool = False, draft: Path | None = None
) -> Iterator[BinaryIO]:
    """Write to a draft that replaces `path` when the block ends. The folder must exist.

    If the block fails, the earlier file stays as it was. With `durable`, the new one survives a
    power cut. A kill leaves the draft behind, so name it in `draft` if you need to find it again.
    """
    if draft is None:
        draft = path.with_name(f".otel-ml-draft-{os.urandom(6).hex()}")
    else:
        draft.unlink(missing_ok=True)
    try:
        with draft.open("xb") as file:
            yield file
        if durable:
            sync_to_disk(draft)
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    if durable:
        sync_to_disk(path.parent)


@contextlib.contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    """`atomic_write` for a path that a user gave: it makes folders, and keeps links and modes."""
    if path.exists() and not path.is_file():  # A pipe or a device must stay what it is.
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        if path.exists():
            os.chmod(file.name, path.stat().st_mode)
        yield file


@contextlib.contextmanager
def exclusive_lock(path: Path, *, wait: bool) -> Iterator[None]:
    """Raises OSError: EWOULDBLOCK if another process has it. On Windows it locks nothing."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            lock = stack.enter_context(open(path, "ab", 0))
            close_in_children(lock)
            fcntl.flock(lock, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Closing is not enough if native code forked meanwhile: that shares the lock.
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
        yield


def sync_to_disk(path: Path) -> None:
    """Return once a file's content, or a folder's list of names, would survive a power cut."""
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
