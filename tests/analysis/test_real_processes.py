"""Four real processes that meet at a barrier in every step."""

import json

import pytest

import otel_ml
from support.terminal import run

# Phases are sleeps, and the planted delay is long, so a busy machine does not change the answer.
RANKS = """
    import json, multiprocessing, sys, time
    import otel_ml

    def train(rank, barrier, names, slow):
        with otel_ml.init("real", "ddp", rank=rank, world_size=4, directory="data") as ctx:
            barrier.wait()
            for step in range(150):
                if rank == 2 and step in (slow[0], slow[-1]):
                    print(time.time())
                with ctx.timer(names[0]):
                    time.sleep(0.08 if rank == 2 and step in slow else 0.001)
                with ctx.timer(names[1]):
                    time.sleep(0.01)
                with ctx.timer(names[2]):
                    barrier.wait()
                ctx.report({"loss": 1 / (step + 1)}, step=step)

    if __name__ == "__main__":
        names, slow = json.loads(sys.argv[1])
        context = multiprocessing.get_context("spawn")
        barrier = context.Barrier(4, timeout=120)
        ranks = [
            context.Process(target=train, args=(rank, barrier, names, range(*slow)))
            for rank in range(4)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        sys.exit(any(rank.exitcode for rank in ranks))
"""


@pytest.mark.parametrize(
    ("timers", "slow"),
    [(["data", "step", "sync"], [50, 120]), (["augment", "model", "exchange"], [0, 150])],
    ids=["for a stretch", "throughout, with timers of other names"],
)
def test_the_planted_straggler_is_found(script, timers, slow):
    job = script(RANKS, json.dumps([timers, slow]))
    out, err = job.communicate()
    assert job.returncode == 0, err
    start, end = map(float, out.split())

    top = otel_ml.read("data").findings().to_pylist()[0]

    assert (top["kind"], top["trial"], top["rank"]) == ("straggler", "ddp", 2)
    assert f"time/{timers[0]}" in top["evidence"]
    edges = [top["start"].timestamp(), top["end"].timestamp()]
    assert edges == pytest.approx([start, end], abs=0.25 * (end - start))
    assert top["lost_s"] == pytest.approx(0.08 * (slow[1] - slow[0]), rel=0.4)
    assert "rank 2" in run("why", "data").out
