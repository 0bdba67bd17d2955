"""What a job reported, against what can be read back and what its archive says of itself."""

import gzip
import json
import pathlib
import random

import otel_ml

NAMES = [f"m{number}" for number in range(10)]


def report(ctx, steps):
    """Ten values a step, which do not compress."""
    for step in steps:
        ctx.report({name: random.random() for name in NAMES}, step=step)


def points(*archives):
    """The name and step of each value that is in any of them."""
    found = set()
    for archive in archives:
        table = otel_ml.read(archive).metrics()
        found.update(zip(table["name"].to_pylist(), table["step"].to_pylist(), strict=True))
    return found


def values_dropped(account):
    return sum(n for reason, n in account["dropped"].items() if reason != "other_records")


def last_health(archive="otel-ml-data"):
    bodies = otel_ml.read(archive).events("otel_ml.health")["body"].to_pylist()
    return json.loads(bodies[-1]) if bodies else None


def journal_bytes(archive="otel-ml-data"):
    """Before compression."""
    return sum(len(gzip.decompress(p.read_bytes())) for p in pathlib.Path(archive).rglob("*.gz"))
