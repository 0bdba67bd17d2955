"""The uncommitted changes, as a patch that `git apply` takes and that has no secrets.

A file is in it whole or not at all, and comments at its top say what is missing.
"""

import ast
import os
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from otel_ml._base.secrets import scrub
from otel_ml._base.text import printable
from otel_ml._base.timing import yield_gil
from otel_ml._collect.provenance import redaction
from otel_ml._collect.provenance.git import Git, GitError, GitOutput
from otel_ml._collect.provenance.repository import Repository
from otel_ml._model.params import encodable

MAX_BYTES = 256 << 10

_MAX_LINE_CHARS = 10_000  # A search of one line keeps the GIL.
_MAX_NAMES = 200
_HEADER = b"diff --git "
_CODE = (".py", ".pyi", ".pyx", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".rs")
_TOO_LARGE = "too large"
_SECRET = "may hold secrets"
_OLD_SECRET = "a secret is in its committed lines"
_SUBMODULE = re.compile(rb"^[+-]Subproject commit [0-9a-f]{40}", re.MULTILINE)
_PRIVATE_KEY = re.compile(rb"-----(?:BEGIN|END) [A-Z ]*PRIVATE KEY")


def read(
    repository: Repository, environment: Mapping[str, str], give_up: threading.Event
) -> dict[str, Any] | None:
    """None unless files are known to differ from a commit."""
    if not repository.commit or not repository.changed:
        return None
    patch = _Patch()
    # `git diff` takes the index's lock whatever it is told, and follows the user's settings.
    options = ("--no-ext-diff", "--no-textconv", "--no-renames", "--ignore-submodules=untracked")
    try:
        git = Git(repository.root, environment, give_up)
        output = git.run("diff-index", "--patch", *options, repository.commit, "--")
    except GitError as error:
        patch.left_out = dict.fromkeys(repository.changed, scrub(str(error)))
        return patch.describe(repository.commit)
    files = _by_file(output)
    if not output.is_whole:
        patch.left_out = {path: _TOO_LARGE for path in repository.changed if path not in files}
    # Smallest first, so that a notebook or a data file does not crowd out the code.
    for path in sorted(files, key=lambda path: len(files[path])):
        yield_gil()
        patch.add(path, files[path])
    return patch.describe(repository.commit)


class _Patch:
    def __init__(self) -> None:
        self.left_out: dict[str, str] = {}  # With the reasons.
        self._redacted: list[str] = []
        self._sections: dict[str, str] = {}
        self._comments: list[str] = []
        self._room = MAX_BYTES

    def add(self, path: str, section: bytes) -> None:
        if reason := self._reason_to_leave_out(path, section):
            self.left_out[path] = reason
            return
        self._room -= len(section)
        lines = section.decode().split("\n")[:-1]
        scrubbed = list(_scrubbed(path, lines))
        altered = {old[0] for old, new in zip(lines, scrubbed, strict=True) if old != new}
        if altered & {" ", "-"}:
            # These lines no longer match the commit's, so git would refuse the whole patch.
            self.left_out[path] = _OLD_SECRET
            self._comments += scrubbed
            return
        if "+" in altered:
            self._redacted.append(path)
        self._sections[path] = "".join(f"{line}\n" for line in scrubbed)

    def _reason_to_leave_out(self, path: str, section: bytes) -> str | None:
        if redaction.is_secret_file(path):
            return _SECRET
        if len(section) > self._room:
            return _TOO_LARGE
        if _PRIVATE_KEY.search(section):
            return _SECRET
        if _SUBMODULE.search(section):
            return "a submodule"
        if b"\nBinary files " in section:
            return "binary, or too large"
        try:
            longest = max(map(len, section.decode().split("\n")))
        except UnicodeDecodeError:
            return "not UTF-8"
        return "a line is too long" if longest > _MAX_LINE_CHARS else None

    def describe(self, commit: str) -> dict[str, Any]:
        left_out = dict(sorted(self.left_out.items())[:_MAX_NAMES])
        notes = [f"Left out: {printable(path)} ({why})" for path, why in left_out.items()]
        if more := len(self.left_out) - len(left_out):
            notes.append(f"Left out: {more:,} more files")
        notes += [f"Secrets are redacted in: {printable(path)}" for path in self._redacted]
        comments = [f"Changes to commit {commit}", *notes, *self._comments]
        sections = [self._sections[path] for path in sorted(self._sections)]
        return {
            "patch": "".join([*(f"# {line}\n" for line in comments), *sections]),
            "left_out": {encodable(path): why for path, why in left_out.items()},
            "left_out_count": len(self.left_out),
            "redacted": list(map(encodable, self._redacted)),
        }


def _by_file(output: GitOutput) -> dict[str, bytes]:
    data, start, path = output.data, 0, ""
    files: dict[str, bytes] = {}
    while start < len(data):
        yield_gil()
        end = data.find(b"\n" + _HEADER, start) + 1 or len(data)
        if data.startswith(_HEADER, start) and (header_end := data.find(b"\n", start)) > 0:
            path = _path(data[start + len(_HEADER) : header_end])
            # A file that has become a link has two sections.
            files[path] = files.get(path, b"") + data[start:end]
        start = end
    if not output.is_whole:
        files.pop(path, None)
    return files


def _path(names: bytes) -> str:
    """From `a/PATH b/PATH`, where each half may be quoted as in C."""
    first = names[: len(names) // 2]
    if first.startswith(b'"'):
        first = ast.literal_eval(f"b{first.decode()}")
    return os.fsdecode(first.removeprefix(b"a/"))


def _scrubbed(path: str, lines: list[str]) -> Iterator[str]:
    scrub_line = redaction.scrub_code if path.endswith(_CODE) else redaction.scrub_line
    in_hunk = False
    for line in lines:
        yield_gil()
        if line.startswith("@@ "):
            in_hunk = True
            numbers, mark, heading = line.partition(" @@")
            yield numbers + mark + scrub_line(heading)
        elif in_hunk and line.startswith((" ", "+", "-")):
            yield line[0] + scrub_line(line[1:])
        else:
            in_hunk = in_hunk and line.startswith("\\")
            yield line
