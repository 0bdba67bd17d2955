"""Stack samples in the file format of speedscope, a viewer of flame graphs."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from otel_ml._base.text import natural
from otel_ml._version import __version__

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"
_FRAME = re.compile(r"(.*):(-?\d+) in (.*)")
_UNKNOWN = "(stack not stored)"
_WHOSE = ["experiment", "trial", "attempt", "rank"]
# A browser cannot open much more. A sample takes about 250 bytes.
MAX_SAMPLES_IN_ORDER = 200_000


class Profile(NamedTuple):
    name: str
    stacks: list[int | None]  # Positions in `texts`.
    seconds: list[float]
    texts: Any


def profiles_in(stacks: Any) -> list[Profile]:
    """One for each trial, attempt and rank in a table of `Archive.stacks`.

    Samples keep their order if there are few enough. Otherwise equal stacks are summed.
    """
    samples = stacks.filter(pc.equal(stacks["kind"], "sample"))
    if not len(samples):
        return []
    column = samples["stack"].combine_chunks()
    rows = samples.select([*_WHOSE, "seconds"]).append_column("stack", column.indices)
    is_summed = len(rows) > MAX_SAMPLES_IN_ORDER
    if is_summed:
        sums = rows.group_by([*_WHOSE, "stack"], use_threads=False).aggregate([("seconds", "sum")])
        rows = pa.table({name.removesuffix("_sum"): sums[name] for name in sums.column_names})
    lists = [("stack", "list"), ("seconds", "list")]
    groups = rows.group_by(_WHOSE, use_threads=False).aggregate(lists).to_pylist()
    profiles = []
    for group in groups:
        name = "{experiment}/{trial}, attempt {attempt}, rank {rank}".format_map(group)
        name += " (summed, not in order of time)" if is_summed else ""
        stack_list, seconds = group["stack_list"], group["seconds_list"]
        profiles.append(Profile(name, stack_list, seconds, column.dictionary))
    return sorted(profiles, key=lambda profile: natural(profile.name))


def write(profiles: Sequence[Profile], file: BinaryIO) -> None:
    frames: dict[str, int] = {}
    known: dict[int | None, list[int]] = {}

    def frames_of(stack: int | None, texts: Any) -> list[int]:
        if stack not in known:
            lines = [_UNKNOWN] if stack is None else texts[stack].as_py().split("\n")
            known[stack] = [frames.setdefault(line, len(frames)) for line in lines]
        return known[stack]

    written = [
        {
            "type": "sampled",
            "name": profile.name,
            "unit": "seconds",
            "startValue": 0,
            "endValue": sum(profile.seconds),
            "samples": [frames_of(stack, profile.texts) for stack in profile.stacks],
            "weights": profile.seconds,
        }
        for profile in profiles
    ]
    document = {
        "$schema": _SCHEMA,
        "exporter": f"otel_ml@{__version__}",
        "shared": {"frames": _frames(frames)},
        "profiles": written,
    }
    file.write(json.dumps(document, separators=(",", ":")).encode() + b"\n")


def _frames(lines: Iterable[str]) -> list[dict[str, Any]]:
    return [
        {"name": parts[3], "file": parts[1], "line": int(parts[2])}
        if (parts := _FRAME.fullmatch(line))
        else {"name": line}
        for line in lines
    ]
