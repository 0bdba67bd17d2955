"""How a trial ends when `init` has no `with` block."""

import json
import subprocess
import sys

import pytest

import otel_ml


def endings():
    return [(row["status"], row["error"]) for row in otel_ml.read().attempts().to_pylist()]


def test_hydra_catches_the_error_and_exits(script):
    job = script("""
        import hydra, otel_ml

        @hydra.main(version_base=None)
        def main(config):
            otel_ml.init().report({"loss": 1})
            1 / 0

        main()
    """)

    assert job.wait() == 1
    assert endings() == [("failed", "ZeroDivisionError: division by zero")]


@pytest.mark.parametrize(
    ("leaving", "code", "ending"),
    [
        ("sys.exit()", 0, ("finished", None)),
        ("sys.exit(0)", 0, ("finished", None)),
        ("sys.exit(3)", 3, ("failed", "SystemExit: 3")),
        ("sys.exit('no data')", 1, ("failed", "SystemExit: no data")),
        ("try: sys.exit(3)\nexcept SystemExit: pass", 0, ("finished", None)),
        ("threading.Thread(target=sys.exit, args=[3]).start()", 0, ("finished", None)),
        ("try: raise KeyboardInterrupt\nexcept BaseException: sys.exit(1)", 1, ("stopped", None)),
        (
            "signal.signal(15, lambda *_: sys.exit(1)); signal.raise_signal(15)",
            1,
            ("stopped", None),
        ),
    ],
)
def test_the_exit_code_is_seen_and_stays_the_same(script, leaving, code, ending):
    job = script(f"import signal, sys, threading, otel_ml\notel_ml.init()\n{leaving}")

    assert job.wait() == code
    assert endings() == [ending]


def test_the_line_that_called_sys_exit_is_named(script):
    job = script("""
        import sys, otel_ml
        otel_ml.init().report({"loss": 1}, step=0)

        def check_data():
            sys.exit(3)

        check_data()
    """)

    assert job.wait() == 3
    (finding,) = otel_ml.read().findings().to_pylist()
    assert finding["code"].endswith(" in check_data")


def test_sys_exit_is_left_as_it_was():
    original = sys.exit

    with otel_ml.init():
        assert sys.exit is original
    otel_ml.init().close()

    assert sys.exit is original


SHELL = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
shell.run_cell("import threading, otel_ml")
for cell in json.loads(sys.argv[1]):
    shell.run_cell(cell, store_history=False)
"""
OPEN = "ctx = otel_ml.init('e', 'a'); ctx.report({'loss': 1})"
DIVIDED = ("failed", "ZeroDivisionError: division by zero")


def run_cells(*cells):
    command = [sys.executable, "-c", SHELL, json.dumps(cells)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture(autouse=True)
def own_ipython_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))


@pytest.mark.parametrize(
    ("cells", "ending"),
    [
        ([OPEN], ("finished", None)),
        ([f"{OPEN}; 1 / 0"], DIVIDED),
        ([OPEN, "1 / 0"], DIVIDED),
        ([OPEN, "ctx.report({'loss': 1}); 1 / 0", "print('what now')"], DIVIDED),
        ([OPEN, "ctx.report({'loss': 1}); 1 / 0", "ctx.report({'loss': 1})"], ("finished", None)),
        ([OPEN, "plot(typo)", "print('fine')"], ("finished", None)),
        ([OPEN, "ctx.report({'loss': 1}); raise KeyboardInterrupt"], ("stopped", None)),
    ],
)
def test_an_error_in_a_notebook(cells, ending):
    run_cells(*cells)

    assert endings() == [ending]


@pytest.mark.parametrize("trial", ["'a'", "None"])
def test_running_a_cell_again_ends_what_it_started_before(trial):
    cell = f"ctx = otel_ml.init('e', {trial}); ctx.report({{'loss': 1}})"
    look = "print(threading.active_count(), *otel_ml.read().attempts()['status'].to_pylist())"

    first, last = run_cells(cell, look, cell, cell, look).splitlines()

    assert last.split() == [first.split()[0], "finished", "finished", "running"]
