"""Everything at once, while ranks, helpers and servers are killed. Run by `make soak-together`.

    torchrun under `otel-ml run` -> the Collector -> Prometheus
                                                  -> SeaweedFS <- `compact`, `watch` and `ui`

SOAK_MINUTES is the length of the killing, and SOAK_SEED repeats an earlier one.
"""

import collections
import contextlib
import json
import math
import os
import pathlib
import random
import subprocess
import sys
import time
from datetime import datetime

import pytest

import otel_ml
from support import ROOT, cli, free_port, need, wait_for
from support.frameworks import JOBS
from support.seaweed import Seaweed
from support.soak import ledger
from support.soak.family import Family
from support.soak.killer import Killer
from support.soak.visitor import Visitor
from support.stack import PREFIX, Collector, Prometheus

LENGTH_S = 60 * float(os.environ.get("SOAK_MINUTES") or 20)
SERVERS = ["collector", "prometheus", "s3"]
# A process must live to show its memory, so the helpers are spared at first, and the ranks a while.
# "helper" is the one that watches, and "shipper" the one that sends.
ACTS = [
    [*SERVERS, "rank", "rank"],
    SERVERS,
    [*SERVERS, "rank", "rank", "helper", "shipper", "shipper"],
]
# As docs/reference/reliability.md has them.
FLAT_MB, COMPACT_MB = 4, 500
PAGE_MB, PAGE_BYTES_PER_VALUE = 20, 300
RULES = """
[[alarm]]
name = "down"
when = "failed() or lost()"

[[alarm]]
name = "diverged"
when = 'nonfinite() or max("loss", 30) > 1000'
"""


@pytest.mark.soak
@pytest.mark.timeout(LENGTH_S + 1800)
def test_all_together(tmp_path, monkeypatch, capsys):
    seed = int(os.environ.get("SOAK_SEED") or random.randrange(10**6))
    with capsys.disabled(), contextlib.ExitStack() as running:
        print(f"\nSOAK_SEED={seed} SOAK_MINUTES={LENGTH_S / 60:g}, in {tmp_path}", flush=True)
        soak = Soak(running, tmp_path, monkeypatch)
        soak.run(seed)
        faults = [
            *soak.check_prometheus(),
            *soak.check_steps(),
            *soak.check_attempts(),
            *soak.check_compaction(),
            *soak.check_watch(),
            *soak.check_page(),
            *soak.check_memory(),
            *soak.check_commands(),
        ]
    assert not faults, "\n".join(faults)


def say(title, figures):
    print(f"{title:<12}{figures}", flush=True)


