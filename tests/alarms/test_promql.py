"""Whole experiments, each process with its own gauges, on Prometheus's engine and on ours.

CloudWatch's queries run on Prometheus 3, over the points that `cloudwatch+otlp://` sends, under
the labels that CloudWatch documents. An alerting rule's `for` stands for the pending period.
"""

import collections
import json
import math
from urllib.parse import urlsplit

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from otel_ml import Alarm
from otel_ml._alarms.engine.evaluator import Evaluator
from otel_ml._alarms.translators import cloudwatch_promql, prometheus
from otel_ml._destinations import latest
from otel_ml._destinations.cloudwatch_otlp import points
from otel_ml._destinations.cloudwatch_otlp.route import OtlpRoute
from otel_ml._destinations.prometheus.names import label_name
from otel_ml._model.life_cycle import Heartbeat, RunEnd, RunStart
from otel_ml._model.records import RunKey, Sample, Samples
from otel_ml._model.run_info import RunInfo
from otel_ml._record.pipeline import new_origin
from support import ROOT
from support.alarms import EPOCH_S, block, ns
from support.promtool import UNIX_TIMES, promtool

TURN_S, TURNS = 30, 50
ODD = 'mAP@0.5 "é" \\ {{x}}'
ROUTE = OtlpRoute(urlsplit("cloudwatch+otlp://"))
FOUNDING = 'all_trials(last("val/acc") < 0.6) and mean("cluster.tasks.scheduled", 300) < 1'

# These must agree at every evaluation.
EXACT = [
    Alarm("wasted", FOUNDING, for_s=120),
    Alarm("failed", "failed()"),
    Alarm("idle", 'last("cluster.tasks.scheduled") < 1'),
    Alarm("lost", "lost()"),
    Alarm("ended", "ended()"),
    Alarm("ended well", 'ended() and not failed() and not lost() and last("val/acc") > 0.6'),
    Alarm("any failed", "any_trial(failed())", for_s=60),
    Alarm("all ended", "all_trials(ended())"),
]
# These may follow the evaluator late, because a pushed series counts for a while after it stops.
LAGGING = [
    Alarm("nan", "nonfinite()"),
    Alarm("nan for long", 'nonfinite("val/acc")', for_s=60),
    Alarm("silent", "silent_s() > 200"),
    Alarm("odd", f"last('{ODD}') == 1 and step() > 5"),
    Alarm("slow", "step_rate(120) < 0.1"),
    Alarm("idle GPU", 'max("hw.gpu.utilization", 120, otel_ml.gpu.index=0) < 0.3'),
]


class Process:
    """A writer. It records and publishes at each turn from its first to its last."""

    def __init__(self, experiment):
        self.origin, self.records = new_origin(experiment), collections.defaultdict(list)

    def trial(self, name, turns, acc, status="finished", rank=0, world_size=1):
        """`acc` is a number, or a function of the turn. Without a status, it is killed."""
        origin, run = self.origin, RunKey(name, f"{self.origin.writer}-{name}", rank)
        info = RunInfo(world_size=world_size, launch=f"at-{turns[0]}")
        self.records[turns[0]].append(RunStart.of(origin, run, ns(at(turns[0])), info))
        for turn in turns:
            values = {"val/acc": acc(turn) if callable(acc) else acc, ODD: 1}
            gpu = Sample("hw.gpu.utilization", 0.1, {"otel_ml.gpu.index": "0"})
            self.records[turn] += [
                Heartbeat.of(origin, run, ns(at(turn))),
                block(run, [(at(turn), turn, values)], origin),
                Samples(origin, run, ns(at(turn)), [gpu]),
            ]
        if status:
            self.records[turns[-1]].append(RunEnd.of(origin, run, ns(at(turns[-1])), status=status))
        return self

    def cluster(self, turns, busy):
        for turn in turns:
            tasks = Sample("cluster.tasks.scheduled", int(turn in busy))
            self.records[turn].append(Samples(self.origin, None, ns(at(turn)), [tasks]))
        return self


def at(turn):
    return turn * TURN_S + 20


