"""Translated alarms against our evaluator, on a model of CloudWatch's documented arithmetic."""

import ast
import itertools
import operator
import statistics
from array import array

import pytest

import otel_ml
from otel_ml._alarms.engine.evaluator import Evaluator
from otel_ml._alarms.language import rules
from otel_ml._alarms.translators.metric_math import translate
from otel_ml._model.records import Block, Origin, RunKey, Table
from support.aws_validator import parse_math

END_S = 3600
STATISTICS = {"Average": statistics.mean, "Minimum": min, "Maximum": max}
OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: left / right if right else None,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.And: lambda left, right: bool(left and right),
    ast.Or: lambda left, right: bool(left or right),
}

# Each gives the values reported at a time in seconds.
STORIES = {
    "healthy": lambda t: {"a": 1, "b": 1},
    "bad from the start": lambda t: {"a": 9, "b": 1},
    "turns bad": lambda t: {"a": 9 if t > 1200 else 1, "b": 1},
    "both turn bad": lambda t: dict.fromkeys("ab", 9 if t > 1200 else 1),
    "one spike": lambda t: {"a": 9 if t == 1230 else 1, "b": 1},
    "b never comes": lambda t: {"a": 9},
    "b stops": lambda t: {"a": 1, "b": 1} if t < 600 else {"a": 1 if t < 1800 else 9},
}
CONDITIONS = [
    ('last("a") > 5', 0),
    ('5 <= last("a")', 180),
    ('5 < last("a") < 10', 180),
    ('last("a") > 5 or last("b") < 0', 0),
    ('not last("a") < 5', 0),
    ("step() > 2e2", 0),
    ('max("a", 300) > 5', 0),
    ('min("a", 600) > 5', 0),
    ('mean("a", 300) > 5', 600),
    ('mean("a", 300) - mean("b", 300) > 4', 0),
    ('abs(-mean("a", 120) / max("b", 120)) > -1 + 2 * 3', 0),
    ('not (mean("a", 300) < 5 or mean("b", 300) > 8)', 0),
    ('mean("b", 300) < 1e-9 or min("a", 300) == 9', 0),
]


def combine(function, left, right):
    """A series is a dict. Where only one of two series has a value, the other counts as 0."""
    sides = (left, right)
    times = {time for side in sides if isinstance(side, dict) for time in side}
    if not any(isinstance(side, dict) for side in sides):
        return function(left, right)
    at = {t: function(*(s.get(t, 0) if isinstance(s, dict) else s for s in sides)) for t in times}
    return {time: value for time, value in at.items() if value is not None}


def evaluate(node, inputs):
    parts = [evaluate(c, inputs) for c in ast.iter_child_nodes(node) if isinstance(c, ast.expr)]
    match node:
        case ast.Constant():
            return node.value
        case ast.Name():
            return inputs.get(node.id)
        case ast.UnaryOp():
            return combine(operator.mul, parts[0], -1)
        case ast.Call(func=ast.Name("IF")):
            return {time: parts[2] if held else parts[3] for time, held in parts[1].items()}
        case ast.Call(func=ast.Name("ABS")):
            return {time: abs(value) for time, value in parts[1].items()}
        case ast.Call(func=ast.Name("DIFF_TIME")):
            times = sorted(parts[1])
            return {later: later - time for time, later in itertools.pairwise(times)}
    function = OPERATORS[type(node.ops[0] if isinstance(node, ast.Compare) else node.op)]
    for part in parts[1:]:
        parts[0] = combine(function, parts[0], part)
    return parts[0]


def cloudwatch_fires_at(math, reports):
    """Each minute, on periods that end then."""
    for now in range(60, END_S, 60):
        ends, inputs = [now - n * math.period_s for n in range(math.periods + 2)], {}
        for number, (term, statistic) in enumerate(math.inputs):
            points = [(t, r.get(term.name) if term.name else t // 10) for t, r in reports.items()]
            within = {
                end: [v for t, v in points if v is not None and end - math.period_s <= t < end]
                for end in ends
            }
            inputs[f"m{number}"] = {e: STATISTICS[statistic](v) for e, v in within.items() if v}
        holds = evaluate(parse_math(math.expression), inputs)
        if all(holds.get(end, 0) > 0 for end in ends[: math.periods]):
            return now
    return None


def we_fire_at(alarm, reports):
    evaluator, start_s = Evaluator([alarm]), 1_800_000_000
    origin, subject = Origin("exp", "writer", "host"), RunKey("t", "run", 0)
    for t, values in reports.items():
        time_ns, table = (
            (start_s + t) * 10**9,
            Table(tuple(values), [0], array("d", values.values())),
        )
        block = Block(origin, subject, array("q", [t // 10]), array("q", [time_ns]), [table])
        if evaluator.observe(block) or evaluator.advance(time_ns):
            return t
    return None


@pytest.mark.parametrize(("when", "for_s"), CONDITIONS)
def test_cloudwatch_fires_within_a_minute_of_our_evaluator(when, for_s):
    alarm = otel_ml.Alarm("a", when, for_s)
    math, fired = translate(rules.condition(alarm), for_s, 60), []

    for name, story in STORIES.items():
        reports = {t: story(t) for t in range(0, END_S, 10)}
        ours, theirs = we_fire_at(alarm, reports), cloudwatch_fires_at(math, reports)

        assert (ours is None) == (theirs is None), name
        assert ours is None or abs(theirs - ours) <= 60, name
        fired.append(ours is not None)
    assert any(fired)
