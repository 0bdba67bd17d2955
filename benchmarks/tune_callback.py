"""What TuneCallback costs the driver, against Tune's own CSV logger.

Both get the same results, of ten floats and the keys that Tune adds, for eight of Tune's own Trial
objects, in alternating rounds in one process on a local Ray. "In the hook" is the time for which
`on_trial_result` holds Tune's loop. "Process CPU" runs until all is on disk, and so includes our
background threads. The relay figure is the driver's CPU for the journal of an agent that samples
eight GPUs every 5 s, with and without a /metrics endpoint to feed.
"""

import pathlib
import random
import statistics
import sys
import tempfile
import time

from support import free_port, ray_cluster
from support.played_sweep import Player, result

TRIALS = 8
SERIES_PER_NODE = 8 * 11 + 10
SAMPLE_INTERVAL_S = 5


def hook_costs(folder, count, rounds):
    from ray.tune.logger import CSVLoggerCallback

    from otel_ml._record.session import live_sessions
    from otel_ml.integrations.ray import TuneCallback

    loggers = {"csv": CSVLoggerCallback(), "ours": TuneCallback(status_interval_s=0)}
    player = Player(folder, list(loggers.values()))
    for _ in range(TRIALS):
        player.tell("start", player.add(lr=0.1), "RUNNING")
    calls, cpu = {name: [] for name in loggers}, dict.fromkeys(loggers, 0.0)
    for number in range(rounds):
        work = [
            (trial, result(trial, step, **{f"m{m}": random.random() for m in range(10)}))
            for step in range(number * count // TRIALS, (number + 1) * count // TRIALS)
            for trial in player.trials
        ]
        for name, logger in loggers.items():
            began = time.process_time()
            for trial, values in work:
                start = time.perf_counter()
                logger.on_trial_result(0, player.trials, trial, values)
                calls[name].append(time.perf_counter() - start)
            for session in live_sessions() if name == "ours" else ():
                session.flush(60)
            cpu[name] += time.process_time() - began
    player.end()
    return {
        name: (statistics.median(times), statistics.fmean(times), cpu[name] / len(times))
        for name, times in calls.items()
    }


def relay_cost(folder, count, send_to):
    """CPU seconds for one node's one reading."""
    from otel_ml._api.wiring import open_session
    from otel_ml._model.records import Sample
    from otel_ml._ray.relay import Relay
    from otel_ml._record.session import Options
    from otel_ml._ship.backlog import find_journals, payloads
    from otel_ml._ship.cursor import Place

    node = open_session(Options("sweep", pathlib.Path(folder, "node")))
    about = [{"hw.id": f"GPU-{n:036}", "hw.name": "H100", "hw.type": "gpu"} for n in range(8)]
    for _ in range(count):
        values = (random.random() for _ in range(SERIES_PER_NODE))
        node.writer.sample(
            [Sample(f"s{n // 8}", value, about[n % 8]) for n, value in enumerate(values)]
        )
    node.close(600)
    files = find_journals(node.folder)[node.folder]
    batches = [payload for file in files for payload, _ in payloads(file, Place(), 1, print)]
    session = open_session(Options("sweep", pathlib.Path(folder, "driver"), send_to))
    relay, began = Relay(session), time.thread_time()
    for payload in batches:
        relay.receive("logs", payload)
    spent = time.thread_time() - began
    relay.close()
    session.close()
    return spent / count


def main():
    count, rounds = (400, 3) if "--quick" in sys.argv else (4000, 10)
    with tempfile.TemporaryDirectory() as folder:
        with ray_cluster.Driver(folder, cpus=1) as driver:
            costs = driver.call(hook_costs, folder, count, rounds)
        for at, what in enumerate(["In the hook, median", "In the hook, mean", "Process CPU"]):
            ours, csv = costs["ours"][at], costs["csv"][at]
            print(f"{what}: {ours / csv:.2f}x CSV logger ({ours * 1e6:.0f} µs, {csv * 1e6:.0f} µs)")
        endpoint = [f"prometheus://127.0.0.1:{free_port()}"]
        for what, send_to in (("to disk", []), ("and to /metrics", endpoint)):
            share = 100 * relay_cost(folder, count // 4, send_to) / SAMPLE_INTERVAL_S
            print(f"Relaying 100 nodes {what}: {share:.2%} of one of the driver's cores")


if __name__ == "__main__":
    main()
