"""The loggers under test, and the jobs that a fresh process runs on one of them.

This file also runs in the peers' environment, so it imports only what each logger needs.
"""

import collections
import contextlib
import importlib
import itertools
import json
import multiprocessing
import os
import pathlib
import random
import statistics
import subprocess
import sys
import time

import psutil

PEER_PYTHON = pathlib.Path(__file__).parents[1] / "build/peers/bin/python"
PEERS = ("trackio", "wandb", "mlflow")
TURN, BARE_TURN = 50, 10  # Steps.
NAMES = [f"train/m{number}" for number in range(10)]
RULES = (
    "nonfinite()",
    'max("train/m0", 60) > 10',
    'last("train/m1") > 10',
    'mean("train/m2", 30) > 10 and rate("train/m3", 30) > 10',
    "silent_s() > 600",
)


def run(logger, job, folder, **arguments):
    """Run a job in a fresh process, and return what it measured."""
    python = PEER_PYTHON if logger in PEERS else sys.executable
    env = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "OTEL_ML_CACHE_DIR": f"{folder}-cache"}
    env["TRACKIO_DIR"] = str(folder)
    command = [python, "-I", __file__, json.dumps([logger, job, str(folder), arguments])]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{logger} failed in {job}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


# Each logger returns its `report(values, step=)` and its `close()`.


def floor(folder):
    queue = collections.deque()
    return lambda values, step: queue.append((time.time_ns(), step, values.copy())), queue.clear


def otel_ml(folder, send_to=(), alarms=False):
    import otel_ml

    rules = [otel_ml.Alarm(f"a{n}", when=when) for n, when in enumerate(RULES)] if alarms else None
    ctx = otel_ml.init("bench", "t", directory=folder, send_to=send_to, alarms=rules)
    # Through a function, like the others.
    return lambda values, step: ctx.report(values, step=step), ctx.close


def trackio(folder):
    import trackio

    trackio.init(project="bench", name="t")
    return lambda values, step: trackio.log(values, step=step), trackio.finish


def wandb(folder):
    import wandb

    os.makedirs(folder)
    run = wandb.init(project="bench", mode="offline", dir=folder)

    def close():
        run.finish()
        wandb.teardown()

    return lambda values, step: run.log(values, step=step, commit=True), close


def mlflow(folder):
    """In its quickest mode: off the thread, with a second's reports in each write."""
    os.environ["MLFLOW_ASYNC_LOGGING_BUFFERING_SECONDS"] = "1"
    import mlflow

    os.makedirs(folder)
    os.chdir(folder)
    mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
    mlflow.start_run()

    def close():
        mlflow.flush_async_logging()
        mlflow.end_run()

    return lambda values, step: mlflow.log_metrics(values, step=step, synchronous=False), close


def stock_otel(folder, url):
    from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
    from opentelemetry.sdk.logs import LoggerProvider
    from opentelemetry.sdk.logs.export import BatchLogRecordProcessor

    provider = LoggerProvider()
    provider.add_log_record_processor(BatchLogRecordProcessor(OTLPLogExporter(f"{url}/v1/logs")))
    emit = provider.get_logger("bench").emit
    return lambda values, step: emit(attributes={"step": step, **values}), provider.shutdown


def reports():
    chance = random.Random(0)
    # Made beforehand, and more of them than a compressor can look back over.
    rows = [{name: chance.random() for name in NAMES} for _ in range(2000)]
    return enumerate(itertools.cycle(rows))


class OtherProcesses:
    """Those that the logger started. Our helper is no child: it has our id as an argument."""

    def __init__(self):
        me, own = psutil.Process(), [one.pid for one in multiprocessing.active_children()]
        self._tops = [one for one in me.children() if one.pid not in own]
        for one in psutil.process_iter(["cmdline"]):
            words = one.info["cmdline"] or []
            if str(me.pid) in words and any("otel_ml._helper" in word for word in words):
                self._tops.append(one)

    def _ask_each(self, ask):
        total = 0
        for top in self._tops:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(map(ask, [top, *top.children(recursive=True)]))
        return total

    def cpu_s(self):
        """With that of the children which have ended."""
        return self._ask_each(lambda one: sum(one.cpu_times()[:4])) + sum(os.times()[2:4])

    def memory_mb(self):
        return self._ask_each(lambda one: one.memory_info().rss) / 1e6

    def wait_until_started(self):
        """Returns the CPU time that starting took them."""
        before, now = -1, self.cpu_s()
        while now - before > 0.025:
            time.sleep(0.5)
            before, now = now, self.cpu_s()
        return now


