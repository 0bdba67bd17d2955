"""How fast printed bytes become lines, in CPU time: `python benchmarks/console.py`."""

import os
import time

from otel_ml._collect.console.lines import ConsoleLines

CHUNK_BYTES = 64 << 10
TOTAL_BYTES = 512 << 20
LINE = b"2026-03-01 12:00:00 INFO step=1200 loss=2.3141 lr=3.0e-04 tokens=512 grad_norm=0.91\n"
FLOODS = {
    "lines": LINE,
    "coloured lines": b"\x1b[32m" + LINE,
    "empty lines": b"\n",
    "one bar": b"\r 45%|####5     | 450/1000 [00:04<00:05, 99.1it/s]",
    "nested bars": b"\n\r 45%|####5     | 450/1000 [00:04<00:05, 99.1it/s]\x1b[A",
    "random bytes": os.urandom(CHUNK_BYTES),
}


def cpu_s(chunk: bytes, count: int) -> float:
    """As if 200 MB came each second."""
    lines, now_ns, began = ConsoleLines(lambda *line: None), time.time_ns(), time.thread_time()
    for number in range(count):
        now_ns += 5 * len(chunk)
        lines.feed(chunk, now_ns)
        if number % 600 == 0:
            lines.tick(now_ns)
    lines.close(now_ns)
    return time.thread_time() - began


if __name__ == "__main__":
    print(f"{'a line that is kept':24}{cpu_s(LINE, 10_000) / 10_000 * 1e6:6.0f} µs")
    for name, piece in FLOODS.items():
        chunk = piece * (CHUNK_BYTES // len(piece))
        seconds = cpu_s(chunk, TOTAL_BYTES // len(chunk))
        print(f"{'flood of ' + name:24}{TOTAL_BYTES / seconds / 1e6:6.0f} MB/s")
