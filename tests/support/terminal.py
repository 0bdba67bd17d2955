"""Runs `otel-ml` inside the test's process, which is much quicker than a child."""

import contextlib
import io
import json
import os
from typing import NamedTuple
from unittest import mock

import pytest

from otel_ml._cli.app import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        return strict_json(self.out)

    def line(self, start):
        """The words of the first line that begins with the word `start`."""
        return next(w for w in map(str.split, self.out.splitlines()) if w[:1] == [start])


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def run(*args, code=0, columns=200):
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        mock.patch.dict(os.environ, COLUMNS=str(columns), TTY_COMPATIBLE="0"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ending,
    ):
        os.environ.pop("FORCE_COLOR", None)  # Before Rich 14, an empty value forces it too.
        main([str(arg) for arg in args])
    outcome = Outcome(ending.value.code or 0, *(s.buffer.getvalue().decode() for s in (out, err)))
    assert code in (outcome.code, None), outcome
    return outcome
