"""What `ctx.watch_layers(model)`, with its default of every 100 steps, adds to training.

The model is a small GPT: 4 blocks of width 128 with 4 heads, on batches of 12 x 64 tokens, with
AdamW and clipping, on one core. A second case, of 2 blocks of width 64 on 8 x 32 tokens, shows what
the fixed costs do to a step of a few milliseconds.

Three processes run that loop. One has an open context, watches the model and reports its loss. Two
are bare, and the second of them shows the noise. They take turns of five steps, in changing order,
for whole hundreds of steps. Each set of fresh processes starts them in another order, so that no
place in it favours one. The result is the ratio of their total wall times. Our other threads go on
between turns, so the ratio of the CPU times of the whole processes is given too. It needs the
environment that `make test-frameworks` makes. `--quick` runs 100 steps, and `--full` twelve sets.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile

import psutil

import otel_ml
from benchmarks.run_overhead import FRAMEWORKS, mean_and_spread

SETS = 12 if "--full" in sys.argv else 1
TURN, WARM_UP = 5, 10  # Steps, and turns.
# Width, blocks, heads, rows and tokens in a row; and the steps that are timed.
CASES = {"A small GPT": ((128, 4, 4, 12, 64), 400), "A tiny one": ((64, 2, 2, 8, 32), 600)}

JOB = """
import itertools, sys, time, torch
from support.jobs.planted_layers import Transformer

torch.set_num_threads(1)
torch.manual_seed(0)
watches, turn, width, depth, heads, rows, length = map(int, sys.argv[1:])
model = Transformer(width, depth, heads, words=256, length=length)
optimizer, steps = torch.optim.AdamW(model.parameters()), itertools.count()
if watches:
    import otel_ml

    ctx = otel_ml.init(capture=[], sample_interval_s=0, strict=True)
    ctx.watch_layers(model)
while sys.stdin.readline():
    began = time.perf_counter()
    for step in itertools.islice(steps, turn):
        tokens = torch.randint(256, (rows, length))
        scores, wanted = model(tokens).flatten(0, 1), tokens.roll(1, 1).flatten()
        loss = torch.nn.functional.cross_entropy(scores, wanted)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if watches:
            ctx.report({"loss": loss}, step=step)
    print(time.perf_counter() - began, loss.item().hex(), flush=True)
"""


class Job:
    def __init__(self, folder, watches, shape):
        command = [FRAMEWORKS, "-c", JOB, *map(str, (int(watches), TURN, *shape))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.child = subprocess.Popen(command, cwd=folder, text=True, **pipes)
        for _ in range(WARM_UP):
            self.turn()

    def turn(self):
        print(file=self.child.stdin, flush=True)
        seconds, self.loss = self.child.stdout.readline().split()
        return float(seconds)

    def cpu_s(self):
        return sum(psutil.Process(self.child.pid).cpu_times()[:2])


def one_set(shape, steps, names):
    with tempfile.TemporaryDirectory() as folder:
        jobs = {name: Job(folder, name == "Watched", shape) for name in names}
        cpu = {name: -job.cpu_s() for name, job in jobs.items()}
        wall = dict.fromkeys(jobs, 0.0)
        for order in itertools.islice(itertools.cycle(itertools.permutations(jobs)), steps // TURN):
            for name in order:
                wall[name] += jobs[name].turn()
        for name, job in jobs.items():
            cpu[name] += job.cpu_s()
            job.child.communicate()
        assert len({job.loss for job in jobs.values()}) == 1
        tables = otel_ml.read(f"{folder}/otel-ml-data").media("layers/norms")
        assert tables["step"].to_pylist() == list(range(0, steps + 1, 100))
    return wall, cpu


def main():
    if not FRAMEWORKS.exists():
        sys.exit("Run `make test-frameworks` first.")
    for case, (shape, steps) in CASES.items():
        steps = 100 if "--quick" in sys.argv else steps
        orders = itertools.cycle(itertools.permutations(("Bare", "Watched", "Bare again")))
        sets = [one_set(shape, steps, next(orders)) for _ in range(SETS)]
        step_ms = 1000 * statistics.median(wall["Bare"] for wall, _ in sets) / steps
        print(f"-- {case}: a bare step takes {step_ms:.1f} ms")
        for name in ("Watched", "Bare again"):
            wall, cpu = ([one[kind][name] / one[kind]["Bare"] for one in sets] for kind in (0, 1))
            print(f"{name}: {mean_and_spread(wall)}, CPU {statistics.mean(cpu):.4f}x", flush=True)


if __name__ == "__main__":
    main()
