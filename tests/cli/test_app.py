"""The command as a whole: help, errors, pipes and hostile names."""

import pathlib
import re
import shlex
import subprocess
import sys

import pytest
import typer.main

import otel_ml
from otel_ml._cli import app
from support import cli
from support.terminal import run


def commands_under(path, command):
    if not hasattr(command, "commands"):
        yield path, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands_under([*path, name], subcommand)


ROOT = typer.main.get_command(app._build(app._modules().values()))
COMMANDS = [pytest.param(*found, id=" ".join(found[0])) for found in commands_under([], ROOT)]


def test_the_help_starts_with_what_a_newcomer_needs():
    sections = run("--help").out.split("╭─ ")[2:]

    assert sections[0].startswith("Start here")
    assert re.findall(r"^│ (\w+)", sections[0], re.MULTILINE) == ["run", "ls", "why", "ui", "demo"]
    assert not any(section.startswith("Commands") for section in sections)
    assert cli("--version").stdout.startswith("otel-ml 0.")


@pytest.mark.parametrize(("path", "command"), COMMANDS)
def test_a_commands_help_explains_each_option_and_has_an_example_that_parses(path, command):
    shown = " ".join(run(*path, "--help", columns=400).out.split())

    for param in command.params:
        # Markdown would swallow a bare `<step>` or `*`.
        assert param.help.replace("`", "") in shown
        assert param.metavar or param.is_flag, f"{param.name} does not say what it takes"
    assert "<bool>" not in shown
    [example] = re.findall(r"Example:\s`(.*)`", command.help, re.DOTALL)
    words = shlex.split(example)
    assert words[: len(path) + 1] == ["otel-ml", *path]
    command.make_context(path[-1], words[len(path) + 1 :])


def test_the_help_loads_nothing_heavy(script):
    child = script("""
        import atexit, sys
        from otel_ml._cli.app import main
        heavy = {"pyarrow", "duckdb", "boto3", "ray", "grpc", "starlette", "pandas"}
        atexit.register(lambda: print(sorted(heavy & set(sys.modules))))
        main(["--help"])
    """)

    assert child.communicate()[0].splitlines()[-1] == "[]"


@pytest.mark.parametrize("words", [["ls"], ["export"], ["show", "a"], ["sql", "select 1"]])
def test_a_missing_archive_is_one_plain_message(words):
    outcome = run(words[0], "nowhere", *words[1:], code=1)

    assert outcome.out == ""
    assert outcome.err.startswith("otel-ml: ") and "nowhere" in outcome.err
    assert not pathlib.Path("nowhere").exists()


def test_the_archive_defaults_to_the_variable(monkeypatch):
    monkeypatch.setenv("OTEL_ML_DIRECTORY", "elsewhere")
    with otel_ml.init(trial="a") as ctx:
        ctx.report({"loss": 1})

    assert run("ls", "--json").json()[0]["trial"] == "a"
    assert run("show", "a", "--json").json()["trial"] == "a"
    assert run("sql", "select trial from trials", "--json").json() == [{"trial": "a"}]


def test_a_reader_that_leaves_early_causes_no_noise():
    with otel_ml.init() as ctx:
        for step in range(20_000):
            ctx.report({"loss": step})
    command = [sys.executable, "-m", "otel_ml", "export"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        assert b"experiment" in child.stdout.readline()
        child.stdout.close()

        assert child.stderr.read() == b""


@pytest.mark.parametrize("words", [["ls"], ["show"], ["sql", "select * from summary"]])
def test_names_stay_text(words):
    name = "[/b]:x:\x1b[2J\u202e"
    with (
        pytest.raises(ValueError),
        otel_ml.init(experiment=name, trial=name, params={name: name}) as ctx,
    ):
        ctx.report({name: 1})
        ctx.report({name: 2})
        raise ValueError(name)

    out = run(*words).out

    assert r"[/b]:x:\x1b[2J\u202e" in out
    assert "\x1b" not in out and "\u202e" not in out
