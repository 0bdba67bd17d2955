"""The source of the first release, from this repository's history."""

import io
import subprocess
import tarfile

import pytest

from support import ROOT

RELEASED = "6699f98"


@pytest.fixture
def released_source(tmp_path):
    packed = subprocess.run(["git", "archive", RELEASED, "src"], cwd=ROOT, capture_output=True)
    if packed.returncode:
        pytest.skip(f"this copy's history does not have commit {RELEASED}")
    with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as files:
        files.extractall(tmp_path / "released", filter="data")
    return tmp_path / "released/src"
