"""What made a run: its command, commit, packages and machine."""

import importlib.metadata
import json
import os
import platform
import shutil
import sys

import psutil
import pytest

import otel_ml
from otel_ml._collect.provenance import collector, git
from support import fake_nvml, repositories, terminal, wait_for
from support.repositories import recorded

HIDDEN = "[redacted]"


@pytest.fixture
def in_repository(tmp_path):
    """pytest is an installed program, so the working folder's repository counts."""
    return repositories.make(tmp_path)


def everything_stored():
    return str(otel_ml.read().events().to_pylist())


def program(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{source}\n")
    path.chmod(0o755)
    return path


def test_a_script_that_ends_at_once_records_what_made_it(tmp_path):
    code = repositories.make(tmp_path / "code", {"model.py": "a\n", "data.py": "b\n"})
    repositories.git(code, "remote", "add", "origin", "https://me:hunter2@git.invalid/x/y.git")
    repositories.write(code, {"model.py": "private change\n", "notes.txt": "private note"})

    assert repositories.train(code, "--lr", "0.1") == ""

    (process,), (machine,), (packages,) = map(recorded, ("process", "machine", "packages"))
    command = [sys.executable, str(code / "train.py"), "--lr", "0.1"]
    assert process["command"] == process["argv"] == command
    assert (process["cwd"], process["python"]) == (str(tmp_path), platform.python_version())
    assert recorded("git") == [
        {
            "root": str(code),
            "commit": repositories.git(code, "rev-parse", "HEAD"),
            "branch": "main",
            "remote": "https://git.invalid/x/y.git",
            "dirty": True,
            "changed": ["model.py"],
            "changed_count": 1,
            "untracked": ["notes.txt"],
            "untracked_count": 1,
            "problem": None,
        }
    ]
    assert machine["cpus"] == os.cpu_count()
    assert machine["memory_bytes"] == psutil.virtual_memory().total
    assert {"numpy", "opentelemetry-sdk", "nvidia-ml-py"} < set(packages)
    assert packages == {name: importlib.metadata.version(name) for name in packages}
    assert recorded("diff") == []
    assert "private " not in everything_stored() and "hunter2" not in everything_stored()


def test_only_allowed_variables_are_kept_and_no_secret(tmp_path):
    whole = ["torchrun", "train.py", "--hf-token", "s3cr3t", "--password=s3cr3t, too", "--lr", "1"]
    whole += ["wandb.api_key=s3cr3t", "--pad-token", "<pad>", "--use-auth-token", "--max-token"]
    whole += ["5", "bash -c 'run --api-key s3cr3t -v'", "postgres://me:s3cr3t@db/x"]
    kept = {"NCCL_DEBUG": "INFO", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    unkept = ["MY_SETTING", "NCCL_TOKEN", "TORCH_HUB_KEY", "CUDA_PASS", "SLURM_JWT", "HF_TOKEN"]
    env = kept | dict.fromkeys(unkept, "s3cr3t") | {"TORCH_INDEX": "https://me:s3cr3t@host/x"}
    env["OTEL_ML_RUN_COMMAND"] = json.dumps(whole)
    repositories.write(tmp_path, {"train.py": repositories.SCRIPT})

    repositories.train(tmp_path, "--token", "s3cr3t", os.fsdecode(b"\xff"), env=env)

    (process,) = recorded("process")
    assert process["argv"][2:] == ["--token", HIDDEN, "\\udcff"]
    assert process["command"] == [
        *("torchrun", "train.py", "--hf-token", HIDDEN, f"--password={HIDDEN}", "--lr", "1"),
        *(f"wandb.api_key={HIDDEN}", "--pad-token", "<pad>", "--use-auth-token", "--max-token"),
        *("5", f"bash -c 'run --api-key {HIDDEN} -v'", "postgres://db/x"),
    ]
    assert process["environment"].items() >= (kept | {"TORCH_INDEX": "https://host/x"}).items()
    assert not {*unkept, "PATH", "HOME"} & set(process["environment"])
    assert "s3cr3t" not in everything_stored()
    assert recorded("git") == []


def test_git_changes_nothing_runs_no_configured_program_and_leaves_the_input(tmp_path):
    source = f"{repositories.SCRIPT}print(input())\n"
    files = {"train.py": source, "a.txt": "1\n", "same.txt": "1\n", ".gitattributes": "* diff=x\n"}
    code = repositories.make(tmp_path / "code", files)
    spy = str(program(tmp_path / "spy", f"touch {tmp_path}/ran"))
    for setting in ("core.fsmonitor", "diff.external", "diff.x.textconv", "diff.x.command"):
        repositories.git(code, "config", setting, spy)
    for setting, value in {"diff.noprefix": "true", "color.ui": "always"}.items():
        repositories.git(code, "config", setting, value)
    repositories.write(code, {"a.txt": "2\n"})
    os.utime(code / "same.txt", (1, 1))  # `git status` and `git diff` would refresh the index.
    before = {path: path.stat().st_mtime_ns for path in [code / ".git", *code.rglob("*")]}
    env = {"OTEL_ML_CAPTURE": "default,diff", "GIT_DIR": "/elsewhere", "GIT_TRACE": "1"}

    assert repositories.train(code, env=env, input="typed\n") == "typed\n"

    assert recorded("git")[0]["changed"] == ["a.txt"]
    assert "+++ b/a.txt\n@@ -1 +1 @@\n-1\n+2\n" in recorded("diff")[0]["patch"]
    assert {path: path.stat().st_mtime_ns for path in [code / ".git", *code.rglob("*")]} == before
    assert not (tmp_path / "ran").exists()


def test_the_archive_is_no_change_and_a_detached_head_has_no_branch(in_repository):
    repositories.git(in_repository, "checkout", "--detach")

    otel_ml.init(capture="default,diff").close()

    (found,) = recorded("git")
    assert (found["dirty"], found["untracked"], found["branch"]) == (False, [], None)
    assert recorded("diff") == []


def test_a_repository_without_a_commit_is_no_problem(tmp_path):
    repositories.git(tmp_path, "init")

    otel_ml.init(capture="default,diff").close()

    assert [(one["commit"], one["problem"]) for one in recorded("git")] == [(None, None)]


@pytest.mark.parametrize("problem", ["not installed", "fatal: not a git repository"])
def test_where_git_cannot_answer_the_tree_is_not_called_clean(
    tmp_path, monkeypatch, caplog, problem
):
    (tmp_path / ".git").write_text("gitdir: /nowhere")
    if problem == "not installed":
        monkeypatch.setenv("PATH", str(tmp_path))

    otel_ml.init(capture="default,diff").close()

    (found,) = recorded("git")
    assert found["dirty"] is None and problem in found["problem"]
    assert terminal.run("show").line("changes")[1] == "unknown:"
    assert recorded("packages") and not caplog.records


@pytest.mark.parametrize("problem", ["took more than", "the job ended"])
def test_a_git_that_hangs_is_ended_and_the_commit_kept(in_repository, monkeypatch, problem):
    slow = f'case "$*" in *status*) echo $$ >pid; exec sleep 600;; esac\nexec {shutil.which("git")} "$@"'  # noqa: E501
    folder = program(in_repository / "bin/git", slow).parent
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setattr(collector, "PATIENCE_S", 0.01)
    monkeypatch.setattr(git, "TIMEOUT_S", 2 if problem == "took more than" else 600)

    with otel_ml.init(strict=True) as ctx:
        pid = wait_for(lambda: os.path.exists("pid") and (in_repository / "pid").read_text())
        if problem == "took more than":
            wait_for(lambda: ctx.flush() and recorded("git"))

    (found,) = recorded("git")
    assert found["commit"] == repositories.git(in_repository, "rev-parse", "HEAD")
    assert found["dirty"] is None and problem in found["problem"]
    assert not psutil.pid_exists(int(pid))


def test_a_script_keeps_the_commit_that_it_loaded_and_a_notebook_looks_again(
    in_repository, monkeypatch
):
    # A worker of pytest-xdist has no script.
    monkeypatch.setattr(sys.modules["__main__"], "__file__", os.path.abspath("x.py"), raising=False)
    otel_ml.init(trial="first").close()
    repositories.git(in_repository, "commit", "--allow-empty", "--message=Second")
    otel_ml.init(trial="script").close()
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    otel_ml.init(trial="notebook").close()

    old, new = repositories.git(in_repository, "rev-parse", "HEAD~", "HEAD").split()
    assert [one["commit"] for one in recorded("git")] == [old, old, new]


@pytest.mark.parametrize("launcher", ["torchrun", "by hand"])
def test_one_rank_of_each_node_stores_the_large_parts(in_repository, monkeypatch, column, launcher):
    repositories.write(in_repository, {"train.py": "changed\n"})
    for rank in (0, 1, 8, 15):
        place = {"RANK": rank, "LOCAL_RANK": rank % 8, "WORLD_SIZE": 16, "LOCAL_WORLD_SIZE": 8}
        for name, value in place.items() if launcher == "torchrun" else ():
            monkeypatch.setenv(name, str(value))
        otel_ml.init(trial="t", rank=rank, world_size=16, capture="provenance,diff").close()

    assert column("events", "rank", "otel_ml.provenance.process") == [0, 1, 8, 15]
    for part in ("git", "diff", "packages"):
        assert column("events", "rank", f"otel_ml.provenance.{part}") == [0, 8]


def test_it_is_no_sign_of_life_and_is_not_counted_as_reported(in_repository):
    with otel_ml.init(queue_size=1, sample_interval_s=0, capture="provenance", strict=True) as ctx:
        pass

    times = otel_ml.read().events().to_pylist()
    assert len({row["time"] for row in times if not row["name"].endswith("end")}) == 1
    assert recorded("packages")
    assert [ctx.stats()[key] for key in ("reported", "written", "dropped")] == [0, 0, {}]


def test_it_can_be_switched_off(in_repository, column):
    otel_ml.init(capture="-provenance").close()

    assert not [name for name in column("events", "name") if "provenance" in name]


def test_the_copy_of_a_package_that_would_be_imported_counts(tmp_path, monkeypatch):
    folders = ["first/Some_Pkg-2.1.0+cu121.dist-info", "second/some.pkg-9.dist-info"]
    folders += ["first/twice-2.dist-info", "first/twice-1.dist-info", "first/~orch-1.dist-info"]
    folders += ["first/old-1.0-py3.11.egg-info", "first/develop.egg-info"]
    for age, name in enumerate(folders):
        repositories.write(tmp_path, {f"{name}/PKG-INFO": "Name: x\nVersion: 0.3.dev1\n"})
        os.utime(tmp_path / name, (100 - age, 100 - age))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", ["first", "missing", "second", *sys.path])
        otel_ml.init().close()

    (found,) = recorded("packages")
    expected = {"some-pkg": "2.1.0+cu121", "twice": "2", "old": "1.0", "develop": "0.3.dev1"}
    assert found.items() >= expected.items()
    assert not [name for name in found if name.startswith("~")]


def test_a_spawned_rank_has_its_parents_command(script, tmp_path):
    source = """
        import multiprocessing, otel_ml
        def rank():
            otel_ml.init().close()
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=rank).start()
    """
    assert script(source, "--lr", "3").wait() == 0

    assert recorded("process")[0]["command"][1:] == [str(tmp_path / "script_0.py"), "--lr", "3"]


def test_gpus_and_their_driver_are_named(monkeypatch):
    fake_nvml.install(monkeypatch, [fake_nvml.gpu(0), fake_nvml.gpu(1)])

    with otel_ml.init() as ctx:
        wait_for(lambda: ctx.flush() and otel_ml.read().samples("hw.power").num_rows)

    (found,) = recorded("gpus")
    assert (found["driver"], found["cuda"]) == ("580.65.06", "12.8")
    assert [(gpu["index"], gpu["memory_bytes"] >> 30) for gpu in found["gpus"]] == [
        ("0", 80),
        ("1", 80),
    ]
    assert "2 × NVIDIA H100 80GB HBM3 · driver 580.65.06 (CUDA 12.8)" in terminal.run("show").out
