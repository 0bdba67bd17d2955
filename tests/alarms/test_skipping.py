"""Reports that are skipped by their bounds give what judging each of them gives."""

import math
import random

import pytest

import otel_ml
from otel_ml._alarms.engine import monitor, outlook, skipping, verdicts
from otel_ml._alarms.engine.evaluator import Evaluator
from otel_ml._alarms.engine.stretch import BlockStretch
from otel_ml._alarms.language import expression
from otel_ml._model.life_cycle import TRIAL_START, RunEnd, RunStart
from otel_ml._model.records import RunKey, Sample, Samples
from support.alarms import ORIGIN, Story, block, ns

NAMES = ("a", "b", "rare", "hw.x", "time/data")
FLAGS = ("nonfinite()", 'nonfinite("a")', 'nonfinite("hw.x")', "failed()", "ended()")


def series(chance):
    """Calm for long enough to be skipped, with all that could be missed in between."""
    while True:
        level = chance.choice([0, -0.0, 0.1, 1, 1, -3, 1e-320, 1e15, 1e307])
        slope, noise = chance.choice([0, 0, 0.01, -0.01]), chance.choice([0, 0.1, 0.1])
        odd = chance.choice([math.nan, math.nan, math.inf, -math.inf, 50, -50, 50, -50])
        share = chance.choice([0, 0, 0, 0, 0.005, 0.005, 0.5, 1])
        for at in range(chance.choice([30, 300, 1000])):
            yield odd if chance.random() < share else level + slope * at + noise * chance.random()


def history(chance):
    """Records, and the times at which the clock is advanced."""
    values, pace = {name: series(chance) for name in NAMES}, chance.choice([0.001, 0.01, 0.3])
    places = chance.choice([[("t", 0)], [("t", 0)], [("t", 0), ("t", 1)], [("t", 0), ("u", 0)]])
    shapes = chance.choice([[("a", "b")], [("a", "b", "hw.x"), ("b", "a"), ("time/data",)]])
    now, runs, steps = 0, {}, dict.fromkeys(places, 0)
    for number in range(25):
        place = trial, rank = chance.choice(places)
        if place not in runs or chance.random() < 0.04:
            runs[place] = RunKey(trial, f"run-{number}", rank)
            steps[place] = chance.choice([0, steps[place]])
            yield RunStart(ORIGIN, runs[place], ns(now), TRIAL_START, {})
        if chance.random() < 0.04:
            status = chance.choice(["finished", "failed"])
            yield RunEnd.of(ORIGIN, runs[place], ns(now), status=status, error=None)
        reports = []
        for _ in range(chance.choice([1, 15, 40, 40, 200])):
            now += pace if chance.random() < 0.997 else chance.choice([-1, 3, 70, 700])
            steps[place] += 1
            step, names = steps[place], chance.choice(shapes)
            if chance.random() < 0.01:
                step, names = step // 10, ("rare",)
            reports.append((now, step, {name: next(values[name]) for name in names}))
        yield block(runs[place], reports)
        if chance.random() < 0.3:
            samples = [Sample("hw.x", next(values["hw.x"]), {"gpu": gpu}) for gpu in "01"]
            yield Samples(ORIGIN, runs[place], ns(now), [*samples, Sample("cluster.x", number % 3)])
        yield ns(now + chance.choice([-0.3] * 20 + [0.5, 40, 650]))


def term(chance):
    name, window_s = chance.choice(["a", "a", *NAMES]), chance.choice([0.05, 1, 5, 100, 9000])
    return chance.choice(
        [
            *(f'{function}("{name}", {window_s})' for function in ("min", "max", "mean", "rate")),
            *(f'{function}("{name}")' for function in ("steps_since_min", "steps_since_max")),
            *(f'last("{name}"{more})' for more in ("", f", {window_s}", ", rank=1")),
            *(f'silent_s("{name}")', "silent_s()", "step()", f"step_rate({window_s})"),
        ]
    )


def number(chance):
    shape = chance.choice([*["{}"] * 8, "abs({})", "-{}", *(f"({{}} {s} {{}})" for s in "+-*/")])
    return shape.format(term(chance), term(chance))


