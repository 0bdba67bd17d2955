"""One printed line, taken apart into its counters, its pairs and the numbers that are neither."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from otel_ml._convert.importing.formats import cells
from otel_ml._convert.importing.formats.cells import normal_name
from otel_ml._convert.importing.formats.rows import HELD_OUT, STEPS, in_split, like_a_metric
from otel_ml._convert.importing.options import ImportOptions

_ESCAPES = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]|\x08+")
_NUMBER = r"[+-]?(?:(?:\d[\d.,]{0,40}\d|\d\.?|\.\d{1,40})(?:e[+-]?\d{1,4})?|nan|inf(?:inity)?)"
_ENDS = r"%?(?=$|[\s;|)\]}'\"]|[,.](?!\d))"
_WORD = r"[^\W\d][\w/@-]{0,200}"
_PAIR = re.compile(
    r"(?<![\w/.@-])-{0,2}(?P<name>[^\W\d][\w/.@-]{0,200}(?:\([\w%]{1,9}\))?)['\"]?"
    r"(?: {0,40}(?P<equals>=)(?!=)| ?:)[ \t]{0,16}"
    r"(?:['\"]?(?:tensor\(\[?|np\.\w{1,9}\(|array\()?"
    rf"(?P<number>{_NUMBER}){_ENDS}"
    r"|(?=['\"]?(?P<other>[^\s,;|'\"]{0,40})))",
    re.I,
)
_COUNTER = re.compile(
    r"(?<![\w/.-])(?P<name>global[ _]step|step|iteration|iter|epoch|episode|round|batch)['\"]?"
    r" {0,2}(?P<sign>[:=#])? {0,8}[\[(]? {0,8}(?P<count>\d{1,3}(?:,\d{3})+|\d{1,18})"
    r"(?![\w]|[.,]\d)(?P<total> ?/ {0,8}\d+(?:,\d{3})*)?",
    re.I,
)
_SPLIT = re.compile(rf"(?<![\w/.-])(?:({HELD_OUT}|best)|train|training)(?![\w/-]|\.\w)", re.I)
_RANK = re.compile(
    r"(?i)\[(?:rank|default)[ =:_]{0,2}(\d{1,6})(?:/\d+)?\]|^rank[ =:]{1,2}(\d{1,6})\b"
)
_SPACED = re.compile(
    rf"(?i)(?<![\w/.@-])(?P<name>{_WORD}) {{1,8}}(?=(?P<number>{_NUMBER})(?P<end>{_ENDS}))"
    r"(?![\d.]{1,80} (?:->|to ))"
)
# What stands before and after `name 0.5` when it is a field of its own, and no part of a sentence.
_OPENS_FIELD = re.compile(
    rf"(?i)(?:^|[,;|\t#:\])]| -|\d[%a-z]{{0,3}}| ) {{0,8}}(?<![\w/])(?:(?P<word>{_WORD}) )?$"
)
_CLOSES_FIELD = re.compile(rf" {{0,8}}(?:$|[,;|\t#(]|- |\.$)|  | (?:{_WORD} )?{_WORD}[ =:]+-?\.?\d")
_LINKING_WORD = re.compile(r"(?i)to|from|of|in|at|by|on|is|was|for|with|after|and|than|took")
# Words that make one name with the next: "tokens per step" is no step, nor "error rate" a "rate".
_JOINED = re.compile(
    r"(?i)(?<![\w/.@-])((?:per|every)(?= (?:step|iter|epoch|episode|round|batch))"
    r"|[a-z]{1,20}(?= (?:rate|norm|scale|decay|size) ?[:=])|[dg](?= loss)) "
)
_SECTION = re.compile(rf"(?i)\W{{0,80}}(?:({HELD_OUT})|train|training)\W{{0,80}}")
_KATIB = re.compile(r"\{metricName: ([^\s,]{1,200}), metricValue: ")
_AFTER_A_WORD = re.compile(r"(?<![=\w./-])(?!INFO|DEBUG|WARN)[^\W\d]\w* $")
_STRAY = re.compile(
    r"(?:(?<![\w/.@-])(?P<name>[^\W\d][\w/.@-]{0,60}(?: ?\([\w%/]{1,20}\))?)['\"]?[ =:|'\"]{1,24})?"
    r"(?<![\w./-])[-+$]?\.?\d(?:[^\s,;|'\"()\[\]{}]|,(?=\d)){0,40}"
)
_CLOCK = re.compile(r"^[\W\d]{0,20}?(?:[IWEF]\d{4} )?\d\d:\d\d:\d\d(?:[.,]\d+)?")
_SURE_STEPS = frozenset(STEPS) - {"batch", "epochs", "steps"}
_LETTER = re.compile(r"[^\W\d]")
_DIGITS = re.compile(r"[-+]?\d[\d.,]*(?:e[-+]?\d+)?")


class Pair(NamedTuple):
    given: str  # The name as it was printed.
    name: str  # With its split, as in `val/loss`.
    number: str  # "" if the value is something else.
    other: str
    has_equals: bool
    is_tight: bool  # As in `cuda:0`.
    in_prose: bool  # A plain word stands before it.


class Stray(NamedTuple):
    """A number that is no step, no time and no value of a pair."""

    name: str  # The word before it, or else its form.
    text: str


@dataclass(slots=True)
class Line:
    number: int
    text: str  # As printed, without colours.
    body: str  # Without its times and its rank.
    time_ns: int | None
    rank: int

    @classmethod
    def of(cls, text: str, number: int) -> "Line":
        text = body = _ESCAPES.sub(" " if "\b" in text else "", text)
        if not body.isascii():
            body = unicodedata.normalize("NFKC", body).replace("−", "-")
        # Where a collector put its own time in front, the job's comes last.
        stamps = [stamp for stamp in cells.STAMP.finditer(body) if stamp["H"]]
        if stamps:
            body = cells.STAMP.sub("@", body)
        if rank := _RANK.search(body):
            body = _RANK.sub("", body)
        time_ns = cells.stamp_ns(stamps[-1]) if stamps else None
        return cls(number, text, body, time_ns, int(rank[1] or rank[2]) if rank else 0)

    @property
    def where(self) -> str:
        return f"line {self.number}"


@dataclass(slots=True)
class Fields:
    line: Line
    counters: dict[str, int]  # By normal name.
    pairs: list[Pair]
    rest: str  # What remains of the line without its counters and its numeric pairs.
    counter_is_pair: bool  # `epoch: 10` may be a setting, and `Epoch 10` or `epoch: 3/10` not.
    counter_in_prose: bool

    @property
    def numbers(self) -> list[Pair]:
        """The numeric pairs that are not steps."""
        return [p for p in self.pairs if p.number and normal_name(p.given) not in STEPS]

    @property
    def position(self) -> tuple[object, ...]:
        """Its counters' values, a fractional epoch among them. Empty if it has none."""
        given = (p.number for p in self.pairs if p.number and normal_name(p.given) in STEPS)
        return (*self.counters.values(), *given)

    @property
    def has_step(self) -> bool:
        """`batch=16` and `epochs=3` count a run's steps only where nothing else does."""
        names = {normal_name(pair.given) for pair in self.pairs if pair.number} | set(self.counters)
        return not names.isdisjoint(_SURE_STEPS)

    @property
    def has_words(self) -> bool:
        return bool(_LETTER.search(self.rest))


