"""Putting the ranks' files together as if all had written into one folder."""

import dataclasses
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from otel_ml._checkpoints.manifest import File, Manifest
from otel_ml._checkpoints.sharding.notes import RankFailure


class Merged(NamedTuple):
    content: Manifest
    uploaders: dict[str, int]  # For each file that several ranks have, the lowest of them.


def merge(shards: Mapping[int, Manifest]) -> Merged:
    """Of a metric, the lowest rank's value counts. Raises RankFailure if names collide."""
    files: dict[str, tuple[int, File]] = {}
    folders: dict[str, int] = {}
    uploaders: dict[str, int] = {}
    metrics: dict[str, float] = {}
    for rank, shard in sorted(shards.items()):
        metrics |= {name: value for name, value in shard.metrics.items() if name not in metrics}
        for file in shard.files:
            first, known = files.setdefault(file.path, (rank, file))
            if known != file:
                raise _collision(file.path, first, rank)
            if first != rank:
                uploaders[file.path] = first
        for path in [*(file.path for file in shard.files), *shard.empty_folders]:
            folders |= dict.fromkeys(map(str, PurePosixPath(path).parents), rank)
    empty = {path: rank for rank, shard in shards.items() for path in shard.empty_folders}
    for path, rank in (folders | empty).items():
        if path in files:
            raise _collision(path, files[path][0], rank)
    if not files:
        raise RankFailure("no rank saved anything into the folder that checkpoint() gave")
    content = dataclasses.replace(
        shards[0],
        metrics=metrics,
        files=sorted(file for _, file in files.values()),
        empty_folders=sorted(empty.keys() - folders.keys()),
        ranks=len(shards),
    )
    return Merged(content, uploaders)


def _collision(path: str, one: int, other: int) -> RankFailure:
    return RankFailure(
        f"ranks {min(one, other)} and {max(one, other)} both saved {path!r}, with different "
        "contents. Put the rank in its name, or save it on one rank only",
        lacks_shard=False,
    )
