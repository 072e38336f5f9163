import os

import pytest


@pytest.fixture
def quick_syncs(monkeypatch):
    """For tests that keep their own account of what is durable, and would wait on thousands."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)
