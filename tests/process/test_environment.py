"""Wrong or missing MPIs, scarce memory, and the cores that ranks leave to others."""

import os
import subprocess
import sys

import jobs
import pytest
from jobs import needs_mpich, run_script

OPEN_A_DEVICE = """
    import paradev

    paradev.ParallelDevice()
    print("user work")
"""


def test_importing_and_a_device_of_one_start_no_mpi(tmp_path):
    source = """
        import sys, threading
        import paradev

        assert threading.active_count() == 1
        with paradev.ParallelDevice() as device:
            device.abort_collectives(paradev.Code.INTERNAL, "alone")
            try:
                device.barrier()
            except paradev.InternalError as error:
                print(error.message)
            device.reset_collectives()
            print(device.all_reduce(4))
        assert "mpi4py" not in sys.modules
    """
    result = run_script(tmp_path, source, 1, "python", {"MPI4PY_LIBMPI": "/no/libmpi.so"})
    assert (result.code, result.stdout) == (0, "alone\n4\n"), result


@pytest.mark.job
def test_a_launcher_without_an_mpi_library_is_an_error(tmp_path):
    result = run_script(tmp_path, OPEN_A_DEVICE, 2, "mpirun", {"MPI4PY_LIBMPI": "/no/libmpi.so"})
    assert "finds no MPI library" in result.stderr
    assert (result.code != 0, result.stdout.count("user work")) == (True, 0)


@needs_mpich
@pytest.mark.job
def test_another_mpis_launcher_is_an_error_that_names_both_sides(tmp_path):
    open_mpi = {"MPI4PY_LIBMPI": None, "LD_LIBRARY_PATH": None}
    result = run_script(tmp_path, OPEN_A_DEVICE, 2, "mpirun", open_mpi, mpi="mpich", tidy=False)
    for words in "MPICH's mpiexec", "loaded Open MPI", "paradev run -n 2":
        assert words in result.stderr, result
    assert (result.code != 0, result.stdout.count("user work")) == (True, 0)


@pytest.mark.job
@pytest.mark.slow
def test_256_mib_are_reduced_with_64_mib_in_dev_shm(tmp_path):
    small = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"']
    if subprocess.run([*small, "sh", "true"], capture_output=True).returncode:
        pytest.skip("mounting a small /dev/shm takes root")
    script = tmp_path / "script.py"
    script.write_text(
        "import numpy as np, paradev\n"
        "with paradev.ParallelDevice() as device:\n"
        "    x = np.arange(64 << 20, dtype=np.int32)\n"
        "    print(device, np.array_equal(device.all_reduce(x), 2 * x))\n"
    )
    command = [*small, "sh", *jobs.PARADEV, "run", "-n", 2, script]
    with jobs.Job(command, env=jobs.mpi_environment(tmp_path)) as job:
        result = job.finish()
    assert (result.code, result.stdout.count("over shared memory> True")) == (0, 2), result


@pytest.mark.job
@pytest.mark.slow
def test_without_a_segment_devices_use_mpi_and_say_so_once(tmp_path):
    source = """
        import resource
        import numpy as np
        from mpi4py import MPI
        import paradev

        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        for _ in range(2):
            with paradev.ParallelDevice() as device:
                x = np.arange(1e5)
                print(device, np.array_equal(device.all_reduce(x * device.rank), 3 * x))
    """
    result = run_script(tmp_path, source, 3)
    assert result.stdout.count("over mpi> True") == 6, result
    assert result.stderr.count("cannot share memory") == 1, result


@pytest.mark.job
@pytest.mark.slow
def test_waiting_ranks_and_idle_devices_leave_the_cores_alone(tmp_path):
    source = """
        import time
        import paradev

        for transport in "auto", "mpi":
            with paradev.ParallelDevice(transport=transport) as device:
                device.barrier()
                used, start = time.process_time(), time.monotonic()
                time.sleep(1.5 if device.rank == 0 else 0)
                if device.rank == 0:
                    print((time.process_time() - used) / max(time.monotonic() - start, 1.5))
                device.barrier()
                if device.rank == 1:
                    print((time.process_time() - used) / max(time.monotonic() - start, 1.5))
    """
    result = run_script(tmp_path, source, 2)
    idle, waiting = ([float(share) for share in result.lines(rank)] for rank in range(2))
    # The bounds leave room for a slow machine. Any spinning would exceed them many times over.
    assert max(idle) < 0.05, result
    assert max(waiting) < 0.25, result


@pytest.mark.parametrize("chosen", [None, 2])
@pytest.mark.job
def test_blas_threads_fit_the_cores_under_plain_mpirun_unless_the_user_chose(tmp_path, chosen):
    cores = len(os.sched_getaffinity(0))
    if cores < 2:
        pytest.skip("one core leaves no choice")
    source = """
        import sys
        import threadpoolctl
        import paradev

        with paradev.ParallelDevice():
            sys.stdout.write(f"{threadpoolctl.threadpool_info()[0]['num_threads']}\\n")
    """
    unset = {f"{library}_NUM_THREADS": None for library in ("OMP", "MKL", "BLIS")}
    result = run_script(tmp_path, source, 2, "mpirun", {**unset, "OPENBLAS_NUM_THREADS": chosen})
    assert result.stdout.split() == [str(chosen or cores // 2)] * 2, result


def test_the_exit_hook_and_what_the_supervisor_uses_load_no_numpy():
    modules = "transport.exit_hook", "diagnostics.collector", "diagnostics.flight", "config.files"
    imports = ", ".join(f"paradev.{name}" for name in modules)
    script = f"import sys, {imports}; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
