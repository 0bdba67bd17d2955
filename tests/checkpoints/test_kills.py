import collections
import json
import pathlib
import random
import signal

import pytest

from support import ROOT

VICTIM = pathlib.Path(__file__).with_name("victim.py").read_text()
# About as many operations as two checkpoints take, from saving to clean-up.
MOMENTS = {"folder": 200, "s3": 130}


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kills", [60, pytest.param(600, marks=pytest.mark.soak)])
def test_a_restart_resumes_from_a_whole_checkpoint_no_older_than_the_last_confirmed(
    place, script, tmp_path, kills
):
    job = script(VICTIM, place.uri, env={"PYTHONPATH": str(ROOT / "tests")})
    moments = [random.Random(seed).randrange(MOMENTS[place.kind]) for seed in range(kills)]
    confirmed, phases = -1, collections.Counter()

    for seed, moment in enumerate([*moments, -1]):
        print(seed, moment, file=job.stdin, flush=True)
        life = {}
        while "exit" not in life:
            life |= json.loads(job.stdout.readline())
        assert life["exit"] == (0 if moment < 0 else -signal.SIGKILL), job.communicate()[1]
        assert life["resumed"] >= confirmed and not life["trouble"], (seed, life)
        confirmed = life.get("confirmed", life["resumed"])
        phases[life.get("killed_in")] += 1

    assert all(phases[phase] >= 3 for phase in ("save", "upload", "clean-up"))
    assert confirmed >= kills / 4
    # The life that ended in peace left nothing of the others behind.
    assert len(place.steps()) in (2, 3)
    assert not place.leftovers()
    assert not list(tmp_path.rglob("saving-*"))
