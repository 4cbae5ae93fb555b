"""The other tests lean on the harness to notice what a job leaves behind."""

import os
import sys

import pytest
from jobs import Job, run_script

pytestmark = pytest.mark.job

# It lets the job finish only after its last exec, during which its environment reads as empty.
LINGER = "import os, time; os.close(1); os.close(2); time.sleep(600)"


@pytest.mark.parametrize(
    ("shell", "complaint"),
    [
        ('touch "$TMPDIR/left"', "files remain"),
        pytest.param(
            "touch /dev/shm/left",
            "files remain",
            marks=pytest.mark.skipif(os.getuid() != 0, reason="a private /dev/shm takes root"),
        ),
        (f"setsid {sys.executable} -c '{LINGER}' &", "processes remain"),
    ],
)
def test_leftovers_fail_a_test(monkeypatch, shell, complaint):
    monkeypatch.setattr("jobs._CLEANUP_SECONDS", 0.2)
    with pytest.raises(AssertionError, match=complaint), Job(["sh", "-c", shell]) as job:
        job.finish()


def test_plain_mpirun_starts_one_job(tmp_path, mpi):
    source = "from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1), end='')"
    result = run_script(tmp_path, source, 2, "mpirun", mpi=mpi)
    assert (result.code, result.stdout) == (0, "22")
