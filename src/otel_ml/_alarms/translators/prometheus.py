"""Alarms as Prometheus alerting rules, over the gauges of each trial's latest values.

PromQL has no `not` and no unknown. So each condition becomes two vectors, the trials for which it
is true and those for which it is false, and a trial that is in neither is unknown.
"""

import json
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from otel_ml._alarms.engine import verdicts
from otel_ml._alarms.engine.evaluator import patience_s
from otel_ml._alarms.engine.terms import METRICS_FRESH_S
from otel_ml._alarms.language import expression, rules
from otel_ml._alarms.language.expression import (
    Arithmetic,
    Compare,
    Logic,
    Node,
    Not,
    Term,
    Trials,
    Unary,
)
from otel_ml._alarms.language.rules import Alarm
from otel_ml._alarms.translators.errors import NotTranslatable
from otel_ml._destinations.prometheus import names as prometheus_names
from otel_ml._model.instruments import describe

INTERVAL_S = 15
MIN_WINDOW_S = 60
MAX_CHARS = 200_000

_TRIAL, _EXPERIMENT = "experiment, trial", "experiment"
_HEADER = f"""\
# Written by `otel-ml watch --prometheus`. Prometheus sees the latest values at each scrape, and
# not the steps between. Scrape every {INTERVAL_S} s or faster, with honor_labels: true, from the
# Collector or `otel-ml sync --follow`: a job's own endpoint is gone before it can say that it
# finished. Actions are not carried over: route these alerts in Alertmanager.
"""


class _PromQL(NamedTuple):
    text: str
    by: str  # Its labels, or empty for a scalar.


def translate(alarms: Sequence[Alarm]) -> tuple[str, list[str]]:
    """A rule file, and a sentence for each alarm that is left out of it."""
    lines, refused = [], []
    for alarm in alarms:
        try:
            query = _PromQlBuilder(alarm).alert()
        except NotTranslatable as error:
            refused.append(f"Alarm {alarm.name!r} cannot be a Prometheus rule: {error}.")
            continue
        # Annotations are Go templates, so users' text goes in as a quoted string.
        condition = "{{ " + _quoted(" ".join(alarm.when.split())) + " }}"
        lines += [
            f"      - alert: {_quoted(alarm.name)}",
            f"        expr: {_quoted(query)}",
            f"        for: {_duration(alarm.for_s)}",
            *(["        labels:", '          dry_run: "true"'] if alarm.dry_run else []),
            "        annotations:",
            f"          condition: {_quoted(condition)}",
        ]
    group = ["groups:", "  - name: otel_ml", f"    interval: {INTERVAL_S}s", "    rules:"]
    return _HEADER + "\n".join(group + lines) + "\n", refused


def series_name(name: str) -> str:
    """What Prometheus calls a sample."""
    return prometheus_names.series_name(name, describe(name))


