"""The commit of the repository that holds the script, and which files differ from it."""

import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from otel_ml._base.secrets import scrub
from otel_ml._base.timing import yield_gil
from otel_ml._collect.provenance.git import Git, GitError
from otel_ml._model.params import encodable

_MAX_NAMES = 200
_CREDENTIALS = re.compile(r"(?<=://).*@|\?.*")


@dataclass
class Repository:
    """What git did not tell is None, and `problem` says why."""

    root: str
    commit: str | None = None
    branch: str | None = None
    remote: str | None = None
    changed: list[str] | None = None
    untracked: list[str] = field(default_factory=list)
    problem: str | None = None

    def describe(self, archive: Path) -> dict[str, Any]:
        """Our own `archive` is no change to the user's code."""
        own = os.path.relpath(os.path.realpath(archive), self.root) + "/"
        untracked = [name for name in self.untracked if not name.startswith(own)]
        is_known = self.changed is not None
        return {
            "root": encodable(self.root),
            "commit": self.commit,
            "branch": self.branch and encodable(self.branch),
            "remote": self.remote and encodable(self.remote),
            "dirty": bool(self.changed) if is_known else None,
            "changed": _names(self.changed or []),
            "changed_count": len(self.changed or []) if is_known else None,
            "untracked": _names(untracked),
            "untracked_count": len(untracked) if is_known else None,
            "problem": self.problem and encodable(scrub(self.problem)),
        }


def find_root(folder: str) -> str | None:
    """Spares a job that is in no repository the start of a process."""
    path = Path(folder)
    return next((str(one) for one in (path, *path.parents) if os.path.exists(one / ".git")), None)


def read(root: str, environment: Mapping[str, str], give_up: threading.Event) -> Repository:
    git, found = Git(root, environment, give_up), Repository(root)
    try:
        # Quickest first: on a network disk, the status of a large tree may never come.
        head = git.lines("rev-parse", "--show-toplevel", "--verify", "--quiet", "HEAD")
        if not head:
            raise GitError("git found no work tree")
        git.folder = found.root = head[0]
        found.commit = head[1] if len(head) > 1 else None
        found.branch = next(iter(git.lines("symbolic-ref", "--short", "--quiet", "HEAD")), None)
        found.remote = _remote(git)
        found.changed, found.untracked = _status(git)
    except GitError as error:
        found.problem = str(error)
    return found


def _remote(git: Git) -> str | None:
    settings = (line.partition(" ") for line in git.lines("config", "--get-regexp", r"^remote\."))
    urls = {key: url for key, _, url in settings if key.endswith(".url")}
    url = urls.get("remote.origin.url") or next(iter(urls.values()), None)
    return url and scrub(_CREDENTIALS.sub("", url))


def _status(git: Git) -> tuple[list[str], list[str]]:
    options = ("--no-renames", "--untracked-files=normal", "--ignore-submodules=untracked")
    output = git.run("status", "--porcelain", "-z", *options)
    if not output.is_whole:
        raise GitError("git lists too many files")
    changed: list[str] = []
    untracked: list[str] = []
    for entry in re.finditer(rb"(..) ([^\0]+)\0", output.data):
        yield_gil()
        (untracked if entry[1] == b"??" else changed).append(os.fsdecode(entry[2]))
    return changed, untracked


def _names(paths: list[str]) -> list[str]:
    return [encodable(path) for path in paths[:_MAX_NAMES]]
