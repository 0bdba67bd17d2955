"""Users' text on a real terminal."""

import concurrent.futures
import contextlib
import os
import pathlib
import sys

import pytest

import otel_ml
from otel_ml._cli.app import main
from support.terminal import run

pty = pytest.importorskip("pty")

NAME = "a\x1b]0;title\x07\x9b2J\x7f\u202ez"
RAW = ("\x1b]", "\x07", "\x9b", "\x7f", "\u202e")


@pytest.fixture(autouse=True)
def archive():
    options = {"params": {NAME: NAME}, "sample_interval_s": 0}
    with pytest.raises(ValueError), otel_ml.init(NAME, NAME, **options) as ctx:
        with ctx.span(NAME, {NAME: NAME}):
            ctx.report({NAME: 1})
            ctx.report({NAME: 2})
        raise ValueError(NAME)


def on_terminal(*words):
    """The exit code, and all that the terminal got. `TTY` stands for its path."""

    def drain():
        data = b""
        with contextlib.suppress(OSError):
            while piece := os.read(screen, 1 << 16):
                data += piece
        os.close(screen)
        return data.decode(errors="replace")

    screen, device = pty.openpty()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        shown = pool.submit(drain)
        with (
            open(device, "w", encoding="utf-8") as stream,
            contextlib.redirect_stdout(stream),
            contextlib.redirect_stderr(stream),
            pytest.raises(SystemExit) as ending,
        ):
            assert sys.stdout.isatty()
            main([os.ttyname(device) if word == "TTY" else word for word in words])
    return ending.value.code or 0, shown.result()


@pytest.mark.parametrize(
    "words",
    [
        *(["export", "--table", table] for table in ("metrics", "trials", "spans", "events")),
        ["export", "--format", "csv", "--output", "TTY"],
        ["export", "--format", "jsonl", "--table", "trials"],
        ["ls", "--sort", NAME, "--param", NAME],
        ["ls", "--json"],
        ["ls", "--metric", "none"],
        ["ls", NAME],
        ["show"],
        ["why"],
        ["sql", f'select trial as "{NAME}", [name], {{a: name}} from summary'],
        ["sql", "select name::int from metrics"],
    ],
    ids=lambda words: ascii(" ".join(words)),
)
def test_no_name_drives_the_terminal(words):
    _, shown = on_terminal(*words)

    assert "title" in shown
    assert not [code for code in RAW if code in shown]


def test_a_damaged_files_name_does_not_either(said):
    pathlib.Path("otel-ml-data", f"logs_{NAME}.json").write_text("?")

    otel_ml.read().trials()

    assert said("title") and not any(said(code) for code in RAW)


def test_csv_for_a_program_keeps_names_as_they_are():
    assert NAME in run("export").out


@pytest.mark.parametrize("output", ["-", "TTY"])
def test_parquet_is_not_written_to_a_terminal(output):
    code, shown = on_terminal("export", "--format", "parquet", "--output", output)

    assert (code, "PAR1" in shown) == (2, False)


def test_a_warning_in_a_job_cannot_drive_the_terminal(caplog):
    with pytest.raises(ValueError), otel_ml.init(send_to=[refuse], close_timeout_s=0.5) as ctx:
        ctx.report({"loss": 1})
        raise ValueError

    assert "title" in caplog.text and not any(code in caplog.records[-1].message for code in RAW)


def refuse(batch):
    raise ConnectionError(NAME)
