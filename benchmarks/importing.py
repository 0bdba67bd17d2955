"""Import of an event file, against TensorBoard's own reader.

tensorboardX writes ten tags per step. TensorBoard's EventAccumulator, with sampling off, only loads
the file. `otel-ml import` also writes the archive; run again, it reads that and finds nothing
new. Figures are CPU time, as a ratio to TensorBoard's.
"""

import argparse
import tempfile
import time
from pathlib import Path

import tensorboardX
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from otel_ml._convert.importing.importer import Importer


def cpu_s(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def run_import(root):
    importer = Importer(root / "logs", root / "archive", None)
    importer.run()
    importer.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    steps = 2_000 if parser.parse_args().quick else 30_000
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        with tensorboardX.SummaryWriter(str(root / "logs"), max_queue=10_000) as writer:
            for step in range(steps):
                for tag in range(10):
                    writer.add_scalar(f"metric/{tag}", 1 / (step + tag + 1), step)
        theirs = cpu_s(EventAccumulator(str(root / "logs"), {"scalars": 0}).Reload)
        print(f"{10 * steps:,} values; TensorBoard takes {theirs / steps * 1e5:.1f} µs for each")
        for name in ("first import", "second import"):
            print(f"{name}: {cpu_s(lambda: run_import(root)) / theirs:.2f}× TensorBoard's load")


if __name__ == "__main__":
    main()
