"""Python runs this as it starts, because `otel-ml run` puts this folder on PYTHONPATH.

It may be any Python, with or without otel_ml, and it must never keep a program from starting.
"""

import os
import sys


def _run_the_hidden_one() -> None:
    """This file hides any other of its name."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _join() -> None:
    try:
        from otel_ml._run.bootstrap import bootstrap
    except Exception as error:
        # Most such programs are a system's tools. `otel-ml run` speaks if no other has joined.
        note = os.environ.get("OTEL_ML_RUN_FAILURES")
        if note and os.access(os.path.dirname(note), os.W_OK):
            with open(note, "w", errors="replace") as file:
                file.write(sys.executable + ": " + str(error))
    else:
        bootstrap()


try:
    _run_the_hidden_one()
finally:
    if os.environ.get("OTEL_ML_RUN"):
        _join()
