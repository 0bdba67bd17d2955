"""The two promises: programs keep working, and what was stored keeps opening.

`public_api.txt` may gain lines, and a signature may gain optional arguments. `data/archive-v1` was
written by version 0.1.0, and never changes. test_snapshots.py has what later versions stored.
"""

import importlib
import inspect
import json
import pickle
import pkgutil
import shutil
import subprocess

import pytest
import typer.main

import otel_ml
from otel_ml._cli import app
from support import ROOT, cli, python_blocks, wait_for
from support.aws import aws  # noqa: F401
from support.released import RELEASED, released_source  # noqa: F401
from support.snapshots import columns_of

DATA = ROOT / "tests/data"
# These import their frameworks, and tests/integrations calls them.
ADAPTERS = {f"otel_ml.integrations.{name}" for name in ("huggingface", "keras", "lightning")}


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def describe(name, thing):
    if not inspect.isclass(thing):
        yield name + (signature(thing) if inspect.isfunction(thing) else "")
        return
    made_for_you = thing.__name__ in ("Archive", "MetricsContext") or "__init__" not in vars(thing)
    yield name + ("" if made_for_you else signature(thing.__init__))
    for member, value in sorted(vars(thing).items()):
        # The methods of a callback are its framework's, and change with it.
        if not member.startswith("_") and not name.endswith("Callback"):
            yield from describe(f"{name}.{member}", value)


def python_surface():
    modules = [found.name for found in pkgutil.walk_packages(otel_ml.__path__, "otel_ml.")]
    for name in ["otel_ml", *(name for name in modules if "._" not in name)]:
        yield name
        if name not in ADAPTERS:
            module = importlib.import_module(name)
            for member in getattr(module, "__all__", ()):
                yield from describe(f"{name}.{member}", getattr(module, member))


def command_surface(name, command):
    if hasattr(command, "list_commands"):
        context = typer.Context(command)
        for word in command.list_commands(context):
            yield from command_surface(f"{name} {word}", command.get_command(context, word))
    else:
        words = (w if w[0] == "-" else w.upper() for p in command.params for w in p.opts)
        yield " ".join([name, *words])


def test_the_public_surface_is_what_was_released():
    commands = app._build(app._modules().values())
    found = [*python_surface(), *command_surface("otel-ml", typer.main.get_command(commands))]
    assert found == (DATA / "public_api.txt").read_text().splitlines()


def test_an_archive_of_format_1_opens_whole():
    archive = otel_ml.read(DATA / "archive-v1")

    expected = json.loads((DATA / "archive-v1.json").read_text())
    for table, columns in expected.items():
        found = columns_of(archive, table)
        assert {name: found[name] for name in columns} == columns, table
    assert archive.problems == []


def test_a_checkpoint_of_format_1_is_restored(tmp_path):
    store = shutil.copytree(DATA / "checkpoints-v1", tmp_path / "store")
    with otel_ml.init("released", "resumed", checkpoints=store) as ctx:
        last = ctx.latest_checkpoint()
        assert (last.step, last.metrics) == (4, {"loss": 0.25})
        assert (last.path / "weights.txt").read_text() == "1 2 3"


def test_pickles_of_the_first_release_load():
    """Ray Tune stores its callbacks, the trainable and its config as pickles."""
    pytest.importorskip("ray")
    from otel_ml.integrations import ray

    found = pickle.loads((DATA / "objects-v1.pickle").read_bytes())

    assert found["public"] == {name: getattr(otel_ml, name) for name in found["public"]}
    assert len(found["public"]) == 12
    assert found["cluster_status"] is ray.cluster_status
    assert found["status"] == ray.ClusterStatus.from_dict(found["status"].to_dict())
    assert [node.id for node in found["status"].nodes] == ["a"]
    assert found["checkpoints"] == otel_ml.Checkpoints("store", keep=2, by="acc")
    assert (type(found["tune"]), type(found["train"])) == (ray.TuneCallback, ray.TrainCallback)
    with otel_ml.init(alarms=[found["alarm"]]) as ctx:
        ctx.report({"loss": 9})
        wait_for(lambda: ctx.should_stop)


RESUMING = """
import os, sys, otel_ml
store = otel_ml.Checkpoints("store", keep=1, by="acc")
with otel_ml.init("e", "t", {"lr": 0.1}, checkpoints=store, send_to="s3://archive/runs") as ctx:
    first, total = 0, 0
    if last := ctx.latest_checkpoint():
        first, total = last.step + 1, int((last.path / "total").read_text())
    for step in range(first, 6):
        total += step
        ctx.report({"total": total}, step=step)
        with ctx.checkpoint(step=step, metrics={"acc": -abs(step - 1)}, wait=True) as folder:
            (folder / "total").write_text(str(total))
        if step == 2:
            assert ctx.flush(120)
            print(otel_ml.__file__, flush=True)
            os._exit(1)
    print(ctx.best_checkpoint().step)
"""


def test_a_job_that_died_under_the_first_release_resumes(released_source, script, aws):  # noqa: F811
    patient = {"OTEL_ML_CLOSE_TIMEOUT_S": "120"}
    said, errors = script(RESUMING, env={"PYTHONPATH": str(released_source)}).communicate()
    assert said.startswith(str(released_source)), errors

    assert script(RESUMING, env=patient).communicate() == ("1\n", "")

    for archive in map(otel_ml.read, ["otel-ml-data", "s3://archive/runs"]):
        rows = archive.metrics("total").to_pylist()
        found = [(row["attempt"], row["value"]) for row in rows]
        assert found == [(1, 0), (1, 1), (1, 3), (2, 6), (2, 10), (2, 15)]
        assert archive.trials()["status"].to_pylist() == ["finished"]


# Its other examples need Ray or the frameworks, and are run by the tests in their own folders.
@pytest.mark.parametrize(
    "path",
    [
        "examples/train.py",
        "README.md",
        *(f"docs/{page}.md" for page in ("alarms", "checkpoints", "prometheus", "reference")),
        *(f"docs/{page}.md" for page in ("katib", "samples", "sending", "why")),
        pytest.param("docs/reading.md", marks=pytest.mark.soak),  # It needs the demo.
    ],
)
def test_an_example_of_the_first_release_runs_unchanged(path, script, tmp_path):
    shown = subprocess.run(["git", "show", f"{RELEASED}:{path}"], cwd=ROOT, capture_output=True)
    if shown.returncode:
        pytest.skip(f"this copy's history does not have commit {RELEASED}")
    (page := tmp_path / "page").write_bytes(shown.stdout)
    if b"run `otel-ml demo`" in shown.stdout:
        cli("demo")

    child = script(page.read_text() if path.endswith(".py") else "\n".join(python_blocks(page)))
    errors = child.communicate()[1]

    assert child.returncode == 0, errors
    assert "closed with trouble" not in errors
    assert otel_ml.read().attempts().num_rows
