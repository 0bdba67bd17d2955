"""What an exported report holds for the sweep, the x axes and the comparisons.

A report cannot work anything out later, so each gets the likeliest choices until its room is used.
"""

import itertools
import json
from collections.abc import Callable, Iterable
from typing import Any

from otel_ml._model import names
from otel_ml._ui.charts import ChartRequest
from otel_ml._ui.embedding import answer_or_failure
from otel_ml._ui.reader import PageReader
from otel_ml._ui.sweep import WHICH

_MAX_METRICS, _MAX_AXES, _MAX_COMPARED = 12, 6, 8
_AXES_BYTES, _COMPARISON_BYTES = 3 << 20, 1 << 20
_AXIS_POINTS = 4000
_AMOUNTS = {"tokens", "token", "samples", "examples", "frames", "flops", "timesteps", "seen"}


def contents(reader: PageReader, overview: dict[str, Any], experiments: int) -> dict[str, Any]:
    """`experiments` is how many share the report's room."""
    name, metrics = overview["name"], overview["metrics"][:_MAX_METRICS]
    axes = sorted(overview["metrics"], key=lambda one: not _is_progress(one))[:_MAX_AXES]

    def chart(x: str, y: str) -> str:
        request = ChartRequest(means=True, points=_AXIS_POINTS, x_metric=x)
        return reader.chart(name, "metric", y, request)

    def explain(metric: str, which: str) -> str:
        what = f"what mattered for {metric} in {name}"
        return answer_or_failure(what, reader.sweep, name, metric, which)

    def compare(a: str, b: str) -> str:
        what = f"the comparison of {name}/{a} with {b}"
        return answer_or_failure(what, reader.comparison, (name, a), (name, b))

    trials = [trial["trial"] for trial in overview["trials"]]
    compared = _leading(reader, name, trials, metrics[:1])
    # All pairs of the first trials come before any pair with a later one.
    pairs = sorted(itertools.permutations(compared, 2), key=lambda p: max(map(compared.index, p)))
    results = itertools.product(metrics if len(trials) > 1 else (), WHICH)
    return {
        "compared": compared,
        "roles": json.loads(reader.roles(name)),
        "results": [[list(key), explain(*key)] for key in results],
        "axes": _within(_AXES_BYTES // experiments, itertools.product(axes, metrics), chart),
        "comparisons": _within(_COMPARISON_BYTES // experiments, pairs, compare),
    }


def _is_progress(metric: str) -> bool:
    own = set(names.words(metric))
    return names.is_counter(metric) or bool(own & _AMOUNTS and not own & {"per", "s", "sec"})


def _leading(reader: PageReader, name: str, trials: list[str], metrics: list[str]) -> list[str]:
    """The best by the first metric, or else the first."""
    values: dict[str, Any] = next(iter(json.loads(reader.values(name, metrics)).values()), {})

    def place(trial: str) -> tuple[bool, float]:
        if (best := values.get(trial, {}).get("best")) is None:
            return True, 0
        return False, -best if values[trial]["mode"] == "max" else best

    return sorted(trials, key=place)[:_MAX_COMPARED]


def _within(
    room: int, keys: Iterable[tuple[str, str]], answer: Callable[[str, str], str]
) -> list[list[Any]]:
    found: list[list[Any]] = []
    for key in keys:
        text = answer(*key)
        if (room := room - len(text)) < 0:
            break
        found.append([list(key), text])
    return found
