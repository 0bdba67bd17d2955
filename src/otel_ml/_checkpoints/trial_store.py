"""One trial's checkpoints in a store, changed in an order that is safe to interrupt anywhere.

    ID.pending   the files that are being added or removed; written first, deleted last
    ID.alive     rewritten every few seconds during a long upload
    ID/...       the files
    ID.json      the manifest; written after the files, deleted before them

An ID starts with a number that grows with each commit. Steps cannot order checkpoints, because a
run may go back to an older one, and clocks cannot, because attempts run on different machines.
"""

import contextlib
import dataclasses
import errno
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from otel_ml._base import process
from otel_ml._base.timing import Deadline
from otel_ml._checkpoints import beat, restore
from otel_ml._checkpoints.manifest import MAX_BYTES, Damaged, Deleted, File, Manifest, decode
from otel_ml._checkpoints.staging import Saved
from otel_ml._storage.aws import AwsError
from otel_ml._storage.interface import UNFINISHED, FileTooLarge, Storage

ID = re.compile(r"[0-9]{6,18}-step-?[0-9]+-[0-9a-f]{8}")

_ENTRY = re.compile(rf"({ID.pattern})(\.(?:json|pending|alive)(?:{UNFINISHED})?)")

# The uploads that this process has begun and not released, under any `init`.
_held: set[str] = set()


