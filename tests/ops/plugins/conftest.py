import pytest

import paradev
from paradev.ops.plugins import libraries
from paradev.ops.plugins.registration import journal


@pytest.fixture(autouse=True)
def _clean_registries():
    """A kernel for a built-in op must not outlive its test."""
    entries, loaded = list(journal), dict(libraries._loaded)
    yield
    for entry in reversed(journal[len(entries) :]):
        entry.undo()
    libraries._loaded = loaded


@pytest.fixture(params=[False, True], ids=["direct", "async"])
def device(request):
    with paradev.ParallelDevice(is_async=request.param) as device:
        yield device
