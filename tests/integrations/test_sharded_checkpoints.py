import collections
import json
import random

import pytest

from support import ROOT, frameworks
from support.aws import aws  # noqa: F401
from support.checkpoints import bucket, place  # noqa: F401
from support.jobs import sharded_job

# A checkpoint is its tensors and about 10 kB more.
ROOM_BYTES = (sharded_job.KEEP + 1) * (4 * sum(sharded_job.ELEMENTS.values()) + 30_000)
# About as many operations as rank 0 and rank 1 take to restore, and save two checkpoints.
MOMENTS = {"folder": (170, 90), "s3": (130, 90)}


def one_life(job, seed, victim, moment):
    print(seed, victim, moment, file=job.stdin, flush=True)
    life = collections.defaultdict(list)
    while "exits" not in life:
        for name, value in json.loads(job.stdout.readline()).items():
            life[name].append(value)
    return life


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kills", [8, pytest.param(200, marks=pytest.mark.soak)])
def test_two_ranks_that_are_killed_anywhere_both_restore_one_whole_checkpoint(
    place,  # noqa: F811
    script,
    monkeypatch,
    kills,
):
    place.limit(ROOM_BYTES, monkeypatch)
    source = (frameworks.JOBS / "sharded_job.py").read_text()
    job = script(source, place.uri, ROOM_BYTES, env={"PYTHONWARNINGS": "ignore"})
    confirmed, counts = -1, collections.Counter()

    for seed in [-2, *range(kills), -1]:
        victim = seed % 2
        moment = random.Random(seed).randrange(MOMENTS[place.kind][victim]) if seed >= 0 else -1
        life = one_life(job, seed, victim, moment)

        assert life["killed_in"] if seed >= 0 else life["exits"] == [[0, 0]], life
        for error in life["error"]:  # The survivor may notice, in gloo or in a commit.
            assert f"rank {victim} died" in error or "gloo" in error, error
        assert not any(life["trouble"]), life
        assert len({tuple(found) for found in life["resumed"]}) <= 1, life
        assert all(step >= confirmed for step, _ in life["resumed"]), life
        confirmed = max([confirmed, *life["confirmed"], *(step for step, _ in life["resumed"])])
        counts.update(f"rank {victim} in {phase}" for phase in life["killed_in"])
        counts["restores"] += sum(step >= 0 for step, _ in life["resumed"])

    assert (len(place.steps()), place.leftovers()) == (sharded_job.KEEP, [])
    print(f"{place.kind}: {place.steps()[-1] + 1} commits", sorted(counts.items()))
    assert counts["restores"] >= kills and place.steps()[-1] >= kills / 4


@pytest.mark.soak
def test_the_example_in_the_docs_resumes_on_another_number_of_ranks(tmp_path):
    page = (ROOT / "docs/guides/checkpoints.md").read_text()
    example = page.split("<!-- not run -->\n```python\n")[1].partition("```")[0]
    (tmp_path / "train.py").write_text(example)
    (tmp_path / "more.py").write_text(example.replace("range(first, 3)", "range(first, 4)"))

    assert frameworks.torchrun("train.py").count("from step 0") == 2
    assert frameworks.torchrun("--nproc-per-node=1", "more.py").count("from step 3") == 1
