"""The first thing that each Python process under `otel-ml run` does."""

import functools
import os
import sys

from otel_ml._helper.messages import HelperFolder
from otel_ml._run import programs
from otel_ml._run.invocation import Invocation


def bootstrap() -> None:
    try:
        invocation = Invocation.from_environment()
        if invocation.helper:
            _note_childrens_exits(invocation.helper)
        if not programs.is_launcher():
            from otel_ml._run.hooks import hook_process

            hook_process(invocation, is_candidate=programs.is_candidate(invocation))
    except Exception as error:
        message = f"otel_ml: this process is not recorded ({error}). The job goes on."
        print(message, file=sys.stderr)


def _note_childrens_exits(folder: HelperFolder) -> None:
    """Only its parent is sure to learn how a rank ended. `subprocess` must be imported later."""
    wait, returncode_of = os.waitpid, os.waitstatus_to_exitcode

    @functools.wraps(wait)
    def waitpid(pid: int, options: int, /) -> tuple[int, int]:
        ended, status = wait(pid, options)
        try:  # It also runs while Python takes its modules apart.
            if ended > 0:
                folder.note_exit(ended, returncode_of(status))
        except Exception:
            pass
        return ended, status

    os.waitpid = waitpid
