import pytest
from executor.support import MODES

import paradev


@pytest.fixture(params=MODES)
def mode(request):
    return MODES[request.param]


@pytest.fixture
def device(mode):
    with paradev.ParallelDevice(**mode) as device:
        yield device
