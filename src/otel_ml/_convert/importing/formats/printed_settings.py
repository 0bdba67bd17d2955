"""Tells the settings that a job prints from its curves.

Lines are held until training is seen to have begun, which is when a report comes a second time with
another step or value. What stood before the first report is settings.
"""

import collections
import re
from collections.abc import Callable, Sequence
from typing import Any

from otel_ml._convert.importing.formats import cells
from otel_ml._convert.importing.formats.printed_lines import Fields, Pair, strays
from otel_ml._convert.importing.formats.printed_reports import PrintedReports
from otel_ml._convert.importing.formats.rows import like_a_metric
from otel_ml._convert.importing.points import ParsedFile
from otel_ml._model import names

_MAX_HELD = 20_000
_NEAR_LINES = 10
_LIKE_A_SETTING = re.compile(
    r"(?i)(?<![a-z])(weights?|scale|scaling|coef+|coefficient|factor|alpha|beta|gamma|lambda|w"
    r"|steps|interval|freq|thr|thresh|threshold|use|target|mixed)(?![a-z])"
)
_MAY_BE_WHOLE = re.compile(r"(?i)(loss|accuracy|reward)$|^acc$")
_ANNOUNCES = re.compile(
    r"\bNamespace\(|(?:\b(?i:configs?|cfg|configuration|args|hparams|hyper-?parameters|options|opts"
    r"|settings)|Config|[Aa]rguments|Parameters)['\"]? ?(?::\s*(?:$|[^\d\s])|=|[({])"
)
_FLAGS = ("True", "False", "None", "true", "false", "null")
_NESTED = re.compile(r"^\s|,\s*$|\w\(\w+=")


def _results(fields: Fields) -> list[Pair]:
    """`val_loss=0.5`, but neither `loss_weight=0.5` nor `precision=16`."""
    return [
        pair
        for pair in fields.numbers
        if like_a_metric(pair.given)
        and not _LIKE_A_SETTING.search(pair.given)
        and (not pair.number.isdigit() or _MAY_BE_WHOLE.search(pair.given))
    ]


def lists_settings(fields: Fields) -> bool:
    """Whether the line says that it does, or is full of flags."""
    if "Namespace(" in fields.line.body:
        return True
    is_list = _ANNOUNCES.search(fields.line.body) or (
        len(fields.pairs) >= 3 and sum(p.other.rstrip(")}") in _FLAGS for p in fields.pairs) >= 3
    )
    if not is_list:
        return False
    return not (fields.has_step and _results(fields))


def is_measurement(fields: Fields, pairs: Sequence[Pair]) -> bool:
    """For a line with no step and nothing like a loss. Settings are mostly whole, or in prose."""
    if any(pair.has_equals and not pair.number.isdigit() for pair in pairs):
        return True
    return has_only_pairs(fields, pairs)


def has_only_pairs(fields: Fields, pairs: Sequence[Pair]) -> bool:
    if not pairs or not all(pair.has_equals for pair in pairs):
        return False
    texts = {pair.given for pair in fields.pairs if not pair.number}
    return set(re.findall(r"[^\W\d][\w/.@-]*", fields.rest)) <= texts


