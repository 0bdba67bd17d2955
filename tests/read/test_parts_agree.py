"""Whatever parts an archive has, and however it came by them, it reads the same."""

import pathlib
import random
import re
import shutil

import pytest

import otel_ml
from otel_ml._format.layout import Selection
from otel_ml._read.feed import Feed
from otel_ml._read.source import open_source
from support import histories
from support.parts import (
    as_objects,
    compact,
    globbed,
    parts_in,
    read_afresh,
    stored_points,
    tables_of,
    write_foreign_file,
    write_odd_trial,
)

SEEDS = [*range(1, 13), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(13, 400))]
NUMBER = re.compile(r"(?<=': )(-?\d+\.\d+(?:e-\d+)?)")


def arrivals(rng):
    """Each file, or the next bytes of one. Journals grow in order, and objects come in any."""
    queues = []
    for file in sorted(pathlib.Path("made").rglob("*s_*")):
        key, data = str(file.relative_to("made")), file.read_bytes()
        ways = rng.choice(["journal", "objects", "journal objects"]) if ".gz" in key else ""
        if "journal" in ways or not ways:
            cuts = sorted(rng.sample(range(1, len(data)), 3)) if ways else []
            pieces = zip([0, *cuts], [*cuts, len(data)], strict=True)
            queues.append([(key, data[start:end]) for start, end in pieces])
        if "objects" in ways:
            queues += [[one] for one in as_objects(file, rng)]
    while queues := [queue for queue in queues if queue]:
        yield rng.choice(queues).pop(0)


def append(archive, key, data):
    (path := pathlib.Path(archive, key)).parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)


def records_of(archive):
    feed = Feed(open_source(archive))
    records = feed.read(feed.changes(Selection()).entries)
    return sorted((one.origin.writer, one.seq, type(one).__name__) for one in records)


def assert_equal(tables, expected, may_prune):
    """Once their OTLP is pruned, reports have whole microseconds, and so may durations."""
    tables, expected = dict(tables), dict(expected)
    for name in ("trials", "goodput", "findings") if may_prune else ():
        found, wanted = (NUMBER.split("".join(one.pop(name))) for one in (tables, expected))
        assert found[::2] == wanted[::2]
        for number, other in zip(found[1::2], wanted[1::2], strict=True):
            assert float(number) == pytest.approx(float(other), abs=3e-6, rel=0)
    assert tables == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_every_table_is_the_same_with_no_parts_some_and_all(seed, small_parts):
    rng, may_prune = random.Random(seed), seed % 2
    histories.write("made", seed)
    write_odd_trial("made", seed)
    write_odd_trial("made", -seed, experiment="Other one", records=10)
    write_foreign_file(pathlib.Path("made/experiment=exp/logs_foreign.json"))
    write_foreign_file(pathlib.Path("made/shared/logs_foreign.json"))
    pathlib.Path("compacted").mkdir()
    follower, everything = otel_ml.read("compacted"), list(arrivals(rng))
    moments = rng.sample(range(2, len(everything)), 9)

    def assert_same():
        expected = tables_of(otel_ml.read("plain"))
        assert_equal(tables_of(otel_ml.read("compacted")), expected, may_prune)
        assert_equal(tables_of(follower), expected, may_prune)

    for number, (key, data) in enumerate(everything):
        append("plain", key, data)
        append("compacted", key, data)
        if number not in moments:
            continue
        act = rng.choice(["compact", "compact", "rival", "rival", "lose or prune", "follow"])
        if (
            act == "rival"
        ):  # Its parts turn up at a later moment, and overlap those made until then.
            if pathlib.Path("rival").exists():
                for columns in pathlib.Path("rival").rglob("columns"):
                    target = "compacted" / columns.relative_to("rival")
                    shutil.copytree(columns, target, dirs_exist_ok=True)
                shutil.rmtree("rival")
            else:
                shutil.copytree("plain", "rival")
                compact("rival")
        elif act == "follow":
            follower.metrics(experiment="exp")
        elif act == "compact" or may_prune:
            compact("compacted", *["--prune"] * (act != "compact"))
        elif parts := parts_in("compacted"):
            rng.choice(parts).unlink()
        if moments.index(number) < 2:
            assert_same()

    assert_same()
    compact("compacted", *["--prune"] * may_prune)
    expected = read_afresh("plain")
    assert_equal(read_afresh("compacted"), expected, may_prune)
    assert_equal(tables_of(follower), expected, may_prune)
    assert globbed("compacted") == stored_points("plain")
    assert records_of("compacted") == records_of("plain")
