"""What `jobs/resuming_job.py` says that it logged, and how an archive compares with that."""

import collections
import pathlib
from typing import NamedTuple

# A kill costs the last 250 ms (reliability.md), and the copies of a tracker's values that are
# waiting (trackers.md): for 50 ms each, but a name's first value for 2 s.
KILL_COSTS_S = 0.25 + 0.05
FIRST_VALUE_WAITS_S = 2.0


class Entry(NamedTuple):
    value: float
    logged_at: float | None  # None if the process ended inside the call.


class Ledger(NamedTuple):
    restart: int
    rank: int
    pid: int
    path: pathlib.Path

    def entries(self):
        """By step."""
        found = {}
        for line in self.path.read_text().splitlines():
            step, value, *at = line.split()
            found[int(step)] = Entry(float.fromhex(value), float(at[0]) if at else None)
        return found

    @property
    def has_steps(self):
        return self.path.stat().st_size > 0


def ledgers():
    paths = pathlib.Path("ledgers").glob("*")
    return sorted(Ledger(*map(int, path.name.split("-")), path) for path in paths)


def read_back(archive):
    """The steps and values of `loss`, by the id of the process."""
    pids = {(row["attempt"], row["rank"]): row["pid"] for row in archive.attempts().to_pylist()}
    found = collections.defaultdict(list)
    for row in archive.metrics("loss").to_pylist():
        found[pids.get((row["attempt"], row["rank"]))].append((row["step"], row["value"]))
    return found


class Comparison(NamedTuple):
    faults: list
    lost: int
    lost_s: float  # How long before the end the oldest lost value was logged.


def compare(ledger, points, *, killed_at, has_finished):
    """`points` must be the ledger's, in order and once each, less what the process's end cost.

    `killed_at` is None for a rank that its peer's end, or torchrun, brought down. It lived at
    least until its last entry.
    """
    entries, name = ledger.entries(), f"Rank {ledger.rank} of start {ledger.restart}"
    logged = [(step, entry.value) for step, entry in entries.items()]
    if points != logged[: len(points)]:
        at = next(i for i, point in enumerate(points) if logged[i : i + 1] != [point])
        fault = f"{name} logged {logged[at : at + 3]}, but S3 has {points[at : at + 3]} there."
        return Comparison([fault], 0, 0.0)
    lost = [entry.logged_at for entry in list(entries.values())[len(points) :] if entry.logged_at]
    if not lost:
        return Comparison([], 0, 0.0)
    lost_s = max(killed_at or 0, lost[-1]) - lost[0]
    allowed_s = KILL_COSTS_S if points else KILL_COSTS_S + FIRST_VALUE_WAITS_S
    faults = []
    if has_finished or lost_s > allowed_s:
        faults.append(f"{name} lost its last {len(lost)} steps, {lost_s:.2f} s before its end.")
    return Comparison(faults, len(lost), lost_s if points else 0.0)
