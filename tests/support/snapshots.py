"""What tools/snapshot and the tests of frozen archives share."""

import json
import math
import subprocess
import sys

S3 = "s3://archive/runs"
# Findings and goodput are worked out, and may improve.
STORED_TABLES = (
    *("trials", "attempts", "metrics", "curves", "summary", "media"),
    *("samples", "spans", "events", "stacks", "logs"),
)

_WITH_CLOCK = """
import sys, time
shift_ns, real_ns = int(sys.argv.pop(1)), time.time_ns
time.time_ns = lambda: real_ns() + shift_ns
time.time = lambda: time.time_ns() / 1e9
from otel_ml._cli.app import main
main()
"""


def columns_of(archive, table):
    """As JSON can hold them."""
    options = {"content": True} if table == "media" else {}
    found = getattr(archive, table)(**options)
    return {name: _plain(found[name]) for name in found.column_names}


def _plain(column):
    values = (column.cast("int64") if "timestamp" in str(column.type) else column).to_pylist()
    return [repr(value) if _is_no_json(value) else value for value in values]


def _is_no_json(value):
    return isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value))


def watch_until(alarm, archive, *, shift_ns=0):
    """Run `otel-ml watch` on rules.toml until this alarm fires. Returns all that fired."""
    options = ["--rules", "rules.toml", "--delay-s", "0", "--json"]
    command = [sys.executable, "-c", _WITH_CLOCK, str(shift_ns), "watch", archive, *options]
    rows = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        try:
            while not rows or rows[-1]["alarm"] != alarm:
                rows.append(json.loads(watch.stdout.readline()))
        finally:
            watch.terminate()
        rows += map(json.loads, watch.stdout)
    return [(row["alarm"], row["trial"]) for row in rows if row["state"] == "firing"]
