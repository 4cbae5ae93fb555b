"""`paradev run` starts its job inside another, and through launchers that it does not know."""

import jobs
import pytest
from jobs import run_script

from paradev.launcher.discovery import INTEL_MPI, MPICH, Product
from paradev.launcher.plan import outside_any_job, plan_launcher
from paradev.launcher.spec import Host, JobSpec

SUM = """
    import paradev
    with paradev.ParallelDevice() as device:
        print(device.rank, device.all_reduce(device.rank + 1))
"""
SETTINGS = {
    "OMPI_MCA_btl_tcp_if_include": "eth0",
    "OPAL_PREFIX": "/opt/mpi",
    "PMIX_MCA_gds": "hash",
    "PMI_NO_FORK": "1",
    "HYDRA_LAUNCHER": "ssh",
    "I_MPI_PIN_DOMAIN": "socket",
    "LORA_RANK": "8",
}


def wrapper(tmp_path, body):
    path = tmp_path / "site-launcher"
    path.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec echo Site launcher 1.0\n{body}\n')
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    "names",
    [
        "PMI_RANK PMI_SIZE PMI_FD MPI_LOCALRANKID HYDI_CONTROL_FD",
        "PMI_PORT PMI_ID",
        "PMIX_RANK PMIX_NAMESPACE PMIX_SERVER_URI41 PMIX_SERVER_TMPDIR PMIX_GDS_MODULE",
        "OMPI_COMM_WORLD_SIZE",
        "I_MPI_PIN_MAPPING I_MPI_INFO_NP I_MPI_PMI_LIBRARY HYDRA_BSTRAP_UPSTREAM_FD",
        "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE MASTER_ADDR TORCHELASTIC_RUN_ID",
    ],
)
def test_a_place_in_another_job_is_dropped_and_settings_are_kept(names):
    assert outside_any_job(SETTINGS | dict.fromkeys(names.split(), "5")) == SETTINGS


def test_plain_names_are_the_users_own_outside_a_pod():
    own = {"RANK": "8", "MASTER_ADDR": "head"}
    assert outside_any_job(own) == own


@pytest.mark.job
@pytest.mark.slow
def test_ranks_that_inherit_every_launchers_variables_know_their_own(tmp_path, mpi):
    names = "OMPI_COMM_WORLD_SIZE PMI_RANK PMI_SIZE PMI_FD PMIX_RANK PMIX_NAMESPACE RANK WORLD_SIZE"
    source = SUM + "    import os; print([n for n in os.environ if os.environ[n] == '77'])"
    result = run_script(tmp_path, source, 2, env=dict.fromkeys(names.split(), 77), mpi=mpi)
    assert (result.code, result.stderr) == (0, "")
    assert [result.lines(rank) for rank in range(2)] == [["0 3", "[]"], ["1 3", "[]"]]


@pytest.mark.job
@pytest.mark.slow
def test_an_unknown_launcher_gets_only_the_number_of_ranks(tmp_path, mpi):
    real = {
        "openmpi": jobs.OPEN_MPI_LAUNCHER,
        "mpich": f"{jobs.MPICH_LAUNCHER} -launcher fork -hosts 127.0.0.1",
    }[mpi]
    launcher = wrapper(tmp_path, f'[ "$1" = -n ] && exec {real} "$@"')
    result = run_script(tmp_path, SUM, 3, options=["--launcher", launcher], mpi=mpi)
    assert (result.code, result.stderr) == (0, "")
    assert [result.lines(rank) for rank in range(3)] == [["0 6"], ["1 6"], ["2 6"]]


@pytest.mark.job
@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('shift 2; PMI_RANK=0 "$@"; PMI_RANK=1 "$@"', "started 2 jobs of size 1"),
        ("echo no allocation >&2; exit 3", "ended with code 3\n  no allocation\n"),
    ],
)
def test_an_unknown_launcher_that_starts_no_single_job_is_refused(tmp_path, body, message):
    options = ["--launcher", wrapper(tmp_path, body)]
    result = run_script(tmp_path, "print('ran')", 2, options=options, mpi="openmpi")
    assert (result.code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize("vendor", [MPICH, INTEL_MPI])
def test_hydra_copies_nothing_that_describes_this_host(tmp_path, vendor):
    env = {"HOSTNAME": "a", "CUDA_VISIBLE_DEVICES": "3", "FI_PROVIDER": "tcp"}
    hosts = [Host("a", 2), Host("b", 1)]
    spec = JobSpec(["-m", "x"], 3, env=env, hosts=hosts, host_variables=["CUDA_VISIBLE_DEVICES"])
    command = plan_launcher(spec, Product(vendor, (5,), "mpiexec"), str(tmp_path)).command
    assert env.keys() & command[command.index("-genvlist") + 1].split(",") == {"FI_PROVIDER"}
