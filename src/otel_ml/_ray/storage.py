"""Ray's own storage, on whatever file system the user gave it."""

import posixpath
import threading
from pathlib import Path
from typing import Any

from otel_ml._base.health import Health
from otel_ml._base.settings import DEFAULT_DIRECTORY
from otel_ml._ray.internals import RayStorage
from otel_ml._ship.backlog import find_journals

_SCHEMES = {"s3": "s3://", "gcs": "gs://", "hdfs": "hdfs://", "abfs": "abfs://"}


def is_local(filesystem: Any) -> bool:
    return bool(filesystem.type_name == "local")


def uri(filesystem: Any, path: str) -> str:
    return f"{_SCHEMES.get(filesystem.type_name, '')}{path}"


def size_of(filesystem: Any, path: str) -> int | None:
    """The bytes in a folder, or None if it cannot be listed."""
    from pyarrow import fs

    try:
        found = filesystem.get_file_info(fs.FileSelector(path, recursive=True))
    except OSError:
        return None
    return sum(info.size for info in found if info.is_file)


class Upload:
    """Copies a local archive to remote storage, with the credentials and endpoint that Ray uses."""

    def __init__(self, directory: Path, storage: RayStorage, health: Health) -> None:
        self._directory, self._health, self._filesystem = directory, health, storage.filesystem
        self._target = f"{storage.path}/{DEFAULT_DIRECTORY}"
        self._sizes: dict[str, int] = {}
        self._lock = threading.Lock()  # Or an older copy could land on top of a newer one.
        self.complete = False  # The outcome of the last round.

    def copy_changes(self) -> None:
        """A segment that has grown is written again whole; a full one is 4 MiB."""
        with self._lock:
            self.complete = self._copy()

    def _copy(self) -> bool:
        for file in (file for files in find_journals(self._directory).values() for file in files):
            if self._sizes.get(file.path) == file.size:
                continue
            key = f"{self._target}/{Path(file.path).relative_to(self._directory).as_posix()}"
            try:
                if file.path not in self._sizes:
                    self._filesystem.create_dir(posixpath.dirname(key))
                data = Path(file.path).read_bytes()
                with self._filesystem.open_output_stream(key, compression=None) as stream:
                    stream.write(data)
            except OSError as error:
                self.fail(str(error))
                return False
            self._sizes[file.path] = file.size
        return True

    def fail(self, why: str) -> None:
        self._health.fail(
            f"ray:upload:{why:.20}",
            f"Cannot copy the archive to {uri(self._filesystem, self._target)}: {why}. "
            f"All of it is in {self._directory}.",
        )
