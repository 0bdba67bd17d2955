"""What Prometheus calls our series and labels.

The names are those that a Collector gives, so that one dashboard works with both routes.
"""

import re

from otel_ml._model.instruments import Instrument

_UNIT_SUFFIXES = {
    "1": "_ratio",
    "By": "_bytes",
    "Cel": "_celsius",
    "Hz": "_hertz",
    "J": "_joules",
    "s": "_seconds",
    "W": "_watts",
}
_NOT_IN_SERIES_NAME = re.compile(r"(?:^\d|[^a-zA-Z0-9:])+")
_NOT_IN_LABEL_NAME = re.compile(r"(?:^\d|[^a-zA-Z0-9])+")


def series_name(name: str, instrument: Instrument) -> str:
    series = _NOT_IN_SERIES_NAME.sub("_", name)
    is_plain_number = not instrument.unit or instrument.unit.startswith("{")  # As in {error}.
    if not is_plain_number:
        suffix = _UNIT_SUFFIXES[instrument.unit]
        series = series.removesuffix(suffix) + suffix
    if instrument.kind == "counter":
        series = series.removesuffix("_total") + "_total"
    return series


def label_name(key: str) -> str:
    return _NOT_IN_LABEL_NAME.sub("_", key)