class SettingsFilter:
    """Passes each line on to `report`, in order, or keeps it as settings."""

    def __init__(
        self, parsed: ParsedFile, reports: PrintedReports, report: Callable[[Fields], None]
    ):
        self._parsed, self._reports, self._report = parsed, reports, report
        self._has_begun = False
        self._has_clear_start = False  # A result has come twice, or with a step.
        self._held: list[Fields] = []
        # For each kind of report: the first held line of it, and the values that it has had.
        self._seen: dict[object, tuple[int, set[object]]] = {}
        self._known: set[str] = set()  # A job that starts again prints its settings again.
        self._last_line = -_NEAR_LINES
        self._curves: set[str] = set()
        # Lines in mid-training that may be settings or the start of a curve, by their names.
        self._unsure: dict[tuple[str, ...], tuple[Fields, dict[str, Any]]] = {}
        self._last_result = 0

    def add(self, fields: Fields) -> None:
        if self._has_begun:
            self._route(fields)
        elif not (fields.pairs or fields.counters):
            self._reports.leave_line(fields.line, fields.rest)
        else:
            self._held.append(fields)
            if fields.has_step and _results(fields):
                self._has_clear_start = True
            if (first := self._first_like(fields)) is not None:
                self._has_clear_start = True
                self._begin(first)
            elif len(self._held) >= _MAX_HELD:
                self.pause(final=True)

    def begin(self) -> None:
        """The next line is a report, whatever it looks like."""
        if not self._has_begun:
            self._begin(len(self._held))

    def pause(self, *, final: bool) -> None:
        """The file ends here, for good if `final`. One report may be all that there is."""
        held = self._held
        reports = [at for at in range(len(held)) if self._is_early_result(at)]
        if not final:
            reports = [at for at in reports if held[at].position or at == len(held) - 1]
        elif not reports:
            reports = self._likeliest_reports()
        if reports:
            self._begin(reports[0])
        elif final:
            self._keep(held)
            self._held, self._seen = [], {}
        if final:
            self._settle_unsure()

    def _first_like(self, fields: Fields) -> int | None:
        """The first report of training, if this line shows which one it is."""
        numbers = fields.numbers
        if not numbers or lists_settings(fields):
            return None
        kind: object = tuple(pair.name for pair in numbers)
        values = tuple(pair.number for pair in numbers)
        if results := _results(fields):
            kind = results[0].name, fields.has_step, bool(_NESTED.search(fields.line.body))
            value, needed = (fields.position, results[0].number), 2
        elif fields.position:
            value, needed = (fields.position, ""), 2
        elif is_measurement(fields, numbers) and not _NESTED.search(fields.line.body):
            value, needed = (values, ""), 2 if len(self._held) == 2 else 3
        else:
            return None
        first, seen = self._seen.setdefault(kind, (len(self._held) - 1, set()))
        seen.add(value)
        return first if len(seen) >= needed else None

    def _likeliest_reports(self) -> list[int]:
        plain = {at: f for at, f in enumerate(self._held) if f.numbers and not lists_settings(f)}
        found = [first for first, values in self._seen.values() if len(values) > 1]
        found += [at for at, fields in plain.items() if _results(fields)]
        found += [at for at, fields in plain.items() if _leads_with_step(fields, any_count=True)]
        if len(plain) == 1:
            found += [at for at, f in plain.items() if len(f.numbers) == 1 and not f.has_words]
        return sorted(found)

    def _is_early_result(self, at: int) -> bool:
        """Whether a held line is a result, and not `z_loss: 0.001` in a list of settings."""
        fields = self._held[at]
        if not _results(fields) or lists_settings(fields):
            return False
        if fields.has_step or len(_results(fields)) > 1:
            return True
        neighbours = self._adjoins_setting(at, -1) + self._adjoins_setting(at, 1)
        is_plain = not (fields.has_words or names.is_held_out(fields.numbers[0].name))
        if neighbours == 2 or (neighbours and is_plain and self._has_clear_start):
            return False
        is_under_heading = at > 0 and _is_bare_heading(self._held[at - 1])
        return is_under_heading or fields.has_words or not _NESTED.search(fields.line.body)

    def _adjoins_setting(self, at: int, side: int) -> bool:
        if not 0 <= at + side < len(self._held):
            return False
        other = self._held[at + side]
        is_adjacent = other.line.number == self._held[at].line.number + side
        return is_adjacent and bool(other.pairs) and not _results(other)

    def _begin(self, first: int) -> None:
        held = self._held
        # What stands between "Epoch 1" and the first loss is part of training.
        for at in range(first - 1, -1, -1):
            if held[first - 1].line.number - held[at].line.number > _NEAR_LINES:
                break
            if _is_bare_heading(held[at]) and self._is_heading(at, first):
                first = at
                break
        settings = []
        for at, fields in enumerate(held[:first]):
            if self._is_early_result(at) or _leads_with_step(fields) or self._is_heading(at, first):
                self._report(fields)
            else:
                settings.append(fields)
        self._keep(settings)
        self._has_begun, self._held, self._seen = True, [], {}
        self._last_line = -_NEAR_LINES
        for fields in held[first:]:
            self._route(fields)

    def _is_heading(self, at: int, first: int) -> bool:
        """Whether a held line says how far the run is, and is not `epoch: 10` among settings."""
        fields = self._held[at]
        if not fields.counters or fields.numbers:
            return False
        if not fields.counter_is_pair or max(fields.counters.values()) <= 1:
            return True
        is_titled = fields.line.body.istitle()
        return at == first - 1 and (is_titled or not self._adjoins_setting(at, -1))

    def _route(self, fields: Fields) -> None:
        line = fields.line
        goes_on = line.number - self._last_line <= 2 and not fields.position
        is_repeated = line.body in self._known and (not fields.position or fields.counter_is_pair)
        if lists_settings(fields) or is_repeated or (goes_on and _may_be_setting(fields)):
            self._keep([fields])
        else:
            self._last_line = -_NEAR_LINES if fields.position else self._last_line
            if not self._waits(fields):
                self._curves.update(pair.name for pair in fields.numbers)
                self._report(fields)

    def _waits(self, fields: Fields) -> bool:
        """New names with no step and no result wait to be printed again at a later step."""
        if not (numbers := fields.numbers):
            return False
        if fields.position or any(like_a_metric(pair.given) for pair in numbers):
            self._last_result = fields.line.number
            return False
        kind, heading = tuple(pair.name for pair in numbers), dict(self._reports.heading)
        if not (heading and self._curves.isdisjoint(kind) and is_measurement(fields, numbers)):
            return False
        if (earlier := self._unsure.pop(kind, None)) is not None:
            first, then = earlier
            is_copy = then == heading and first.numbers == numbers
            if not is_copy and [*then.values()] <= [*heading.values()]:
                with self._reports.under(then):
                    self._report(first)
                return False
            self._keep([first])
        if len(self._unsure) >= _MAX_HELD:
            self._settle_unsure()
        self._unsure[kind] = fields, heading
        return True

    def _settle_unsure(self) -> None:
        """What was printed once is a setting if training went on after it, and else a result."""
        for fields, heading in self._unsure.values():
            if fields.line.number < self._last_result:
                self._keep([fields])
            else:
                with self._reports.under(heading):
                    self._report(fields)
        self._unsure = {}

    def _keep(self, lines: Sequence[Fields]) -> None:
        """A name with one value is a parameter. One with several is not, and may be a curve."""
        values = collections.defaultdict(set)
        for fields in lines:
            for pair in fields.pairs:
                values[pair.given].add(pair.number or pair.other)
        for fields in lines:
            line, is_list = fields.line, lists_settings(fields)
            self._last_line = line.number
            if len(self._known) < _MAX_HELD and (fields.pairs or fields.counters):
                self._known.add(line.body)
            found: dict[str, Any] = {}
            for name, count in fields.counters.items():
                if fields.counter_is_pair:
                    found[name] = count
                else:
                    self._reports.leave_name(line, name)
            for pair in fields.pairs:
                if len(values[pair.given]) == 1 and _is_parameter(pair, fields, is_list):
                    text = pair.number or pair.other.rstrip(")}")
                    found[pair.given] = cells.setting(text)
                elif pair.number:
                    self._reports.leave_name(line, pair.given)
            for name, value in found.items():
                self._parsed.part().params[name] = value
                if type(value) in (int, float):
                    what = "took names as parameters, not curves; --metric NAME takes one"
                    self._parsed.notes.add_name(what, line.where, name, line.text)
            if any(stray.name not in found for stray in strays(fields.rest)):
                self._reports.leave_line(line, fields.rest)


