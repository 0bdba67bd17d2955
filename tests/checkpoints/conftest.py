import pytest

from otel_ml._checkpoints import beat
from support.aws import aws  # noqa: F401
from support.checkpoints import bucket, place  # noqa: F401


@pytest.fixture
def quick_beats(monkeypatch):
    monkeypatch.setattr(beat, "BEAT_S", 0.05)
    monkeypatch.setattr(beat, "SILENCE_S", 0.5)
