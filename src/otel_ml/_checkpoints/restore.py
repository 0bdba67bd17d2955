"""Getting a checkpoint's files onto the local disk, each checked against the manifest."""

import contextlib
from pathlib import Path

from otel_ml._base.files import atomic_write
from otel_ml._checkpoints.manifest import Damaged, File, Manifest
from otel_ml._storage.folder import is_behind_link
from otel_ml._storage.interface import Digest, FileTooLarge, Storage, digest_file


def restore_files(storage: Storage, trial_folder: str, manifest: Manifest, cache: Path) -> Path:
    """The checkpoint's folder: in the store if it is local, else `cache`. Raises Damaged."""
    if (trial_path := storage.local_path(trial_folder)) is not None:
        restored = trial_path / manifest.id
        for file in manifest.files:
            if is_behind_link(trial_path, f"{manifest.id}/{file.path}"):
                raise Damaged(f"{file.path!r} is behind a link")
            _verify(restored / file.path, file)
    else:
        restored = cache
        for file in manifest.files:
            _download(storage, f"{trial_folder}{manifest.id}/{file.path}", file, cache / file.path)
    for folder in manifest.empty_folders:
        with contextlib.suppress(OSError):  # The store may be read-only.
            (restored / folder).mkdir(parents=True, exist_ok=True)
    return restored


def _download(storage: Storage, key: str, file: File, target: Path) -> None:
    with contextlib.suppress(Damaged):
        _verify(target, file)
        return  # An earlier restore has fetched it.
    target.parent.mkdir(parents=True, exist_ok=True)
    # The ranks of one machine restore into the same folder at the same time.
    with atomic_write(target) as draft:
        try:
            found = storage.download(key, draft, max_bytes=file.size)
        except FileNotFoundError:
            raise Damaged(f"{file.path!r} is missing") from None
        except FileTooLarge:
            raise Damaged(f"{file.path!r} fails its checksum") from None
        _compare(found, file)


def _verify(path: Path, file: File) -> None:
    if not path.is_file():
        raise Damaged(f"{file.path!r} is missing")
    if (size := path.stat().st_size) != file.size:
        raise Damaged(f"{file.path!r} has {size} bytes, not {file.size}")
    _compare(digest_file(path), file)


def _compare(found: Digest, file: File) -> None:
    if found != Digest(file.size, file.sha256):
        raise Damaged(f"{file.path!r} fails its checksum")