def sweep(experiment, first, *accuracies, busy):
    """A driver, which has one trial after another."""
    driver = Process(experiment).cluster(range(first, first + 4 * len(accuracies) + 1), busy)
    for number, acc in enumerate(accuracies):
        start = first + 4 * number
        driver.trial(f"{first}-{number}", range(start, start + 4), acc)
    return driver


def processes():
    always = range(TURNS)
    for name, accuracies in (("poor", (0.1, 0.5, 0.3)), ("one good", (0.9, 0.5, 0.3))):
        yield sweep(name, 0, *accuracies, busy=range(12))
        yield Process(name).cluster(always, busy=range(12))
    busy = [*range(12), *range(15, 27)]
    yield sweep("two sweeps", 0, 0.1, 0.1, 0.1, busy=busy)
    yield sweep("two sweeps", 15, 0.1, 0.1, 0.1, busy=busy)
    yield Process("two sweeps").cluster(always, busy)
    yield sweep("unwatched", 0, 0.1, 0.1, 0.1, busy=range(13))
    # The mean of the two attempts is on the wrong side each time.
    for name, before, after in (("got better", 0.1, 0.9), ("got worse", 0.9, 0.5)):
        yield Process(name).trial("t", range(5), before, "failed")
        yield Process(name).trial("t", range(10, 15), after)
        yield Process(name).cluster(always, busy=range(15))
    yield Process("killed").trial("t", range(10), 0.1, status=None)
    yield Process("stopped").trial("t", range(10), 0.9, "stopped")
    for name in ("one rank fails", "shrinks"):
        yield Process(name).trial("t", range(5), 0.1, None, rank=0, world_size=2)
        yield Process(name).trial("t", range(5), 0.1, "failed", rank=1, world_size=2)
    yield Process("shrinks").trial("t", range(8, 45), 0.1)
    yield Process("diverges").trial("t", range(45), lambda t: math.nan if 15 <= t < 30 else 0.1)


def pushed(values):
    sent = (gauge for gauge in values.gauges() if math.isfinite(gauge.value))
    for payload in points.requests(sent, 0):
        for resource in ExportMetricsServiceRequest.FromString(payload).resource_metrics:
            shared = {f"@resource.{key}": text for key, text in pairs(resource.resource)}
            for metric in resource.scope_metrics[0].metrics:
                for point in getattr(metric, metric.WhichOneof("data")).data_points:
                    labels = {"__name__": metric.name, **shared, **dict(pairs(point))}
                    text = ",".join(f'"{key}"={json.dumps(value)}' for key, value in labels.items())
                    yield metric.name, f"{{{text}}}", point.as_double


def pairs(message):
    return ((pair.key, pair.value.string_value) for pair in message.attributes)


def scraped(values):
    for gauge in values.gauges():
        labels = {**gauge.labels, "instance": gauge.origin.writer}
        text = ",".join(f"{label_name(key)}={json.dumps(value)}" for key, value in labels.items())
        yield gauge.name, f"{prometheus.series_name(gauge.name)}{{{text}}}", float(gauge.value)


def play(alarms, export, absent, cast=processes, turns=TURNS):
    """The series, and after each turn what the evaluator has on: alarm, experiment and trial."""
    everyone = {process: latest.LatestValues() for process in cast()}
    evaluator, series, firings = Evaluator(alarms), {}, []
    for turn in range(turns):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(latest.time, "time_ns", lambda turn=turn: ns(at(turn) + 0.01))
            for process, values in everyone.items():
                for record in process.records.get(turn, ()):
                    values.observe(record)
                    evaluator.observe(record)
                for name, selector, value in export(values) if turn in process.records else ():
                    text = str(value - EPOCH_S * (name in UNIX_TIMES)).replace("nan", "NaN")
                    series.setdefault(selector, [absent] * turns)[turn] = text
        evaluator.advance(ns(at(turn) + 10))
        on = (change for change, holds in evaluator.firing() if holds or export is scraped)
        firings.append({(c.alarm.name, c.experiment, c.trial and c.trial.name) for c in on})
    return series, firings


