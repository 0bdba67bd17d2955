"""A training job that is started again and again, and SIGKILLed at a chosen moment each time.

Each line of input is one life: a seed, then the number of the file or network operation at which
it dies. A life is a fork, which saves importing everything again.
"""

import itertools
import os
import random
import sys

import otel_ml
from otel_ml._checkpoints import manager
from otel_ml._storage import s3
from support.kills import die_at, say

PHASES = {"_clean_up": "clean-up", "commit": "upload", "restore": "restore", "save": "save"}
# S3's least. Only the "large" file of some steps has more than one part.
s3.PART_BYTES = 5 << 20


def content(step):
    sizes = {"model": 50_000, "optimizer/state": 3_000} | ({} if step % 4 else {"large": 6 << 20})
    return {name: random.Random(f"{step}{name}").randbytes(size) for name, size in sizes.items()}


def save(folder, step):
    for name, data in content(step).items():
        (folder / name).parent.mkdir(exist_ok=True)
        for half in (data[: len(data) // 2], data[len(data) // 2 :]):
            with (folder / name).open("ab") as stream:
                stream.write(half)


def live(seed, moment):
    store = otel_ml.Checkpoints(sys.argv[1], keep=2, by="acc")
    with otel_ml.init("e", "t", checkpoints=store, sample_interval_s=0) as ctx:
        first, chance = 0, random.Random(seed)
        if last := ctx.latest_checkpoint():
            files = (path for path in last.path.rglob("*") if path.is_file())
            found = {path.relative_to(last.path).as_posix(): path.read_bytes() for path in files}
            assert found == content(last.step)
            first = last.step + 1
        say(resumed=first - 1, trouble=ctx.stats()["errors"])
        die_at(moment, PHASES)
        for step in range(first, first + 3) if moment < 0 else itertools.count(first):
            wait = chance.random() < 0.6
            with ctx.checkpoint(step=step, metrics={"acc": chance.random()}, wait=wait) as folder:
                save(folder, step)
            if wait:
                say(confirmed=step)


if __name__ == "__main__":
    manager.open_storage(sys.argv[1])
    assert otel_ml.init
    for line in sys.stdin:
        if not os.fork():
            live(*map(int, line.split()))
            os._exit(0)
        say(exit=os.waitstatus_to_exitcode(os.wait()[1]))
