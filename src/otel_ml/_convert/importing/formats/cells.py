"""Names, numbers, steps and times as people and programs write them."""

import functools
import math
import re
import unicodedata
from datetime import datetime, timedelta, timezone
from typing import Any

from otel_ml._base import limits

_PLAIN = re.compile(r"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?|nan|inf|infinity)", re.I | re.A)
_WRAPPED = re.compile(
    r"(?:tensor|[aA]rray|tf\.Tensor|(?:np|numpy)\.\w+)\(\[?([^,()\[\]]+)\]?(?:,.*)?\)|\[([^,]+)\]"
)
_WORDS = {"true": 1.0, "false": 0.0, "∞": math.inf, "-∞": -math.inf}
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(?:[, ']\d{3})+(?:\.\d*)?", re.A),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(?:[. ']\d{3})+(?:,\d*)?", re.A),
}
_SIGNS = str.maketrans({"−": "-", "–": "-", "’": "'"})

STAMP = re.compile(
    r"(?<!\d)(?:(?P<y>\d{4})[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?)"
    r"|(?P<day>\d\d?)(?:\.(?P<month>\d\d?)\.|[ -](?P<word>[A-Z][a-z]{2})[a-z]{0,6}[ -])"
    r"(?P<year>\d{4}))"
    r"(?:(?:[T_]|,? )(?P<H>\d\d?)[:-](?P<M>\d\d)(?:[:-](?P<S>\d\d)(?:[.,](?P<part>\d{1,9}))?)?"
    r"(?: ?(?P<half>[AP]M)\b)?"
    r"(?: ?(?P<zone>Z\b|UTC\b|GMT\b|[+-]\d\d:?\d\d(?!\d))|(?P<hours>[+-]\d\d(?!\d)))?)?",
    re.A,
)
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")


@functools.lru_cache(maxsize=1 << 16)
def normal_name(name: str) -> str:
    """`Global Step`, `global_step` and `globalStep` are one name."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).lower()


def _tidy(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_SIGNS)
    return text.strip().removesuffix("%").rstrip()


def number(text: str, decimal: str = ".") -> float | None:
    """The number that all of `text` is, given its decimal mark. `93.5%` is 93.5."""
    if decimal == "." and _PLAIN.fullmatch(text):
        return float(text)
    if len(text) > 400:
        return None
    text = _tidy(text)
    if wrapped := _WRAPPED.fullmatch(text):
        text, decimal = (wrapped[1] or wrapped[2]).strip(), "."
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(r"[, ']" if decimal == "." else r"[. ']", "", text)
    if decimal == ",":
        text = "" if "." in text else text.replace(",", ".")
    return float(text) if _PLAIN.fullmatch(text) else _WORDS.get(text.lower())


def is_number(text: str) -> bool:
    """With either decimal mark."""
    return number(text) is not None or number(text, ",") is not None


def as_float(value: Any) -> float | None:
    """The number that a cell or a JSON value is."""
    if isinstance(value, str):
        return number(value)
    if isinstance(value, int | float):
        try:
            return float(value)
        except OverflowError:
            return math.inf if value > 0 else -math.inf
    return None


def decimal_marks(text: str) -> str:
    """The marks under which `text` is a number, if that matters: "1,234" has both."""
    if ("," not in text and "." not in text) or "(" in text or "[" in text:
        return ""
    return "".join(mark for mark in ".," if number(text, mark) is not None)


def step(value: Any) -> int | None:
    if isinstance(value, str):
        digits = value.strip()
        exact = digits.isascii() and digits.isdigit() and len(digits) < 20
        value = int(digits) if exact else number(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and value in limits.STEP_RANGE else None


def setting(value: Any) -> Any:
    """A parameter that was written as text, as what it was."""
    if not isinstance(value, str):
        return value
    if _PLAIN.fullmatch(value):
        return int(value) if value.lstrip("-").isdigit() and len(value) < 20 else float(value)
    return {"True": True, "False": False, "None": None}.get(value, value)


def time_ns(value: Any) -> int | None:
    """A date, or Unix time in seconds, milliseconds, microseconds or nanoseconds."""
    if isinstance(value, str):
        if match := STAMP.fullmatch(value.strip()):
            return stamp_ns(match)
        value = step(value) or number(value)
    if type(value) in (int, float):
        # From 2001 on: smaller numbers are durations.
        for scale in (10**9, 10**6, 10**3, 1):
            if 10**18 <= value * scale < 4 * 10**18:
                exact = isinstance(value, int)
                return int(value * scale if exact else round(value * (scale / 1000)) * 1000)
    return None


def stamp_ns(match: re.Match[str]) -> int | None:
    """The time in a match of STAMP. Without a zone, it is local."""
    try:
        month = _MONTHS.index(match["word"]) + 1 if match["word"] else match["m"] or match["month"]
        date = int(match["y"] or match["year"]), int(month), int(match["d"] or match["day"])
        hour, minute, second = (int(match[name] or 0) for name in "HMS")
        if match["half"]:
            hour = hour % 12 + 12 * (match["half"] == "PM")
        zone = None
        if said := (match["zone"] or match["hours"] or "").replace(":", ""):
            offset = timedelta()
            if said[0] in "+-":
                offset = timedelta(hours=int(said[1:3]), minutes=int(said[3:] or 0))
            zone = timezone(-offset if said[0] == "-" else offset)
        seconds = int(datetime(*date, hour, minute, second, tzinfo=zone).timestamp())
    except (ValueError, OverflowError, OSError):
        return None
    total = seconds * 10**9 + int((match["part"] or "").ljust(9, "0"))
    return total if 0 < total < 2**63 - 10**12 else None