def comparisons(chance, records):
    """Against values that the numbers really take, so that a bound is tried at its very edge."""
    for text in (number(chance) for _ in range(6)):
        probe = otel_ml.Alarm("probe", f'{text} != 12345 and not silent_s("b") > 0')
        seen = [change[-1] for change in play([probe], records)]
        known = [value for values in seen for key, value in values if key == text]
        edges = [float(value) for value in known if math.isfinite(float(value or "nan"))] or [0, 1]
        for edge in (min(edges), max(edges), chance.choice(edges), term(chance)):
            yield f"{text} {chance.choice(['<', '<=', '>', '>=', '>', '<', '==', '!='])} {edge}"


def conditions(chance, records):
    plain = list(comparisons(chance, records))
    yield from plain
    shapes = (
        *("{}", "not {}", "{} and {}", "{} or {}", "not ({} or {}) and {}"),
        *("any_trial({})", "all_trials({} and {})", "not any_trial({} or {})"),
        *("any_trial({}) and {}", 'all_trials({}) and last("cluster.x") < 2'),
    )
    for shape in shapes * 2:
        yield shape.format(*chance.sample([*plain, *FLAGS, *FLAGS], 3))


def play(alarms, records):
    """Each change, and the values of what is firing after each record. Floats are as text."""
    evaluator, changes = Evaluator(alarms), []
    for record in records:
        take = evaluator.advance if isinstance(record, int) else evaluator.observe
        changes += take(record)
        changes += [change for change, _ in evaluator.firing()]
    return [
        (
            *(change.key, change.step, change.time_ns, change.cleared),
            [trial.name for trial in change.among],
            [
                (key, value if value is None else repr(value))
                for key, value in change.values.items()
            ],
        )
        for change in changes
    ]


@pytest.mark.parametrize("seed", range(12))
def test_every_value_and_verdict_was_foreseen(seed, monkeypatch):
    chance, checked = random.Random(f"foreseen {seed}"), []
    records = list(history(chance))
    texts = [f"{number(chance)} {sign} {term(chance)}" for sign in expression.COMPARISONS * 3]
    texts += [
        f"not ({chance.choice(texts)} or {flag}) and {chance.choice(texts)}" for flag in FLAGS
    ]

    def judge_each(self, case, block, signs, start, end):
        scope, rule, stretch = case.scope, self.rule, BlockStretch(block, start, end, self._pause)
        foreseen = []
        for node in () if scope.stale(scope.now) else expression.walk(rule.condition):
            if expression.is_condition(node):
                possible = outlook.foresee(node, rule.slots)(scope, stretch)
                foreseen.append((node, verdicts.judge(node, rule.slots), possible))
                continue
            for early in (False, True):
                bounds = outlook._number(node, rule.slots, early)(scope, stretch)
                foreseen.append((node, verdicts._number(node, rule.slots, early), bounds))
        for time in self._feed(scope, block, signs, start, end):
            scope.now = max(scope.now, time)
            for node, read, expected in foreseen:
                value = read(scope)
                if isinstance(expected, int):
                    assert value & expected, node
                elif math.isnan(value):
                    assert expected.may_be_unknown, node
                else:
                    assert expected.low <= value <= expected.high, node
        checked.append(len(foreseen))

    monkeypatch.setattr(skipping, "MIN_SKIPPED", math.inf)
    monkeypatch.setattr(monitor.Monitor, "_judge_each", judge_each)
    play([otel_ml.Alarm(f"a{n}", when) for n, when in enumerate([*texts, *FLAGS])], records)

    assert sum(checked) > 100


@pytest.mark.parametrize("seed", range(12))
def test_skipping_changes_nothing(seed, monkeypatch):
    chance = random.Random(seed)
    records = list(history(chance))
    alarms = [
        otel_ml.Alarm(f"a{n}", when, for_s=chance.choice([0, 0, 0, 0.1, 5]))
        for n, when in enumerate(conditions(chance, records))
    ]

    with_skips = play(alarms, records)
    monkeypatch.setattr(skipping, "MIN_SKIPPED", math.inf)

    assert with_skips == play(alarms, records) != []


def report_each_second(story, run, start, rows):
    story.observe(block(run, [(at, at, values) for at, values in enumerate(rows, start)]))