def check(folder, queries, series, firings, *, version_3):
    """Fails unless the alerts are `firings`."""
    rules = [
        {"alert": alarm.name, "expr": query, "for": f"{alarm.for_s}s"}
        for alarm, query in queries.items()
    ]
    expected = []
    for alarm in queries:
        own = [{(e, t) for name, e, t in firing if name == alarm.name} for firing in firings]
        lag = cloudwatch_promql.CURRENT_S // TURN_S + 2 if alarm in LAGGING else 0
        checked = [
            n for n in range(lag, len(own)) if all(one == own[n] for one in own[n - lag : n])
        ]
        assert any(own[turn] for turn in checked), f"{alarm.name} is never seen to fire"
        for turn in checked:
            labels = ({"experiment": e} | ({"trial": t} if t else {}) for e, t in own[turn])
            alerts = [{"exp_labels": one} for one in labels]
            when = f"{at(turn) + 10}s"
            expected.append({"eval_time": when, "alertname": alarm.name, "exp_alerts": alerts})
    inputs = [{"series": s, "values": " ".join(f"_ _ {v}" for v in vs)} for s, vs in series.items()]
    test = {"interval": "10s", "input_series": inputs, "alert_rule_test": expected}
    document = {"rule_files": ["rules.yaml"], "evaluation_interval": f"{TURN_S}s", "tests": [test]}
    (folder / "rules.yaml").write_text(json.dumps({"groups": [{"name": "g", "rules": rules}]}))
    (folder / "test.yaml").write_text(json.dumps(document))
    promtool("test", "rules", folder / "test.yaml", version_3=version_3)


def query_of(alarm, experiment=None):
    request = cloudwatch_promql.request(alarm, ROUTE, experiment, "us-east-1", [])
    return request["EvaluationCriteria"]["PromQLCriteria"]["Query"]


def experiments_of(name, firings):
    return {experiment for firing in firings for alarm, experiment, _ in firing if alarm == name}


@pytest.fixture(scope="module")
def in_cloudwatch():
    return play(EXACT + LAGGING, pushed, absent="_")


def test_the_founding_rule_is_the_one_in_the_docs():
    assert f"when = '{FOUNDING}'\nfor_s = 120" in (ROOT / "docs/guides/alarms.md").read_text()


@pytest.mark.timeout(900)
def test_cloudwatch_s_queries_give_the_evaluator_s_verdicts(in_cloudwatch, tmp_path):
    series, firings = in_cloudwatch
    queries = {alarm: query_of(alarm) for alarm in EXACT + LAGGING}

    check(tmp_path, queries, series, firings, version_3=True)

    assert experiments_of("wasted", firings) == {"poor", "two sweeps", "got worse"}
    assert experiments_of("lost", firings) == {"killed"}
    failed = {"got better", "got worse", "one rank fails", "shrinks"}
    assert experiments_of("failed", firings) == failed


@pytest.mark.timeout(900)
def test_an_alarm_for_one_experiment_sees_no_other(in_cloudwatch, tmp_path):
    series, firings = in_cloudwatch
    queries = {alarm: query_of(alarm, "got worse") for alarm in EXACT[:2]}
    own = [{one for one in firing if one[1] == "got worse"} for firing in firings]

    check(tmp_path, queries, series, own, version_3=True)


def long_sweeps():
    for name, first in (("poor", 0.1), ("first good", 0.9)):
        yield Process(name).trial("early", range(2), first).trial("late", range(100, 102), 0.1)
        yield Process(name).cluster(range(90, 140), busy=range(102))


@pytest.mark.timeout(900)
def test_a_good_trial_still_counts_after_an_hour(tmp_path):
    series, firings = play(EXACT[:1], pushed, "_", long_sweeps, turns=140)

    check(tmp_path, {EXACT[0]: query_of(EXACT[0])}, series, firings, version_3=True)

    assert experiments_of("wasted", firings) == {"poor"}


@pytest.mark.timeout(900)
def test_prometheus_s_rules_give_the_evaluator_s_verdicts(tmp_path):
    series, firings = play(EXACT, scraped, absent="stale")
    queries = {alarm: prometheus.alert_query(alarm) for alarm in EXACT}

    check(tmp_path, queries, series, firings, version_3=False)
