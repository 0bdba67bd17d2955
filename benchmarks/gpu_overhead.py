"""What reporting, `otel-ml run` and `ctx.watch_layers` each add to a training step on a GPU.

A GPT is trained in bfloat16 with fused AdamW and clipping, on batches from a DataLoader. In the
first case the GPU waits for the host's launches, so that all of our time on the host shows. In the
others the host runs ahead, unless it reads the loss at each step.

Each subject is a process, and two are bare, of which the second shows the noise. They take turns of
twenty steps on one GPU, in changing order, and a turn ends when the GPU has done its work. Each set
of fresh processes gives the ratio of its total wall times, for whole hundreds of steps. It needs
the environment that `make test-frameworks` makes, with a CUDA build of torch.
"""

import argparse
import pathlib
import random
import statistics
import subprocess
import sys
import tempfile

import otel_ml
from benchmarks.run_overhead import FRAMEWORKS, mean_and_spread

TURN, WARM_UP = 20, 2  # Steps, and turns.
# Width, blocks, heads, rows, tokens in a row, and whether the loss is read; and the timed steps.
CASES = {
    "launches": ((256, 8, 4, 8, 128, 0), 400),
    "busy": ((1024, 3, 16, 16, 1024, 0), 300),
    "item": ((1024, 3, 16, 16, 1024, 1), 300),
    "large": ((768, 12, 12, 24, 1024, 1), 100),
}
SUBJECTS = ("bare", "bare again", "report", "run", "watch_layers", "no activations")

JOB = """
import itertools, sys, time, torch
from support.jobs.planted_layers import Transformer

torch.set_num_threads(1)
torch.manual_seed(0)
subject, (turn, width, depth, heads, rows, length, reads) = sys.argv[1], map(int, sys.argv[2:])
with torch.device("cuda"):
    model = Transformer(width, depth, heads, words=4096, length=length)
optimizer, steps = torch.optim.AdamW(model.parameters(), fused=True), itertools.count()
data = torch.randint(4096, (turn, rows, length)).pin_memory()
loader, ctx = torch.utils.data.DataLoader(data, batch_size=None), None
if subject in ("report", "watch_layers", "no activations"):
    import otel_ml

    ctx = otel_ml.init(trial=subject, strict=True)
    if subject != "report":
        ctx.watch_layers(model, activations=subject == "watch_layers")
while sys.stdin.readline():
    began = time.perf_counter()
    for batch in loader:
        tokens = batch.cuda(non_blocking=True)
        with torch.autocast("cuda", torch.bfloat16):
            scores, wanted = model(tokens).flatten(0, 1), tokens.roll(1, 1).flatten()
            loss = torch.nn.functional.cross_entropy(scores, wanted)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if ctx:
            ctx.report({"loss": loss}, step=next(steps))
        if reads:
            loss.item()
    torch.cuda.synchronize()
    print(time.perf_counter() - began, torch.cuda.max_memory_allocated(), flush=True)
"""


class Job:
    def __init__(self, folder, subject, shape):
        launcher = [FRAMEWORKS, "-m", "otel_ml", "run", "-t", "run", "--"] * (subject == "run")
        command = [*launcher, FRAMEWORKS, "job.py", subject, *map(str, (TURN, *shape))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.child = subprocess.Popen(command, cwd=folder, text=True, **pipes)

    def begin_turn(self):
        print(file=self.child.stdin, flush=True)

    def end_turn(self):
        seconds, self.peak_bytes = map(float, self.child.stdout.readline().split())
        return seconds


def one_set(shape, steps):
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "job.py").write_text(JOB)
        jobs = {name: Job(folder, name, shape) for name in random.sample(SUBJECTS, len(SUBJECTS))}
        for job in [*jobs.values()] * WARM_UP:
            job.begin_turn()
        for job in [*jobs.values()] * WARM_UP:
            job.end_turn()
        wall = dict.fromkeys(jobs, 0.0)
        for _ in range(steps // TURN):
            for name in random.sample(SUBJECTS, len(SUBJECTS)):
                jobs[name].begin_turn()
                wall[name] += jobs[name].end_turn()
        for job in jobs.values():
            job.child.stdin.close()
        assert not any(job.child.wait() for job in jobs.values())
        archive = otel_ml.read(f"{folder}/otel-ml-data")
        assert len(archive.metrics("loss")) == 3 * (steps + WARM_UP * TURN)
        assert len(archive.metrics("gpu_time/backward")) >= steps
        assert len(archive.media("layers/norms")) == 2 * (steps // 100 + 1)
    return wall, {name: job.peak_bytes for name, job in jobs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sets", type=int, default=4)
    parser.add_argument("--cases", default=",".join(CASES))
    options, _ = parser.parse_known_args()
    if not FRAMEWORKS.exists():
        sys.exit("Run `make test-frameworks` first.")
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if subprocess.run([FRAMEWORKS, "-c", probe]).returncode:
        print("Left out: it needs a GPU and a CUDA build of torch.")
        return
    for case in options.cases.split(","):
        shape, steps = CASES[case]
        walls, peaks = zip(*(one_set(shape, steps) for _ in range(options.sets)), strict=True)
        step_ms = 1000 * statistics.median(wall["bare"] for wall in walls) / steps
        print(f"-- {case}: a bare step takes {step_ms:.1f} ms and {peaks[0]['bare'] / 1e6:.0f} MB")
        for name in SUBJECTS[1:]:
            ratios = mean_and_spread([wall[name] / wall["bare"] for wall in walls])
            more_mb = max(peak[name] - peak["bare"] for peak in peaks) / 1e6
            print(f"{name}: {ratios}, {more_mb:+.0f} MB at the peak", flush=True)


if __name__ == "__main__":
    main()