def form_of(text: str) -> str:
    """The same for lines that differ only in their numbers."""
    return " ".join(_DIGITS.sub("0", text[:200]).split())


def strays(text: str) -> Iterator[Stray]:
    for found in _STRAY.finditer(_CLOCK.sub("", text)):
        yield Stray(found["name"] or form_of(found[0]), found[0])


class LineSplitter:
    """Remembers what holds from line to line: the split, and whether there have been steps."""

    def __init__(self, options: ImportOptions) -> None:
        self._options = options
        self._section = ""  # As from "Validation" on a line of its own.
        self._has_had_counter = False

    def split(self, line: Line) -> Fields:
        text = _JOINED.sub(r"\1_", _KATIB.sub(r"\1=", line.body))
        found: dict[str, re.Match[str]] = {}

        def take_counter(counter: re.Match[str]) -> str:
            # A later one is as in "best at epoch 3". It stays, as a stray.
            is_first = found.setdefault(normal_name(counter["name"]), counter) is counter
            return "#" if is_first else f"{counter['name']} '{counter['count']}"

        section, text = _SECTION.fullmatch(text), _COUNTER.sub(take_counter, text)
        if section or found:
            self._section = (section and section[1]) or ""
        self._has_had_counter |= bool(found)
        if self._has_had_counter or self._options.wanted:
            is_report = bool(found) and like_a_metric(text)
            text = _SPACED.sub(lambda spaced: self._as_pair(spaced, is_report), text)
        pairs, rest = self._pairs(text)
        first = next(iter(found.values()), None)
        return Fields(
            line=line,
            counters={name: int(each["count"].replace(",", "")) for name, each in found.items()},
            pairs=pairs,
            rest=rest,
            counter_is_pair=bool(first and first["sign"] in (":", "=") and not first["total"]),
            counter_in_prose=bool(first and _follows_a_word(first)),
        )

    def _as_pair(self, spaced: re.Match[str], is_report: bool) -> str:
        """`loss 0.5` as `loss=0.5`. Other names must stand apart, beside a step and a metric."""
        name, text = spaced["name"], spaced.string
        is_named = like_a_metric(name) or self._options.asking_for(name)
        if is_named and not spaced["number"].lstrip("+-").isdigit():
            return f"{name}="
        if not (is_report or self._options.asking_for(name)) or _LINKING_WORD.fullmatch(name):
            return spaced[0]
        opens = _OPENS_FIELD.search(text, max(0, spaced.start() - 40), spaced.start())
        if not (opens and _CLOSES_FIELD.match(text, spaced.end("end"))):
            return spaced[0]
        if is_named or not opens["word"] or _SPLIT.fullmatch(opens["word"]):
            return f"{name}="
        # The word before it has been passed already, so a mark joins the two afterwards.
        return spaced[0] if _LINKING_WORD.fullmatch(opens["word"]) else f"\0{name}="

    def _pairs(self, text: str) -> tuple[list[Pair], str]:
        text = text.replace(" \0", "_")
        pairs, rest = [], []
        split, at, kept = self._section, 0, 0
        for found in _PAIR.finditer(text):
            given, number = found["name"], found["number"] or ""
            for word in _SPLIT.finditer(f"{text[at : found.start()]} {'' if number else given}"):
                split = word[1] or ""
            at = found.end()
            pair = Pair(
                given=given,
                name=in_split(split, given),
                number=number,
                other=found["other"] or "",
                has_equals=bool(found["equals"]),
                is_tight=found[0].endswith(f"{given}:{number}"),
                in_prose=_follows_a_word(found),
            )
            pairs.append(pair)
            if number:
                split = "" if split.lower() == "best" else split
                rest.append(text[kept : found.start()])
                kept = found.end()
        return pairs, " # ".join([*rest, text[kept:]])


def _follows_a_word(found: re.Match[str]) -> bool:
    return bool(_AFTER_A_WORD.search(found.string, max(0, found.start() - 30), found.start()))
