"""One trial's folders on the local disk: those being saved, those that failed, those restored."""

import contextlib
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from otel_ml._base import process
from otel_ml._base.files import exclusive_lock
from otel_ml._checkpoints.manifest import File, is_safe

_SAVING = re.compile(r"saving-([0-9]+)-(?:rank([0-9]+)-)?[0-9a-f]{8}")


class Saved:
    """A folder that the user, or a download, writes into."""

    def __init__(self, home: Path, rank: int) -> None:
        self._home = home / f"saving-{time.time_ns()}-rank{rank}-{os.urandom(4).hex()}"
        self.folder = self._home / "files"
        try:
            self.folder.mkdir(parents=True)
            # If a later attempt sweeps this away, a saver that makes its own folders would go on.
            (self._home / "whole").touch()
            (self._home / "writer").write_text(json.dumps(process.describe_self()))
        except OSError:
            self.discard()
            raise
        self.files: list[File] = []
        self.empty_folders: list[str] = []
        self.sealed_at = 0.0  # On the monotonic clock.
        self._state: dict[str, tuple[int, int]] = {}

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def seal(self) -> None:
        """Note what was saved. Raises OSError if it cannot be part of a checkpoint."""
        self._state, self.empty_folders = self._scan()
        self.sealed_at = time.monotonic()
        if not (self._home / "whole").exists():
            raise OSError("another process of this trial has begun to save in its place")
        self.files = [File(path, size) for path, (size, _) in sorted(self._state.items())]

    def check_unchanged(self) -> None:
        if self._scan()[0] != self._state:
            raise OSError("its files changed after the block ended; finish saving inside `with`")

    def discard(self) -> None:
        shutil.rmtree(self._home, ignore_errors=True)

    def set_aside(self, step: int) -> Path | None:
        """Move the files, if any, to where no clean-up looks."""
        aside = self._home.with_name(f"failed-step{step}-{self._home.name[-8:]}")
        with contextlib.suppress(OSError):
            self.folder.rmdir()
        try:
            self.folder.rename(aside)
        except FileNotFoundError:
            self.discard()
            return None
        except OSError:
            return self.folder
        self.discard()
        return aside

    def _scan(self) -> tuple[dict[str, tuple[int, int]], list[str]]:
        files, empty, prefixes = {}, [], [""]
        while prefixes:
            prefix = prefixes.pop()
            names = os.listdir(self.folder / prefix)
            if prefix and not names:
                empty.append(prefix.rstrip("/"))
            for path in (prefix + name for name in names):
                if not is_safe(path):
                    raise OSError(f"{path!r} is not a portable name; rename it")
                info = (self.folder / path).lstat()
                if stat.S_ISDIR(info.st_mode):
                    prefixes.append(f"{path}/")
                elif stat.S_ISREG(info.st_mode):
                    files[path] = (info.st_size, info.st_mtime_ns)
                else:
                    raise OSError(f"{path!r} is a link or a special file; save a copy instead")
        return files, empty


def sweep(home: Path, before_ns: int, is_replaced: Callable[[int], bool]) -> None:
    """Delete what processes were writing when they died.

    `is_replaced` tells of a rank whether what it began before `before_ns` is an earlier attempt's.
    That settles it for a process on another machine. One that is seen to live keeps its files,
    but cannot commit a block that it has not ended: it would pass for the newest checkpoint.
    """
    for path in list(home.glob("saving-*")):
        if not (match := _SAVING.fullmatch(path.name)):
            continue
        replaced = int(match[1]) < before_ns and is_replaced(int(match[2] or 0))
        alive = _is_writer_alive(path)
        if replaced:
            (path / "whole").unlink(missing_ok=True)
        if alive is False or (alive is None and replaced):
            shutil.rmtree(path, ignore_errors=True)


def _is_writer_alive(path: Path) -> bool | None:
    try:
        return process.is_alive(dict(json.loads((path / "writer").read_bytes())))
    except (OSError, ValueError, TypeError):
        return None


@contextlib.contextmanager
def one_at_a_time(home: Path) -> Iterator[None]:
    """Spares the ranks that share a disk from doing the same work, if the disk has locks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            home.mkdir(parents=True, exist_ok=True)
            stack.enter_context(exclusive_lock(home / "lock", wait=True))
        yield


def cache(home: Path, id: str) -> Path:
    return home / f"restored-{id}"


def has_cache(home: Path) -> bool:
    return any(home.glob("restored-*"))


def trim_cache(home: Path, ids: Collection[str]) -> None:
    """Delete the downloaded copies of all but these checkpoints."""
    for path in set(home.glob("restored-*")) - {cache(home, id) for id in ids}:
        shutil.rmtree(path, ignore_errors=True)