def _is_parameter(pair: Pair, fields: Fields, is_list: bool) -> bool:
    """Whether the pair stands apart from any sentence, and its value was read whole."""
    if pair.in_prose and not is_list:
        return False
    if pair.number and pair.is_tight and len(fields.pairs) > 1:
        return False
    # Text under a name with capitals is mostly a message, or a variable of the environment.
    is_plain_text = pair.other and not re.search(r"[(\[{<]", pair.other)
    if not pair.number and not (is_plain_text and (is_list or pair.given.islower())):
        return False
    if is_list and pair.number:
        return True
    value = re.escape(pair.number or pair.other)
    ends = (
        r"\s*$|[,;|)}\t]| [ #]| \S+[=:]" if is_list or pair.has_equals or pair.number else r"\s*$"
    )
    return bool(re.search(rf"[=:]\s*(['\"]?){value}\1(?:{ends})", fields.line.body))


def _may_be_setting(fields: Fields) -> bool:
    return bool(fields.pairs) and not _results(fields)


def _is_bare_heading(fields: Fields) -> bool:
    return bool(fields.counters) and not fields.pairs and not fields.has_words


def _leads_with_step(fields: Fields, *, any_count: bool = False) -> bool:
    """As in `step 0: lr=0.1`, but not `training to epoch 9, lr=0.1` nor `batch=32, lr=0.1`."""
    steps = [count for name, count in fields.counters.items() if name != "batch"]
    if not (steps and fields.numbers) or fields.counter_in_prose or lists_settings(fields):
        return False
    return any_count or not fields.counter_is_pair or max(steps) <= 1
