"""Two gloo ranks that save with torch.distributed.checkpoint, and are started again and again.

Each line of input is one life: a seed, the rank that is SIGKILLed, and the number of the file or
network operation at which that happens. Ranks are forks, which saves importing torch again.
"""

import contextlib
import importlib
import itertools
import os
import random
import signal
import sys
import time
import traceback

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import otel_ml
from otel_ml._base import process
from otel_ml._checkpoints import beat, storage
from otel_ml._storage import s3
from otel_ml._storage.folder import FolderStorage
from support.checkpoints import upload_with_room
from support.kills import die_at, say

KEEP = 2
# Rank 1's shard takes two parts in S3.
ELEMENTS = {"weights": 1_000, "moments": 1_400_000}
PHASES = {
    "_find_and_load": None,
    "_download": "restore",
    "verify_in_place": "restore",
    "save": "save",
    "post": "telling ranks",
    "upload": "upload",
    "publish": "manifest",
    "_prune": "clean-up",
    "_clear_if_abandoned": "clearing leftovers",
}


def state(mesh, step, seed):
    """Every life saves other numbers, so that shards of two never pass for one checkpoint."""
    rank = dist.get_rank()
    source = torch.Generator().manual_seed(hash((step, seed, rank)))
    weights = DTensor.from_local(
        torch.rand(ELEMENTS["weights"], generator=source), mesh, [Shard(0)]
    )
    moments = torch.rand(ELEMENTS["moments"] if rank else 1, generator=source)
    return {"weights": weights, f"moments{rank}": moments, "life": torch.tensor([step, seed])}


def load(mesh, path):
    loaded = state(mesh, -1, -1)
    dcp.load(loaded, checkpoint_id=path)
    step, seed = loaded["life"].tolist()
    assert all(map(torch.equal, local(loaded), local(state(mesh, step, seed))))
    return step, seed


def local(tensors):
    return [one.to_local() if isinstance(one, DTensor) else one for one in tensors.values()]


def train(uri, rank, seed, moment):
    chance, directory = random.Random(seed), "otel-ml-data"
    if chance.random() < 0.5:  # New machines: no shared disk, and no sight of other processes.
        directory, process._machine = f"node{rank}", lambda: f"{seed}/{rank}"
    dist.init_process_group("gloo", f"file://{os.getcwd()}/group{seed}", rank=rank, world_size=2)
    mesh, store = init_device_mesh("cpu", (2,)), otel_ml.Checkpoints(uri, keep=KEEP)
    options = {"rank": rank, "world_size": 2, "directory": directory, "sample_interval_s": 0}
    with otel_ml.init("e", "t", checkpoints=store, **options) as ctx:
        die_at(moment, PHASES)
        last = ctx.latest_checkpoint()
        resumed, saver = load(mesh, last.path) if last else (-1, -1)
        assert not last or last.step == resumed
        say(resumed=[resumed, saver], trouble=ctx.stats()["errors"])
        for step in itertools.islice(itertools.count(resumed + 1), 3 if seed < 0 else None):
            wait = chance.random() < 0.6
            with ctx.checkpoint(step=step, wait=wait, sharded=True) as folder:
                dcp.save(state(mesh, step, seed), checkpoint_id=folder)
            if wait:
                say(confirmed=step)


def fork(uri, rank, seed, moment):
    if pid := os.fork():
        return pid
    try:
        train(uri, rank, seed, moment)
    except BaseException:
        say(error=traceback.format_exc()[-3000:])
        os._exit(1)
    os._exit(0)


def live(uri, seed, victim, moment):
    """As a launcher does, it ends the other rank: at once, or after it has gone on for a while."""
    ranks = {fork(uri, rank, seed, moment if rank == victim else -1) for rank in (0, 1)}
    first, status = os.wait()
    (other,) = ranks - {first}
    if status:
        time.sleep(random.Random(seed).choice([0, 0.02, 0.3]))
        with contextlib.suppress(ProcessLookupError):
            os.kill(other, signal.SIGKILL)
    say(exits=[os.waitstatus_to_exitcode(s) for s in (status, os.waitpid(other, 0)[1])])


if __name__ == "__main__":
    s3.PART_BYTES, beat.BEAT_S, beat.SILENCE_S = 5 << 20, 0.2, 0.7
    FolderStorage.upload = upload_with_room(int(sys.argv[2]))
    storage.open_storage(sys.argv[1])
    for module in ("otel_ml._api.init", "otel_ml._checkpoints.manager", "torch._dynamo"):
        importlib.import_module(module)
    for line in sys.stdin:
        live(sys.argv[1], *map(int, line.split()))