class TrialStore:
    """Every method raises OSError when the store fails."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self.damaged: set[str] = set()
        self.storage, self.folder = storage, f"{folder}/"
        self._manifests: dict[str, Manifest] = {}

    @property
    def is_local(self) -> bool:
        return self.storage.local_path(self.folder) is not None

    def address(self, id: str = "") -> str:
        return f"{self.storage.uri}/{self.folder}{id}".rstrip("/")

    def committed(self) -> list[str]:
        """Newest first."""
        ids = (id for id, kinds in self._entries().items() if ".json" in kinds)
        return sorted(ids, key=lambda id: (_number(id), id), reverse=True)

    def manifest(self, id: str) -> Manifest:
        if (known := self._manifests.get(id)) is None:
            known = self._manifests[id] = self._read(id, ".json")
        return known

    def commit(self, saved: Saved, content: Manifest, pulse: beat.Beat) -> Manifest:
        """Store a checkpoint that one process has saved."""
        plan = self.begin(content, [process.describe_self()])
        try:
            try:
                with self.showing_life(plan.id, pulse):
                    files = [self.upload(plan.id, saved, file) for file in saved.files]
                saved.check_unchanged()
                self.check_not_cleared(plan)
            except OSError as error:
                self.withdraw(plan, error)
                raise
            return self.publish(plan, files)
        finally:
            self.release(plan.id)

    def begin(self, content: Manifest, writers: Sequence[Mapping[str, Any]]) -> Manifest:
        """Give a checkpoint its id, and say what will be uploaded. Call `release` afterwards."""
        number = max(map(_number, self._entries()), default=0) + 1
        id = f"{number:06d}-step{content.step}-{os.urandom(4).hex()}"
        plan = dataclasses.replace(content, id=id, writers=writers)
        _held.add(id)
        try:
            self._write_pending(plan)
        except OSError:
            self.release(id)
            raise
        return plan

    def showing_life(self, id: str, pulse: beat.Beat) -> contextlib.AbstractContextManager[None]:
        key = f"{self.folder}{id}.alive"
        return pulse.calling(lambda: self.storage.write(key, os.urandom(8).hex().encode()))

    def upload(self, id: str, saved: Saved, file: File) -> File:
        stored = self.storage.upload(saved.folder / file.path, f"{self.folder}{id}/{file.path}")
        return File(file.path, stored.size, stored.sha256)

    def check_not_cleared(self, plan: Manifest) -> None:
        with contextlib.suppress(Damaged):
            if self._read(plan.id, ".pending").writers:
                return
        raise OSError("another process of this trial cleared the upload away")

    def publish(self, plan: Manifest, files: Sequence[File]) -> Manifest:
        """If this fails the files must stay, because the manifest may have arrived even so."""
        manifest = dataclasses.replace(plan, files=files, time_ns=time.time_ns(), writers=())
        self.storage.write(f"{self.folder}{plan.id}.json", manifest.encode())
        self._manifests[plan.id] = manifest
        return manifest

    def withdraw(self, uploaded: Manifest, cause: OSError) -> None:
        """Free the space of a failed upload at once, unless S3 is away or refuses. Never raises."""
        if _is_full(cause) or not isinstance(cause, AwsError):
            with contextlib.suppress(OSError):
                self._remove_upload(uploaded)

    def release(self, id: str) -> None:
        """From now on, `clear_abandoned` takes what is left of the upload."""
        _held.discard(id)

    def restore(self, manifest: Manifest, home: Path, *, rank: int, since_ns: int) -> Path:
        """The checkpoint's folder: in the store if it is local, else in `home`. Raises Damaged."""
        if (trial_path := self.storage.local_path(self.folder)) is not None:
            return restore.verify_in_place(trial_path, manifest)
        folder = f"{self.folder}{manifest.id}/"
        return restore.download(self.storage, folder, manifest, home, rank=rank, since_ns=since_ns)

    def delete(self, manifest: Manifest) -> None:
        self._note_removal(manifest)
        self._remove(manifest.id, [".json"])
        self._manifests.pop(manifest.id, None)
        self._remove_files(manifest)
        self._remove(manifest.id, [".pending"])

    def clear_abandoned(self) -> None:
        """Finish what was interrupted, and leave the uploads that are still going on."""
        entries = self._entries()
        newest = max((_number(id) for id in entries if ".json" in entries[id]), default=0)
        for id, kinds in entries.items():
            plan = None
            if ".json" not in kinds and ".pending" in kinds:
                with contextlib.suppress(Damaged):
                    plan = self._read(id, ".pending")
            if plan:
                self._clear_if_abandoned(plan)
            elif _number(id) <= newest:  # A later one may be just beginning.
                self._remove(id, sorted(kinds - {".json"}))

    def _clear_if_abandoned(self, plan: Manifest) -> None:
        if self._is_going_on(plan):
            return
        if plan.writers:
            self._note_removal(plan)  # A writer that was only silent must not commit it now.
        kinds = self._entries().get(plan.id, set())
        if ".json" not in kinds:  # It may have been committed since it was listed.
            self._remove_upload(plan)
        self._remove(plan.id, sorted(kinds - {".json"}))

    def _is_going_on(self, plan: Manifest) -> bool:
        """Takes up to SILENCE_S if a writer is on another machine."""
        alive = [process.is_alive(writer) for writer in plan.writers]
        if alive and alive[0]:
            return plan.writers[0]["pid"] != os.getpid() or plan.id in _held
        if all(state is False for state in alive):
            return False
        deadline, first = Deadline(beat.SILENCE_S), self._last_sign_of_life(plan.id)
        while not deadline.passed:
            time.sleep(beat.BEAT_S / 3)
            if self._last_sign_of_life(plan.id) != first:
                return True
        return False

    def _last_sign_of_life(self, id: str) -> bytes | None:
        try:
            return self.storage.read(f"{self.folder}{id}.alive", max_bytes=MAX_BYTES)
        except FileNotFoundError:
            return None

    def _entries(self) -> dict[str, set[str]]:
        entries: dict[str, set[str]] = {}
        for match in map(_ENTRY.fullmatch, self.storage.names(self.folder)):
            if match:
                entries.setdefault(match[1], set()).add(match[2])
        return entries

    def _read(self, id: str, kind: str) -> Manifest:
        try:
            data = self.storage.read(f"{self.folder}{id}{kind}", max_bytes=MAX_BYTES)
        except FileNotFoundError:
            raise Deleted("its manifest has gone") from None
        except FileTooLarge as error:
            raise Damaged(f"its manifest cannot be used ({error})") from None
        return decode(id, data)

    def _write_pending(self, plan: Manifest) -> None:
        self.storage.write(f"{self.folder}{plan.id}.pending", plan.encode())

    def _note_removal(self, manifest: Manifest) -> None:
        try:
            self._write_pending(dataclasses.replace(manifest, writers=()))
        except OSError as error:
            if not _is_full(error):  # Only the removal can make room for its own note.
                raise

    def _remove(self, id: str, kinds: Iterable[str]) -> None:
        if names := [id + kind for kind in kinds]:
            self.storage.delete(self.folder, names)

    def _remove_files(self, manifest: Manifest) -> None:
        paths = [*(file.path for file in manifest.files), *manifest.empty_folders]
        self.storage.delete(self.folder, [f"{manifest.id}/{path}" for path in paths])

    def _remove_upload(self, plan: Manifest) -> None:
        self._remove_files(plan)
        self.storage.abort_uploads(f"{self.folder}{plan.id}/", {file.path for file in plan.files})


def _number(id: str) -> int:
    return int(id.partition("-")[0])


def _is_full(error: OSError) -> bool:
    if isinstance(error, AwsError):
        # S3 itself has no quota, and each store that has one has its own code for it.
        return bool(re.search("Quota|Full|Insufficient", error.code))
    return error.errno in (errno.ENOSPC, errno.EDQUOT)
