"""The `result.json` and `progress.csv` that Ray Tune writes in each trial's folder."""

import re
from typing import Any

from otel_ml._convert.importing.formats import cells
from otel_ml._convert.importing.formats.cells import normal_name
from otel_ml._convert.importing.formats.open_log import OpenLog
from otel_ml._convert.importing.formats.protocol import LogFormat
from otel_ml._convert.importing.points import ParsedFile, Points

_RESULTS, _PROGRESS = "result.json", "progress.csv"
_STATE = re.compile(r"(experiment_state|basic-variant-state|search_gen_state)-.*\.json")
# As `normal_name` spells them.
_BOOKKEEPING = {"done", "pid", "date", "hostname", "nodeip", "trialid", "experimentid"}
_BOOKKEEPING |= {"experimenttag", "checkpointdirname", "shouldcheckpoint", "iterationssincerestore"}
_ONLY_IN_TUNE = {"timethisiters", "timetotals", "iterationssincerestore", "trialid"}


class TuneFormat(LogFormat):
    name = "Tune"
    shares_folder = True
    main_file = _RESULTS  # It knows best where an attempt begins.

    def claims(self, file_name: str) -> bool:
        return file_name.lower() in (_RESULTS, _PROGRESS)

    def reader_for(self, log: OpenLog) -> None:
        """They are read as JSON or a table, with `TuneRows`: other tools use these names too."""

    def why_ignored(self, file_name: str) -> str | None:
        return "Tune's own state, with no history" if _STATE.fullmatch(file_name) else None

    def why_redundant(self, file_name: str) -> str | None:
        is_progress = file_name.lower() == _PROGRESS
        return f"{_RESULTS} has the same results, and more" if is_progress else None


class TuneRows:
    """Takes what Tune adds to a result out of the rows of one file."""

    def __init__(self, parsed: ParsedFile) -> None:
        self._parsed = parsed
        self._last: dict[str, Any] | None = None

    def is_result(self, row: dict[str, Any], known: dict[str, str]) -> bool:
        """`known` has the normal names of the row's steps."""
        return "trainingiteration" in known and any(normal_name(k) in _ONLY_IN_TUNE for k in row)

    def take(self, row: dict[str, Any], points: Points) -> None:
        self._parsed.kind = TuneFormat.name
        own = {normal_name(k): row.pop(k) for k in list(row) if normal_name(k) in _BOOKKEEPING}
        for key in [key for key in row if key == "config" or key.startswith("config/")]:
            if (setting := row.pop(key)) != "" and key != "config":
                points.params[key.removeprefix("config/")] = cells.setting(setting)
        if self._last is not None and _was_restored(self._last, own):
            points.restart()
        self._last = own
        points.host = str(own.get("hostname") or "")
        points.done = cells.as_float(own.get("done")) == 1

    def end_table(self) -> None:
        if self._last is not None:
            self._parsed.notes.add(
                "Tune's CSV lacks every metric that the first result lacked; import result.json if "
                "you have it"
            )


def _was_restored(last: dict[str, Any], own: dict[str, Any]) -> bool:
    before, now = (cells.step(result.get("iterationssincerestore")) for result in (last, own))
    moved = any(own.get(key) != last.get(key) for key in ("pid", "hostname"))
    return moved or (before is not None and now is not None and now < before)
