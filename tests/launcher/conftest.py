import pytest
from jobs import needs_mpich


@pytest.fixture(params=["openmpi", pytest.param("mpich", marks=needs_mpich)])
def mpi(request):
    return request.param
