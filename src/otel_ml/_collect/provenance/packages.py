"""The versions of installed packages, from the names of their metadata folders.

`importlib.metadata` parses each package's whole description, which takes a second or so in all.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable

from otel_ml._base.timing import yield_gil
from otel_ml._model.params import encodable

_METADATA = re.compile(r"(?P<name>\w.*?)(?:-(?P<version>\d[^-]*)(?:-.*)?)?\.(?:dist|egg)-info")
_HEADER_LINES = 20


def versions(import_path: Iterable[str]) -> dict[str, str]:
    """By normalised name. Of two copies, the one that would be imported counts."""
    found: dict[str, str] = {}
    for folder in import_path:
        with contextlib.suppress(OSError, ValueError):
            found = _in_folder(folder or ".") | found
    return dict(sorted(found.items()))


def _in_folder(folder: str) -> dict[str, str]:
    copies: dict[str, list[tuple[str, str]]] = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            yield_gil()
            match = entry.name.endswith("-info") and _METADATA.fullmatch(encodable(entry.name))
            if match and (version := match["version"] or _stated_version(entry.path)):
                name = re.sub(r"[-_.]+", "-", match["name"]).lower()
                copies.setdefault(name, []).append((entry.path, version))
    return {name: _newest(own) for name, own in copies.items()}


def _newest(copies: list[tuple[str, str]]) -> str:
    """An install on top of another can leave the older one's metadata behind."""
    if len(copies) > 1:
        copies.sort(key=lambda copy: os.lstat(copy[0]).st_mtime_ns)
    return copies[-1][1]


def _stated_version(path: str) -> str | None:
    """`setup.py develop` puts no version in the folder's name."""
    with contextlib.suppress(OSError), open(f"{path}/PKG-INFO", errors="replace") as lines:
        for line in itertools.islice(lines, _HEADER_LINES):
            if line.startswith("Version:"):
                return line.partition(":")[2].strip()
    return None
