"""Which fields of a row are its step, its time, its trial and its metrics."""

import math
import re
from collections.abc import Collection
from typing import Any

from otel_ml._base import limits
from otel_ml._convert.importing.formats import cells
from otel_ml._convert.importing.formats.cells import normal_name
from otel_ml._convert.importing.formats.row_kinds import RowKinds
from otel_ml._convert.importing.formats.tune import TuneFormat, TuneRows
from otel_ml._convert.importing.points import IGNORED_FOR_RESTARTS, ParsedFile, Points

# As `normal_name` spells them, and in order of preference.
STEPS = (
    *("trainingiteration", "globalstep", "trainerglobalstep", "trainglobalstep", "step"),
    *("currentsteps", "iteration", "iter", "epoch", "episode", "round", "timestep"),
    *("totaltimesteps", "timetotaltimesteps", "timesteps", "steps", "epochs", "batch"),
)
TIMES = ("timestamp", "walltime", "time", "datetime", "ts", "asctime", "createdat", "date")
_SPLITS = ("split", "phase", "mode", "stage", "subset", "set", "dataset")
_TRIALS = ("experiment", "run", "runid", "runname", "trial", "trialid", "fold")
# These may also change from step to step within one trial.
_PERHAPS_TRIALS = ("model", "seed", "rank")
LABELS = (*_SPLITS, *_TRIALS, *_PERHAPS_TRIALS)
_NAMES = ("metric", "metricname", "tag", "key", "name", "variable")
_KNOWN = frozenset((*STEPS, *TIMES, *LABELS, *_NAMES, "value"))
_LIKE_A_METRIC = re.compile(
    r"(?i)loss|accuracy|reward|perplexity|precision|recall"
    r"|(?<![a-z])(acc|auc|f1|ppl|mse|mae|rmse|bleu|wer|m?iou)(?![a-z])"
)
_WITH_UNIT = re.compile(r"\W{0,2}\d[\d.,]{0,30} ?[^\d\s]{1,8}")
_MAX_TRIALS = 20_000

HELD_OUT = r"val|valid|validation|test|eval|evaluation|dev"
_HELD_OUT = re.compile(rf"(?i)({HELD_OUT})(?![a-z])")
_OWN_SPLIT = re.compile(rf"(?i)({HELD_OUT}|train|training)[_/.-]")


def like_a_metric(name: str) -> bool:
    return bool(_LIKE_A_METRIC.search(name))


def in_split(split: str, name: str) -> str:
    """`val/loss` for the `loss` of split `val`, but `val_loss` as it is."""
    if not split or normal_name(name) == "epoch":
        return name
    says_its_split = _HELD_OUT.match(split) and _OWN_SPLIT.match(name)
    return name if says_its_split else f"{split}/{name}"


