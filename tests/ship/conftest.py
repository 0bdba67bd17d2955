import pytest

from otel_ml._helper import shipping_helpers


@pytest.fixture
def ships_in_job(monkeypatch):
    """As where no helper can start. For a test that changes a shipper's constants."""

    def connect(refused):
        raise OSError("no helper")

    monkeypatch.setattr(shipping_helpers, "connect", connect)
