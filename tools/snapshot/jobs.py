"""The jobs that a snapshot records. The first argument names one."""

import ctypes
import math
import pathlib
import pickle
import resource
import sys
import time

import numpy as np

import otel_ml


def rich_values():
    return {
        "weights": otel_ml.Histogram([1.0, 2.0, 2.0, math.inf]),
        "sample": otel_ml.Text("déjà vu"),
        "answers": otel_ml.Table([{"prompt": "2+2", "answer": 4}]),
        "picture": otel_ml.Image(np.arange(12, dtype=np.uint8).reshape(2, 2, 3)),
    }


def layers():
    import torch

    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in ("embed", "mix", "head")})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with otel_ml.init(params={"lr": 0.01}) as ctx:
        ctx.watch_layers(model, every=20)
        for step in range(30):
            if step == 25:
                model.mix.weight.data[0, 0] = math.nan
            loss = model.head(model.mix(model.embed(torch.ones(4, 2)))).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            ctx.report({"loss": loss}, step=step)
        print("Trained 30 steps.")


def crashed():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctx = otel_ml.init()
    for step in range(20):
        ctx.report({"loss": 1 / (step + 1)}, step=step)
        time.sleep(0.05)
    print("Loading the next shard.", file=sys.stderr)
    ctx.flush(120)
    ctypes.PyDLL(None).sleep(10)  # It holds the GIL, so the helper has the stacks dumped.
    ctypes.string_at(0)


def offline():
    store = otel_ml.Checkpoints("checkpoints", keep=1, by="acc", mode="max")
    alarm = otel_ml.Alarm("high", when='last("loss") > 2')
    with otel_ml.init(trial="offline", checkpoints=store, alarms=[alarm]) as ctx:
        for step, accuracy in enumerate([0.25, 0.75, 0.5]):
            with ctx.timer("data"), ctx.span("epoch", {"number": step}):
                ctx.report({"loss": 3 + step, **rich_values()}, step=step)
            with ctx.checkpoint(step=step, metrics={"acc": accuracy}) as folder:
                (folder / "weights.txt").write_text(f"weights of step {step}")
                (folder / "empty").mkdir()
        ctx.report({f"wide/{number}": number for number in range(130)}, step=2)  # A packed block.
        for name in ("hidden", "purged"):
            with ctx.trial(name) as trial:
                trial.report({"loss": 7})


def sharded(rank):
    options = {"rank": int(rank), "world_size": 2, "capture": False, "sample_interval_s": 0}
    with (
        otel_ml.init(trial="sharded", checkpoints="checkpoints", **options) as ctx,
        ctx.checkpoint(step=5, sharded=True) as folder,
    ):
        (folder / f"shard-{rank}.txt").write_text(f"of rank {rank}")


def pickles():
    """Wherever the open context is loaded, its folder is below the working directory."""
    with otel_ml.init(trial="sender", directory="/proc/self/cwd/sent", capture=False) as ctx:
        found = {"open": pickle.dumps(ctx)}
    found |= {"closed": pickle.dumps(ctx), "rich values": pickle.dumps(rich_values())}
    pathlib.Path("pickles.pickle").write_bytes(pickle.dumps(found))


def rejected(url):
    with otel_ml.init(directory="rejected", send_to=url, capture=False, sample_interval_s=0) as ctx:
        ctx.report({"loss": 0.5}, step=0)


def tensorboard():
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("logs/board") as board:
        for step in range(3):
            board.add_scalar("loss", 6 - step, step)
        board.add_text("sample", "imported", 2)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
