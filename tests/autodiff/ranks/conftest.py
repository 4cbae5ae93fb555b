"""These tests run on every rank under pytest-mpi, and without it from a controller."""

import pytest

import paradev


@pytest.fixture(scope="session")
def is_controller(request):
    return not request.config.getoption("--with-mpi")


@pytest.fixture(scope="session")
def device(is_controller):
    with (
        paradev.spawn(3, timeout=60)
        if is_controller
        else paradev.ParallelDevice(timeout=60) as device
    ):
        yield device


@pytest.fixture
def rank(device, is_controller):
    if is_controller:
        pytest.skip("a controller runs one program for all ranks")
    return device.rank
