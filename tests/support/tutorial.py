"""Does what docs/guides/tutorial.md says, block by block, as a reader would."""

import json
import os
import pathlib
import re
import shlex
import signal
import subprocess
import sys
import urllib.request

from support import ROOT

PAGE = ROOT / "docs/guides/tutorial.md"
# Times, shares and losses differ from run to run. Steps, ranks and line numbers do not.
_FIGURE = re.compile(r"(?<![\w.:])-?(\d+m \d+s|\d+(\.\d+)?( ?m?s\b|%)|\d+\.\d+(?!\.\d))")
_ANY_FIGURE = r"-?[\d.]+(e-\d+)?(m \d+s| ?m?s|%)?"
# So do the host, the port, and a finding's place among those that a busy machine adds.
_VARYING = {r",\ vm": r",\ \S+", ":8417/": r":\d+/", r"1\.\ input_bound": r"\d\.\ input_bound"}


def blocks(page):
    """The prose before each code block, its language and its text."""
    return re.findall(r"(.*?)^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def shows(shown, output):
    """Whether a page's copy of an output is true, in which `...` stands for anything."""
    patterns = []
    for piece in shown.split("..."):
        words = _FIGURE.sub("FIGURE", " ".join(piece.split()))
        pattern = re.escape(words).replace("FIGURE", _ANY_FIGURE)
        for one, any_other in _VARYING.items():
            pattern = pattern.replace(one, any_other)
        patterns.append(pattern)
    return bool(re.fullmatch(".*".join(patterns), " ".join(output.split())))


def install(source):
    """Run the first block in the working folder, which gets a `.venv`."""
    _, _, commands = blocks(PAGE)[0]
    _shell(commands.replace("SOURCE", source), _path_with(sys.executable))


def follow(python):
    """Do all the rest in the working folder, and return the output of each block of commands."""
    path, outputs, output = _path_with(python), {}, None
    for prose, language, text in blocks(PAGE)[1:]:
        if language == "sh":
            output = outputs[text] = (_visit if text == "otel-ml ui\n" else _shell)(text, path)
        elif language == "text":
            assert shows(text, output), f"The page shows:\n{text}\nThe output is:\n{output}"
        else:
            file = pathlib.Path(re.search(r"`(\S+)`:\s*\Z", prose)[1])
            file.write_text(_edited(file.read_text(), text) if language == "diff" else text)
    return outputs


def _path_with(python):
    return f"{pathlib.Path(python).parent}{os.pathsep}{os.environ['PATH']}"


def _edited(source, diff):
    old, new = (line[1:] for line in diff.splitlines())
    assert source.count(old) == 1
    return source.replace(old, new)


def _start(command, path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.Popen(
        command,
        env=environment | {"PATH": path, "COLUMNS": "100"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def _shell(commands, path):
    shell = _start(["sh", "-ec", commands], path)
    output, _ = shell.communicate()
    assert shell.returncode == 0, commands + output
    return output


def _visit(command, path):
    """Check that the page is served with what the tutorial says is on it, and press Ctrl-C."""
    with _start(shlex.split(command), path) as server:
        try:
            output = server.stdout.readline()
            address = re.search(r"http://\S+", output)
            assert address, output + server.stdout.read()
            _check_page(address[0])
            server.send_signal(signal.SIGINT)
            output += server.stdout.read()
            assert server.wait() == 0, output
        finally:
            server.kill()
    return output


def _check_page(address):
    def get(route):
        with urllib.request.urlopen(address + route) as reply:
            return reply.read().decode()

    files = re.findall(r'"(static/[^"]+)"', get(""))
    assert files and all(map(get, files))
    alarms = json.loads(get("api/overview?experiment=sine"))["alarms"]
    assert [(one["name"], one["trial"]) for one in alarms] == [("diverged", "hot")]
    findings = json.loads(get("api/verdict?experiment=sine"))["findings"]
    found = {(one["kind"], one["trial"]) for one in findings}
    assert found >= {("input_bound", "slow"), ("diverged", "hot")}
