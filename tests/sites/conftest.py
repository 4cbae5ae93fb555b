import pytest
from sites.cluster import Slurm, Ssh
from sites.site import Site

SITES = {
    "openmpi5": Site("openmpi5", "Open MPI 5.", survives_kills=True),
    "openmpi4": Site("openmpi4", "Open MPI 4.1.", as_root=True),
    "mpich": Site("mpich", "MPICH 5."),
    "intel": Site("intel", "Intel MPI 2021."),
    "ssh": Ssh("openmpi5", "Open MPI 5.", survives_kills=True),
    "slurm": Slurm("openmpi5", "Open MPI 5.", survives_kills=True),
}


@pytest.fixture(
    scope="session",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in SITES],
)
def site(request):
    with SITES[request.param] as site:
        yield site
