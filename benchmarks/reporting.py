"""What reporting costs, beside trackio and stock OTel (a log record per step, over OTLP/HTTP).

A report is ten random floats, and the floor copies the dict into a deque. Each figure is the
median of five fresh processes, with the loggers taking turns. Burst: 20,000 reports with no
pause; CPU is that of all threads, closing included. Loop: 3,000 steps of 1 ms of NumPy; the stretch
is wall time over the steps' own CPU time, relative to the same loop with no logger. "All on" adds
OTLP, S3, CloudWatch and five alarms. "Draining" starts the loop as the OTLP receiver comes back
from an outage of 100,000 reports. "Longer" is all on for 35,000 steps, which takes in the second
uploads to S3 and CloudWatch.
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


def measure(logger, options, scratch, cloud):
    data, gate = scratch / "burst", scratch / "gate"
    with HttpReceiver(scratch / "received") as receiver:
        if logger == "stock_otel":
            options, data = {"url": receiver.url}, receiver.folder
        elif options:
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
            found["kept"] = run(logger, "read", data)["points"] / 20_000
        return found | run(logger, "loop", scratch / "loop", steps=3000, **options)


def main():
    subjects = {
        "floor": ("floor", {}),
        "otel_ml": ("otel_ml", {}),
        "otel_ml, all on": ("otel_ml", {"alarms": True}),
        "otel_ml, draining": ("otel_ml", {"alarms": True, "backlog": 100_000}),
        "otel_ml, longer": ("otel_ml", {"alarms": True, "steps": 35_000}),
        "trackio": ("trackio", {}),
        "stock OTel": ("stock_otel", {}),
    }
    results = collections.defaultdict(lambda: collections.defaultdict(list))
    with Aws() as cloud:
        os.environ.update(cloud.env)
        for _ in range(1 if "--quick" in sys.argv else 5):
            for label, subject in subjects.items():
                with tempfile.TemporaryDirectory() as scratch:
                    for key, value in measure(*subject, pathlib.Path(scratch), cloud).items():
                        results[label][key].append(value)
    median = {
        label: {key: statistics.median(values) for key, values in found.items()}
        for label, found in results.items()
    }
    keys = ("call_us", "cpu_us", "bytes", "kept", "stretch", "worst_ms")
    print(f"{'':20}" + "".join(f"{key:>10}" for key in keys))
    for label, row in median.items():
        print(f"{label:20}" + "".join(f"{row[k]:10.3f}" if k in row else " " * 10 for k in keys))
    for label in (label for label in median if label.startswith("otel_ml")):
        ours, peer = median[label], median["trackio"]
        shared = (key for key in ("call_us", "cpu_us", "bytes", "worst_ms") if key in ours)
        print(f"trackio / {label}:", ", ".join(f"{k} {peer[k] / ours[k]:.1f}x" for k in shared))
        if "call_us" in ours:
            print(f"{label} / floor: call_us {ours['call_us'] / median['floor']['call_us']:.1f}x")


if __name__ == "__main__":
    main()
