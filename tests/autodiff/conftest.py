import pytest

import paradev


@pytest.fixture(scope="module")
def device():
    with paradev.ParallelDevice() as device:
        yield device
