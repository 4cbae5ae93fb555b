import subprocess

import pytest
from jobs import needs_mpich, run_script

pytestmark = [pytest.mark.job, pytest.mark.slow]

LIBRARY = """
int MPI_Abort(void *communicator, int code);
void give_up(void *communicator) { MPI_Abort(communicator, 7); }
"""
ABORTS = {
    "python": "MPI.COMM_WORLD.Abort(7)",
    "library": "ctypes.CDLL('./library.so').give_up(world)",
    "ctypes": "ctypes.CDLL(MPI.__file__).MPI_Abort(world, 7)",
}


@pytest.mark.parametrize(
    ("mpi", "caller"),
    [
        ("openmpi", "library"),
        ("openmpi", "ctypes"),
        pytest.param("mpich", "python", marks=needs_mpich),
    ],
)
def test_an_abort_inside_a_step_ends_the_job_with_its_code(tmp_path, mpi, caller):
    compiler = ["cc", "-shared", "-fPIC", "-o", tmp_path / "library.so", "-xc", "-"]
    subprocess.run(compiler, input=LIBRARY, text=True, check=True)
    source = f"""
        import ctypes, paradev
        from mpi4py import MPI
        world = ctypes.c_void_p(MPI.COMM_WORLD.handle)
        with paradev.ParallelDevice() as device:
            for step in device.steps(paradev.State({{}}), count=5):
                with step:
                    if (step.number, device.member) == (2, 1):
                        {ABORTS[caller]}
            print("survived")
    """
    result = run_script(tmp_path, source, 2, mpi=mpi, options=["--grace", 600])
    assert (result.code, result.stdout) == (7, ""), result
    assert "paradev: rank 1 called MPI_Abort with code 7\n" in result.stderr
