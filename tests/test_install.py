"""What a user installs works away from the checkout. Needs the package index."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT, need, tutorial

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """A repository of the working tree, so that uncommitted changes are tested too."""
    git = need("git", "install it with your system's package manager")
    copy = tmp_path / "repository"
    listed = run(git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Test"]):
        run(git, *settings, *step, cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_plain_install_runs_the_demo_and_then_the_tutorial_works(
    source, repository, tmp_path, monkeypatch
):
    monkeypatch.setenv("PIP_COMPILE", "0")  # Most modules are never imported.
    run(sys.executable, "-m", "venv", ".venv")
    python, otel_ml = (tmp_path / ".venv" / "bin" / name for name in ("python", "otel-ml"))
    requirement = f"git+file://localhost{repository}"  # pip 23 wants a host after "NAME @".
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", repository)
        (wheel,) = (tmp_path / "dist").glob("*.whl")
        requirement = wheel.as_uri()
    run(python, "-m", "pip", "install", requirement)

    assert "val/acc" in run(otel_ml, "demo")

    assert len(json.loads(run(otel_ml, "ls", "--json"))) >= 3
    # Neither pandas nor any extra is here, and the help imports every command.
    assert "export" in run(otel_ml, "--help")
    assert json.loads(run(otel_ml, "sql", "select * from trials", "--json"))[0]["start"]
    assert json.loads(run(otel_ml, "show", "--json"))["attempts"]
    for ending in ("csv", "jsonl", "parquet"):
        run(otel_ml, "export", "--output", f"metrics.{ending}")
        assert (tmp_path / f"metrics.{ending}").stat().st_size > 1_000
    (package,) = (tmp_path / ".venv").glob("lib/*/site-packages/otel_ml")
    assert (package / "py.typed").exists()

    # The tutorial's first commands find this environment, and add only what it lacks.
    shutil.rmtree("otel-ml-data")
    tutorial.install(requirement)
    shutil.rmtree(repository)
    tutorial.follow(python)
