"""Public logs that are kept outside the project, against what other readers find in them."""

import itertools
import json
import math

import pytest

import otel_ml
from support import ROOT
from support.importing import archive_bytes, columns, do_import, remarks, series, trials

LOGS = ROOT.parent / "shared" / "samples" / "logs"
if not LOGS.exists():
    pytest.skip("the public sample logs are not here", allow_module_level=True)

FOLDERS = json.loads((LOGS / "expected.json").read_text())["folders"]
READS = [
    pytest.param(LOGS / folder / key, read["metrics"], id=f"{folder}/{key}")
    for folder, about in FOLDERS.items()
    for key, read in about["reads"].items()
    if folder != "otlp-1" and read["metrics"]
]


def assert_as_expected(found, expected):
    for name, want in expected.items():
        points = found[name]
        steps = [step for step, _ in points]
        first, last = ([s, "NaN" if v == "nan" else v] for s, v in (points[0], points[-1]))
        assert want == {
            "count": len(points),
            "first": first,
            "last": last,
            "non_finite": sum(not math.isfinite(float(value)) for _, value in points),
            "distinct_steps": len(set(steps)),
            "step_goes_back": sum(b < a for a, b in itertools.pairwise(steps)),
        }, name


@pytest.mark.parametrize(("path", "expected"), READS)
def test_each_log_alone(path, expected):
    do_import(path)

    assert_as_expected(series(), expected)


def test_a_fit_and_a_test_in_two_files_make_one_curve_for_each_name():
    expected = FOLDERS["tb-1"]["reads"]["."]["metrics"]

    do_import(LOGS / "tb-1")

    summary = columns(otel_ml.read("otel-ml-data").summary(), "name", "count", "last")
    assert set(summary) >= {(name, m["count"], m["last"][1]) for name, m in expected.items()}
    assert [name for name, _, _ in summary if name.startswith("worker/")] == []
    assert trials("attempts", "ranks") == [(1, 1)]


def test_the_whole_tree_twice():
    summary = do_import(LOGS)
    before = archive_bytes()
    do_import(LOGS)

    assert archive_bytes() == before
    for path, expected in (read.values for read in READS):
        (trial,) = (
            row["trial"]
            for row in summary["trials"]
            if str(path) in row["files"]
            or LOGS / row["trial"] == (path.parent if path.name == "progress.csv" else path)
        )
        assert_as_expected(series(trial), expected)
    restarted = {trial: count for trial, count in trials("trial", "attempts") if count > 1}
    assert restarted == {"tb-4/train": 2, "tb-4/validation": 2}
    assert set(series("katib-2/stdout")) == {"accuracy", "loss"}
    assert "invalid-format.json: skipped lines that are not JSON (line 1, and 1 more)" in remarks(
        summary
    )
    assert "trace.json: OTLP needs no import" in remarks(summary)


def test_the_otlp_examples_open_in_the_reader():
    archive = otel_ml.read(LOGS / "otlp-1")

    samples = dict(columns(archive.samples(), "name", "value"))
    for name, want in FOLDERS["otlp-1"]["reads"]["metrics.json"]["metrics"].items():
        stored = f"{name}.sum" if "istogram" in want["type"] else name
        assert samples[stored] == want["first"][1]
    assert (archive.spans().num_rows, archive.events().num_rows) == (1, 2)
    assert archive.problems == []
