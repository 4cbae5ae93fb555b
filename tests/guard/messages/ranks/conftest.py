import pytest
from mpi4py import MPI

from paradev.collectives.failures import deadlocks, proof
from paradev.guard import wrap


@pytest.fixture(autouse=True, scope="session")
def _quick_proofs():
    """A wait keeps its core busy, as MPI's do, so proofs here take a quarter of the time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deadlocks, "_LONG_WAIT_SECONDS", 0.25)
        patch.setattr(proof, "_FIRST_ROUND_SECONDS", 0.03)
        patch.setattr(proof, "_LONGEST_ROUND_SECONDS", 0.25)
        yield


@pytest.fixture
def comm():
    """It is never freed, since a test may leave messages on it."""
    yield wrap(MPI.COMM_WORLD).Dup()
    MPI.COMM_WORLD.Barrier()
