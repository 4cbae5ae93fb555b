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


@pytest.fixture
def torch():
    """Tests that use it have "torch" in their names, so that `-k` can spare a run the import."""
    return pytest.importorskip("torch")
