"""What committing a 1 GB checkpoint costs the loop that carries on beside it.

A step is 0.2 ms of Python and 5 ms outside the GIL, like a step that waits for a GPU. The loop
runs in a process of its own, first alone and then from the end of the `with` block until the
commit and its clean-up are done, to a folder and to a moto server on loopback. Memory is the
growth of that process's peak resident size over the commit. moto's own work competes for the same
cores, and its speed says nothing about S3's.
"""

import logging
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import otel_ml

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))


def steps(ctx, done):
    times = []
    while not done():
        start = time.perf_counter()
        while time.perf_counter() < start + 0.0002:
            pass
        time.sleep(0.005)
        ctx.report({"loss": 0.5})
        times.append(time.perf_counter() - start)
    return times


def peak_mb():
    unit = 1e6 if sys.platform == "darwin" else 1e3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def train(uri, env, directory, megabytes):
    os.environ.update(env)
    logging.getLogger("otel_ml").setLevel(logging.ERROR)  # It would say that it is waiting.
    with otel_ml.init("bench", "upload", directory=directory, checkpoints=uri) as ctx:
        end = time.monotonic() + 3
        alone = steps(ctx, lambda: time.monotonic() > end)
        with ctx.checkpoint(step=1) as folder, (folder / "model.pt").open("wb") as stream:
            block = os.urandom(1_000_000)
            for _ in range(megabytes):
                stream.write(block)
            before_mb = peak_mb()
        closing = threading.Thread(target=ctx._checkpoints().finish, args=[ctx._run])
        closing.start()
        beside = steps(ctx, lambda: not closing.is_alive())
        grown_mb = peak_mb() - before_mb
        assert (ctx.latest_checkpoint().path / "model.pt").stat().st_size == megabytes * 10**6
    return alone, beside, grown_mb


def measure(name, uri, env, megabytes):
    # Not a fork or a spawn of this process, whose peak size the child would start with.
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as root, ProcessPoolExecutor(1, context) as child:
        job = child.submit(train, uri or f"{root}/store", env, root, megabytes)
        alone, beside, grown_mb = job.result()
    mean = statistics.mean(alone)
    print(
        f"{name:6} {megabytes} MB in {sum(beside):4.1f} s: "
        f"mean step {statistics.mean(beside) / mean:.2f}x, "
        f"worst step {max(beside) / mean:.1f}x the mean (alone: {max(alone) / mean:.1f}x), "
        f"memory +{grown_mb:.0f} MB ({grown_mb / megabytes:.3f}x the checkpoint)"
    )


def main():
    from support import loopback
    from support.aws import Aws

    megabytes = 100 if "--quick" in sys.argv else 1000
    clean_up = loopback.isolate()
    with Aws() as cloud:
        measure("S3", f"s3://{cloud.bucket}/ckpt", cloud.env, megabytes)
    measure("folder", None, {}, megabytes)
    clean_up()


if __name__ == "__main__":
    main()
