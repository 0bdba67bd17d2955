"""One trial's checkpoints in a store, changed in an order that is safe to interrupt anywhere.

    ID.pending   the files that are being added or removed; written first, deleted last
    ID/...       the files
    ID.json      the manifest; written after the files, deleted before them

An ID starts with a number that grows with each commit. Steps cannot order checkpoints, because a
run may go back to an older one, and clocks cannot, because attempts run on different machines.
"""

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from otel_ml._checkpoints.manifest import MAX_BYTES, Damaged, File, Manifest, decode
from otel_ml._checkpoints.restore import restore_files
from otel_ml._checkpoints.staging import Saved
from otel_ml._storage.interface import UNFINISHED, FileTooLarge, Storage

_ENTRY = re.compile(
    rf"([0-9]{{6,18}}-step-?[0-9]+-[0-9a-f]{{8}})((?:\.json|\.pending)(?:{UNFINISHED})?)"
)


class TrialStore:
    """Every method raises OSError when the store fails."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self.damaged: set[str] = set()
        self._storage, self._folder = storage, f"{folder}/"
        self._manifests: dict[str, Manifest] = {}

    def address(self, id: str = "") -> str:
        return f"{self._storage.uri}/{self._folder}{id}".rstrip("/")

    def committed(self) -> list[str]:
        """Newest first."""
        ids = (id for id, kinds in self._entries().items() if ".json" in kinds)
        return sorted(ids, key=lambda id: (_number(id), id), reverse=True)

    def manifest(self, id: str) -> Manifest:
        if (known := self._manifests.get(id)) is None:
            known = self._manifests[id] = self._read(id, ".json")
        return known

    def commit(self, saved: Saved, step: int, metrics: Mapping[str, float]) -> Manifest:
        number = max(map(_number, self._entries()), default=0) + 1
        id = f"{number:06d}-step{step}-{os.urandom(4).hex()}"
        storage, key = self._storage, f"{self._folder}{id}"
        plan = Manifest(id, step, metrics, time.time_ns(), saved.files, saved.empty_folders)
        storage.write(f"{key}.pending", plan.encode())
        files = []
        for file in saved.files:
            stored = storage.upload(saved.folder / file.path, f"{key}/{file.path}")
            files.append(File(file.path, stored.size, stored.sha256))
        saved.check_unchanged()
        if ".pending" not in self._entries().get(id, ()):
            raise OSError("another process of this trial cleared the upload away")
        manifest = dataclasses.replace(plan, files=files, time_ns=time.time_ns())
        storage.write(f"{key}.json", manifest.encode())
        self._manifests[id] = manifest
        return manifest

    def restore(self, manifest: Manifest, cache: Path) -> Path:
        """Raises Damaged."""
        return restore_files(self._storage, self._folder, manifest, cache)

    def delete(self, manifest: Manifest) -> None:
        self._storage.write(f"{self._folder}{manifest.id}.pending", manifest.encode())
        self._remove(manifest.id, [".json"])
        self._manifests.pop(manifest.id, None)
        self._remove_files(manifest)
        self._remove(manifest.id, [".pending"])

    def clear_abandoned(self, newest: Manifest) -> None:
        """Finish what was interrupted. An upload that began after `newest` may still be alive."""
        for id, kinds in self._entries().items():
            if ".json" not in kinds and _number(id) >= _number(newest.id):
                continue
            if ".json" not in kinds and ".pending" in kinds:
                with contextlib.suppress(Damaged):
                    plan = self._read(id, ".pending")
                    paths = [file.path for file in plan.files]
                    self._remove_files(plan)
                    self._storage.abort_uploads(f"{self._folder}{id}/", paths)
            self._remove(id, sorted(kinds - {".json"}))

    def _entries(self) -> dict[str, set[str]]:
        entries: dict[str, set[str]] = {}
        for match in map(_ENTRY.fullmatch, self._storage.names(self._folder)):
            if match:
                entries.setdefault(match[1], set()).add(match[2])
        return entries

    def _read(self, id: str, kind: str) -> Manifest:
        try:
            data = self._storage.read(f"{self._folder}{id}{kind}", max_bytes=MAX_BYTES)
        except FileNotFoundError:
            raise Damaged("its manifest has gone") from None
        except FileTooLarge as error:
            raise Damaged(f"its manifest cannot be used ({error})") from None
        return decode(id, data)

    def _remove(self, id: str, kinds: Iterable[str]) -> None:
        if names := [id + kind for kind in kinds]:
            self._storage.delete(self._folder, names)

    def _remove_files(self, manifest: Manifest) -> None:
        paths = [*(file.path for file in manifest.files), *manifest.empty_folders]
        self._storage.delete(self._folder, [f"{manifest.id}/{path}" for path in paths])


def _number(id: str) -> int:
    return int(id.partition("-")[0])
