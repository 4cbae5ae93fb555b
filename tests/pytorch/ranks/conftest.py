import pytest
import torch

import paradev

torch.set_num_threads(1)


@pytest.fixture
def device():
    with paradev.ParallelDevice(timeout=60) as device:
        yield device
