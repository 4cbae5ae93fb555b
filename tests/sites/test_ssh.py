"""What only real ssh between hosts shows. Both hosts have a docker0 with the same address."""

import re
import shutil

import pytest
from hosts import holding
from sites.cluster import NODES, Ssh

DOCKER_ADDRESS = "172.17.0.1"
DOCKER = f"""
ip link add docker0 up type bridge; ip addr add {DOCKER_ADDRESS}/16 dev docker0
ip link add container up master docker0 type veth; ip link set veth0 up
"""
REDUCING = """
import os, signal, sys, paradev
with paradev.ParallelDevice() as device:
    print("sum", device.all_reduce(device.rank + 1), "SSH_CONNECTION" in os.environ)
    device.barrier()
    if "kill" in sys.argv:
        if device.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        device.all_reduce(1)
"""


@pytest.fixture
def ssh(request):
    with Ssh(getattr(request, "param", "openmpi5"), vendor=None) as ssh:
        (ssh.folder / "reducing.py").write_text(REDUCING)
        for host in NODES:
            ssh.network.run(host, DOCKER)
        yield ssh
        ssh.assert_tidy()


def run(ssh, *words):
    with ssh.start_ranks(2, *words) as job:
        return job.finish()


@pytest.mark.parametrize("ssh", ["debian", "mpich", "intel"], indirect=True)
def test_a_kill_on_another_host_ends_the_job_without_the_grace_period(ssh):
    result = run(ssh, "--grace", 86_400, "reducing.py", "kill")
    assert result.lines(0) == result.lines(1) == ["sum 3 True"], result
    assert result.code == 137, result
    assert "paradev: rank 1 died of SIGKILL" in result.stderr, result
    assert re.search(r"\[0\] .*UnavailableError", result.stderr), result
    assert "stopped" not in result.stderr, result


def test_an_interface_with_the_same_address_on_both_hosts_is_left_out(ssh):
    result = run(ssh, "reducing.py")
    assert (result.code, result.lines(0), result.lines(1)) == (0, ["sum 3 True"], ["sum 3 True"])
    clash = f"host0 and host1 both have the address {DOCKER_ADDRESS}"
    assert result.stderr == f"paradev: leaving out the interface docker0: {clash}\n"


@pytest.mark.parametrize("ssh", ["debian", "mpich", "intel"], indirect=True)
def test_an_elastic_job_moves_to_another_host_with_its_blocks(ssh):
    shutil.copy(holding.__file__, ssh.folder)
    (ssh.folder / "hosts").write_text("host0\n")
    with ssh.start("paradev", "run", "--elastic", "--hostfile", "hosts", "holding.py") as job:
        job.wait_for("under way on host0")
        (ssh.folder / "hosts").write_text("host1:2\n")
        job.wait_for("left the host host0")
        (ssh.folder / "finish").touch()
        result = job.finish()
    assert (result.code, result.stdout.count("right True")) == (0, 4), result
    assert "no step is replayed" in result.stderr, result
