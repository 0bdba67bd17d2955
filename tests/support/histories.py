"""Random lives of one trial, written as real journals, with what truly happened."""

import random
from dataclasses import dataclass, field

import numpy as np

from otel_ml._model import life_cycle
from support.simulation_archive import Process

SKEW_S = 120


@dataclass
class Truth:
    attempts: int = 0
    ranks: int = 0
    status: str = ""
    step: int | None = None
    lr: float | None = None
    loss: dict[int, float] = field(default_factory=dict)  # The curve, by step.
    is_provable: bool = True  # Whether the records show the order of the starts.
    last_s: float = 0  # What the clock that is furthest ahead reads at the end.
    told: list[str] = field(default_factory=list)  # For whoever reads a failure.


def write(directory, seed):
    story = _Story(directory, random.Random(seed))
    story.write_import() if seed % 5 == 0 else story.write_job()
    return story.truth


class _Story:
    def __init__(self, directory, rng):
        self.directory, self.rng, self.truth = directory, rng, Truth()
        skew_s = rng.choice([0, SKEW_S])
        self.skews = {f"node-{n}": rng.uniform(-skew_s, skew_s) for n in range(4)}
        self.now, self.last_run = 0.0, None
        self.shares_disk = rng.random() < 0.5
        self.world_size = rng.randint(1, 3)
        self.under_torchrun = self.world_size > 1 and rng.random() < 0.7
        self.restarts = [0] * self.world_size  # Each agent counts its own.
        self.truth.told.append(f"clocks {self.skews}, one disk: {self.shares_disk}")

    def write_job(self):
        rng, count = self.rng, self.rng.randint(1, 4)
        hosts = rng.sample(sorted(self.skews), self.world_size)
        for number in range(1, count + 1):
            if not self.under_torchrun:
                hosts = rng.sample(sorted(self.skews), self.world_size)
            endings = ["finished", "stopped", "failed", "running"] if number == count else []
            self.train(hosts, rng.choice(endings or ["failed", "failed", "stopped"]))
            while self.truth.status != "running" and rng.random() < 0.35:
                rng.choice([self.evaluate, self.leave_note])(rng.choice(sorted(self.skews)))

    def write_import(self):
        """Each `import --follow` of a log that has grown goes on with the same run."""
        process, rounds = self.process("node-0"), self.rng.randint(1, 3)
        info = {"params": {"lr": 0.1}, "source": {"format": "jsonl"}}
        process.start("t", 0, **info)
        self.truth.attempts, self.truth.ranks, self.truth.lr = 1, 1, 0.1
        for number in range(rounds):
            if number:
                process.event(life_cycle.TRIAL_START, 0, info | {"reopened": True})
            steps = np.arange(number * 20, number * 20 + 20)
            self.report(process, steps, steps + 0.5, rank=0)
            self.now = steps[-1] + 1
            self.truth.status = "running"
            if number < rounds - 1 or self.rng.random() < 0.5:
                process.end(self.now)
                self.truth.status = "finished"
        self.truth.told.append(f"imported {rounds} times")
        self.close(process)

    def train(self, hosts, ending):
        rng, truth = self.rng, self.truth
        resumes = truth.step is not None and rng.random() < 0.75
        first = truth.step - rng.randint(-1, 9) if resumes else 0
        steps = np.arange(first, first + rng.randint(20, 60))
        if truth.attempts and not self.shares_disk and any(self.skews.values()):
            # Steps show the order only of an attempt that resumes from the one before.
            truth.is_provable &= resumes and truth.attempts == 1
        truth.attempts, truth.ranks, truth.status = truth.attempts + 1, len(hosts), ending
        truth.lr = rng.choice([0.1, 0.01])
        truth.loss = {step: value for step, value in truth.loss.items() if step < first}
        began, culprit = self.pause(), rng.randrange(len(hosts))
        if truth.attempts == 1:
            self.first_s = began + 1 + min(self.skews[host] for host in hosts)
        for rank, host in enumerate(hosts):
            launch = f"job/{self.restarts[rank]}/0" if self.under_torchrun else None
            info = {"params": {"lr": truth.lr}, "world_size": len(hosts), "launch": launch}
            process = self.start(host, began + rng.random(), rank, **info)
            self.report(process, steps, began + 2.0 + np.arange(len(steps)), rank)
            self.now = began + 2 + len(steps)
            if ending == "failed":
                process.end(
                    self.now, "failed", "OOM" if rank == culprit else "Connection closed by peer"
                )
            elif ending != "running":
                process.end(self.now, ending)
            self.close(process)
        self.restarts[culprit] += 1
        truth.told.append(f"{began:.0f} s: steps {steps[0]}-{steps[-1]} on {hosts}, {ending}")

    def evaluate(self, host):
        said = self.rng.choice([{}, {"purpose": "evaluation"}])
        process = self.start(host, began := self.pause(), 0, **said)
        step = self.rng.choice([0, self.truth.step])
        process.series("test_loss", [step], np.array([began + 1]), [self.rng.random()])
        self.finish_aside(process, f"{began:.0f} s: an evaluation on {host} at step {step}, {said}")

    def leave_note(self, host):
        process = self.start(host, began := self.pause(), 0, params={"note": "see the log"})
        # If its clock puts it before all training, it looks like a first try that did nothing.
        self.truth.is_provable &= self.shares_disk or began + self.skews[host] > self.first_s
        self.finish_aside(process, f"{began:.0f} s: a note on {host}")

    def finish_aside(self, process, told):
        self.now += 2
        process.end(self.now)
        self.close(process)
        self.truth.told.append(told)

    def pause(self):
        self.now += self.rng.uniform(3, 40)
        return self.now

    def process(self, host):
        return Process(self.directory, "exp", host, self.skews[host])

    def start(self, host, at, rank, **info):
        process = self.process(host)
        follows = self.last_run if self.shares_disk and rank == 0 else None
        process.start("t", at, rank, follows=follows, **info)
        if rank == 0:
            self.last_run = process.subject.run
        return process

    def report(self, process, steps, times, rank):
        values = [self.rng.random() for _ in steps]
        for at in range(0, len(steps), 10):
            part = slice(at, at + 10)
            process.series("loss", steps[part], times[part], values[part])
            process.event(life_cycle.TRIAL_HEARTBEAT, times[part][-1], {})
        if rank == 0:
            self.truth.loss |= dict(zip(steps.tolist(), values, strict=True))
            self.truth.step = int(steps[-1])

    def close(self, process):
        self.truth.last_s = self.now + max(self.skews.values())
        process.close()
