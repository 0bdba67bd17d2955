"""A long run: one small block of ten values per step.

At 100,000 steps the blocks go through the real recorder, ticked as fast as it will go, and
resident memory is read after each tenth. One metric is then read in a fresh process, first with no
cache and then again, beside trackio. Pass --full to add three days at 10 steps a second (2,592,000
blocks), which go straight to the batch processors and the journal, in about a quarter of an hour.
"""

import itertools
import os
import pathlib
import sys
import tempfile
import time

import psutil

import otel_ml
from benchmarks._subjects import reports, run
from otel_ml._base.health import Health
from otel_ml._model.records import RunKey
from otel_ml._record.blocks import BlockBuilder
from otel_ml._record.journal import Journal
from otel_ml._record.pipeline import Pipeline, new_origin


def resident_mb():
    return psutil.Process().memory_info().rss / 1e6


def through_the_recorder(folder, steps):
    """Yields the resident MB after each tenth of the run."""
    with otel_ml.init("bench", "t", directory=folder, strict=True) as ctx:
        # A tick of its own for each report, without waiting for the clock or for fsync.
        recorder = ctx._session._journals.recorder
        recorder._journal.sync = lambda: None
        for step, values in itertools.islice(reports(), steps):
            ctx.report(values, step=step)
            recorder.flush().wait()
            if (step + 1) % (steps // 10) == 0:
                yield resident_mb()


def straight_to_the_journal(folder, steps):
    origin, health, start_ns = new_origin("bench"), Health(), time.time_ns() - steps * 10**8
    pipeline = Pipeline(origin, Journal(folder / origin.writer, health), health)
    builder, subject = BlockBuilder(origin, health), RunKey("t", "1" * 16, 0)
    for step, values in itertools.islice(reports(), steps):
        builder.add((subject, start_ns + step * 10**8, step, None, values))
        pipeline.write(*builder.seal())
        if (step + 1) % (steps // 10) == 0:
            yield resident_mb()
    pipeline.close()


def measure(folder, steps, record=through_the_recorder):
    memory = list(record(folder, steps))
    size = sum(path.stat().st_size for path in folder.rglob("*.gz"))
    found = run("otel_ml", "read", folder)
    assert found["points"] == steps
    print(
        f"{steps:,} blocks: {size / steps / 10:.1f} bytes per value; memory {memory[0]:.1f} MB "
        f"after a tenth, {memory[-1]:.1f} MB at the end; "
        f"first read {found['first_s']:.2f} s, "
        f"again {found['again_s']:.3f} s",
        flush=True,
    )
    return found


def follow(folder):
    """What a live reader pays for one more step."""
    os.environ["OTEL_ML_CACHE_DIR"] = f"{folder}-cache"
    archive = otel_ml.read(folder)
    archive.summary()
    with otel_ml.init("bench", "u", directory=folder) as ctx:
        ctx.report({"train/m0": 1.0})
    start = time.perf_counter()
    archive.summary()
    print(f"summary() after one more step: {time.perf_counter() - start:.3f} s")


def main():
    steps = 10_000 if "--quick" in sys.argv else 100_000
    with tempfile.TemporaryDirectory() as scratch:
        scratch = pathlib.Path(scratch)
        ours = measure(scratch / "ours", steps)
        run("trackio", "burst", scratch / "peer", steps=steps)
        peer = run("trackio", "read", scratch / "peer")
        print(f"trackio: first read {peer['first_s']:.2f} s, again {peer['again_s']:.3f} s")
        print(f"trackio / otel_ml, repeat read: {peer['again_s'] / ours['again_s']:.1f}x")
        if "--full" in sys.argv:
            measure(scratch / "full", 2_592_000, straight_to_the_journal)
            follow(scratch / "full")


if __name__ == "__main__":
    main()
