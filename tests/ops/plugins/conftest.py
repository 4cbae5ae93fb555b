import pytest

import paradev
from paradev.ops import journal
from paradev.ops.plugins import libraries


@pytest.fixture(autouse=True)
def _clean_registries():
    """A kernel for a built-in op must not outlive its test."""
    entries, loaded = list(journal.entries), dict(libraries._loaded)
    yield
    for entry in reversed(journal.entries[len(entries) :]):
        entry.undo()
    libraries._loaded = loaded


@pytest.fixture(params=[False, True], ids=["direct", "async"])
def device(request):
    with paradev.ParallelDevice(is_async=request.param) as device:
        yield device
