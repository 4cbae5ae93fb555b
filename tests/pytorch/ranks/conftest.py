import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import paradev
import paradev.torch

torch.set_num_threads(1)


@pytest.fixture
def device():
    with paradev.ParallelDevice(timeout=60) as device:
        yield device


@pytest.fixture
def rank():
    """This process's rank in a fresh world of our backend."""
    with mock.patch.dict(os.environ), mock.patch("sys.excepthook"):
        dist.init_process_group("paradev")
        yield dist.get_rank()
        dist.destroy_process_group()
