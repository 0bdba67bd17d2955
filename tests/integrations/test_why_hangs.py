"""Real gloo jobs that hang under `otel-ml run`, and what `why` says of them."""

import sys

import pytest

from support import ROOT, free_port, wait_for
from support.under_run import kill_everything, rows, run, started

JOB = ROOT / "tests/support/jobs/hanging_job.py"


def torchrun(fault, rank, ranks):
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *where]
    return [*launcher, f"--nproc-per-node={ranks}", str(JOB), fault, str(rank)]


def blamed():
    found = (row for row in rows("findings") if row["kind"] in ("hang", "crash"))
    return [(row["kind"], row["rank"], (row["code"] or "").partition(" in ")[2]) for row in found]


@pytest.mark.parametrize(
    ("fault", "rank", "ranks", "function"),
    [
        ("worker", 1, 2, "fetch_shard"),
        ("mismatch", 1, 2, "share_statistics"),
        pytest.param("lock", 1, 3, "fetch_shard", marks=pytest.mark.soak),
        pytest.param("gil", 0, 2, "tokenize", marks=pytest.mark.soak),
        pytest.param("retry", 1, 2, "download", marks=pytest.mark.soak),
        pytest.param("groups", 3, 4, "fetch_shard", marks=pytest.mark.soak),
        pytest.param("skip", 3, 4, "main", marks=pytest.mark.soak),
        pytest.param("pipeline", 1, 3, "fetch_shard", marks=pytest.mark.soak),
        pytest.param("start", 1, 2, "fetch_shard", marks=pytest.mark.soak),
        pytest.param("freeze", 1, 2, "", marks=pytest.mark.soak),
    ],
)
def test_the_rank_and_the_function_are_named_while_it_hangs_and_after_a_kill(
    fault, rank, ranks, function
):
    expected = [("hang", rank, function)]
    with started(torchrun(fault, rank, ranks)) as job:
        try:
            wait_for(lambda: blamed() == expected, timeout_s=200, pause_s=1)
        finally:
            kill_everything(job)

    assert blamed() == expected


def test_a_hang_is_still_one_after_a_handler_of_sigterm_has_stirred_the_ranks():
    def dumps():
        return len(rows("events", "otel_ml.collectives"))

    with started(torchrun("handler", 0, 2)) as job:
        try:
            wait_for(blamed, timeout_s=200, pause_s=0.5)
            before = dumps()
            job.terminate()
            wait_for(lambda: job.poll() is not None or dumps() >= before + 2, timeout_s=200)
        finally:
            kill_everything(job)

    assert blamed() == [("hang", 0, "fetch_shard")]


def test_a_hang_that_the_peers_time_out_on_is_no_crash_of_theirs():
    run(torchrun("timeout", 1, 2), code=1)

    assert blamed() == [("hang", 1, "fetch_shard")]
    assert 'Its last line: "fetching shard 0412"' in rows("findings")[0]["evidence"]


@pytest.mark.soak
@pytest.mark.parametrize("work", ["validation", "save"])
def test_a_job_that_is_killed_in_long_work_did_not_hang(work):
    with started(torchrun(work, 0, 2)) as job:
        try:
            wait_for(
                lambda: len(rows("events", "otel_ml.collectives")) >= 4, timeout_s=200, pause_s=1
            )
        finally:
            kill_everything(job)

    assert "hang" not in [kind for kind, _, _ in blamed()]
