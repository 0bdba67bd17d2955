"""What people and actions are told about a firing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from otel_ml._alarms.engine.monitor import Change
from otel_ml._base.secrets import scrub
from otel_ml._base.text import printable

_UNHEARD_S = 30  # Three heartbeats.
_ENDINGS = {
    "recovered": "",
    "ended": ", which has ended",
    "restarted": ", which has restarted",
    "lost": ", which is given up as lost",
}


@dataclass(frozen=True)
class Notice:
    """`trial` and `step` are None for an alarm about the whole experiment. `time` is Unix time."""

    alarm: str
    when: str
    experiment: str
    trial: str | None
    step: int | None
    time: float
    values: Mapping[str, float | None]
    text: str

    def __str__(self) -> str:
        return self.text


def describe(change: Change, data: Sequence[str]) -> Notice:
    """`data` names the places where the experiment is recorded."""
    alarm, trial = change.alarm, change.trial
    about = f"experiment {change.experiment!r}"
    if trial:
        about = f"trial {trial.name!r} of {about}"
    if change.cleared:
        lines = [f"Alarm {alarm.name!r} cleared for {about}{_ENDINGS[change.cleared]}."]
    else:
        step = "" if change.step is None else f" at step {change.step}"
        held = f", for {alarm.for_s:g} s" if alarm.for_s else ""
        lines = [f"Alarm {alarm.name!r} fired for {about}{step}."]
        lines.append(f"Condition: {' '.join(alarm.when.split())}{held}")
        lines += _details(change, data)
    text = scrub("\n".join(map(printable, lines)))
    where = (change.experiment, trial.name if trial else None, change.step)
    return Notice(alarm.name, alarm.when, *where, change.time_ns / 1e9, change.values, text)


def _details(change: Change, data: Sequence[str]) -> list[str]:
    trial = change.trial or next(iter(change.among), None)
    facts = {
        "Values": list_values(change.values),
        "Trials": ", ".join(repr(met.name) for met in change.among),
        "Host": trial and trial.host and f"{trial.host}, rank {trial.subject.rank}",
        "Data": ", ".join(data),
        "TensorBoard": trial and trial.attributes.get("tensorboard"),
        "Storage": trial and trial.attributes.get("storage_path"),
    }
    lines = [f"{label}: {fact}" for label, fact in facts.items() if fact]
    if trial and trial.ended is None and change.unheard_s > _UNHEARD_S:
        lines.append(f"No heartbeat for {change.unheard_s:.0f} s: it is dead, frozen or cut off.")
    return lines


def list_values(values: Mapping[str, float | None]) -> str:
    return ", ".join(f"{k} = {'unknown' if v is None else f'{v:.6g}'}" for k, v in values.items())


def as_json(notice: Notice) -> dict[str, Any]:
    """In strict JSON's types: NaN and infinity become text."""
    names = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
    values = {
        key: value if value is None or math.isfinite(value) else names[str(value)]
        for key, value in notice.values.items()
    }
    return {**vars(notice), "values": values}
