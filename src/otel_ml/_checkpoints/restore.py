"""Getting a checkpoint's files onto the local disk, each checked against the manifest."""

import contextlib
from pathlib import Path

from otel_ml._base.files import atomic_write
from otel_ml._checkpoints import staging
from otel_ml._checkpoints.manifest import Damaged, File, Manifest
from otel_ml._storage.folder import is_behind_link
from otel_ml._storage.interface import Digest, FileTooLarge, Storage, digest_file


def verify_in_place(trial_path: Path, manifest: Manifest) -> Path:
    """The checkpoint's folder in a local store. Raises Damaged."""
    restored = trial_path / manifest.id
    for file in manifest.files:
        if is_behind_link(trial_path, f"{manifest.id}/{file.path}"):
            raise Damaged(f"{file.path!r} is behind a link")
        _verify(restored / file.path, file)
    _make_empty_folders(restored, manifest)
    return restored


def download(
    storage: Storage, folder: str, manifest: Manifest, home: Path, *, rank: int, since_ns: int
) -> Path:
    """Copy the checkpoint in `folder` into `home`. Raises Damaged.

    Of a sharded one, no copy from before `since_ns` is used: if the store's has been damaged
    since, the ranks on other machines pass it over, and all ranks have to agree.
    """
    cache = staging.cache(home, manifest.id)
    oldest_ns = since_ns if manifest.ranks > 1 else 0
    drafts = staging.Saved(home, rank)  # Where a sweep finds what a kill leaves.
    try:
        for file in manifest.files:
            target, draft = cache / file.path, drafts.folder / "draft"
            written_ns = _written_ns(target)
            while not (written_ns >= oldest_ns and _is_sound(target, file)):
                with staging.one_at_a_time(home):
                    checked_ns, written_ns = written_ns, _written_ns(target)
                    if written_ns == checked_ns:  # Or else another rank has just fetched it.
                        _download(storage, folder + file.path, file, target, draft)
                        break
    finally:
        drafts.discard()
    _make_empty_folders(cache, manifest)
    return cache


def _make_empty_folders(restored: Path, manifest: Manifest) -> None:
    for folder in manifest.empty_folders:
        with contextlib.suppress(OSError):  # The store may be read-only.
            (restored / folder).mkdir(parents=True, exist_ok=True)


def _written_ns(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return -1


def _is_sound(path: Path, file: File) -> bool:
    with contextlib.suppress(Damaged):
        _verify(path, file)
        return True
    return False


def _download(storage: Storage, key: str, file: File, target: Path, draft_path: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    # Another rank may be reading the folder already.
    with atomic_write(target, draft=draft_path) as draft:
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
