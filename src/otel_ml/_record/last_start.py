"""A small file per named trial, so that a new attempt knows of the one before without a read.

It is only a hint. The journals are the record, and a start on another disk finds none.
"""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from otel_ml._base.files import atomic_write
from otel_ml._base.health import log
from otel_ml._base.strict_json import strict
from otel_ml._format import layout
from otel_ml._model.nesting import flatten
from otel_ml._model.records import RunKey

_MAX_NAMED = 3


class LastStart(NamedTuple):
    run: str
    params: dict[str, Any]  # Flat, and of all starts so far.


def read(experiment_folder: Path, trial: str) -> LastStart | None:
    try:
        said = json.loads(_path(experiment_folder, trial).read_bytes())
        return LastStart(str(said["run"]), dict(said["params"]))
    except (OSError, ValueError, LookupError, TypeError):
        return None


def write(
    experiment_folder: Path, key: RunKey, params: Mapping[str, Any], before: LastStart | None
) -> None:
    """Also tells the user if the trial exists."""
    own, earlier = flatten(strict(params), ".", keep_empty=True), before.params if before else {}
    if differing := [name for name in own if name in earlier and own[name] != earlier[name]]:
        changes = (f"{n}: {earlier[n]!r:.40} then, {own[n]!r:.40} now" for n in differing)
        log.warning(
            "otel_ml: trial %r exists, with other params (%s). This becomes its next attempt, and "
            "replaces its curves from the first step reported. To keep both, give another `trial`.",
            key.trial,
            "; ".join(list(changes)[:_MAX_NAMED]),
        )
    elif before:
        log.info("otel_ml: trial %r exists, and this continues it.", key.trial)
    with contextlib.suppress(OSError):
        path = _path(experiment_folder, key.trial)
        path.parent.mkdir(exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps({"run": key.run, "params": earlier | own}).encode())


def _path(experiment_folder: Path, trial: str) -> Path:
    return experiment_folder / layout.LAST_STARTS / f"{layout.folder('trial', trial)}.json"
