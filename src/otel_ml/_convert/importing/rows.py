"""Which fields of a row are its step, its time, its trial and its metrics."""

import functools
import math
import re
import unicodedata
from typing import Any

from otel_ml._convert.importing import cells
from otel_ml._convert.importing.points import ParsedFile, Points

# As `plain` spells them, and in order of preference.
STEPS = (
    *("trainingiteration", "globalstep", "trainerglobalstep", "trainglobalstep", "step"),
    *("currentsteps", "iteration", "iter", "epoch", "episode", "round", "timestep"),
    *("totaltimesteps", "timetotaltimesteps", "timesteps", "steps", "epochs", "batch"),
)
_TIMES = ("timestamp", "walltime", "time", "datetime", "ts", "asctime", "createdat", "date")
_SPLITS = ("split", "phase", "mode", "stage", "subset", "set", "dataset")
_TRIALS = ("experiment", "run", "runid", "runname", "trial", "trialid", "fold")
# These may also change from step to step within one trial.
_PERHAPS_TRIALS = ("model", "seed", "rank")
_NAMES = ("metric", "metricname", "tag", "key", "name", "variable")
_KNOWN = frozenset((*STEPS, *_TIMES, *_SPLITS, *_TRIALS, *_PERHAPS_TRIALS, *_NAMES, "value"))
_TUNE_OWN = {"done", "pid", "date", "hostname", "nodeip", "trialid", "experimentid"}
_TUNE_OWN |= {"experimenttag", "checkpointdirname", "shouldcheckpoint", "iterationssincerestore"}
_TUNE_SIGNS = {"timethisiters", "timetotals", "iterationssincerestore", "trialid"}
_LIKE_A_METRIC = re.compile(
    r"(?i)loss|accuracy|reward|perplexity|precision|recall"
    r"|(?<![a-z])(acc|auc|f1|ppl|mse|mae|rmse|bleu|wer|m?iou)(?![a-z])"
)
_WITH_UNIT = re.compile(r"\W{0,2}\d[\d.,]{0,30} ?[^\d\s]{1,8}")
_MAX_TRIALS = 20_000

HELD_OUT = r"val|valid|validation|test|eval|evaluation|dev"
_HELD_OUT = re.compile(rf"(?i)({HELD_OUT})(?![a-z])")
_OWN_SPLIT = re.compile(rf"(?i)({HELD_OUT}|train|training)[_/.-]")


