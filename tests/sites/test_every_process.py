"""TERM to every process of a job over real ssh, the servers of its sessions included."""

import contextlib
import shutil
import time

import psutil
import pytest
from launcher import saving
from sites.cluster import NODES, Ssh


@pytest.mark.parametrize("mpi", ["openmpi5", "debian", "mpich", "intel"])
def test_term_to_every_process_saves(mpi):
    with Ssh(mpi, vendor=None) as ssh:
        script = shutil.copy(saving.__file__, ssh.folder)
        with ssh.start_ranks(2, "--grace", 120, script) as job:
            job.wait_for("waiting", 2)
            remote = [process for host in NODES for process in ssh.network.processes(host)]
            for process in *remote, *job.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
            job.wait_for("sent SIGTERM")
            time.sleep(1.5)  # A launcher that had heard would have killed the ranks by now.
            (ssh.folder / "go").touch()
            result = job.finish()
        assert result.code == 143, result
        assert [int(path.name.split("-")[1]) for path in ssh.folder.glob("checkpoints/*")] == [6]
        ssh.assert_tidy()
