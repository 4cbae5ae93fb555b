"""Which interfaces MPI is kept off. tests/sites runs hosts with a real docker0."""

import pytest

from paradev.launcher.discovery import OPEN_MPI, Product
from paradev.launcher.plan import avoid_shared_addresses
from paradev.launcher.spec import JobSpec, LaunchError

DOCKER = ("docker0", "172.17.0.1/255.255.0.0")
A, B = ("eth0", "10.0.0.1/255.0.0.0"), ("eno1", "10.0.0.2/255.0.0.0")


def avoid(a, b, **options):
    notices, spec = [], JobSpec(["-m", "train"], 2, **{"env": {}, **options})
    launcher = Product(OPEN_MPI, (5, 0), "mpirun")
    spec = avoid_shared_addresses(spec, launcher, {"a": a, "b": b}, notices.append)
    return spec.env.get("OMPI_MCA_btl_tcp_if_exclude"), notices


def test_hosts_with_addresses_of_their_own_are_left_alone():
    assert avoid([A], [B]) == (None, [])


@pytest.mark.parametrize(
    "choice",
    [
        {"env": {"OMPI_MCA_btl_tcp_if_include": "eth0"}},
        {"launcher_flags": [("--mca", "btl_tcp_if_exclude", "virbr0")]},
    ],
)
def test_the_users_choice_stands(choice):
    assert avoid([A, DOCKER], [B, DOCKER], **choice) == (None, [])


def test_libfabric_is_given_an_interface_of_a_subnet_that_all_hosts_share():
    hosts = {
        "a": [DOCKER, ("flannel", "10.1.0.1/255.255.0.0"), A],
        "b": [DOCKER, ("flannel", "10.2.0.1/255.255.0.0"), ("eth0", B[1])],
    }
    notices, spec = [], JobSpec(["-m", "train"], 2, env={})
    spec = avoid_shared_addresses(spec, Product("MPICH", (5,), "mpiexec"), hosts, notices.append)
    assert spec.env["FI_TCP_IFACE"] == "eth0"
    assert notices == [
        "using the interface eth0 and not docker0: a and b both have the address 172.17.0.1"
    ]


def test_a_host_with_no_address_of_its_own_is_named():
    with pytest.raises(LaunchError, match=r"172.17.0.1, and b has no interface but docker0"):
        avoid([A, DOCKER], [DOCKER])
