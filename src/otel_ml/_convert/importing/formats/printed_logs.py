"""What a job printed: `name=value` and `name: value` among other text."""

import fnmatch
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from otel_ml._convert.importing.formats import cells
from otel_ml._convert.importing.formats.cells import normal_name
from otel_ml._convert.importing.formats.open_log import OpenLog
from otel_ml._convert.importing.formats.protocol import LogFormat, LogReader
from otel_ml._convert.importing.formats.rows import HELD_OUT, STEPS, Rows, in_split, like_a_metric
from otel_ml._convert.importing.points import NotALog, ParsedFile

_MAX_LINE_CHARS = 100_000
_ESCAPES = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]|\x08+")
_NUMBER = r"[+-]?(?:(?:\d[\d.,]{0,40}\d|\d\.?|\.\d{1,40})(?:e[+-]?\d{1,4})?|nan|inf(?:inity)?)"
_PAIR = re.compile(
    r"(?<![\w/.@-])-{0,2}(?P<name>[^\W\d][\w/.@-]{0,200}(?:\([\w%]{1,9}\))?)['\"]?"
    r"(?: {0,8}(?P<equals>=)(?!=)| ?:)[ \t]{0,16}"
    r"(?:['\"]?(?:tensor\(\[?|np\.\w{1,9}\(|array\()?"
    rf"(?P<number>{_NUMBER})%?(?=$|[\s;|)\]}}'\"]|[,.](?!\d))"
    r"|(?=['\"]?(?P<other>[^\s,;|'\"]{0,40})))",
    re.I,
)
_COUNTER = re.compile(
    r"(?<![\w/.-])(?P<name>global[ _]step|step|iteration|iter|epoch|episode|round|batch)['\"]?"
    r" {0,2}[:=#]? {0,8}[\[(]? {0,8}(?P<count>\d{1,3}(?:,\d{3})+|\d{1,18})"
    r"(?![\w]|[.,]\d)(?: ?/ ?\d+)?",
    re.I,
)
_SPLIT = re.compile(rf"(?<![\w/.-])(?:({HELD_OUT}|best)|train|training)(?![\w/-]|\.\w)", re.I)
_RANK = re.compile(
    r"(?i)\[(?:rank|default)[ =:_]{0,2}(\d{1,6})(?:/\d+)?\]|^rank[ =:]{1,2}(\d{1,6})\b"
)
_SPACED = re.compile(
    r"(?<![\w/.@-])([^\W\d][\w/@-]{0,200}) {1,8}(?=-?\d{1,40}(?:\.\d|e[+-]\d)|(?i:nan|-?inf)\b)"
    r"(?![\d.]{1,80} (?:->|to ))"
)
# Words that make one name with the next: "tokens per step" is no step, nor "error rate" a "rate".
_JOINED = re.compile(
    r"(?i)(?<![\w/.@-])((?:per|every)(?= (?:step|iter|epoch|episode|round|batch))"
    r"|[a-z]{1,20}(?= (?:rate|norm|scale|decay) ?[:=])|[dg](?= loss)) "
)
_SECTION = re.compile(rf"(?i)\W{{0,80}}(?:({HELD_OUT})|train|training)\W{{0,80}}")
_KATIB = re.compile(r"\{metricName: ([^\s,]{1,200}), metricValue: ")
_SETTINGS = re.compile(r"\bNamespace\(")
_CLOCKS = ("timestamp", "time", "ts", "walltime")
_OTHER_FILE_NAMES = re.compile(r"(?i)(\.(err|log\.[\d_.-]+|[oe]\d+)|^(stdout|stderr|log))(\.gz)?$")


class PrintedFormat(LogFormat):
    name = "text"
    extensions = (".log", ".txt", ".out")

    def claims(self, file_name: str) -> bool:
        return super().claims(file_name) or bool(_OTHER_FILE_NAMES.search(file_name))

    def reader_for(self, log: OpenLog) -> LogReader:
        return PrintedReader(log.parsed, log.wanted)