class Soak:
    """Each `check_` prints its figures, and yields what is wrong."""

    def __init__(self, running, folder, monkeypatch):
        self.python = need(ROOT / "build/frameworks/bin/python", "run `make soak-together`")
        self.family = running.enter_context(Family())
        self.store = running.enter_context(Seaweed())
        settings = {
            **self.store.env,
            "TMPDIR": str(folder),  # A killed helper leaves its folder behind.
            "XDG_STATE_HOME": str(folder / "state"),
            "OTEL_ML_COMPACT_INTERVAL_S": "30",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        self.collector = running.enter_context(
            Collector(
                folder,
                s3=self.store.url,
                OTELCOL_CLOUDWATCH="off",
                OTELCOL_S3_PATH_STYLE="true",
                OTELCOL_S3_INTERVAL="5s",
            )
        )
        self.prometheus = running.enter_context(Prometheus(folder, self.collector.metrics_address))
        self.uri, self.monkeypatch = self.collector.archive_uri, monkeypatch
        self.commands = {}

    def start(self, name, *arguments):
        """A command of ours, with its output in NAME.out and NAME.err."""
        with open(f"{name}.out", "w") as out, open(f"{name}.err", "w") as err:
            self.commands[name] = subprocess.Popen(
                [sys.executable, "-m", "otel_ml", name, *map(str, arguments)],
                env={**os.environ, "OTEL_ML_CACHE_DIR": os.path.abspath(f"cache-of-{name}")},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )

    def read(self):
        """S3 and nothing else: no journal, and no cache of an earlier reading."""
        self.monkeypatch.setenv("OTEL_ML_CACHE_DIR", os.path.abspath(f"cache-{time.time_ns()}"))
        return otel_ml.read(self.uri)

    def run(self, seed):
        servers = {"collector": self.collector, "prometheus": self.prometheus}
        self.killer = killer = Killer(seed, self.family, servers | {"s3": self.store.server})
        torchrun = [self.python, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        torchrun += ["--max-restarts=100000", JOBS / "resuming_job.py"]
        names = ["-e", "soak", "-t", "ddp"]
        self.start("run", *names, "--send-to", self.collector.http_url, "--", *torchrun)
        killer.wait_for_steps()
        wait_for(lambda: self.store.keys(PREFIX) and ledger.read_back(self.read()), 300, pause_s=2)

        pathlib.Path("rules.toml").write_text(RULES)
        self.start("watch", self.uri, "--rules", "rules.toml", "--json")
        self.start("compact", self.uri, "--follow")
        self.start("ui", self.uri, "--port", port := free_port())
        wait_for(lambda: all(map(text_of, ["watch.err", "compact.out", "ui.out"])), 300)
        self.visitor = Visitor(f"http://127.0.0.1:{port}", "soak", "ddp")

        self.acts = []  # When each began and ended.
        with self.visitor:
            for victims in ACTS:
                killer.wait_for_steps()
                began = time.time()
                killer.rage(victims, LENGTH_S / len(ACTS))
                self.acts.append((began, time.time()))
            killer.wait_for_servers()
            killer.wait_for_steps()
            pathlib.Path("stop").touch()
            self.commands["run"].wait(300)
        counts = collections.Counter(kill.victim for kill in killer.kills)
        minutes = (self.acts[-1][1] - self.acts[0][0]) / 60
        say("Kills", f"{dict(sorted(counts.items()))} in {minutes:.1f} minutes")

    def check_prometheus(self):
        for one in ledger.ledgers()[-2:]:
            *_, last = one.entries().values()
            series = f'otel_ml_metric{{trial="ddp", name="loss", rank="{one.rank}"}}'
            query = f"last_over_time({series}[5m]) == {last.value!r}"
            if not eventually(lambda: self.prometheus.query(query), 30):  # noqa: B023
                yield f"Prometheus lacks the last loss of rank {one.rank}."
        query = 'sum(count_over_time(otel_ml_step{trial="ddp"}[1d]))'
        say("Prometheus", f"{self.prometheus.wait_for(query)[0][1]:.0f} samples of the step")

    def check_steps(self):
        wait_for(lambda: not any(map(self.family.living, ["helper", "shipper"])), 300, pause_s=1)
        self.collector.drain()
        unaided = self.read()
        self.unaided_attempts = unaided.attempts().to_pylist()
        before = sum(map(len, ledger.read_back(unaided).values()))
        synced = cli("sync", "otel-ml-data", "--send-to", self.collector.http_url).stdout
        self.collector.drain()

        self.archive = self.read()
        found, ledgers = ledger.read_back(self.archive), ledger.ledgers()
        total, killed_at = sum(map(len, found.values())), {k.pid: k.time for k in self.killer.kills}
        results = [
            ledger.compare(
                one,
                found.pop(one.pid, []),
                killed_at=killed_at.get(one.pid),
                has_finished=one.restart == ledgers[-1].restart,
            )
            for one in ledgers
        ]
        lost, lost_s = sum(one.lost for one in results), max(one.lost_s for one in results)
        say("Steps", f"{total} read back from S3, of {ledgers[-1].restart + 1} starts of 2 ranks")
        say("", f"{lost} lost to kills, at most {1000 * lost_s:.0f} ms before the end")
        say("", f"{total - before} needed `otel-ml sync`, which {synced.split(': ')[-1].strip()}")
        yield from (fault for one in results for fault in one.faults)
        yield from (f"S3 has steps of process {pid}, which logged none." for pid in found)
        yield from self.archive.problems
        for row in self.archive.events("otel_ml.health").to_pylist():
            if dropped := json.loads(row["body"])["dropped"]:
                yield f"Writer {row['writer']} dropped {dropped}."

    def check_attempts(self):
        rows = {row["pid"]: row for row in self.archive.attempts().to_pylist()}
        trained = [one for one in ledger.ledgers() if one.has_steps]
        numbers = sorted({(one.restart, rows[one.pid]["attempt"]) for one in trained})
        starts, attempts = zip(*numbers, strict=True)
        if len(set(starts)) < len(starts) or list(attempts) != sorted(set(attempts)):
            yield f"The starts and their attempts do not match: {numbers}."
        helper_died = min(k.time for k in self.killer.kills if k.victim == "helper")
        for kill in self.killer.kills:
            was_seen = kill.pid in {one.pid for one in trained} and kill.time < helper_died - 5
            if was_seen and "SIGKILL" not in (rows[kill.pid]["error"] or ""):
                yield f"The helper did not record a kill: {rows[kill.pid]}."
        for row in rows.values():
            if row["status"] == "lost" and row["last_seen"].timestamp() < helper_died - 30:
                yield f"The helper saw this rank end, but it is lost: {row}."
        trials = [(row["trial"], row["status"]) for row in self.archive.trials().to_pylist()]
        if trials != [("ddp", "finished")]:
            yield f"The trials are {trials}."
        steps = self.archive.curves("loss")["step"].to_pylist()
        if len(steps) != len(set(steps)) or steps[-1] != max(trained[-1].entries()):
            yield "The curve repeats a step, or does not end at the last."

    def check_compaction(self):
        local = len([*pathlib.Path("otel-ml-data").glob("*/columns/metrics/*.parquet")])
        remote = sum("/columns/metrics/" in key for key in self.store.keys(PREFIX))
        rounds = len(text_of("compact.out").splitlines())
        say("Compaction", f"{local} parts in the folder, {remote} on S3 after {rounds} rounds")
        if not (local and remote and rounds > 1):
            yield "Compaction did not go on."
        if ledger.read_back(otel_ml.read("otel-ml-data")) != ledger.read_back(self.archive):
            yield "The folder and S3 have different steps."

    def check_watch(self):
        """It must tell of each kill whose failure got to S3 with no `sync`, and of nothing else."""
        attempt_of = {row["pid"]: row["attempt"] for row in self.unaided_attempts}
        failed = {row["attempt"] for row in self.unaided_attempts if row["status"] == "failed"}
        trained = {one.pid for one in ledger.ledgers() if one.has_steps}
        kills = [kill for kill in self.killer.kills if kill.pid in trained]
        known = [kill for kill in kills if attempt_of.get(kill.pid) in failed]

        def untold():
            periods = alarm_periods("down")
            # A rank's peer may be the one to fail, a moment later. An alarm that flaps stays on.
            return [k for k in known if not any(on - 10 <= k.time <= off for on, off in periods)]

        eventually(lambda: not untold(), 180)
        told, firings = len(known) - len(untold()), len(alarm_periods("down"))
        say("watch", f"told of {told} of {len(kills)} kills of training ranks in {firings} firings")
        yield from (f"`watch` did not tell of {kill}." for kill in untold())
        if not known:
            yield "No failure got to S3."
        unclaimed = [kill for kill in self.killer.kills if kill.victim == "rank"]
        for on, _ in alarm_periods("down"):
            if causes := [kill for kill in unclaimed if 0 <= on - kill.time <= 60]:
                unclaimed.remove(causes[-1])
            else:
                yield f"`watch` fired at {on}, with no new kill of a rank."
        if alarm_periods("diverged"):
            yield "`watch` said that the job diverged."

    def check_page(self):
        visitor, last_step = self.visitor, max(ledger.ledgers()[-1].entries())

        def shows_the_end():
            [trial] = visitor.ask("overview")["trials"]
            lines = visitor.ask("chart", kind="metric", name="loss")
            drawn = max(sum(line["steps"]) for line in lines)
            return (trial["status"], trial["step"], drawn) == ("finished", last_step, last_step)

        if not eventually(shows_the_end, 180):
            yield "The page does not show the end of the trial."
        visitor.look_at_everything()
        total, views = visitor.answers.total(), len(visitor.answers)
        say("Page", f"{total} answers of {views} kinds, and {visitor.unavailable} that S3 is down")
        yield from visitor.faults

    def check_memory(self):
        """Each is judged over the time in which it was spared, less the first quarter."""
        (start, _), (calm, calm_end), (_, end) = self.acts
        periods = {"rank": (calm, calm_end), "helper": (start, calm_end)}
        periods["shipper"] = periods["helper"]
        self.family.save("memory.csv")
        allowed_mb = {"ui": PAGE_MB + PAGE_BYTES_PER_VALUE * self.archive.metrics().num_rows / 1e6}
        for role in ("rank", "helper", "shipper", "run", "torchrun", "watch", "ui"):
            since, until = periods.get(role, (start, end))
            since += (until - since) / 4
            found = [sizes for one, *sizes in self.family.memory(since, until) if one == role]
            if not found:
                yield f"No {role} lived long enough to be measured."
            for early, late in found:
                figures = f"{role}: {early:.1f} MB, then {late:.1f} MB"
                say("Memory", f"{figures}, over {(until - since) / 60:.1f} minutes")
                if late - early > allowed_mb.get(role, FLAT_MB):
                    yield f"Memory grew. {figures}. See memory.csv."
        say("Memory", f"compact: at most {(peak := self.family.peak('compact')):.1f} MB")
        if peak > COMPACT_MB:
            yield f"`compact` took {peak:.0f} MB."

    def check_commands(self):
        for name, process in self.commands.items():
            if name != "run":
                if process.poll() is not None:
                    yield f"`{name}` ended by itself."
                process.terminate()
                process.wait(120)
                if "Traceback" in text_of(f"{name}.err"):
                    yield f"`{name}` printed: {text_of(f'{name}.err')[-3000:]}"
        if code := self.commands["run"].returncode:
            yield f"`run` ended with {code}: {text_of('run.err')[-3000:]}"


def text_of(name):
    return pathlib.Path(name).read_text()


def eventually(condition, timeout_s):
    deadline = time.monotonic() + timeout_s
    return wait_for(lambda: condition() or time.monotonic() > deadline, math.inf, 2) and condition()


def alarm_periods(name):
    """From each firing that `watch` has printed until it cleared."""
    periods = []
    for line in text_of("watch.out").split("\n")[:-1]:
        if (row := json.loads(line))["alarm"] == name:
            at = datetime.fromisoformat(row["time"].replace("Z", "+00:00")).timestamp()
            if row["state"] == "firing":
                periods.append([at, math.inf])
            elif row["state"] == "cleared":
                periods[-1][1] = at
    return periods
