"""Whether alarms in the job keep up with 1,000 reports a second.

A loop of 1 ms NumPy steps reports ten floats each step for 20 s, and then one spike. The delay is
the time from that report to `should_stop`; alarms are evaluated every 0.5 s, so a longer delay
means that they fell behind. CPU is that of all threads but the loop's, as a share of one core.
Each figure is the median of three runs, with the sets of alarms taking turns.
"""

import itertools
import random
import statistics
import tempfile
import time

import numpy as np

import otel_ml

SECONDS, STEP_S = 20, 0.001
CONDITIONS = (
    'mean("m{n}", 10) > 2',
    'steps_since_min("m{n}") > 1e6',
    'rate("m{n}", 5) > 100',
    'max("m{n}", 60) - min("m{n}", 60) > 200',
    "nonfinite()",
)


def alarms(count):
    others = itertools.islice(itertools.cycle(CONDITIONS), max(0, count - 1))
    quiet = [otel_ml.Alarm(f"a{i}", when.format(n=1 + i % 9)) for i, when in enumerate(others)]
    return [*quiet, otel_ml.Alarm("spike", 'last("m0") > 2', then="stop_trial")][:count]


def measure(count):
    matrix = np.ones((64, 64))
    with (
        tempfile.TemporaryDirectory() as folder,
        otel_ml.init(directory=folder, alarms=alarms(count)) as ctx,
    ):
        began, cpu_before = time.perf_counter(), time.process_time() - time.thread_time()

        def take_step(step, **more):
            while time.perf_counter() < began + (step + 1) * STEP_S:
                matrix @ matrix
            ctx.report({f"m{n}": random.random() for n in range(10)} | more, step=step)

        last = round(SECONDS / STEP_S) + random.randrange(500)
        for step in range(last):
            take_step(step)
        cpu_s = time.process_time() - time.thread_time() - cpu_before
        take_step(last, m0=3.0)
        spiked = time.perf_counter()
        for step in itertools.count(last + 1):
            if ctx.should_stop or not count or ctx.stats()["errors"]:
                break
            take_step(step)
        delay_s = time.perf_counter() - spiked
        assert not ctx.stats()["errors"], ctx.stats()
    return last / (spiked - began), cpu_s / (spiked - began), delay_s


def main():
    counts = (0, 5, 20)
    rounds = [[measure(count) for count in counts] for _ in range(3)]
    for count, runs in zip(counts, zip(*rounds, strict=True), strict=True):
        rate, cpu, delay_s = map(statistics.median, zip(*runs, strict=True))
        delay = f", stopped {delay_s:.2f} s after the spike" if count else ""
        print(f"{count:2} alarms: {rate:.0f} reports a second, {cpu:.1%} of a core{delay}")


if __name__ == "__main__":
    main()
