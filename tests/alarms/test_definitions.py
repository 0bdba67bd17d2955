"""The evaluator must agree with the manual's definitions, written out plainly."""

import math
import operator
import random
import tracemalloc

import pytest

from otel_ml._alarms.engine.trigger import Trigger
from otel_ml._alarms.engine.verdicts import FALSE, TRUE, UNKNOWN
from otel_ml._alarms.language import expression as e
from otel_ml._alarms.language import parser
from support.alarms import Story, block, ns

SEEDS = [range(200), pytest.param(range(200, 10_000), marks=pytest.mark.soak)]
SIGNS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
SIGNS |= {"==": operator.eq, "!=": operator.ne}
SUMS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


class Plain:
    """The manual's definitions, for one trial: it keeps every point, and None is unknown."""

    def __init__(self, when, for_s):
        self.tree, self.trigger = parser.parse(when), Trigger(for_s)
        self.points, self.log = [], []
        self.now, self.reported, self.top = ns(0), None, -1

    def report(self, at, rank, step, values):
        self.top, self.reported = max(self.top, step), ns(at)
        self.points.append((None, 0, ns(at), step, self.top))
        self.points += [(name, rank, ns(at), step, value) for name, value in values.items()]
        self.tick(at)

    def tick(self, at):
        self.now = ns(at)
        verdict = {True: TRUE, False: FALSE, None: UNKNOWN}[self.truth(self.tree)]
        if self.trigger.flips(verdict, self.now):
            self.log.append(
                ((self.now - ns(0)) / 1e9, "t", "firing" if verdict == TRUE else "recovered")
            )

    def truth(self, node):
        if isinstance(node, e.Not):
            return None if (inner := self.truth(node.operand)) is None else not inner
        if isinstance(node, e.Logic):
            parts, decisive = [self.truth(part) for part in node.operands], node.operator == "or"
            return decisive if decisive in parts else None if None in parts else not decisive
        if isinstance(node, e.Term):
            last = {p[:2]: p[4] for p in self.points if p[0] and node.name in (None, p[0])}
            return not all(map(math.isfinite, last.values())) if last and self.fresh else None
        # An extreme whose window is not yet covered is a bound on the real one.
        left, right = self.span(node.left), self.span(node.right)
        if None in (left, right):
            return None
        if node.operator in ("==", "!=") and (left[2] or right[2]):
            return None
        outcomes = {SIGNS[node.operator](a, b) for a in left[:2] for b in right[:2]}
        if node.operator[0] in "<>":
            outcome = SIGNS[node.operator](left[0], right[0])
            up = (node.operator[0] == ">") == outcome
            if left[2] not in (None, "max" if up else "min"):
                return None
            return outcome if right[2] in (None, "min" if up else "max") else None
        return outcomes.pop()

    def span(self, node):
        if (value := self.number(node)) is not None:
            return value, value, None
        if isinstance(node, e.Term) and node.function in ("min", "max"):
            inside = [p[4] for _, points in self.windows(node) for p in points]
            if inside:
                value = {"min": min, "max": max}[node.function](inside)
                return value, value, node.function
        return None

    @property
    def fresh(self):
        return self.reported is not None and self.now - self.reported <= 600e9

    def number(self, node):
        if isinstance(node, e.Number):
            return node.value
        if isinstance(node, e.Unary):
            value = self.number(node.operand)
            return value and (abs(value) if node.operator == "abs" else -value)
        if isinstance(node, e.Arithmetic):
            left, right = self.number(node.left), self.number(node.right)
            if None in (left, right) or (node.operator == "/" and right == 0):
                return None
            value = SUMS[node.operator](left, right)
        else:
            value = self.term(node)
        return None if value is None or math.isnan(value) else value

    def term(self, term):
        points = [p for p in self.points if p[0] == term.name]
        if term.function == "silent_s":
            since = points[-1][2] if points else None if term.name else ns(0)
            return since and (self.now - since) / 1e9
        if term.function in ("last", "step"):
            last = [p for p in {p[1]: p for p in points}.values() if not math.isnan(p[4])]
            if term.window_s:
                return mean([p[4] for p in last if self.now - p[2] <= term.window_s * 1e9])
            return mean([p[4] for p in last]) if self.fresh else None
        if term.function.startswith("steps_since"):
            pick = min if term.function.endswith("min") else max
            best = pick((p for p in points if math.isfinite(p[4])), key=lambda p: p[4], default=0)
            return max(0, points[-1][3] - best[3]) if best and self.fresh else None
        windows = self.windows(term)
        covered = [(base, inside) for base, inside in windows if base and inside]
        if term.function == "mean":
            means = [mean([p[4] for p in inside]) for _, inside in covered]
            return mean([value for value in means if not math.isnan(value)])
        if term.function.endswith("rate"):
            rates = [(w[-1][4] - b[4]) / ((w[-1][2] - b[2]) / 1e9) for b, w in covered]
            return mean([value for value in rates if not math.isnan(value)])
        pick = min if term.function == "min" else max
        return pick(p[4] for _, inside in windows for p in inside) if covered else None

    def windows(self, term):
        """For each rank, the last point before the window and those in it."""
        width = round(term.window_s * 1e9) // 60
        start = (-(-self.now // width) - 60) * width
        found = []
        for rank in (0, 1):
            own = [p for p in self.points if p[:2] == (term.name, rank) and not math.isnan(p[4])]
            before = [p for p in own if p[2] <= start]
            found.append((before and before[-1], own[len(before) :]))
        return found


def mean(values):
    return sum(values) / len(values) if values else None


def number(rng, depth):
    if depth and rng.random() < 0.25:
        left, right = number(rng, depth - 1), rng.choice([number(rng, depth - 1), "2", "-0.5"])
        return rng.choice(
            [f"({left} {rng.choice('+-*/')} {right})", f"abs({left} - 3)", f"-{left}"]
        )
    name, window = rng.choice(['"a"', '"a"', '"b"']), rng.choice([0.06, 1, 3, 30])
    windowed = [f"{function}({name}, {window})" for function in ("min", "max", "mean", "rate")]
    plain = [f"{function}({name})" for function in ("steps_since_min", "steps_since_max")]
    others = [f"step_rate({window})", "step()", "silent_s()", f"silent_s({name})"]
    return rng.choice([*windowed * 2, *plain, *others, *[f"last({name})"] * 3, f"last({name}, 1)"])


def condition(rng, depth=2):
    luck = rng.random()
    if depth and luck < 0.3:
        word = rng.choice(["and", "or"])
        return f"({condition(rng, depth - 1)} {word} {condition(rng, depth - 1)})"
    if depth and luck < 0.4:
        return f"not {condition(rng, depth - 1)}"
    if luck > 0.92:
        return rng.choice(["nonfinite()", 'nonfinite("a")'])
    other = rng.choice([number(rng, 1), *map(str, (0, 1, 2, 3, 5, 20))])
    return f"{number(rng, 1)} {rng.choice([*SIGNS, '<', '>', '<', '>'])} {other}"


def stretches(rng, count):
    """Blocks of reports with values in quarters, whose sums are exact, and the pauses between."""
    at, step, level = 0.0, 0, 2.0
    for _ in range(count):
        level = rng.choice([level] * 5 + [0, 1, 2, 4, 6])
        noise, gap, reports = rng.choice([0, 0, 1, 4]), rng.choice([0.004, 0.02, 0.1]), []
        for _ in range(rng.randint(1, 10)):
            at, step = at + gap, step + 1
            values = {"a": level + rng.randint(-noise, noise) / 4}
            if rng.random() < 0.015:
                values["a"] = rng.choice([math.nan, math.inf, -math.inf, 50])
            luck = rng.random()
            if luck < 0.3:
                values = {**values, "b": rng.randint(8, 12) / 4} if luck < 0.2 else {"b": 2.5}
            reports.append((at, step // 7 if luck < 0.02 else step, values))
        pause = rng.choice([0] * 12 + [0.05, 0.05, 0.5, 2, 2, 70]) if rng.random() > 0.01 else 700
        yield reports, [at + pause / 2, at + pause] if pause else []
        at += pause


@pytest.mark.parametrize("seeds", SEEDS)
def test_the_evaluator_agrees_with_the_plain_definitions(seeds):
    fired = 0
    for seed in seeds:
        rng = random.Random(seed)
        when, for_s = condition(rng), rng.choice([0, 0, 0.05, 1])
        story, plain = Story(when, for_s), Plain(when, for_s)
        ranks = [story.start(0, rank=rank) for rank in range(rng.choice([1, 1, 2]))]
        for reports, ticks in stretches(rng, 30):
            subject = rng.choice(ranks)
            story.observe(block(subject, reports))
            for at, step, values in reports:
                plain.report(at, subject.rank, step, values)
            for at in ticks:
                story.tick(at)
                plain.tick(at)

        assert story.log == plain.log, (seed, when, for_s)
        fired += bool(plain.log)
    assert fired > len(seeds) / 2


def test_memory_does_not_grow_with_the_steps_in_a_window():
    story = Story('mean("loss", 3600) > 9 or max("loss", 60) > 9 or step_rate(600) < 0')
    subject = story.start(0)
    tracemalloc.start()
    try:
        for first in range(0, 50_000, 250):
            steps = range(first, first + 250)
            story.observe(block(subject, [(n / 10, n, {"loss": 1.0}) for n in steps]))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert held < 200_000
