"""Fixtures for the tests that run on every rank, under pytest-mpi."""

import pytest
from ranks.samples import hosts

import paradev


@pytest.fixture(autouse=True)
def learn_hosts():
    hosts()


@pytest.fixture(params=["auto", "mpi"])
def transport(request):
    return request.param


@pytest.fixture
def device(transport):
    with paradev.ParallelDevice(transport=transport, timeout=60) as device:
        yield device


@pytest.fixture
def torch():
    """Tests that use it have "torch" in their names, so that `-k` can spare a run the import."""
    return pytest.importorskip("torch")


@pytest.fixture
def python_calls(device, monkeypatch):
    """The kinds of the collectives that did not take the express path."""
    kinds, run = [], device._group.run

    def counted(kind, *arguments, **options):
        kinds.append(kind)
        return run(kind, *arguments, **options)

    monkeypatch.setattr(device._group, "run", counted)
    return kinds
