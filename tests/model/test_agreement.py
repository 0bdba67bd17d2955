"""The reader, the alarms and the gauges tell one story of a trial, and it is the true one."""

import json
import random
import time

import pytest

import otel_ml
from otel_ml._alarms.engine.player import ArchivePlayer
from otel_ml._destinations import latest
from otel_ml._format.layout import Selection
from otel_ml._model.attempts import LIVE
from otel_ml._read.feed import Feed
from otel_ml._read.source import open_source
from support import histories
from support.simulation_archive import EPOCH_S

PROBES = [
    otel_ml.Alarm("silent", "silent_s() > 1000"),
    # It always holds, so what it fires with shows what the alarms see.
    otel_ml.Alarm("values", 'any_trial(last("loss", rank=0) >= 0 and step() >= 0)'),
]


@pytest.mark.parametrize(
    "seeds", [range(200), pytest.param(range(200, 5000), marks=pytest.mark.soak)], ids=str
)
def test_all_agree_on_random_histories(seeds, tmp_path, monkeypatch):
    # Gauges go soon after a trial's end, and these histories last for minutes.
    monkeypatch.setattr(latest, "GRACE_S", 1e6)
    monkeypatch.setattr(latest, "SILENCE_S", 1e6)
    proved = 0
    for seed in seeds:
        truth = histories.write(folder := tmp_path / str(seed), seed)
        now_ns = int((EPOCH_S + truth.last_s + 1) * 1e9)
        monkeypatch.setattr(time, "time_ns", lambda now_ns=now_ns: now_ns)
        story = f"seed {seed}\n" + "\n".join(truth.told)

        archive = otel_ml.read(folder)
        (trial,), (loss,) = archive.trials().to_pylist(), archive.summary("loss").to_pylist()
        read = {"at_work": trial["status"] in LIVE, "step": trial["step"], "loss": loss["last"]}

        assert _as_alarms_see_it(folder, now_ns) == read, story
        assert _as_gauges_show_it(folder, random.Random(seed)) == read, story
        if truth.is_provable:
            proved += 1
            status = "running" if trial["status"] == "stalled" else trial["status"]
            assert (status, trial["step"]) == (truth.status, truth.step), story
            assert (trial["attempts"], trial["ranks"]) == (truth.attempts, truth.ranks), story
            assert json.loads(trial["params"])["lr"] == truth.lr, story
            curve = archive.curves("loss").to_pydict()
            assert list(zip(curve["step"], curve["value"], strict=True)) == list(
                truth.loss.items()
            ), story
    assert proved > 0.8 * len(seeds)


def _as_alarms_see_it(folder, now_ns):
    """They take records in the order of their clocks, as `otel-ml watch` does."""
    player = ArchivePlayer(open_source(folder), PROBES)
    list(player.changes(now_ns))
    ((firing, _),) = player.evaluator.firing()
    loss, step = firing.values.values()
    later = [change.alarm.name for change in player.changes(now_ns + 2000 * 10**9)]
    return {"at_work": "silent" in later, "step": step, "loss": loss}


def _as_gauges_show_it(folder, rng):
    """They take one journal after another, as `otel-ml sync` does."""
    feed, values = Feed(open_source(folder)), latest.LatestValues()
    entries = feed.changes(Selection()).entries
    for entry in rng.sample(entries, len(entries)):
        for record in feed.read([entry]):
            values.observe(record)
        if rng.random() < 0.5:
            list(values.gauges())  # A scrape at any moment must change nothing.
    shown = {
        (gauge.name, gauge.labels.get("name")): gauge.value
        for gauge in values.gauges()
        if gauge.labels["rank"] == "0"
    }
    return {
        "at_work": bool(shown["otel_ml.trial.running", None]),
        "step": shown["otel_ml.step", None],
        "loss": shown["otel_ml.metric", "loss"],
    }
