"""The counts of benchmarks/wide_sweep.py, at a small size. Its timings are not asserted."""

import runpy

from support import ROOT


def test_a_sweep_is_read_once_and_one_trial_without_the_rest():
    measure = runpy.run_path(str(ROOT / "benchmarks" / "wide_sweep.py"))["measure"]

    work, objects = measure(trials=100, steps=20)

    assert objects == 200
    for place in ("folder", "S3"):
        first, repeat = work[place, "first ls"], work[place, "repeat ls"]
        assert (first.files, len(first.result.json())) == (200, 100)
        assert (repeat.files, repeat.cache_reads, repeat.fetches) == (0, 0, 0)
        assert repeat.result.json() == first.result.json()
        assert work[place, "show one"].result.json()["metrics"]["loss"]["count"] == 20
    assert work["S3", "first ls"].listings <= 4
    assert work["S3", "show one"].fetches == 2