@functools.lru_cache(maxsize=1 << 16)
def plain(name: str) -> str:
    """`Global Step`, `global_step` and `globalStep` are one name."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).lower()


def like_a_metric(name: str) -> bool:
    return bool(_LIKE_A_METRIC.search(name))


def in_split(split: str, name: str) -> str:
    """`val/loss` for the `loss` of split `val`, but `val_loss` as it is."""
    is_apart = not split or plain(name) == "epoch"
    return (
        name
        if is_apart or (_HELD_OUT.match(split) and _OWN_SPLIT.match(name))
        else f"{split}/{name}"
    )


class Rows:
    """Adds flat rows to a reading. `strict` is for tables, where every row has a step or none."""

    def __init__(self, reading: ParsedFile, *, strict: bool = False, part: str = "") -> None:
        self.axis = ""  # What the last step counted.
        self.has_steps = False
        self._reading, self._strict = reading, strict
        self._note = reading.notes.add
        self._part = self._trial = part
        self._main_split: str | None = None
        self._step: int | None = None
        self._fractional = False
        self._unstepped = 0
        self._tune: dict[str, Any] | None = None
        self._numeric: set[str] = set()

    def add(
        self, row: dict[str, Any], where: str, time_ns: int | None = None, config: Any = None
    ) -> None:
        """Takes `row` apart."""
        known: dict[str, str] = {}
        for key in row:
            if (name := plain(key)) in _KNOWN and row[key] is not None and row[key] != "":
                known.setdefault(name, key)
        is_long = "value" in known and any(
            isinstance(row.get(known.get(n, "")), str) for n in _NAMES
        )
        tuned = "trainingiteration" in known and any(plain(key) in _TUNE_SIGNS for key in row)
        epoch = _number(row[known["epoch"]]) if "epoch" in known else None
        before = self._step
        try:
            step = self._take_step(row, known, epoch)
        except ValueError as error:
            self._note(str(error), where)
            return
        time_ns = self._take_time(row, known, where) or time_ns
        goes_on = step is None or (before is not None and step > before)
        if (points := self._points(row, {} if tuned else known, goes_on)) is None:
            self._note(f"skipped trials after the first {_MAX_TRIALS:,}", where)
            return
        if tuned:
            self._take_tune(row, points)
        if isinstance(config, dict):
            points.params = config
        split = "" if tuned else self._take_split(row, known)
        if is_long:
            label = next(known[n] for n in _NAMES if isinstance(row.get(known.get(n, "")), str))
            name, value = row.pop(label), row.pop(known["value"])
            row.pop("attempt", None)
            row[name] = value
        if values := self._values(row, split, where):
            if self._step is None:
                self._note("rows without a whole step or epoch are numbered in order, from 0")
            points.add(values, step, time_ns, self.axis, math.nan if epoch is None else epoch)

    def _take_step(
        self, row: dict[str, Any], known: dict[str, str], epoch: float | None
    ) -> int | None:
        for name in STEPS:
            if name not in known or (name == "epoch" and self._fractional):
                continue
            given = row[known[name]]
            # As in "3/10".
            step = cells.step(given.partition("/")[0] if isinstance(given, str) else given)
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

    def _take_time(self, row: dict[str, Any], known: dict[str, str], where: str) -> int | None:
        for name in _TIMES:
            if (key := known.get(name)) is None:
                continue
            given = row[key]
            if name == "time" and "date" in known and isinstance(given, str) and ":" in given:
                given = cells.time_ns(f"{row[known['date']]} {given}") or given
            if (time_ns := cells.time_ns(given)) is not None:
                del row[key]
                return time_ns
            # A small `time` is a duration, and so a metric.
            if name not in ("time", "walltime", "ts") or _number(given) is None:
                del row[key]
                self._note(
                    f"cannot tell the time from {key!r}, so its values take a nearby one; write "
                    "it as 2024-01-31T12:00:00Z or as Unix time",
                    f"{given!r:.40} in {where}",
                )
        return None

    def _points(self, row: dict[str, Any], known: dict[str, str], goes_on: bool) -> Points | None:
        self._trial = _take_labels(row, known, _TRIALS) or self._trial
        if more := _take_labels(row, known, _PERHAPS_TRIALS):
            part = f"{self._trial}/{more}" if self._trial else more
            is_same = goes_on and self._reading.parts and self._part.startswith(self._trial)
            part = self._part if is_same and part not in self._reading.parts else part
        else:
            part = self._part if self._part.startswith(f"{self._trial}/") else self._trial
        if part not in self._reading.parts and len(self._reading.parts) >= _MAX_TRIALS:
            return None
        self._part = part
        return self._reading.part(part)

    def _take_split(self, row: dict[str, Any], known: dict[str, str]) -> str:
        """Training and validation rows must not make one curve. The former keep their names."""
        keys = [known[name] for name in _SPLITS if name in known]
        texts = [key for key in keys if isinstance(row[key], str) and _number(row[key]) is None]
        if not (split := "/".join(row.pop(key) for key in texts)):
            return ""
        if self._main_split is None and not any(map(_HELD_OUT.match, split.split("/"))):
            self._main_split = plain(split)
        if plain(split) == self._main_split:
            return ""
        self._note(f"names have {texts[0]!r} in front, to keep its values apart", f"{split!r:.60}")
        return split

    def _take_tune(self, row: dict[str, Any], points: Points) -> None:
        self._reading.kind = "Tune"
        own = {plain(key): row.pop(key) for key in list(row) if plain(key) in _TUNE_OWN}
        for key in [key for key in row if key == "config" or key.startswith("config/")]:
            if (setting := row.pop(key)) != "" and key != "config":
                points.params[key.removeprefix("config/")] = cells.setting(setting)
        if self._tune is not None:
            before, now = (cells.step(r.get("iterationssincerestore")) for r in (self._tune, own))
            moved = any(own.get(key) != self._tune.get(key) for key in ("pid", "hostname"))
            if moved or (before is not None and now is not None and now < before):
                points.restart()
        self._tune = own
        points.host, points.done = str(own.get("hostname") or ""), _number(own.get("done")) == 1

    def _values(self, row: dict[str, Any], split: str, where: str) -> dict[str, float]:
        values = {}
        for key, given in row.items():
            if (value := given if type(given) is float else _number(given)) is not None:
                values[in_split(split, key) if split else key] = value
                self._numeric.add(key)
            elif given is None or given in ("", "{}", []):
                continue
            elif key in self._numeric or (isinstance(given, str) and _looks_measured(key, given)):
                place = f"{given!r:.40} in {where}"
                self._note(f"skipped values of {key!r:.60} that are no numbers", place)
            else:
                place = f"{key!r:.60} is {given!r:.30} in {where}"
                self._note("skipped fields that hold text or lists", place)
        return values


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
            if plain(key) != "rank" or "attempt" in row:
                del row[key]
    return "/".join(labels)


def _number(value: Any) -> float | None:
    if isinstance(value, str):
        return cells.number(value)
    if isinstance(value, int | float):
        try:
            return float(value)
        except OverflowError:
            return math.inf if value > 0 else -math.inf
    return None
