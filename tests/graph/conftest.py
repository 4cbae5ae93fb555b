import pytest

import paradev
from paradev.graph import passes


@pytest.fixture
def device():
    with paradev.ParallelDevice(timeout=60) as device:
        yield device


@pytest.fixture
def own_passes(monkeypatch):
    """Forgets the passes that a test registers."""
    monkeypatch.setattr(passes, "_user_rules", {})