def burst(logger, folder, steps, **options):
    workload, took = itertools.islice(reports(), steps), []
    began = time.perf_counter()
    if logger.__name__ in ("otel_ml", *PEERS):
        importlib.import_module(logger.__name__)
    imported = time.perf_counter()
    report, close = logger(folder, **options)
    opened = time.perf_counter()
    others = OtherProcesses()
    others_start_s = others.wait_until_started()
    cpu = time.process_time()
    for step, values in workload:
        start = time.perf_counter_ns()
        report(values, step=step)
        took.append(time.perf_counter_ns() - start)
    close()
    cpu_s = time.process_time() - cpu + others.cpu_s() - others_start_s
    return {
        "call_us": statistics.median(took) / 1e3,
        "cpu_us": cpu_s * 1e6 / steps,
        "import_ms": (imported - began) * 1e3,
        "init_ms": (opened - imported) * 1e3,
        "others_start_s": others_start_s,
    }


def loop(logger, folder, steps, backlog=0, gate=None, **options):
    import numpy

    left, right = numpy.ones((2, 64, 64))
    workload = reports()

    def train(count, products, report):
        """The wall time of each step, and the CPU time of all their products."""
        wall, work = [], 0
        for step, values in itertools.islice(workload, count):
            start, cpu = time.perf_counter(), time.thread_time()
            for _ in range(products):
                left @ right  # Releases the GIL, as a framework's kernels do.
            work += time.thread_time() - cpu
            report(values, step=step)
            wall.append(time.perf_counter() - start)
        return wall, work

    def nothing(values, step):
        pass

    products = round(100 * 1e-3 / statistics.median(train(100, 100, nothing)[0]))
    core = {min(os.sched_getaffinity(0))}
    ours, theirs = multiprocessing.Pipe()

    def bare_twin():
        os.sched_setaffinity(0, core)
        while theirs.recv():
            train(1, products, nothing)  # The first step of a turn finds the caches cold.
            theirs.send(train(BARE_TURN, products, nothing))

    multiprocessing.get_context("fork").Process(target=bare_twin, daemon=True).start()
    report, close = logger(folder, **options)
    others = OtherProcesses()
    others_start_s = others.wait_until_started()
    if backlog:
        for step, values in itertools.islice(workload, backlog):
            report(values, step=step)
            time.sleep(0.02 if step % 1000 == 0 else 0)
        time.sleep(1)
        pathlib.Path(gate).touch()
    os.sched_setaffinity(0, core)  # Of this thread alone: the logger's may use any core.
    firsts, turns, bare_turns, began = [], [], [], time.perf_counter()
    for _ in range(steps // TURN):
        firsts += train(1, products, report)[0]
        turns.append(train(TURN - 1, products, report))
        ours.send(True)
        bare_turns.append(ours.recv())
    others_share = (others.cpu_s() - others_start_s) / (time.perf_counter() - began)
    others_mb = others.memory_mb()
    ours.send(False)
    close()
    (wall, work), (bare, bare_work) = map(joined, (turns, bare_turns))
    return {
        "mean_step": statistics.fmean(wall) / statistics.fmean(bare),
        "per_cpu": (sum(wall) / work) / (sum(bare) / bare_work),
        "worst_ms": max(firsts + wall) * 1e3,
        "others_%": 100 * others_share,
        "others_mb": others_mb,
    }


def joined(turns):
    return [step for wall, _ in turns for step in wall], sum(work for _, work in turns)


def read(logger, folder):
    def once():
        start = time.perf_counter()
        if logger is trackio:
            from trackio.sqlite_storage import SQLiteStorage

            rows = SQLiteStorage.get_metric_values("bench", "t", NAMES[0])
            points = [(row["step"], row["value"]) for row in rows]
        else:
            import otel_ml

            table = otel_ml.read(folder).metrics(NAMES[0])
            points = list(zip(table["step"].to_pylist(), table["value"].to_pylist(), strict=True))
        return time.perf_counter() - start, len(points)

    (first_s, points), (again_s, _) = once(), once()
    return {"first_s": first_s, "again_s": again_s, "points": points}


if __name__ == "__main__":
    logger, job, folder, arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[job](globals()[logger], folder, **arguments)))