class PrintedReader(LogReader):
    """Each line is judged by what came before it, so a file reads the same as it grows."""

    def __init__(self, parsed: ParsedFile, wanted: Sequence[str]) -> None:
        self._looks_like_training = bool(wanted)
        self._parsed, self._wanted = parsed, wanted
        self._rows: dict[int, Rows] = {}
        self._taken: set[str] = set()
        self._heading: dict[str, Any] = {}  # As from "Epoch 3/10" on a line of its own.
        self._section = ""  # As from "Validation" on a line of its own.

    def read(self, log: OpenLog) -> int | None:
        for number, line in log.new_lines():
            self._line(line, number)
        return log.lines_offset()

    def check(self, log: OpenLog) -> None:
        if not (self._looks_like_training or log.named):
            raise NotALog("no line looks like a metric; --metric NAME takes one")
        if self._wanted and self._parsed.is_empty() and not self._parsed.notes.lines():
            raise NotALog("no name given with --metric has a value")

    def _line(self, line: str, number: int) -> None:
        where = f"line {number}"
        if len(line) > _MAX_LINE_CHARS:
            self._parsed.notes.add(f"skipped lines of over {_MAX_LINE_CHARS:,} characters", where)
            return
        if not line.isascii():
            line = unicodedata.normalize("NFKC", line).replace("−", "-")
        line = _ESCAPES.sub(" " if "\b" in line else "", line)
        # Where a collector put its own time in front, the job's comes last.
        stamps = [stamp for stamp in cells.STAMP.finditer(line) if stamp["H"]]
        if stamps:
            line = cells.STAMP.sub("@", line)
        line, rank = _KATIB.sub(r"\1=", line), _RANK.search(line)
        if rank:
            line = _RANK.sub("", line)
        if _SETTINGS.search(line):
            self._settings(line)
            return
        line, counters = _JOINED.sub(r"\1_", line), dict[str, int]()
        for found in _COUNTER.finditer(line):  # A later one is as in "best at epoch 3".
            counters.setdefault(normal_name(found["name"]), int(found["count"].replace(",", "")))
        if (section := _SECTION.fullmatch(line)) or counters:
            self._section = (section and section[1]) or ""
        # A batch number alone says nothing of how far the run is.
        if "batch" in counters and ("epoch" in counters or "epoch" in self._heading):
            del counters["batch"]
        if "epoch" in counters or not self._heading.keys() - counters.keys():
            self._heading = dict(counters) or self._heading
        else:
            self._heading |= counters
        if counters or self._heading:
            line = _SPACED.sub(self._with_equals, _COUNTER.sub("#", line))
        row = self._pairs(line, bool(counters), where)
        if row.keys() & self._taken:
            carried = self._heading if "epoch" not in row else {}
            if counters:
                carried = {"epoch": carried["epoch"]} if "epoch" in carried else {}
            time_ns = cells.stamp_ns(stamps[-1]) if stamps else None
            # Ranks print out of step with each other, which would look like restarts.
            own = int(rank[1] or rank[2]) if rank else 0
            if own not in self._rows:
                self._rows[own] = Rows(self._parsed, part=f"rank={own}" if own else "")
            self._rows[own].add({**carried, **counters, **row}, where, time_ns)

    def _pairs(self, line: str, has_counter: bool, where: str) -> dict[str, Any]:
        pairs = [pair for pair in _PAIR.finditer(line) if not self._is_address(pair)]
        numbers = [pair for pair in pairs if pair["number"]]
        names_a_metric = any(like_a_metric(pair["name"]) for pair in numbers)
        # Settings are mostly whole numbers in prose; measurements have a fraction.
        has_fraction = any(pair["equals"] and not pair["number"].isdigit() for pair in numbers)
        only_pairs = bool(numbers) and all(pair["equals"] for pair in numbers)
        only_pairs = only_pairs and not re.search(r"[^\W\d]", _PAIR.sub("", line))
        self._looks_like_training |= names_a_metric or only_pairs or (has_counter and has_fraction)
        row: dict[str, Any] = {}
        split, at = self._section, 0
        for pair in pairs:
            given = pair["name"]
            label = "" if pair["number"] else given
            for word in _SPLIT.finditer(f"{line[at : pair.start()]} {label}"):
                split = word[1] or ""
            at = pair.end()
            name = in_split(split, given)
            split = "" if split.lower() == "best" and pair["number"] else split
            known = name in self._taken or self._is_wanted(name, given)
            if not pair["number"]:
                if known or (like_a_metric(given) and not self._wanted):
                    what = f"skipped values of {name!r:.60} that are no numbers"
                    self._parsed.notes.add(what, f"{pair['other']!r} in {where}")
                elif (
                    (has_counter or names_a_metric)
                    and pair["other"][:1].isdigit()
                    and not self._wanted
                ):
                    what = "skipped values that are more than a number"
                    self._parsed.notes.add(what, f"{given}={pair['other']} in {where}")
            elif normal_name(given) in STEPS or (
                given in _CLOCKS and cells.time_ns(pair["number"])
            ):
                row[given.lower()] = pair["number"]
            elif known or (
                not self._wanted
                and (
                    has_counter
                    or names_a_metric
                    or (pair["equals"] and (has_fraction or only_pairs))
                )
            ):
                self._take(row, name, pair["number"], where)
            elif not self._wanted:
                what = "skipped names that look like settings; --metric NAME takes one"
                self._parsed.notes.add(what, f"{given!r:.60} in {where}")
        return row

    def _with_equals(self, spaced: re.Match[str]) -> str:
        name = spaced[1]
        return f"{name}=" if like_a_metric(name) or self._is_wanted(name, name) else spaced[0]

    def _is_address(self, pair: re.Match[str]) -> bool:
        """As in `cuda:0` and `train.py:12`."""
        name, number = pair["name"], pair["number"] or ""
        if not (number.isdigit() and pair[0].endswith(f"{name}:{number}")):
            return False
        is_ours = like_a_metric(name) or name in self._taken or self._is_wanted(name, name)
        return name.endswith(".py") or not is_ours

    def _take(self, row: dict[str, Any], name: str, text: str, where: str) -> None:
        marks = cells.decimal_marks(text) if "," in text else "."
        if len(marks) != 1 or (value := cells.number(text, marks)) is None:
            what = f"skipped values of {name!r:.60} that could be read in two ways or none"
            self._parsed.notes.add(what, f"{text!r} in {where}")
        elif name in row:
            self._parsed.notes.add(f"skipped a second {name!r:.60} on one line", where)
        else:
            row[name] = value
            self._taken.add(name)

    def _is_wanted(self, name: str, given: str) -> bool:
        return any(
            text == pattern or fnmatch.fnmatchcase(text, pattern)
            for pattern in self._wanted
            for text in (name, given)
        )

    def _settings(self, line: str) -> None:
        for pair in _PAIR.finditer(line):
            if pair["equals"]:
                value = cells.setting((pair["number"] or pair["other"]).rstrip(")"))
                self._parsed.part().params[pair["name"]] = value
