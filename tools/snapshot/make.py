"""Freezes one of everything that today's code stores, for tests/test_snapshots.py.

    PYTHONPATH=tests .venv/bin/python tools/snapshot/make.py tests/data/snapshot-2.tar.xz

A snapshot is never made again: when something new is stored, add it here and make the next one.
It needs Linux and build/frameworks. All is recorded in /tmp/lab, on a made-up machine.
"""

import getpass
import json
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import zlib

import pyarrow.parquet

import otel_ml
from support import ROOT, loopback
from support.aws import Aws
from support.otlp import HttpReceiver
from support.snapshots import S3, STORED_TABLES, columns_of, watch_until

HERE, LAB = pathlib.Path(__file__).resolve().parent, pathlib.Path("/tmp/lab")
HOST = "node-0"
PYTHON = LAB / "env/bin/python"
KEPT = ["recorded", "compacted", "pruned", "bucket", "rejected", "state", "logs", "checkpoints"]
KEPT += ["pickles.pickle", "rules.toml", "expected.json"]
RULES = '[[alarm]]\nname = "down"\nwhen = "failed()"\n'


def main():
    if not os.environ.get("SNAPSHOT_HAS_OWN_HOST"):
        os.environ["SNAPSHOT_HAS_OWN_HOST"] = "1"
        os.execvp("unshare", ["unshare", "--map-root-user", "--uts", *sys.orig_argv])
    socket.sethostname(HOST)
    target = pathlib.Path(sys.argv[1]).absolute()
    if target.exists():
        sys.exit(f"{target} is frozen. Name the next one.")
    private = {str(ROOT), sys.base_prefix, str(pathlib.Path.home()), f"/{getpass.getuser()}/"}
    remove_home = loopback.isolate()
    LAB.mkdir()
    try:
        set_up()
        with Aws() as aws, tempfile.TemporaryDirectory() as received:
            os.environ.update(aws.env)
            record(aws)
            with HttpReceiver(pathlib.Path(received)) as receiver:
                receiver.otherwise = 400
                job("rejected", receiver.url)
        archives = ("recorded", "compacted", "pruned", "bucket")
        expected = {name: tables_of(name) for name in archives}
        pathlib.Path("expected.json").write_text(json.dumps(expected))
        refuse_leaks(private, expected)
        with tarfile.open(target, "x:xz") as packed:
            for name in KEPT:
                packed.add(name, filter=without_owner)
    finally:
        shutil.rmtree(LAB)
        remove_home()
    print(f"Wrote {target} ({target.stat().st_size:,} bytes).")


def set_up():
    """Links give the code and its packages paths that say nothing about this machine."""
    os.chdir(LAB)
    pathlib.Path("env").symlink_to(ROOT / "build/frameworks")
    pathlib.Path("site").mkdir()
    pathlib.Path("site/otel_ml").symlink_to(ROOT / "src/otel_ml")
    shutil.copy(HERE / "machine.py", "site/sitecustomize.py")
    shutil.copy(HERE / "jobs.py", "jobs.py")
    os.environ.update(
        PYTHONPATH=str(LAB / "site"),
        XDG_STATE_HOME=str(LAB / "state"),
        OTEL_ML_CACHE_DIR=os.devnull,
        OTEL_ML_COMPACT_INTERVAL_S="0",
        OTEL_ML_CLOSE_TIMEOUT_S="120",
        OTEL_ML_DIRECTORY="recorded",
        OTEL_ML_EXPERIMENT="lab",
    )
    git = ["git", "-c", "user.name=Ada", "-c", "user.email=ada@example.com"]
    pathlib.Path("settings.txt").write_text("lr = 0.1\n")
    for words in ("init -q -b main", "add settings.txt", "commit -q -m Begin"):
        subprocess.run([*git, *words.split()], check=True)
    pathlib.Path("settings.txt").write_text("lr = 0.2\n")


def command(*arguments, code=0):
    done = subprocess.run([PYTHON, "-m", "otel_ml", *arguments])
    assert done.returncode == code, (arguments, done.returncode)


def job(*arguments):
    subprocess.run([PYTHON, "jobs.py", *arguments], check=True)


def record(aws):
    run = ["run", "--send-to", S3, "--tag", "baseline", "--notes", "As recorded"]
    command(*run, "-t", "layers", "--", PYTHON, "jobs.py", "layers")
    command(*run, "-t", "crashed", "--", PYTHON, "jobs.py", "crashed", code=-11)
    for key in aws.keys("runs/"):
        (path := pathlib.Path("bucket", key)).parent.mkdir(parents=True, exist_ok=True)
        aws.client("s3").download_file(aws.bucket, key, str(path))

    for name in ("offline", "pickles"):
        job(name)
    ranks = [subprocess.Popen([PYTHON, "jobs.py", "sharded", str(rank)]) for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]

    command("tag", "recorded", "layers", "--add", "best", "--remove", "baseline")
    command("note", "recorded", "layers", "As edited")
    command("rename", "recorded", "layers", "paper")
    command("rm", "recorded", "hidden")
    command("rm", "recorded", "purged", "--purge", "--yes")

    pathlib.Path("logs").mkdir()
    pathlib.Path("logs/table.csv").write_text("step,loss\n0,4\n1,3\n2,2\n")
    pathlib.Path("logs/printed.log").write_text(
        "step 0 loss 9.5\nstep 1 loss 8.5\nstep 2 loss 7.5\n"
    )
    job("tensorboard")
    command("import", "logs", "-e", "imported")

    pathlib.Path("rules.toml").write_text(RULES)
    for archive in ("recorded", S3):
        watch_until("down", archive)

    for name, options in {"compacted": [], "pruned": ["--prune"]}.items():
        shutil.copytree("recorded", name)
        if options:  # A journal that a destination waits for would be kept.
            for cursors in list(pathlib.Path(name).rglob("cursors")):
                shutil.rmtree(cursors)
        command("compact", name, *options)


def tables_of(name):
    archive = otel_ml.read(name)
    tables = {table: columns_of(archive, table) for table in STORED_TABLES}
    assert archive.problems == []
    return tables


def refuse_leaks(private, expected):
    hosts = {h for a in expected.values() for t in a.values() for h in t.get("host", ())}
    assert hosts <= {HOST, None, ""}, hosts
    for path in (path for name in KEPT for path in [LAB / name, *(LAB / name).rglob("*")]):
        if path.suffix == ".parquet":
            data = repr(pyarrow.parquet.read_table(path, partitioning=None).to_pylist()).encode()
        elif path.is_file():
            data = gunzip(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        else:
            continue
        assert not (found := [text for text in private if text.encode() in data]), (path, found)


def gunzip(data):
    """The last member of a crashed job's segment has no end."""
    plain = b""
    while data:
        member = zlib.decompressobj(wbits=31)
        plain, data = plain + member.decompress(data), member.unused_data
    return plain


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    main()