class Rows:
    """Adds flat rows to a parsed file. `strict` is for tables: all rows have a step or none."""

    def __init__(
        self, parsed: ParsedFile, *, strict: bool = False, part: str = "", is_printed: bool = False
    ) -> None:
        self.axis = ""  # What the last step counted.
        self.has_steps = False
        self.tune = TuneRows(parsed)
        self._parsed, self._strict = parsed, strict
        self._note = parsed.notes.add
        self._part = self._trial = part
        self._main_split: str | None = None
        self._step: int | None = None
        self._fractional = False
        self._unstepped = 0
        self._numeric: set[str] = set()
        self._is_printed = is_printed
        self._kinds: dict[Points, RowKinds] = {}
        self._moments: dict[Points, tuple[int, dict[str, float]]] = {}  # The last step's values.

    def add(
        self,
        row: dict[str, Any],
        where: str,
        time_ns: int | None = None,
        config: Any = None,
        unwanted: Collection[str] = (),
    ) -> None:
        """Takes `row` apart. `unwanted` names are not stored, but count as reports do."""
        known: dict[str, str] = {}  # The keys that have a role, by normal name.
        for key in row:
            if (name := normal_name(key)) in _KNOWN and row[key] is not None and row[key] != "":
                known.setdefault(name, key)
        is_long = "value" in known and _name_column(row, known) is not None
        tuned = self.tune.is_result(row, known)
        epoch = cells.as_float(row[known["epoch"]]) if "epoch" in known else None
        before = self._step
        try:
            step = self._take_step(row, known, epoch)
        except ValueError as error:
            self._note(str(error), where, ", ".join(f"{k}={v}" for k, v in list(row.items())[:9]))
            return
        time_ns = self._take_time(row, known, where) or time_ns
        goes_on = step is None or (before is not None and step > before)
        if (points := self._points(row, {} if tuned else known, goes_on, where)) is None:
            self._note(f"skipped trials after the first {_MAX_TRIALS:,}", where)
            return
        if tuned:
            self.tune.take(row, points)
        if isinstance(config, dict):
            points.params = config
        split = "" if tuned else self._take_split(row, known)
        if is_long and (label := _name_column(row, known)) is not None:
            name, value = row.pop(label), row.pop(known["value"])
            row.pop("attempt", None)
            row[name] = value
        if not (values := self._values(row, split, where)):
            return
        if self._step is None:
            what = "rows without a whole step or epoch are numbered in order, from 0"
            self._note(what + ("; --pattern can name the step" if self._is_printed else ""))
        if step is not None and not unwanted:
            if (kinds := self._kinds.get(points)) is None:
                kinds = self._kinds[points] = RowKinds(points)
            values = kinds.set_apart(values, step, where)
        if not (self._strict or is_long):
            step = self._place(points, values, step, where)
        if unwanted:
            dropped = {in_split(split, name) for name in unwanted}
            values = {name: value for name, value in values.items() if name not in dropped}
        points.add(values, step, time_ns, self.axis, math.nan if epoch is None else epoch)

    def _place(self, points: Points, values: dict[str, float], step: int | None, where: str) -> int:
        """A row without a step is level with the row before it, unless it repeats a name."""
        at, level = self._moments.get(points, (step or 0, {}))
        if step is not None and step != at:
            self._moments[points] = step, values
            return step
        repeated = (values.keys() & level.keys()) - IGNORED_FOR_RESTARTS
        if step is None and repeated:
            at, level = min(at + 1, limits.STEP_RANGE[-1]), {}
        elif self._is_printed:
            what = "names have several values at one step; --pattern can tell them apart"
            for name in sorted(repeated):
                if repr(level[name]) != repr(values[name]):
                    self._parsed.notes.add_name(what, where, name)
        self._moments[points] = at, level | values
        return at

    def _take_step(
        self, row: dict[str, Any], known: dict[str, str], epoch: float | None
    ) -> int | None:
        for name in STEPS:
            if name not in known or (name == "epoch" and self._fractional):
                continue
            given = row[known[name]]
            # As in "3/10".
            step = cells.step(given.partition("/")[0] if isinstance(given, str) else given)
            # A Trainer rounds its epoch, so a long run begins with several rows at 0.0.
            if name == "epoch" and step == 0 == self._step and self._repeats_rounded(given, row):
                step = None
            if step is not None:
                del row[known[name]]
                self.has_steps, self._step, self.axis = True, step, name
                return step
            if name != "epoch" or epoch is None or not math.isfinite(epoch):
                raise ValueError(f"skipped rows whose {known[name]!r} is no whole number")
            self._fractional = True
            if self.axis == "epoch":
                self._unstepped = (self._step or 0) + 1
                self._step, self.axis = None, ""
        if not self._strict:
            return self._step
        if self._step is not None:
            raise ValueError("skipped rows that have no step")
        self._unstepped += 1
        return self._unstepped - 1

    def _repeats_rounded(self, epoch: Any, row: dict[str, Any]) -> bool:
        level = {name for _, values in self._moments.values() for name in values}
        return self.axis == "epoch" and str(epoch) == "0.0" and not level.isdisjoint(row)

    def _take_time(self, row: dict[str, Any], known: dict[str, str], where: str) -> int | None:
        for name in TIMES:
            if (key := known.get(name)) is None:
                continue
            given = row[key]
            if name == "time" and "date" in known and isinstance(given, str) and ":" in given:
                given = cells.time_ns(f"{row[known['date']]} {given}") or given
            if (time_ns := cells.time_ns(given)) is not None:
                del row[key]
                return time_ns
            # A small `time` is a duration, and so a metric.
            if name not in ("time", "walltime", "ts") or cells.as_float(given) is None:
                del row[key]
                self._note(
                    f"cannot tell the time from {key!r}, so its values take a nearby one; write "
                    "it as 2024-01-31T12:00:00Z or as Unix time",
                    f"{given!r:.40} in {where}",
                )
        return None

    def _points(
        self, row: dict[str, Any], known: dict[str, str], goes_on: bool, where: str
    ) -> Points | None:
        self._trial = _take_labels(row, known, _TRIALS) or self._trial
        if more := _take_labels(row, known, _PERHAPS_TRIALS):
            part = f"{self._trial}/{more}" if self._trial else more
            is_same = goes_on and self._parsed.parts and self._part.startswith(self._trial)
            if is_same and part not in self._parsed.parts:
                self._note("skipped labels that change within a trial", f"{more!r:.60} in {where}")
                part = self._part
        else:
            part = self._part if self._part.startswith(f"{self._trial}/") else self._trial
        if part not in self._parsed.parts and len(self._parsed.parts) >= _MAX_TRIALS:
            return None
        self._part = part
        return self._parsed.part(part)

    def _take_split(self, row: dict[str, Any], known: dict[str, str]) -> str:
        """Training and validation rows must not make one curve. The former keep their names."""
        keys = [known[name] for name in _SPLITS if name in known]
        texts = [
            key for key in keys if isinstance(row[key], str) and cells.as_float(row[key]) is None
        ]
        if not (split := "/".join(row.pop(key) for key in texts)):
            return ""
        if self._main_split is None and not any(map(_HELD_OUT.match, split.split("/"))):
            self._main_split = normal_name(split)
        if normal_name(split) == self._main_split:
            return ""
        self._note(f"names have {texts[0]!r} in front, to keep its values apart", f"{split!r:.60}")
        return split

    def _values(self, row: dict[str, Any], split: str, where: str) -> dict[str, float]:
        values = {}
        for key, given in row.items():
            if (value := given if type(given) is float else cells.as_float(given)) is not None:
                values[in_split(split, key) if split else key] = value
                self._numeric.add(key)
            elif given is None:
                if self._parsed.kind != TuneFormat.name or key in self._numeric:
                    self._parsed.notes.add_name("skipped values that are null", where, key)
            elif given in ("", "{}", []):
                continue
            elif key in self._numeric or (isinstance(given, str) and _looks_measured(key, given)):
                place = f"{given!r:.40} in {where}"
                self._note(f"skipped values of {key!r:.60} that are no numbers", place)
            else:
                what, shown = "skipped fields that hold text or lists", f"{key!r:.60}"
                self._parsed.notes.add_name(what, where, key, shown=f"{shown} ({given!r:.30})")
        return values


def _name_column(row: dict[str, Any], known: dict[str, str]) -> str | None:
    """In a long table, the column that says which metric the row's `value` is."""
    columns = (known[name] for name in _NAMES if name in known)
    return next((column for column in columns if isinstance(row.get(column), str)), None)


def _looks_measured(name: str, text: str) -> bool:
    return like_a_metric(name) or bool(_WITH_UNIT.fullmatch(text))


def _take_labels(row: dict[str, Any], known: dict[str, str], columns: tuple[str, ...]) -> str:
    labels = []
    for key in (known[name] for name in columns if name in known):
        if isinstance(row[key], str) and cells.number(row[key]) is None:
            labels.append(row.pop(key))
        elif (whole := cells.step(row[key])) is not None:
            labels.append(f"{key}={whole}")
            # A rank may as well be a metric.
            if normal_name(key) != "rank" or "attempt" in row:
                del row[key]
    return "/".join(labels)