class _PromQlBuilder:
    def __init__(self, alarm: Alarm) -> None:
        self._alarm, self._condition = alarm, rules.condition(alarm)
        self._lookback = _duration(patience_s(alarm))
        # Look back, because gauges vanish when a job dies, and soon after a trial ends.
        state = f"last_over_time(otel_ml_trial_running[{self._lookback}])"
        present = f"max by ({_TRIAL}) (otel_ml_trial_running)"
        self._state = f"({present} or min by ({_TRIAL}) ({state}))"
        self._running = f"({self._state} == 1)"
        self._last_report = self._highest("otel_ml_last_report_seconds")
        is_recent = f"(time() - {self._last_report} <= {METRICS_FRESH_S})"
        self._fresh = f"({is_recent} or {self._state} == 0)"

    def alert(self) -> str:
        node, name = self._condition, _quoted(self._alarm.name)
        by = _TRIAL if expression.is_per_trial(node) else _EXPERIMENT
        true, false = self._matching(node, True, by), self._matching(node, False, by)
        already_firing = f'max by ({by}) (ALERTS{{alertname={name}, alertstate="firing"}})'
        outer = expression.terms(node, into_trials=False)
        if by == _TRIAL:
            alive = self._state if expression.stands_after_end(node) else self._running
            already_firing = f"{already_firing} and {alive}"
            if not any(term.is_shared for term in outer):
                true = f"({true} and {self._running})"
        return f"{true} or ({already_firing} unless {false})"

    def _matching(self, node: Node, verdict: bool, by: str) -> str:
        """The trials or experiments for which `node` has that verdict, with the labels `by`."""
        if isinstance(node, Not):
            return self._matching(node.operand, not verdict, by)
        if isinstance(node, Logic):
            word = " and " if (node.operator == "and") == verdict else " or "
            text = f"({word.join(self._matching(part, verdict, by) for part in node.operands)})"
        elif isinstance(node, Compare):
            text = self._with_labels(self._compare(node, verdict), by)
        elif isinstance(node, Trials):
            text = self._with_labels(_PromQL(self._quantify(node, verdict), _EXPERIMENT), by)
        else:
            assert isinstance(node, Term)
            text = self._with_labels(self._nonfinite(node, verdict), by)
        if len(text) > MAX_CHARS:
            raise NotTranslatable("its query would be too long. Split it")
        return text

    def _with_labels(self, value: _PromQL, by: str) -> str:
        """Repeat an experiment's value for each of its trials, if `by` asks for trials."""
        if value.by == by:
            return value.text
        return f"({self._state} and on (experiment) {value.text})"

    def _quantify(self, node: Trials, verdict: bool) -> str:
        matching = self._matching(node.condition, verdict, _TRIAL)
        some = f"count by (experiment) ({matching})"
        one_is_enough = (node.quantifier == "any") == verdict
        if one_is_enough:
            return some
        opposite = self._matching(node.condition, not verdict, _TRIAL)
        against = f"({self._running} unless {matching}) or {opposite}"
        return f"({some} unless count by (experiment) ({against}))"

    def _compare(self, node: Compare, verdict: bool) -> _PromQL:
        sign = node.operator if verdict else verdicts.OPPOSITE[node.operator]
        early = verdicts.early_sides(sign, node.left, node.right)
        left, right = self._number(node.left, early[0]), self._number(node.right, early[1])
        if not left.by and not right.by:
            raise NotTranslatable("it compares two constants. Take that part out")
        if sign != "!=":
            return _join(left, sign, right)
        below, above = _join(left, "<", right), _join(left, ">", right)  # NaN != x is true.
        return _PromQL(f"({below.text} or {above.text})", below.by)

    def _number(self, node: Node, early: bool = False) -> _PromQL:
        """With `early`, a window has a value before it is full."""
        if not expression.terms(node):
            value = verdicts.constant(node)
            text = repr(value).removesuffix(".0").replace("inf", "Inf").replace("nan", "NaN")
            return _PromQL(text if value >= 0 else f"({text})", "")
        if isinstance(node, Unary):
            inner = self._number(node.operand)
            return _PromQL(f"({node.operator}({inner.text}))", inner.by)
        if isinstance(node, Arithmetic):
            left, right = self._number(node.left), self._number(node.right)
            if node.operator == "/" and right.by:
                right = _PromQL(f"({right.text} != 0)", right.by)
            elif node.operator == "/" and not verdicts.constant(node.right):
                right = _PromQL("NaN", "")
            return _join(left, node.operator, right)
        assert isinstance(node, Term)
        if node.is_sample:
            return self._sample(node, early)
        return _PromQL(self._metric(node), _TRIAL)

    def _metric(self, term: Term) -> str:
        function = term.function
        if function == "last" and term.window_s is None:
            series = _selector("otel_ml_metric", term, name=term.name or "")
            numbers = f"avg by ({_TRIAL}) ({self._current_or_last(series)} >= -Inf)"
            return f"({numbers} and {self._fresh})"
        if function == "step":
            return f"({self._highest('otel_ml_step')} and {self._fresh})"
        if function == "silent_s" and term.name is None:
            return f"(time() - {self._last_report} and {self._running})"
        if function == "step_rate":
            window = _window(term)
            steps, times = (
                f"(max by ({_TRIAL}) ({name}) - max by ({_TRIAL}) ({name} offset {window}))"
                for name in ("otel_ml_step", "otel_ml_last_report_seconds")
            )
            return f"(({steps} >= 0) / ({times} > 0) and {self._running})"
        if function in ("last", "silent_s"):
            raise NotTranslatable(
                f"{term} needs the time of one metric, which Prometheus is not told"
            )
        raise NotTranslatable(
            f"{term} needs every step, and Prometheus has only the value at each scrape. Use "
            "last() with for_s, or evaluate it in the job or in `otel-ml watch`"
        )

    def _sample(self, term: Term, early: bool) -> _PromQL:
        by, function = _EXPERIMENT if term.is_shared else _TRIAL, term.function
        series = _selector(series_name(term.name or ""), term)
        if function == "last" and term.window_s is None:
            text = f"avg by ({by}) ({series} >= -Inf)"
            return _PromQL(text if term.is_shared else f"({text} and {self._state})", by)
        if function not in ("min", "max", "mean", "rate"):
            raise NotTranslatable(
                f"{term} needs the time of each reading, which Prometheus is not told"
            )
        window = _window(term)
        before = f"{series} offset {window}"
        if function == "rate":
            text = f"avg by ({by}) (({series} - {before}) / {term.window_s!r})"
        elif function == "mean":
            text = f"avg by ({by}) (avg_over_time({series}[{window}]) and {series} and {before})"
        else:
            text = f"{function} by ({by}) ({function}_over_time({series}[{window}]) and {series})"
            if not early:
                text = f"({text} and on ({by}) ({series} and {before}))"
        return _PromQL(text if term.is_shared else f"({text} and {self._running})", by)

    def _nonfinite(self, term: Term, verdict: bool) -> _PromQL:
        if term.is_sample:
            raise NotTranslatable(f"{term} is about a sample, whose NaNs are not counted")
        name = {"name": term.name} if term.name else {}
        series = self._current_or_last(_selector("otel_ml_metric", term, **name))
        bad = f"{series} * 0 != 0"  # Times 0, both NaN and infinity give NaN.
        if not self._alarm.for_s:  # A single NaN between two scrapes shows in the counter.
            count = _selector("otel_ml_nonfinite_total", term, **name)
            earlier = f"last_over_time({count}[{self._lookback}] offset {INTERVAL_S}s)"
            bad += f" or {count} > {earlier} or ({count} unless {earlier})"
        bad = f"count by ({_TRIAL}) ({bad})"
        text = bad if verdict else f"(count by ({_TRIAL}) ({series}) unless {bad})"
        return _PromQL(f"({text} and {self._fresh} and {self._running})", _TRIAL)

    def _highest(self, series: str) -> str:
        return f"max by ({_TRIAL}) ({self._current_or_last(series)})"

    def _current_or_last(self, series: str) -> str:
        """The series' current values, or its last ones for a trial that is no longer exported."""
        gone = (
            f"last_over_time({series}[{self._lookback}]) unless on ({_TRIAL}) otel_ml_trial_running"
        )
        return f"({series} or ({gone}))"


def _join(left: _PromQL, sign: str, right: _PromQL) -> _PromQL:
    if left.by and right.by and left.by != right.by:
        sign += f" on (experiment) group_{'left' if left.by == _TRIAL else 'right'} ()"
    return _PromQL(f"({left.text} {sign} {right.text})", max(left.by, right.by, key=len))


def _selector(series: str, term: Term, **labels: str) -> str:
    pairs = [*labels.items(), *term.where]
    matchers = [f"{re.sub('[^A-Za-z0-9]+', '_', key)}={_quoted(value)}" for key, value in pairs]
    return f"{series}{{{', '.join(matchers)}}}" if matchers else series


def _window(term: Term) -> str:
    if (term.window_s or 0) < MIN_WINDOW_S:
        raise NotTranslatable(
            f"{term} has too few scrapes in its window. Use {MIN_WINDOW_S} s or more"
        )
    return _duration(term.window_s or 0)


def _duration(seconds: float) -> str:
    return f"{seconds:.0f}s" if seconds == int(seconds) else f"{math.ceil(seconds * 1000)}ms"


def _quoted(text: str) -> str:
    """A string that YAML, PromQL and Go templates all read alike."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted)
