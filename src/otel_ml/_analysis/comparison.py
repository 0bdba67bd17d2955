"""Two trials side by side, as plain data. `docs/guides/diff.md` describes it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from otel_ml._analysis import comparison_lines, comparison_setup, comparison_speed, lining_up
from otel_ml._analysis.comparison_speed import Speed
from otel_ml._analysis.recording import Recording
from otel_ml._model import names
from otel_ml._read.query import Query
from otel_ml._read.readings import Readings

# The scatter of a metric is that of its last values, if it has that many.
SCATTER_VALUES = 20
_SUMMARY = ("last", "last_step", "best", "best_step")


class ComparedTrial(NamedTuple):
    """All that a comparison needs of one trial. It outlives the query that it was read from."""

    about: dict[str, Any]
    setup: comparison_setup.TrialSetup
    results: dict[str, dict[str, Any]]
    speed: Speed | None


def measure(query: Query, provenance: Mapping[str, Any] | None) -> ComparedTrial:
    """Of the last training of the query's one trial. `provenance` is as `show --json` gives it."""
    (trial,) = query.all_trials
    recording, attempt = Recording(query, trial.experiment), trial.training
    about = {
        "experiment": trial.experiment,
        "trial": trial.name,
        "shown_name": trial.shown_name,
        "status": trial.status(query.now),
        "attempt": attempt.number,
        "attempts": trial.attempts[-1].number,
    }
    reported = (recording.metrics(part.runs) for part in attempt.ranks.values())
    metrics = next((one for one in reported if not all(map(names.is_timer, one))), {})
    with np.errstate(all="ignore"):
        line = lining_up.build(recording, attempt)
        speed = comparison_speed.measure(recording, attempt, line, metrics) if line else None
        results = _results(query, metrics)
    return ComparedTrial(about, comparison_setup.describe(trial, provenance), results, speed)


def compare(a: ComparedTrial, b: ComparedTrial) -> dict[str, Any]:
    found: dict[str, Any] = {"a": a.about, "b": b.about}
    found |= comparison_setup.compare(a.setup, b.setup)
    found["results"] = [
        _compare_result(name, a.results.get(name), b.results.get(name))
        for name in sorted(a.results | b.results, key=lambda one: (not names.is_result(one), one))
    ]
    problem = comparison_speed.obstacle(a.speed, b.speed)
    if problem or not (a.speed and b.speed):
        return found | {"step": None, "phases": None, "lines": None, "step_problem": problem}
    is_same_code = comparison_setup.is_same_code(a.setup, b.setup)
    ranks = comparison_speed.pacing_ranks(a.speed, b.speed)
    return found | {
        "step": comparison_speed.compare_steps(a.speed, b.speed, ranks),
        "phases": comparison_speed.compare_phases(a.speed, b.speed, ranks),
        "lines": comparison_lines.compare(a.speed, b.speed, ranks, is_same_code=is_same_code),
        "step_problem": None,
    }


def _results(query: Query, metrics: Mapping[str, Readings]) -> dict[str, dict[str, Any]]:
    return {
        row["name"]: {key: row[key] for key in ("mode", *_SUMMARY)}
        | {"scatter": _scatter(metrics.get(row["name"]))}
        for row in query.summary().to_pylist()
        if not (names.is_timer(row["name"]) or names.is_counter(row["name"]))
    }


def _scatter(readings: Readings | None) -> float | None:
    """The standard deviation of one value about the trend."""
    if readings is None or readings.size < SCATTER_VALUES:
        return None
    scatter = float(np.diff(readings.value[-SCATTER_VALUES:]).std()) / math.sqrt(2)
    return scatter if math.isfinite(scatter) else None


def _compare_result(
    name: str, a: Mapping[str, Any] | None, b: Mapping[str, Any] | None
) -> dict[str, Any]:
    modes = {side["mode"] for side in (a, b) if side and side["mode"]}
    mode = modes.pop() if len(modes) == 1 else None
    change = is_within_noise = better = None
    if a and b and math.isfinite(b["last"] - a["last"]):
        change = b["last"] - a["last"]
        if a["scatter"] is not None and b["scatter"] is not None:
            is_within_noise = abs(change) <= 2 * math.hypot(a["scatter"], b["scatter"])
        if mode and change and not is_within_noise:
            better = "b" if (change > 0) == (mode == "max") else "a"
    elif a and b and mode and math.isnan(a["last"]) != math.isnan(b["last"]):
        better = "b" if math.isnan(a["last"]) else "a"
    return {
        "name": name,
        "mode": mode,
        "a": a and {key: a[key] for key in _SUMMARY},
        "b": b and {key: b[key] for key in _SUMMARY},
        "change": change,
        "is_within_noise": is_within_noise,
        "better": better,
    }
