"""What reporting costs, beside trackio, W&B (offline), MLflow (SQLite) and stock OTel.

A report is ten random floats. The floor copies the dict into a deque, and stock OTel sends a log
record per step over OTLP/HTTP. Each run is a fresh process, and the loggers take turns. Work begins
once a logger's other processes have started; the CPU time of that is `others_start_s`.

Burst: 20,000 reports with no pause. CPU is that of all threads and processes, closing included.

Loop: 3,000 steps of 1 ms of NumPy. `mean_step` is their wall time over that of the same step in a
forked process with no logger. A shared machine's speed wanders by several percent within a second,
so the two take turns on one core, of 50 steps and 10, and each turn's first step is left out of the
mean. The logger's threads and processes go on throughout: they have a sixth fewer reports than
without turns, and what they cost the other core's work is in both times. `per_cpu` first divides
each wall time by the CPU time of the steps' own work, which is steadier and hides the cost of cold
caches. `others_%` is the share of a core that the logger's other processes take.

"All on" adds OTLP, S3, CloudWatch and five alarms. "Draining" starts the loop as the OTLP receiver
comes back from an outage of 100,000 reports. "Longer" runs 35,000 steps, which takes in the second
uploads to S3 and CloudWatch. `mean_step` is a mean, and all other figures are medians.

`--quick` runs each once. `--only=WORD,WORD` runs the rows whose names have one of the words.
"""

import collections
import os
import pathlib
import statistics
import sys
import tempfile

import otel_ml
from benchmarks._subjects import run
from support.aws import Aws
from support.otlp import HttpReceiver

ALL_ON, LONGER = {"alarms": True}, {"steps": 35_000}
# The logger, its options, and how often it runs. A small difference takes many runs to see.
SUBJECTS = {
    "floor": ("floor", {}, 12),
    "otel_ml": ("otel_ml", {}, 12),
    "otel_ml, all on": ("otel_ml", ALL_ON, 12),
    "otel_ml, draining": ("otel_ml", {**ALL_ON, "backlog": 100_000}, 3),
    "otel_ml, longer": ("otel_ml", ALL_ON | LONGER, 3),
    "trackio": ("trackio", {}, 3),
    "trackio, longer": ("trackio", LONGER, 3),
    "W&B": ("wandb", {}, 3),
    "MLflow": ("mlflow", {}, 1),
    "stock OTel": ("stock_otel", {}, 3),
}
BURST_COLUMNS = ("call_us", "cpu_us", "bytes", "kept", "import_ms", "init_ms", "others_start_s")
LOOP_COLUMNS = ("mean_step", "error", "per_cpu", "worst_ms", "others_%", "others_mb")


def measure(logger, options, scratch, cloud):
    data, gate = scratch / "burst", scratch / "gate"
    with HttpReceiver(scratch / "received") as receiver:
        if logger == "stock_otel":
            options, data = {"url": receiver.url}, receiver.folder
        elif "alarms" in options:
            everywhere = [receiver.url, f"s3://{cloud.bucket}/{scratch.name}", "cloudwatch://Bench"]
            options = {**options, "send_to": everywhere}
        if "backlog" in options:
            receiver.otherwise = lambda *_: 200 if gate.exists() else (503, {"Retry-After": 1}, b"")
            return run(logger, "loop", scratch / "loop", steps=3000, gate=str(gate), **options)
        if "steps" in options:
            return run(logger, "loop", scratch / "loop", **options)
        found = run(logger, "burst", scratch / "burst", steps=20_000, **options)
        if logger == "stock_otel":
            found["kept"] = otel_ml.read(data).events().num_rows / 20_000
        elif logger != "floor":
            size = sum(path.stat().st_size for path in data.rglob("*") if path.is_file())
            found["bytes"] = size / 200_000
        if logger in ("otel_ml", "trackio"):
            found["kept"] = run(logger, "read", data)["points"] / 20_000
        return found | run(logger, "loop", scratch / "loop", steps=3000, **options)


def chosen_runs():
    """The labels in the order of their runs, each spread evenly over the whole benchmark."""
    only = [word[7:].split(",") for word in sys.argv if word.startswith("--only=")]
    runs = []
    for label, (*_, count) in SUBJECTS.items():
        if not only or any(word in label for word in only[0]):
            count = 1 if "--quick" in sys.argv else count
            runs += [((number + 0.5) / count, label) for number in range(count)]
    return [label for _, label in sorted(runs)]


def summary_of(found):
    row = {key: statistics.median(values) for key, values in found.items()}
    row["mean_step"] = statistics.fmean(steps := found["mean_step"])
    if len(steps) > 1:
        row["error"] = statistics.stdev(steps) / len(steps) ** 0.5
    return row


def show(rows):
    for columns in (BURST_COLUMNS, LOOP_COLUMNS):
        print(f"{'':18}" + "".join(f"{key:>15}" for key in columns))
        for label, row in rows.items():
            if columns[0] in row:
                cells = (f"{row[key]:15.3f}" if key in row else " " * 15 for key in columns)
                print(f"{label:18}" + "".join(cells))
    for above, below, key in (
        ("otel_ml", "floor", "call_us"),
        ("trackio", "otel_ml", "cpu_us"),
        ("trackio, longer", "otel_ml, longer", "worst_ms"),
    ):
        if above in rows and below in rows:
            print(f"{key}, {above} / {below}: {rows[above][key] / rows[below][key]:.1f}x")


def main():
    results = collections.defaultdict(lambda: collections.defaultdict(list))
    with Aws() as cloud:
        os.environ.update(cloud.env)
        for label in chosen_runs():
            logger, options, _ = SUBJECTS[label]
            with tempfile.TemporaryDirectory() as scratch:
                for key, value in measure(logger, options, pathlib.Path(scratch), cloud).items():
                    results[label][key].append(value)
    show({label: summary_of(results[label]) for label in SUBJECTS if label in results})


if __name__ == "__main__":
    main()
