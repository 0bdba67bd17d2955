"""The tables of one experiment, one trial or everything, as a store holds them now."""

import functools
import json
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from otel_ml._model.life_cycle import TRIAL_START
from otel_ml._read import arrow, attempts, curves, guests, series
from otel_ml._read.arrow import FLOAT, INT, TEXT, TIME, Array, Columns, json_text
from otel_ml._read.attempts import Trials
from otel_ml._read.store import Store

_TRIALS = {"experiment": TEXT, "trial": TEXT, "status": TEXT, "attempts": INT, "ranks": INT}
_TRIALS |= {"start": TIME, "end": TIME, "duration_s": FLOAT, "step": INT}
_TRIALS |= {"params": TEXT, "error": TEXT}
_ATTEMPTS = {"experiment": TEXT, "trial": TEXT, "attempt": INT, "rank": INT, "status": TEXT}
_ATTEMPTS |= {"start": TIME, "end": TIME, "last_seen": TIME, "host": TEXT, "pid": INT}
_ATTEMPTS |= {"params": TEXT, "attributes": TEXT, "error": TEXT}
_WHO = ("experiment", "trial", "attempt", "rank")


class View:
    def __init__(self, store: Store, experiment: str | None, trial: str | None) -> None:
        self.store, self._streams = store, store.catalogue.streams.items
        wanted = (
            experiment in (None, s.experiment) and trial in (None, s.trial) for s in self._streams
        )
        self.selected = np.fromiter(wanted, bool, len(self._streams))
        self.by_trial = attempts.group(store.catalogue, np.flatnonzero(self.selected).tolist())
        # For each stream: the position of its trial, its attempt (0 for none) and its rank.
        self._trial, self._attempt, self._rank = np.zeros((3, len(self._streams)), np.int64)
        self._guest = np.zeros(len(self._streams), bool)
        for position, tries in enumerate(self.by_trial.values()):
            for attempt in tries:
                for guest in attempt.guests:
                    self._guest[guest.streams] = True
                for run in attempt.everyone:
                    self._trial[run.streams] = position
                    self._attempt[run.streams], self._rank[run.streams] = attempt.number, run.rank

    def trials(self) -> Any:
        now, rows = time.time_ns(), []
        for (experiment, trial), tries in self._shown.items():
            last, runs = tries[-1], [run for attempt in tries for run in attempt.everyone]
            status, start = last.status(now), min(run.start_ns for run in runs)
            ends = [run.end_ns for run in last.runs]
            end = None if None in ends else max(filter(None, ends), default=0)
            live = status in ("running", "stalled")
            until = now if live else end or max(run.seen_ns for run in last.everyone)
            steps = (self._progress.get(s) for run in last.everyone for s in run.streams)
            step = max(filter(None, steps), default=(0, None))[1]
            by_rank = sorted(last.everyone, key=lambda run: -run.rank)
            params = {k: v for run in by_rank for k, v in (run.facts.get("params") or {}).items()}
            failures = sorted((run.end_ns or 0, run.error) for run in last.runs if run.error)
            head = (experiment, trial, status, len(tries), len({run.rank for run in last.everyone}))
            tail = (step, json_text(params), failures[0][1] if failures else None)
            rows.append((*head, start, end, max(0, until - start) / 1e9, *tail))
        return arrow.table(_TRIALS, rows)

    def attempts(self) -> Any:
        now, rows, gpus = time.time_ns(), [], []
        for key, tries in self._shown.items():
            for attempt in tries:
                for rank in sorted({run.rank for run in attempt.everyone}):
                    # A guest is the process itself, and knows best where it runs.
                    run, *guests = (run for run in attempt.everyone if run.rank == rank)
                    everyone = [run, *guests]
                    facts = {k: v for r in everyone for k, v in r.facts.items() if v}
                    params, attributes = (
                        json_text(
                            {k: v for r in everyone for k, v in (r.facts.get(f) or {}).items()}
                        )
                        for f in ("params", "attributes")
                    )
                    pid = facts.get("pid") or (facts.get("process") or {}).get("pid")
                    times = (run.start_ns, run.end_ns, max(r.seen_ns for r in everyone))
                    head = (*key, attempt.number, rank, attempt.status_of(run, now), *times)
                    rows.append((*head, everyone[-1].host, pid, params, attributes, run.error))
                    gpus.append([gpu["uuid"] for gpu in facts.get("gpus", ())])
        offsets = arrow.numbers(np.cumsum([0, *map(len, gpus)], dtype=np.int32))
        uuids = arrow.column([uuid for some in gpus for uuid in some], TEXT)
        lists = pa.ListArray.from_arrays(offsets, uuids)
        return arrow.table(_ATTEMPTS, rows).add_column(
            list(_ATTEMPTS).index("params"), "gpus", lists
        )

    def index(self, names: Sequence[str] = ()) -> Columns:
        """The series of metrics, with the position of each one's `trial`, `attempt` and `rank`."""
        index = guests.index(self.store, self.selected, names, self._guest, self._trial)
        who = {"trial": self._trial, "attempt": self._attempt, "rank": self._rank}
        return index | {name: values[index["stream"]] for name, values in who.items()}

    def metrics(self, names: Sequence[str], *, as_curves: bool = False) -> Any:
        index = curves.choose(self.index(names)) if as_curves else self.index(names)
        data = self.store.data("points", index)
        data = data | {name: np.repeat(index[name], index["count"]) for name in ("stream", "name")}
        if as_curves:
            data = series.take(data, curves.current(index, data))
        if (order := series.reported_order(data, data["stream"])) is not None:
            data = series.take(data, order)
        columns = {"name": self._names(data["name"]), "step": arrow.numbers(data["step"])}
        return arrow.from_arrays(self._who(data["stream"], _WHO) | columns | _reading(data))

    def summary(self, names: Sequence[str]) -> Any:
        found = curves.summarise(self.store, curves.choose(self.index(names)))
        known = self.store.catalogue.names.items
        said = [
            {
                k: v
                for a in tries
                for r in a.everyone
                for k, v in (r.facts.get("modes") or {}).items()
            }
            for tries in self.by_trial.values()
        ]
        guess = functools.cache(curves.guess_mode)
        pairs = zip(found["trial"].tolist(), found["name"].tolist(), strict=True)
        modes = [said[trial].get(known[name]) or guess(known[name]) for trial, name in pairs]
        higher = np.array([mode == "max" for mode in modes], bool)
        for best, suffix in (("best", ""), ("best_step", "_step")):
            found[best] = np.where(higher, found[f"max{suffix}"], found[f"min{suffix}"])
        trial, finite = found["trial"], found["count"] > found["nonfinite"]
        columns = {
            "experiment": arrow.lookup([key[0] for key in self.by_trial], trial),
            "trial": arrow.lookup([key[1] for key in self.by_trial], trial),
            "name": self._names(found["name"]),
        }
        for name in ("count", "nonfinite", "last", "last_step"):
            columns[name] = arrow.numbers(found[name])
        for name in ("min", "min_step", "max", "max_step", "mode", "best", "best_step"):
            columns[name] = (
                arrow.column(modes, TEXT)
                if name == "mode"
                else arrow.numbers(found[name], None, finite)
            )
        return arrow.from_arrays(columns)

    def samples(self, names: Sequence[str]) -> Any:
        index = self.store.index("samples", self.selected, names)
        ids = {name: np.repeat(index[name], index["count"]) for name in ("stream", "name", "label")}
        data = self.store.data("samples", index) | ids
        data = series.take(data, np.argsort(data["time"], kind="stable"))
        labels, label = self.store.catalogue.labels.items, data["label"]
        gpus = arrow.lookup([json.loads(text).get("hw.id") for text in labels], label)
        columns = {"gpu": gpus, "name": self._names(data["name"]), **_reading(data)}
        columns["attributes"] = arrow.lookup(labels, label)
        return arrow.from_arrays(self._who(data["stream"], (*_WHO, "host")) | columns)

    def spans(self) -> Any:
        table = self.store.table("spans", self.selected).sort_by([("start", "ascending")])
        start, end = arrow.to_numpy(table["start"]), arrow.to_numpy(table["end"])
        columns = self._who(arrow.to_numpy(table["stream"]), (*_WHO, "host"))
        columns |= {"name": table["name"], "start": arrow.numbers(start, TIME)}
        columns |= {
            "end": arrow.numbers(end, TIME),
            "duration_s": arrow.numbers((end - start) / 1e9),
        }
        rest = ("error", "trace_id", "span_id", "parent_id", "attributes")
        return arrow.from_arrays(columns | {name: table[name] for name in rest})

    def events(self, names: Sequence[str]) -> Any:
        table = self.store.table("events", self.selected)
        stream, seq, when = (arrow.to_numpy(table[name]) for name in ("stream", "seq", "time"))
        lives = self.store.catalogue.lives
        # A start event is written again when its facts change, and only the last one counts.
        keep = [
            row
            for row, name in enumerate(table["name"].to_pylist())
            if (not names or name in names)
            and (name != TRIAL_START or lives[stream[row]].get("start", (0, -1))[1] == seq[row])
        ]
        rows = np.array(keep, np.int64)
        rows = rows[np.lexsort((seq[rows], when[rows]))]
        table = table.take(arrow.numbers(rows))
        columns = self._who(stream[rows], (*_WHO, "host", "writer"))
        columns |= {"name": table["name"], "time": arrow.numbers(when[rows], TIME)}
        return arrow.from_arrays(columns | {"body": table["body"]})

    @functools.cached_property
    def _progress(self) -> dict[int, tuple[int, int]]:
        """The time and step of each stream's last report. Marks the runs that are overdue."""
        index = self.store.index("points", self.selected)
        index = series.take(index, np.lexsort((index["last_order"], index["stream"])))
        streams, starts, counts = np.unique(index["stream"], return_index=True, return_counts=True)
        ends = starts + counts - 1
        last = zip(
            index["last_time"][ends].tolist(), index["last_step"][ends].tolist(), strict=True
        )
        progress = dict(zip(streams.tolist(), last, strict=True))
        for tries in self.by_trial.values():
            streams_now = [stream for run in tries[-1].everyone for stream in run.streams]
            if (open_runs := [run for run in tries[-1].runs if run.end_ns is None]) and (
                (mine := np.isin(index["stream"], streams_now)).any()
            ):
                series_ids = (index["stream"][mine] << 32) + index["name"][mine]
                most = np.bincount(
                    np.unique(series_ids, return_inverse=True)[1], index["count"][mine]
                )
                since = index["first_time"][mine].min(), index["last_time"][mine].max()
                for run in open_runs:
                    run.overdue = attempts.is_overdue(*since, int(most.max()))
        return progress

    @property
    def _shown(self) -> Trials:
        """Leaves out the nameless trial of an `init()` that only served to start other trials."""
        progress = self._progress

        def is_shell(run: attempts.Run) -> bool:
            nameless = run.facts.get("unnamed") and run.facts.get("has_trials")
            return bool(nameless) and not run.error and not progress.keys() & run.streams

        return {
            key: tries
            for key, tries in self.by_trial.items()
            if not all(is_shell(run) for attempt in tries for run in attempt.everyone)
        }

    def _names(self, ids: Array) -> Any:
        return arrow.lookup(self.store.catalogue.names.items, ids)

    def _who(self, stream: Array, names: Sequence[str]) -> dict[str, Any]:
        columns, attempt = {}, self._attempt[stream]
        for name in names:
            if name in ("attempt", "rank"):
                values = attempt if name == "attempt" else self._rank[stream]
                columns[name] = arrow.numbers(values, INT, attempt > 0)
            else:
                columns[name] = arrow.lookup([getattr(s, name) for s in self._streams], stream)
        return columns


def _reading(data: Columns) -> dict[str, Any]:
    return {"time": arrow.numbers(data["time"], TIME), "value": arrow.numbers(data["value"])}
