"""How often `why` names the layer in which a NaN or an exploding gradient was planted.

Each run trains a small transformer, MLP, convolutional or residual network under
`ctx.watch_layers(model)`, with SGD or Adam, and with or without clipping. The seed draws these, the
layer, the fault's size, and its step, which is never a multiple of 100. The faults are a NaN in a
weight, in an output or in the backward pass; a huge or a growing factor in the backward pass; and a
learning rate that is far too high. One in the backward pass is at the layer's output, at its input
or in its parameters' gradients. A run counts only if a `diverged` finding names that layer, even if
the fault did the loss no harm.

Other runs are healthy, or have a fault in the batch, in the loss or in every learning rate. It
needs the environment that `make test-frameworks` makes.
"""

import argparse
import json
import pathlib
import re
import subprocess
import sys
import tempfile

import otel_ml
from benchmarks.run_overhead import FRAMEWORKS
from support import jobs

JOB = pathlib.Path(jobs.__file__).with_name("planted_layers.py")
NAMED = re.compile(r"The first layer to go wrong was (\S+):")


def score(directory, plans, verbose):
    findings = otel_ml.read(directory).findings().to_pylist()
    right = wrong = blamed = alarms = 0
    for plan in plans:
        own = [
            one for one in findings if (one["trial"], one["kind"]) == (plan["trial"], "diverged")
        ]
        named = {name for one in own for name in NAMED.findall(one["evidence"])}
        if plan["layer"]:
            is_right = named == {plan["layer"]}
            right += is_right
            wrong += bool(named) and not is_right
        else:
            is_right = not (own if plan["fault"] == "healthy" else named)
            alarms += plan["fault"] == "healthy" and not is_right
            blamed += plan["fault"] != "healthy" and not is_right
        if verbose or not is_right:
            keys = ("trial", "shape", "layer", "step", "optimizer", "clips", "side")
            print("ok  " if is_right else "MISS", *(f"{key}={plan[key]}" for key in keys))
            print("    ", " ".join(one["evidence"] for one in own) or "No finding.")
    faulty = sum(bool(plan["layer"]) for plan in plans)
    healthy = sum(plan["fault"] == "healthy" for plan in plans)
    print(f"The planted layer was named in {right} of {faulty} runs, and another in {wrong}.")
    print(f"Healthy runs that were said to diverge: {alarms} of {healthy}.")
    others = len(plans) - faulty - healthy
    print(f"Faults of no one layer that were blamed on one: {blamed} of {others}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=20, help="with a fault in a layer")
    parser.add_argument("--others", type=int, default=12, help="with none")
    parser.add_argument("--device", default="cpu", help="such as cuda")
    parser.add_argument("--keep", type=pathlib.Path, help="a new folder for the archive")
    parser.add_argument("--verbose", action="store_true", help="print what each run gave")
    parser.add_argument("--quick", action="store_true", help="6 runs and 3 others")
    options, _ = parser.parse_known_args()
    if not FRAMEWORKS.exists():
        sys.exit("Run `make test-frameworks` first.")
    counts = (6, 3) if options.quick else (options.runs, options.others)
    with tempfile.TemporaryDirectory() as folder:
        directory = options.keep or folder
        command = [FRAMEWORKS, JOB, *map(str, (directory, options.seed, *counts, options.device))]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        score(directory, list(map(json.loads, printed.splitlines())), options.verbose)


if __name__ == "__main__":
    main()
