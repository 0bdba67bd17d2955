"""Git repositories with a training script in them."""

import json
import os
import subprocess
import sys

import otel_ml

SCRIPT = """\
import os, sys, otel_ml
sys.argv.append("--added-later")
with otel_ml.init(directory=os.environ["ARCHIVE"]) as ctx:
    ctx.report({"loss": 1.0})
"""


def git(folder, *arguments, **options):
    who = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    own = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | own
    command = ["git", "-C", folder, *who, *arguments]
    done = subprocess.run(command, capture_output=True, check=True, env=env, **options)
    return done.stdout.decode().strip()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def make(folder, files=()):
    """One commit on `main`, of these files and `train.py`."""
    write(folder, {"train.py": SCRIPT, **dict(files)})
    git(folder, "init", "--initial-branch=main")
    git(folder, "add", "--force", ".")
    git(folder, "commit", "--message=First")
    return folder


def train(folder, *arguments, env=(), **options):
    """Run `train.py` from the test's own folder, and into its default archive."""
    command = [sys.executable, folder / "train.py", *arguments]
    env = {**os.environ, "ARCHIVE": os.path.abspath("otel-ml-data"), **dict(env)}
    done = subprocess.run(command, capture_output=True, text=True, env=env, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def recorded(part, **where):
    rows = otel_ml.read().events(f"otel_ml.provenance.{part}", **where).to_pylist()
    return [json.loads(row["body"]) for row in rows]
