"""What `otel-ml run`, with everything on, adds to a PyTorch step of about 10 ms.

Each step takes a batch from a DataLoader and trains a small network with AdamW. In a second case it
also gives its loss to a SummaryWriter and prints it.

Three processes run that loop: one under `otel-ml run`, and two bare, of which the second shows the
noise. A shared machine's speed wanders by several percent within a second, so they take turns of
ten steps, in changing order. Our threads go on between turns, so they wake as often in a turn as in
a real job, with a third of the values to write. Each set of fresh processes gives the ratio of its
total wall times. It needs the environment that `make test-frameworks` makes. `--quick` runs one
set. `--full` runs twelve, which it takes to see a difference of half a percent.
"""

import itertools
import pathlib
import statistics
import subprocess
import sys
import tempfile

import psutil

import otel_ml
from support.under_run import helper_of

FRAMEWORKS = pathlib.Path(__file__).parent.parent / "build/frameworks/bin/python"
SETS = 1 if "--quick" in sys.argv else 12 if "--full" in sys.argv else 4
ROUNDS, STEPS, STEP_S = 150, 10, 0.010
WARM_UP = 30

JOB = """
import sys, time, torch
from torch.utils.tensorboard import SummaryWriter

torch.set_num_threads(1)
torch.manual_seed(0)
rows, steps, logs = map(int, sys.argv[1:])
layers = [layer for _ in range(6) for layer in (torch.nn.Linear(256, 256), torch.nn.GELU())]
model = torch.nn.Sequential(*layers)
optimizer, writer = torch.optim.AdamW(model.parameters()), SummaryWriter()
loader = torch.utils.data.DataLoader(torch.randn(steps, 1, rows, 256), batch_size=None)
step = 0
while sys.stdin.readline():
    began = time.perf_counter()
    for batch in loader:
        loss = (model(batch) - batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if logs:
            writer.add_scalar("loss", loss.item(), step := step + 1)
            print(f"step {step} loss {loss.item():.4f}", flush=True)
    print((time.perf_counter() - began) / steps, file=sys.stderr, flush=True)
"""


class Job:
    def __init__(self, folder, rows, logs, *launcher):
        self.child = subprocess.Popen(
            [*launcher, FRAMEWORKS, "job.py", str(rows), str(STEPS), str(int(logs))],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for _ in range(WARM_UP):
            self.turn()

    def turn(self):
        print(file=self.child.stdin, flush=True)
        return float(self.child.stderr.readline())

    def end(self):
        self.child.communicate()


def rows_for_step(folder):
    rows = 256
    for _ in range(3):
        job = Job(folder, rows, False)
        step_s = statistics.median(job.turn() for _ in range(WARM_UP))
        rows = max(1, round(rows * STEP_S / step_s))
        job.end()
    return rows


def one_set(folder, rows, logs):
    jobs = {
        "bare": Job(folder, rows, logs),
        "run": Job(folder, rows, logs, FRAMEWORKS, "-m", "otel_ml", "run", "--"),
        "bare again": Job(folder, rows, logs),
    }
    ours = [helper_of(jobs["run"].child.pid), psutil.Process(jobs["run"].child.pid)]
    cpu_before_s = sum(sum(one.cpu_times()[:2]) for one in ours)
    seconds = {name: [] for name in jobs}
    for order in itertools.islice(itertools.cycle(itertools.permutations(jobs)), ROUNDS):
        for name in order:
            seconds[name].append(jobs[name].turn())
    cpu_s = sum(sum(one.cpu_times()[:2]) for one in ours) - cpu_before_s
    share = cpu_s / (sum(map(sum, seconds.values())) * STEPS)
    memory = sum(one.memory_info().rss for one in ours)
    for job in jobs.values():
        job.end()
    ratios = {name: sum(own) / sum(seconds["bare"]) for name, own in seconds.items()}
    return statistics.median(seconds["bare"]), ratios["run"], ratios["bare again"], share, memory


def mean_and_spread(ratios):
    spread = f"sets from {min(ratios):.3f} to {max(ratios):.3f}"
    if len(ratios) > 1:
        spread += f", standard error {statistics.stdev(ratios) / len(ratios) ** 0.5:.4f}"
    return f"{statistics.mean(ratios):.4f}x ({spread})"


def measure(logs):
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "job.py").write_text(JOB)
        rows = rows_for_step(folder)
        results = [one_set(folder, rows, logs) for _ in range(SETS)]
        archive = otel_ml.read(pathlib.Path(folder, "otel-ml-data"))
        expected = SETS * (ROUNDS + WARM_UP) * STEPS
        assert len(archive.metrics("time/backward")) == expected and len(archive.stacks())
        assert not logs or len(archive.metrics("loss")) == expected < len(archive.logs())
    step_s, run, control, share, memory = zip(*results, strict=True)
    print(f"A bare step takes {1000 * statistics.median(step_s):.1f} ms")
    for name, ratios in {"Under run": run, "A second bare process": control}.items():
        print(f"{name}: {mean_and_spread(ratios)}")
    share, memory = statistics.median(share), statistics.median(memory)
    print(f"The helper and `run` itself: {share:.1%} of a core, {memory / 1e6:.0f} MB")


def main():
    if not FRAMEWORKS.exists():
        sys.exit("Run `make test-frameworks` first.")
    for case, logs in {"Training only": False, "Logging and printing at each step": True}.items():
        print(f"-- {case}", flush=True)
        measure(logs)


if __name__ == "__main__":
    main()