def test_a_flapping_alarm_s_calm_counts_from_the_last_skipped_report():
    story = Story('last("x") > 0')
    run = story.start(0)

    report_each_second(story, run, 0, [{"x": n % 2} for n in range(20)])
    report_each_second(story, run, 20, [{"x": 1}] * 40)
    report_each_second(story, run, 60, [{"x": 0}] * 100)

    assert story.log[-1] == (119, "t", "recovered")


def test_a_good_result_stands_though_it_did_not_change_the_vote():
    story = Story('all_trials(last("acc") < 0.6 and last("busy", 100) < 1)')
    run = story.start(0)

    report_each_second(story, run, 0, [{"acc": 0 if n < 20 else 1, "busy": 1} for n in range(40)])
    story.report(40, run, acc=math.nan, busy=0)
    story.report(41, story.start(41, "poor"), acc=0, busy=0)
    story.end(42, run)

    assert story.log == []


def test_a_late_block_is_skipped_at_its_trial_s_time():
    story = Story('last("cluster.x") > 0', for_s=5)
    story.report(0, run := story.start(0, rank=1, launch="t", world_size=2), x=0)
    story.sample(0, "cluster.x", 1)
    story.start(10, launch="t", world_size=2)

    story.observe(block(run, [(1 + n / 100, n, {"x": 0}) for n in range(1, 40)]))

    assert story.log == [(10, None, "firing")]


def test_a_skipped_gap_in_a_reported_sample_is_a_gap():
    story = Story('last("go") > 0 and mean("hw.x", 9000) > 0')
    run = story.start(0)
    story.report(0, run, go=0)

    times = [at for at in range(0, 20_000, 10) if not 3040 < at < 3110]  # In one bucket.
    story.observe(block(run, [(at, at, {"hw.x": 1}) for at in times if at <= 9500]))
    for at in times[times.index(9500) + 1 :]:
        story.report(at, run, **{"go": 1, "hw.x": 1})

    assert story.log[0][0] > 12_000


def test_a_skipped_infinity_does_not_hide_the_best_value():
    story = Story('last("go") > 0 and steps_since_min("x") > 0')
    story.report(0, run := story.start(0), go=0)

    report_each_second(story, run, 1, [{"x": {5: 1, 9: -math.inf}.get(n, 2)} for n in range(1, 31)])
    story.report(31, run, step=31, go=1)

    assert story.changes[0].values['steps_since_min("x")'] == 25


def test_skipped_nans_are_named_in_the_order_in_which_they_came():
    story, names = Story('last("go") > 0 and nonfinite()'), "hgfedcba"
    story.report(0, run := story.start(0), go=0)

    rows = [{name: math.nan if name in names[:n] else 1 for name in "abcdefgh"} for n in range(30)]
    report_each_second(story, run, 1, rows)
    story.report(31, run, go=1)

    assert list(story.changes[0].values) == ['last("go")', *names]


@pytest.mark.parametrize(
    "when",
    [
        "nonfinite()",
        'nonfinite("loss") or silent_s() > 60 or silent_s("loss") > 60',
        'last("loss") > 3 * mean("loss", 2)',
        'mean("loss", 2) > 1.1 * mean("loss", 600) or abs(rate("loss", 2)) > 5',
        'max("loss", 2) - min("loss", 2) > 2',
        "step_rate(2) < 0.3 * step_rate(4)",
        'steps_since_min("loss") > 1e5',
        'all_trials(last("loss") < 0.5) or any_trial(last("absent") > 1)',
        'step() > 10 and max("loss", 600) > 0',  # It is on throughout.
    ],
)
def test_a_calm_block_is_not_judged_report_by_report(when, monkeypatch):
    story, chance, judged = Story(when), random.Random(0), []
    run = story.start(0)
    reports = [(n / 1000, n, {"loss": 1 + chance.random()}) for n in range(6000)]
    story.observe(block(run, reports[:5500]))
    settle = monitor.Monitor._settle
    monkeypatch.setattr(monitor.Monitor, "_settle", lambda *args: judged.append(settle(*args)))

    story.observe(block(run, reports[5500:]))

    assert len(judged) <= 1
