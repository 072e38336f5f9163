import pytest

from pulse_p2p.node import status


@pytest.fixture(autouse=True)
def patient_readers(monkeypatch):
    """The stand-in for a node reports only when told to, and a busy machine can be slow."""
    monkeypatch.setattr(status, "STALE_S", 600)
