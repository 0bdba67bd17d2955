"""An archive's metrics as event files: a folder per trial and rank, a file per attempt."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from otel_ml._base.files import open_output
from otel_ml._base.health import log
from otel_ml._convert import event_format
from otel_ml._convert.event_format import Event, record
from otel_ml._read import arrow
from otel_ml._read.query import Query

_OURS = "events.out.tfevents.*.otel-ml.*"
# What some file system refuses, and what would be taken for a rank's folder or an event file.
_UNSAFE = re.compile(
    r'[\x00-\x1f\x7f-\x9f%\\:*?"<>|/]|^[. ]|[. ]$|^r(?=ank=)|t(?=fevents)'
    r"|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)).",
    re.IGNORECASE,
)
_PART_BYTES, _MAX_PARTS = 120, 6
_CHUNK = 1 << 16


class Exported(NamedTuple):
    trials: int
    values: int


def export(query: Query, output: Path) -> Exported:
    """Write every stored point, and replace the files of an earlier export. Raises OSError."""
    listed, table = query.trials(), query.metrics()
    keys = zip(listed["experiment"].to_pylist(), listed["trial"].to_pylist(), strict=True)
    params = dict(zip(keys, listed["params"].to_pylist(), strict=True))
    output.mkdir(parents=True, exist_ok=True)
    folders: dict[tuple[str, str], Path] = {}
    taken: set[str] = set()
    written: dict[Path, list[Path]] = {}
    second = 0
    for (*key, rank, attempt), rows in _runs(table):
        who = key[0], key[1]
        if who not in folders:
            folders[who], second = output / _folder(*who, taken), 0
        folder = folders[who] / f"rank={rank}" if rank else folders[who]
        times = arrow.to_numpy(rows["time"])
        # TensorBoard reads a folder's files in the order of their names.
        second = max(second, int(times[0]) // 10**9)
        path = folder / f"events.out.tfevents.{second:010d}.otel-ml.{attempt or 0:06d}.0"
        settings = json.loads(params.get(who) or "{}")
        with open_output(path) as file:
            file.writelines(_records(rows, times, {} if rank else settings))
        written.setdefault(folder, []).append(path)
    for folder, paths in written.items():
        for stale in set(folder.glob(_OURS)) - set(paths):
            stale.unlink()
    return Exported(len(folders), table.num_rows)


def _runs(table: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The points of each rank of each attempt, in the order reported."""
    if not table.num_rows:
        return
    names = ("experiment", "trial", "rank", "attempt")
    table = table.sort_by([(name, "ascending") for name in names])
    changes = np.zeros(table.num_rows, bool)
    changes[0] = True
    for name in names:
        changes[1:] |= np.diff(_codes(table[name])) != 0
    starts = np.flatnonzero(changes).tolist()
    for start, end in zip(starts, [*starts[1:], table.num_rows], strict=True):
        yield tuple(table[name][start].as_py() for name in names), table.slice(start, end - start)


def _codes(column: Any) -> Any:
    """Numbers that are equal where the column's values are."""
    encoded = column.dictionary_encode(null_encoding="encode")
    return arrow.to_numpy(pa.chunked_array([c.indices.cast(arrow.INT) for c in encoded.chunks]))


def _records(rows: Any, times: Any, params: Mapping[str, Any]) -> Iterator[bytes]:
    yield record(Event(wall_time=times[0] / 1e9, file_version=b"brain.Event:2"))
    if params:
        yield record(_hparams(params, times[0] / 1e9))
    exact = arrow.to_numpy(rows["value"])
    with np.errstate(over="ignore", invalid="ignore"):
        values = exact.astype(np.float32)
    if too_large := int((np.isinf(values) & np.isfinite(exact)).sum()):
        trial = rows["trial"][0].as_py()
        log.warning("otel_ml: %d values of %r exceed float32, and became inf.", too_large, trial)
    steps, event = arrow.to_numpy(rows["step"]), Event()
    value = event.summary.value.add()
    for start in range(0, rows.num_rows, _CHUNK):
        some = slice(start, start + _CHUNK)
        columns = steps[some].tolist(), (times[some] / 1e9).tolist(), values[some].tolist()
        for name, *point in zip(rows["name"][some].to_pylist(), *columns, strict=True):
            value.tag = name.encode()
            event.step, event.wall_time, value.simple_value = point
            yield record(event)


def _hparams(params: Mapping[str, Any], wall_s: float) -> Any:
    content = event_format.HParams()
    for name, given in params.items():
        setting = content.session_start_info.hparams.add(key=name.encode()).value
        if isinstance(given, bool):
            setting.bool_value = given
        elif isinstance(given, int | float):
            setting.number_value = given
        else:
            setting.string_value = (given if isinstance(given, str) else json.dumps(given)).encode()
    event = Event(wall_time=wall_s)
    plugin = event.summary.value.add(tag=event_format.HPARAMS_TAG).metadata.plugin_data
    plugin.plugin_name, plugin.content = b"hparams", content.SerializeToString()
    return event


def _folder(experiment: str, trial: str, taken: set[str]) -> str:
    """A relative path that only this trial has, also where case is ignored."""
    parts = trial.split("/")
    if "" in parts or len(parts) > _MAX_PARTS:
        parts = [trial]
    path = "/".join(map(_component, [experiment, *parts]))
    if path.casefold() in taken:
        path += f"%-{_digest(repr((experiment, trial)))}"
    taken.add(path.casefold())
    return path


def _component(name: str) -> str:
    safe = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", name) or "%"
    if len(safe.encode()) <= _PART_BYTES:
        return safe
    return f"{safe.encode()[: _PART_BYTES - 20].decode(errors='ignore')}%-{_digest(name)}"


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:12]
