"""Runs git so that the job cannot tell: with no lock, terminal or network, and not for long."""

import os
import selectors
import shutil
import subprocess
import threading
from collections.abc import Mapping
from typing import IO, NamedTuple

from otel_ml._base.timing import Deadline

TIMEOUT_S = 30.0  # For all the commands together.
MAX_OUTPUT_BYTES = 16 << 20

_POLL_S = 0.02
_EXIT_S = 0.1
_SETTINGS = (
    "core.fsmonitor=",  # Before git 2.35, `false` would be the name of a program.
    "core.hooksPath=/dev/null",
    "core.quotePath=true",
    "core.preloadIndex=false",  # Up to 20 threads, on the job's CPUs.
    "core.bigFileThreshold=8m",
    "diff.suppressBlankEmpty=false",
)
_VARIABLES = {
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_TERMINAL_PROMPT": "0",
    # A partial clone would fetch what it lacks.
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "none",
    "LC_ALL": "C",
}


class GitError(Exception):
    """Says why, in a few words."""


class GitOutput(NamedTuple):
    data: bytes
    is_whole: bool


class Git:
    """Its methods block, and raise GitError."""

    def __init__(
        self, folder: str, environment: Mapping[str, str], give_up: threading.Event
    ) -> None:
        self.folder, self._give_up = folder, give_up
        self._deadline = Deadline(TIMEOUT_S)
        # GIT_DIR would name another repository, and GIT_TRACE write to a file. A filter that is
        # written in Python must not take itself for a part of the job.
        self._environment = {
            name: value
            for name, value in environment.items()
            if name.startswith("GIT_CONFIG") or not name.startswith(("GIT_", "OTEL_ML_"))
        } | _VARIABLES
        self._program = shutil.which("git", path=environment.get("PATH"))

    def lines(self, *arguments: str) -> list[str]:
        """For a question to which exit code 1 means that there is no such thing."""
        data = self.run(*arguments, good_codes=(0, 1)).data
        return [os.fsdecode(line) for line in data.splitlines()]

    def run(self, *arguments: str, good_codes: tuple[int, ...] = (0,)) -> GitOutput:
        if self._program is None:
            raise GitError("git is not installed")
        settings = [word for setting in _SETTINGS for word in ("-c", setting)]
        try:
            # With `close_fds` or `cwd`, Popen waits for a pipe to close, which a DataLoader's
            # worker that is forked at that moment would hold open for as long as it lives.
            child = subprocess.Popen(
                [self._program, "--no-pager", "-C", self.folder, *settings, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=self._environment,
                close_fds=False,
                bufsize=0,
            )
        except (OSError, RuntimeError) as error:
            raise GitError(f"git did not start: {error}") from error
        assert child.stdout and child.stderr
        with child.stdout, child.stderr:
            try:
                data, errors = self._read(child, child.stdout, child.stderr)
            except OSError as error:
                raise GitError(f"git could not be read: {error}") from error
            finally:
                _end(child)
        is_whole = len(data) < MAX_OUTPUT_BYTES
        if is_whole and child.returncode not in good_codes:
            said = errors.decode(errors="replace").splitlines()
            reason = next((line for line in said if line.startswith("fatal: ")), None)
            raise GitError(f"git: {reason or f'exit code {child.returncode}'}")
        return GitOutput(data, is_whole)

    def _read(
        self, child: "subprocess.Popen[bytes]", stdout: IO[bytes], stderr: IO[bytes]
    ) -> tuple[bytes, bytes]:
        """Until git has ended. The pipes may stay open longer, in a fork of the job."""
        read = {stdout.fileno(): bytearray(), stderr.fileno(): bytearray()}
        data, errors = read.values()
        with selectors.DefaultSelector() as selector:
            for pipe in read:
                selector.register(pipe, selectors.EVENT_READ)
            while len(data) < MAX_OUTPUT_BYTES:
                if self._give_up.is_set():
                    raise GitError("the job ended before git did")
                if self._deadline.passed:
                    raise GitError(f"git took more than {TIMEOUT_S:g} s")
                has_ended = child.poll() is not None
                is_ending = has_ended or not selector.get_map()
                ready = selector.select(0.001 if is_ending else _POLL_S)
                if has_ended and not ready:
                    break
                for key, _ in ready:
                    if chunk := os.read(key.fd, 1 << 16):
                        read[key.fd] += chunk
                    else:
                        selector.unregister(key.fd)
                del errors[: -(1 << 16)]
        return bytes(data), bytes(errors)


def _end(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    try:
        child.wait(_EXIT_S)
    except subprocess.TimeoutExpired:  # It is stuck in a network file system.
        return
