"""Fixtures for the tests that run on every rank, under pytest-mpi."""

import pytest

import paradev


@pytest.fixture(params=["auto", "mpi"])
def transport(request):
    return request.param


@pytest.fixture
def device(transport):
    with paradev.ParallelDevice(transport=transport, timeout=20) as device:
        yield device
