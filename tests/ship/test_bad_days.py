"""A real job against a server that fails in every way at random, and then `sync`.

The seed fixes the job's actions and the server's answers. Threads and signals add chance of
their own, so a failure may take a few runs of its seed to come back.
"""

import contextlib
import random
import re
import signal
import threading
import time
import traceback

import pytest

import otel_ml
from otel_ml._model.records import Block
from otel_ml._record import journal, quota
from otel_ml._record.session import Session
from otel_ml._ship import backoff
from otel_ml._ship.destination import Batch
from support import terminal, wait_for
from support.accounts import last_health, points, report, values_dropped

HERE = "otel-ml-data"
TIMEOUT_S = 0.5
FAULTS = [413, 429, 500, 503, "reset", "lost", "trickle", "slow", "hang", "wait"]


class Weather:
    """The server's answers. `refused` has the points of each batch that it may have cost."""

    def __init__(self, chance):
        self.chance, self.refused, self.is_down = chance, set(), False
        self.change()

    def change(self):
        chance = self.chance
        self.faults, self.rate = chance.sample(FAULTS, chance.randint(1, 5)), chance.random() / 2
        self.limit = chance.choice([50_000, 256 << 10, 1 << 30])
        self.is_down = chance.random() < 0.15

    def __call__(self, kind, body):
        answer = 200
        if self.is_down:
            answer = "reset"
        elif len(body) > self.limit:
            answer = 413
        elif self.chance.random() < self.rate:
            answer = self.chance.choice(self.faults)
        if answer in (413, 500) and kind == "logs":
            blocks = (one for one in Batch(kind, body).records() if isinstance(one, Block))
            self.refused.update((p.name, p.step) for block in blocks for p in block.points())
        if answer == "slow":  # Kept, and answered on either side of the timeout.
            time.sleep(self.chance.uniform(0, 1.5 * TIMEOUT_S))
            return 200
        return (429, {"Retry-After": "1"}, b"") if answer == "wait" else answer


@contextlib.contextmanager
def ctrl_c_in(method, after_s):
    """A real signal, which counts only if it finds the main thread inside `method`."""
    landed = []

    def handle(number, frame):
        stack = [one.f_code for one, _ in traceback.walk_stack(frame)]
        # Python itself swallows what a finalizer raises.
        in_finalizer = any(
            code.co_name == "__del__" or "weakref" in code.co_filename for code in stack
        )
        if method.__code__ in stack and not in_finalizer:
            landed.append(True)
            raise KeyboardInterrupt

    before, main = signal.signal(signal.SIGINT, handle), threading.main_thread().ident
    timer = threading.Timer(after_s, signal.pthread_kill, (main, signal.SIGINT))
    timer.start()
    try:
        yield landed
        assert not landed, "the KeyboardInterrupt was swallowed"
    except KeyboardInterrupt:
        pass
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGINT, before)


@pytest.fixture
def journal_bytes(monkeypatch):
    """The size of all that is written, as it is sent. Deleted segments cannot be measured later."""
    sizes, append = [], journal.Journal.append

    def measured(self, kind, frames, tally):
        sizes.append(len(frames))
        append(self, kind, frames, tally)

    monkeypatch.setattr(journal.Journal, "append", measured)
    return lambda: sum(sizes)


def run_job(chance, weather, receiver):
    """Returns the closed context, and whether Ctrl-C came while it was closing."""
    ctx = otel_ml.init(
        "e",
        "t",
        send_to=receiver.url,
        max_disk_mb=chance.choice([0.1, 0.3, 1000]),
        close_timeout_s=chance.choice([0, 0.3, 2]),
        sample_interval_s=0,
    )
    step = 0
    for _ in range(chance.randint(10, 25)):
        count = chance.choice([1, 30, 200, 1000])
        with ctx.span("epoch"):
            report(ctx, range(step, step := step + count))
        action = chance.choice(["flush", "flush", "short flush", "ctrl-c", "weather", "rest"])
        if action == "flush" and ctx.flush(1):
            stats = ctx.stats()
            if not stats["destinations"][receiver.url]["rejected"]:
                assert len(points(receiver.folder)) + values_dropped(stats) == 10 * step
        elif action == "short flush":
            ctx.flush(chance.choice([0, 0.01, 0.05]))
        elif action == "ctrl-c":
            with ctrl_c_in(Session.flush, chance.random() / 10):
                ctx.flush(1)
        elif action == "weather":
            weather.change()
        elif action == "rest":
            time.sleep(chance.random() / 5)
    report(ctx, range(step, step + chance.choice([0, 2000])))
    with ctrl_c_in(Session.close, chance.choice([60, chance.random() / 5])) as landed:
        ctx.close()
    return ctx, bool(landed)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(3, 200))]
)
def test_the_accounts_hold_whatever_fails(
    seed, receiver, journal_bytes, monkeypatch, said, record_property, request
):
    if seed % 2:  # Only there do the shorter backoffs hold, which make for more tries.
        request.getfixturevalue("ships_in_job")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", str(TIMEOUT_S))
    monkeypatch.setattr(backoff, "FIRST_BACKOFF_S", 0.02)
    monkeypatch.setattr(backoff, "AWAITED_BACKOFF_S", 0.05)
    monkeypatch.setattr(quota, "LONGEST_WAIT_S", 0.3)
    receiver.otherwise = weather = Weather(random.Random(f"server {seed}"))

    ctx, interrupted = run_job(random.Random(seed), weather, receiver)
    wait_for(lambda: not any(one.name.startswith("otel_ml-") for one in threading.enumerate()))

    stats, local = ctx.stats(), points(HERE)
    state, dropped = stats["destinations"][receiver.url], values_dropped(stats)
    assert (stats["queued"], stats["written"] + dropped) == (0, stats["reported"])
    kept = points(receiver.folder)
    # A batch that was kept with no reply, and then refused, cannot be known to be safe.
    doubt = min(stats["dropped"].get("rejected", 0), len(weather.refused & kept))
    assert 0 <= len(local | kept) + dropped - stats["reported"] <= doubt
    assert local - kept <= weather.refused or state["waiting_bytes"]
    assert local <= kept or state["waiting_bytes"] or state["rejected"]
    message = "".join(said("closed with trouble"))
    assert local <= kept or f"--send-to {receiver.url}" in message
    (status,) = otel_ml.read().trials()["status"].to_pylist()
    assert status == "finished" or (interrupted and status == "stopped")

    receiver.otherwise = 200
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_TIMEOUT")
    sync = ("sync", HERE, "--send-to", receiver.url, "--timeout-s", 120)
    outcome = terminal.run(*sync, code=1 if state["rejected"] else 0)
    assert f"0 B waiting, {state['rejected']} rejected" in outcome.out
    assert local - points(receiver.folder) <= (weather.refused if state["rejected"] else set())
    ratio = receiver.history_bytes / journal_bytes()
    assert ratio <= 2
    gone = re.search(r"Of those, ([\d,]+) have left", outcome.err)
    lacking = int(gone[1].replace(",", "")) if gone else 0
    if state["rejected"]:
        terminal.run(*sync, "--from-start", code=1 if lacking else 0)
    assert local <= points(receiver.folder)
    for archive in (HERE, receiver.folder):
        health = last_health(archive)
        now = health["destinations"][receiver.url]
        assert (now["waiting_bytes"], now["rejected"], now["error"]) == (0, lacking, None)
        assert health["dropped"] == stats["dropped"]
    outline = {"interrupted": interrupted, "status": status, "rejected": state["rejected"]}
    record_property("outcome", {"ratio": ratio, "dropped": stats["dropped"], **outline})
